"""The tasks that run the jobs of a map or a queue, and how one job is stepped and cancelled."""
