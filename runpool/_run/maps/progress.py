"""The progress bar. It reads a map's counts on a timer, so jobs pay nothing for it.

A map's results matter more than its display, so any error in drawing is dropped.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

from ..._admission.records import Submitter
from ..._admission.scheduler import Scheduler
from ..._pushback import pushback_of

if TYPE_CHECKING:
    from tqdm import tqdm

    Progress: TypeAlias = bool | str | tqdm[Any]
else:  # for `typing.get_type_hints`: tqdm may not be installed
    Progress = bool | str

_REDRAW = 0.1
_LOG_LINE = 60.0  # seconds between lines where the bar cannot be redrawn
_UNIT = "job"


def is_bar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("tqdm"), "tqdm", ()))


class Bar:
    def __init__(
        self,
        scheduler: Scheduler,
        counts: Submitter,
        limiters: tuple[object, ...],
        items: Any,
        label: Progress,
        resumed: Callable[[], int],
    ) -> None:
        try:
            from tqdm import tqdm
        except ImportError:
            raise ImportError(
                "progress needs tqdm: install runpool's 'progress' extra, or 'pip install tqdm'"
            ) from None

        class Quiet(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # no monitor thread

            # Caught in here, since tqdm would keep its global lock if this raised.
            def display(self, *args: Any, **kwargs: Any) -> None:
                with suppress(Exception):
                    super().display(*args, **kwargs)

            def close(self) -> None:  # the garbage collector calls it too
                with suppress(Exception):
                    super().close()

        self._tqdm, self._counts, self._resumed = Quiet, counts, resumed
        self._schedulers = [
            scheduler,
            *(each for each in limiters if isinstance(each, Scheduler)),
        ]
        self._label = label if isinstance(label, str) else None
        self._total: int | None = None
        with suppress(Exception):  # a Django QuerySet, for one, refuses on an event loop
            self._total = len(items)
        self._is_lent = is_bar(label)  # whether the bar is the caller's, who closes it
        self._bar: Any = label if self._is_lent else None
        self._shown = self._shown_resumed = 0
        self._began = time.monotonic()
        disabled = os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
        self._silent = not self._is_lent and (disabled or sys.stderr is None)

    async def run(self) -> None:
        self._began = time.monotonic()
        if self._silent:
            return
        with suppress(Exception):
            if self._is_lent:
                self._bar.total = self._total if self._bar.total is None else self._bar.total
            # A notebook's stderr is no terminal, but it can redraw a line.
            elif sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
                self._bar = self._tqdm(
                    desc=self._label, total=self._total, unit=_UNIT, dynamic_ncols=True, smoothing=0
                )
            while True:
                await anyio.sleep(_LOG_LINE if self._bar is None else _REDRAW)
                self._draw()

    def close(self, summary: str) -> None:
        if not self._silent:
            with suppress(Exception):
                self._draw()
        if self._bar is not None and not self._is_lent:
            self._bar.close()
        if summary and not (self._silent or (self._is_lent and self._bar.disable)):
            with suppress(Exception):
                self._tqdm.write(summary, file=sys.stderr)

    def _draw(self) -> None:
        tally = self._counts
        resumed = self._resumed()  # as tqdm's `initial`, they are no part of the rate
        done = tally.settled + resumed
        caps = [(tally, tally.cap), (tally.total, self._schedulers[0].limits.cap)]
        named = {
            "resumed": resumed,
            "failed": tally.failed + tally.rejected,
            "running": tally.active - len(tally.away),
            "retrying": len(tally.backing_off) + sum(each.attempt > 1 for each in tally.held),
            "limit": min((cap for scope, cap in caps if scope.adaptive), default=0),
        }
        counts = ", ".join(f"{name}={n}" for name, n in named.items() if n)  # room for the bar
        for scheduler in self._schedulers:
            if (pushback := pushback_of(scheduler)) is not None:
                counts = "; ".join(
                    filter(None, [counts, *pushback.holds.present(scheduler.clock.now())])
                )
        if (bar := self._bar) is not None:
            # By steps, since the caller's bar may have counted other things, or be shared.
            skipped, self._shown_resumed = resumed - self._shown_resumed, resumed
            steps, self._shown = tally.settled - self._shown, tally.settled
            if not bar.disable:
                bar.n, bar.initial = bar.n + skipped, bar.initial + skipped
                bar.last_print_n += skipped
                bar.update(steps)
                bar.set_postfix_str(counts)
        else:
            line = self._tqdm.format_meter(
                done,
                self._total or 0,
                time.monotonic() - self._began,
                prefix=self._label or "",
                ascii=True,
                unit=_UNIT,
                postfix=counts,
                initial=resumed,
            )
            print(line, file=sys.stderr, flush=True)
