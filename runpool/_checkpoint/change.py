"""What the file records about its job, and whether a batch may use the results that go with it.

The record is JSON. It has `by_id`, and either a digest of the `version` or what `record` describes.
"""

from __future__ import annotations

import contextvars
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

from .._base.credentials import known_credentials
from .._values.events import logger
from .checkpoint import Checkpoint, stored_by_id
from .identity import digest
from .job import format1, format2
from .job.fingerprint import VARIABLE, VERSION, Fingerprint, covers, fingerprint
from .job.program import Program
from .record import Record, differences, record_of

_MOST_NAMED = 8  # changes, in a refusal
_ID = "the use of id="
_NOT_SETTINGS = ("the code of ", "the function ", "the job", "the use of ", "the arguments of ")

# A job that fills a cache changes what it reads. So that it can be run again in this process, we
# keep for each file its `whole`, and the state in which the last batch on it left things.
_left: dict[Path, tuple[str, Record]] = {}


class Job:
    def __init__(self, fn: Any, key: object, checkpoint: Checkpoint) -> None:
        """Look at the job now, in the caller's thread, unless it has a version."""
        self._fn, self._key, self._checkpoint = fn, key, checkpoint
        self._context = contextvars.copy_context()
        self._fingerprint: Fingerprint | None = None
        self._record: Record = {"version": digest(checkpoint.version).hex()}
        if checkpoint.version is None:
            self._fingerprint = found = self._look()
            self._record = record_of(found, checkpoint.ignore)
            self._check_ignore(found)
            for label in sorted(found.opaque):
                logger.warning(
                    "the checkpoint %s cannot see inside %s, and will not notice if that changes. "
                    "If that cannot change an answer, pass ignore=[%r]. Else pass a version=.",
                    *(checkpoint.path, label, label),
                )

    def _look(self) -> Fingerprint:
        return fingerprint(self._fn, self._checkpoint.ignore, self._key)

    def _check_ignore(self, found: Fingerprint) -> None:
        unknown = _not_among(self._checkpoint.ignore, found.labels)
        if unknown:  # they may be reached only through another name that is ignored
            unknown = _not_among(unknown, fingerprint(self._fn, (), self._key).labels)
        if unknown:
            raise ValueError(
                f"ignore has {unknown[0]!r}, but the job reads nothing of that name: spell it as "
                "a refusal does, or leave it out"
            )

    @cached_property
    def credentials(self) -> list[str]:
        """Those that an error's message or a request may repeat, the longest first."""
        # The job may never read the key that its client was made with.
        function = Program(self._fn).innermost(self._fn)
        found = known_credentials(function.__globals__ if type(function) is FunctionType else {})
        found |= self._fingerprint.credentials if self._fingerprint else set()
        return sorted(found, key=len, reverse=True)

    def record(self) -> str:
        return json.dumps(self._record | {"by_id": self._checkpoint.id is not None}, sort_keys=True)

    def changes_since(self, about: dict[str, Any]) -> list[str]:
        """What differs from the job that the file records, in words that give no value away."""
        if (by_id := stored_by_id(about)) is None:
            return []
        if by_id != (self._checkpoint.id is not None):
            return [f"{_ID} (they were stored {'with' if by_id else 'without'} id=)"]
        stored, version = json.loads(about.get("job", "{}")), self._record.get("version")
        if "version" in stored and version is None:
            return ["the use of version= (they were stored with a version)"]
        if "version" in stored:
            return [] if stored["version"] == version else ["version="]
        if version and self._checkpoint.on_change == "rerun":
            return ["version="]  # which is how to tell of a change that we cannot see
        if "job" not in about:
            return format1.changes_since(json.loads(about["function"]), self._fn)
        if "fingerprint" not in stored:
            return format2.changes_since(stored["parts"], self._fn, self._checkpoint.ignore)
        if stored["fingerprint"] != VERSION:
            return ["the use of runpool (they were stored by a later release)"]
        return self._changes_in_parts(stored)

    def _changes_in_parts(self, stored: Record) -> list[str]:
        found = self._fingerprint or self._look()
        changes = differences(found, self._checkpoint.ignore, [stored])
        whole, left = _left.get(self._checkpoint.path, ("", {}))
        if changes and whole == stored["whole"]:
            changes = differences(found, self._checkpoint.ignore, [stored, left])
            if not changes and self._fingerprint:
                self._record = stored  # a new process must find the state that it starts in
        return changes

    def batch_ended(self, any_ran: bool) -> None:
        """Remember the state in which it has left things."""
        if (left := self._fingerprint) is None:
            return
        with suppress(RuntimeError):  # another thread is changing a setting
            left = self._context.copy().run(self._look) if any_ran else left
        if left.whole.hex() == self._record["whole"]:
            _left.pop(self._checkpoint.path, None)
        else:
            state = record_of(left, self._checkpoint.ignore)
            _left[self._checkpoint.path] = self._record["whole"], state

    def refuse_or_warn(self, changes: list[str], results: int) -> None:
        """An `on_change` that is left in a program would hide later changes, so it is logged."""
        named = ", ".join(changes[:_MOST_NAMED]) + ", and more" * (len(changes) > _MOST_NAMED)
        path, on_change = self._checkpoint.path, self._checkpoint.on_change
        found = f"the checkpoint {path} holds {results} result(s) from before a change to {named}."
        if on_change != "raise":
            fate = "kept" if on_change == "keep" else "deleted"
            logger.warning("%s They are %s, since on_change=%r.", found, fate, on_change)
            return
        if changes[0].startswith(_ID):  # no item would be recognised
            raise ValueError(
                f"{found} To use those results, undo that. To run their items again, use another "
                'path, or pass Checkpoint(path, on_change="rerun") for one run.'
            )
        raise ValueError(
            f'{found} To keep those results, pass Checkpoint(path, on_change="keep") for one run. '
            'To run their items again, use another path, or delete them with on_change="rerun".'
            + self._lasting_remedy(changes[:_MOST_NAMED])
        )

    def _lasting_remedy(self, changes: list[str]) -> str:
        if self._fingerprint is None:
            return ""
        last_resort = "A version= goes by that value alone, and turns every other check off."
        settings = [n for n in changes if not n.startswith(_NOT_SETTINGS) and " (now " not in n]
        if not settings:
            return f" {last_resort}"
        ignore = json.dumps([*self._checkpoint.ignore, *settings], ensure_ascii=False)
        return (
            f" If that differs on every run and cannot change an answer, pass ignore={ignore}. "
            f"{last_resort}"
        )


def _not_among(names: Iterable[str], labels: set[str]) -> list[str]:
    """An environment variable may have no label just because it is not set."""
    others = [name for name in names if not name.startswith(VARIABLE)]
    return [name for name in others if not any(covers(name, label) for label in labels)]
