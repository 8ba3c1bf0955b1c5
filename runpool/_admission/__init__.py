"""The only place that says that a job may start. Begin with `ticket`, then `scheduler`."""
