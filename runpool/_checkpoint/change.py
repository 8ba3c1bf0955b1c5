"""What the file records about its job, and whether a batch may use the results that go with it."""

from __future__ import annotations

import json
import os
import sys
from functools import cached_property
from types import FunctionType
from typing import Any

from .._base.credentials import is_credential
from .._values.events import logger
from .checkpoint import Checkpoint, stored_by_id
from .identity import digest
from .job import format1
from .job.fingerprint import Fingerprint, fingerprint
from .job.program import Program
from .objects import instance_dict

_MOST_NAMED = 8  # changes, in a refusal
_ID = "the use of id="


class Job:
    def __init__(self, fn: Any, checkpoint: Checkpoint) -> None:
        """Look at the job now, in the caller's thread, unless it has a version."""
        self._fn, self._checkpoint = fn, checkpoint
        self._version = None if checkpoint.version is None else digest(checkpoint.version).hex()
        self._fingerprint: Fingerprint | None = None if self._version else fingerprint(fn)

    @cached_property
    def credentials(self) -> list[str]:
        """Those that an error's message may repeat, the longest first."""
        names = os.environ.keys() - {"PWD"}  # which is the working directory
        found = {os.environ[name] for name in names if is_credential(name)}
        # The job may never read the key that its client was made with.
        function = Program(self._fn).innermost(self._fn)
        own = function.__globals__ if type(function) is FunctionType else {}
        for name, value in [*own.items(), *instance_dict(sys.modules.get("__main__")).items()]:
            if type(name) is type(value) is str and is_credential(name):
                found.add(value)
        found |= self._fingerprint.credentials if self._fingerprint else set()
        return sorted(found, key=len, reverse=True)

    def record(self) -> str:
        found = self._fingerprint.stored() if self._fingerprint else {"version": self._version}
        return json.dumps(found | {"by_id": self._checkpoint.id is not None}, sort_keys=True)

    def changes_since(self, about: dict[str, Any]) -> list[str]:
        """What differs from the job that the file records, in words that give no value away."""
        if (by_id := stored_by_id(about)) is None:
            return []
        if by_id != (self._checkpoint.id is not None):
            return [f"{_ID} (they were stored {'with' if by_id else 'without'} id=)"]
        stored = json.loads(about.get("job", "{}"))
        if self._version and "version" not in stored and self._checkpoint.on_change == "rerun":
            return ["version="]  # which is how to tell of a change that we cannot see
        if "job" not in about:
            return format1.changes_since(json.loads(about["function"]), self._fn)
        if "version" not in stored:
            return (self._fingerprint or fingerprint(self._fn)).changes_since(stored)
        if self._version is None:
            return ["the use of version= (they were stored with a version)"]
        return [] if stored["version"] == self._version else ["version="]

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
            + " If that differs on every run, also pass a version= to go by instead."
            * (self._version is None)
        )
