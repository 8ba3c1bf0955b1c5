"""The outage rule, for one limiter, map or key. docs/outages.md tells it as users see it.

An error does not say whether the server or the item is at fault, and guessing from counts and
timings needs a special case for each way of being wrong. So a failed job is *set aside* until the
server has shown that it works, by serving a call that was sent after the failed one:

    undecided --a later call is served-->  ready  --its back-off ends, a retry is earned--> line
        |                       (the failure counts)
        +--nothing else is going--> sent as a probe --the wait runs out--> fails with its own error

- `states`: what a circuit can be, and what takes it from one state to another.
- `standing`: all that it knows.
- `circuit`: what it does in each. It holds jobs, sends probes and gives up.
- `waiting`: the jobs that it holds, which is the next probe, and how fast they come back.
- `stake`: how many shares the waiting jobs have.
- `schedule`: when it probes and gives up, by the arithmetic in `timing`.
"""
