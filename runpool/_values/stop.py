"""`Stop`: a request to finish what is in flight, and start no more."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._base import checks
from .._base.checks import Seconds

Listener = Callable[[float], None]  # is given the grace. It may be called from anywhere.


class Stop:
    """Ends the maps and streams that are given it as ``stop``, and keeps what is in flight.

    ::

        stop = Stop()
        signal.signal(signal.SIGTERM, lambda *_: stop.request(grace=25))
        await map_settled(ask, prompts, stop=stop, checkpoint="answers.db")
    """

    # It takes no lock, since a signal's handler may run while its own thread holds one.
    __slots__ = ("_listeners", "_requested")

    def __init__(self) -> None:
        self._requested = False
        self._listeners: dict[Listener, None] = {}

    @property
    def requested(self) -> bool:
        """Whether `request` has been called. A call that begins afterwards starts nothing."""
        return self._requested

    def request(self, grace: Seconds | None = None) -> None:
        """Start no more jobs. Each call raises `Aborted`, unless it has left nothing undone.

        This returns at once. Any thread or signal handler may call it.

        Args:
            grace: Seconds after which the jobs that still run are cancelled. By default they
                are waited for. A later request may shorten it.
        """
        given = math.inf if grace is None else grace
        seconds = checks.seconds("grace", given, zero=True, endless=True)
        self._requested = True
        for listener in self._listeners.copy():
            listener(seconds)

    def __repr__(self) -> str:
        return f"<runpool.Stop, {'requested' if self._requested else 'not requested'}>"


def listen(stop: Stop, listener: Listener) -> None:
    """Look at `requested` afterwards. `stop_listening` must follow."""
    stop._listeners[listener] = None


def stop_listening(stop: Stop, listener: Listener) -> None:
    stop._listeners.pop(listener, None)
