"""One run of a map or a stream: its input, results, progress bar and checkpoint."""
