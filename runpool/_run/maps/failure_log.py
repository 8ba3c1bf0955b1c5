"""What a settled map says about its failures, which would otherwise be silent until its end."""

from __future__ import annotations

import logging
from contextlib import suppress

from ..._admission.records import Submitter
from ..._admission.scheduler import Scheduler
from ..._base.raising import in_one_line, is_rejection
from ..._base.replies.errors import read_error
from ..._base.replies.services import Meaning
from ..._pushback import pushback_of
from ..._values.events import logger
from ..._values.outcomes import Summary
from ..job import JobRecord

IN_A_ROW = 20
_IF_IT_IS_THE_SERVERS = (
    ". If this error is the server's, raise runpool.RetryAfter in its place. Or name it in the "
    "Adaptive's or Breaker's on=, which replaces the errors that are recognised by default"
)


class FailureLog:
    """Made at the map's first failure. `limiters` are those that wrap its function."""

    def __init__(self, counts: Submitter, limiters: tuple[object, ...], has_bar: bool) -> None:
        self._counts = counts
        self._wrappers = [each for each in limiters if isinstance(each, Scheduler)]
        self._summary = Summary() if has_bar or logger.isEnabledFor(logging.INFO) else None
        self._row = self._successes_before_row = 0
        self._has_warned = False

    def add(self, job: JobRecord, error: BaseException) -> None:
        if self._summary is not None:
            self._summary.add(job.index or 0, error)
        if self._counts.succeeded > self._successes_before_row:
            self._row, self._successes_before_row = 0, self._counts.succeeded
        self._row += 1
        if self._row % IN_A_ROW == 0 and not self._has_warned and isinstance(error, Exception):
            with suppress(Exception):  # of the user's `on`, which has been its job's error already
                self._warn_unless_outage(job, error)

    def _warn_unless_outage(self, job: JobRecord, error: Exception) -> None:
        reading = read_error(error)
        found = map(pushback_of, [job.scheduler, *self._wrappers])
        watching = [each for each in found if each is not None and each.looks_after(job)]
        verdicts = [each.judge(job, error, reading, False) for each in watching]
        if is_rejection(error) or any(each is not None for each in verdicts):
            return  # the outage rule has had its own say
        advice = "To end such a batch early, pass max_failures"
        if watching and reading.meaning is not Meaning.BAD_ITEM:
            advice += _IF_IT_IS_THE_SERVERS
        self._has_warned = True
        message = "%d items in a row have failed, the latest with %s. %s"
        logger.warning(message, self._row, in_one_line(error), advice)

    def log_summary(self, total: int) -> str:
        """Return it too, if anybody wants one."""
        if self._summary is None:
            return ""
        logger.info("%s", text := self._summary.text(total))
        return text
