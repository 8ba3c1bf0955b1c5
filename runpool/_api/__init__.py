"""The public signatures, their docstrings and their checks. The work is done further down."""
