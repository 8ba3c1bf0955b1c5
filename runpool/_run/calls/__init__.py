"""Jobs that run in their callers' own tasks, and the link between a job and its requests."""
