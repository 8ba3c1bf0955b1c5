"""The checkpoint file, and how items and functions are recognised in it. It knows no engine."""
