"""A queue: jobs that are added as it runs, each with a handle."""
