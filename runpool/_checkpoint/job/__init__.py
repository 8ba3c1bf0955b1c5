"""Whether a job is still the one whose results are stored.

A job is its code and the settings that it reads. `uses` finds the names in a function's bytecode,
`program` follows a name to its value, `writes` finds the values that the job itself changes, and
`fingerprint` makes digests of the rest. None of the program's functions is called on the way.
"""
