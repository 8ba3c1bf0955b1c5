"""Running what has been admitted. Begin with `attempt`, then `callers` or `batch`."""
