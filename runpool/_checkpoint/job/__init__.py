"""Whether a job is still the one whose results are stored.

A job is its code and whatever that code reads, as it is when the batch begins. `fingerprint` starts
at the job and asks, for each function of the program's that it comes to:

- `source`: what is its syntax tree?
- `names`: which names does that tree read? And `files`: which files?
- `program`: what does each name stand for? And `ownership`: is that the program's own?
- `settings`: what is that value's digest? For another package's object it asks `foreign`.

None of the program's functions is called on the way.
"""
