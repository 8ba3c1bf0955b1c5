"""The checkpoint file, and how items and jobs are recognised in it. It knows no engine."""
