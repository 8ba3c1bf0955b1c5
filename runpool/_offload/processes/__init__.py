"""`in_process`: a CPU-bound function as a job function.

A `ProcessPoolExecutor` cannot stop one job, and one crash fails them all. So here each call has a
worker process to itself, talks to it from the calling task, and has it killed if it is cancelled.

    calls         `in_process` itself
    pool          lends out workers, and ends idle ones
    worker        one worker, from the program's side
    spawning      starts it
    keeper        kills it and what it has started, even once the program is dead
    serving       what it runs
    messages      what passes between the two
    functions     how the function gets there
    surroundings  whether a worker is still as good as a new one
"""

from .calls import in_process

__all__ = ["in_process"]
