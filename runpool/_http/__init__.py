"""What `runpool.httpx` and `runpool.httpx2` share. The two packages have the same interface."""
