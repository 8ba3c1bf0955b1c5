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

Finer points. Until the breaker opens, no job gets fewer calls than its `Retry` allows. If something
has been served since a wait's last probe, one more goes before it gives up, which with keys can
take a minute. A probe that waits for a slot is waited for as long as other keys are served ahead of
it. One that hangs is left to run, and after a minute the next goes. After giving up, a later map
gets a probe before it is refused, and if nothing has been tried for a minute, the wait starts
afresh. No wait runs out during a user's `pause()`: it starts afresh with the next probe. An
`Adaptive` adds to a job's attempts twice as many as any job has needed to succeed, and may space
calls by up to a minute, those of suspects too.
"""
