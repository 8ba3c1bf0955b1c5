"""Items that are the paths of files. A result stands while its file is as the job left it.

That is not as the job found it, since a job may edit its file. A file that has gone is no change,
since a job may move it.
"""

from __future__ import annotations

from .._values.events import logger
from .checkpoint import Checkpoint
from .contents import has_same_content, stamp_of


class ItemFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.are_checked = checkpoint.id is None and checkpoint.version is None
        self._changed = 0
        self._first = ""  # of those, in words

    def check(self, item: object, position: int, stored: str) -> str | None:
        """What the item's row is to say of its file from now on, or None if it must run again."""
        stamp = stamp_of(item) if self.are_checked else None
        if stamp is None or stamp.is_untouched_since(stored):
            return stored
        now = stamp.stored() or stored
        if has_same_content(now, stored):
            return now
        self._changed += 1
        self._first = self._first or f"the file {item}, the item at index {position}"
        if self._checkpoint.on_change == "raise":
            raise ValueError(
                f"the checkpoint {self._checkpoint.path} holds a result from before a change to "
                f'{self._first}. To keep such results, pass Checkpoint(path, on_change="keep") for '
                'one run. To run only those items again, pass on_change="rerun".'
            )
        return now if self._checkpoint.on_change == "keep" else None

    def report(self) -> None:
        path, on_change = self._checkpoint.path, self._checkpoint.on_change
        if self._changed and on_change != "raise":
            logger.warning(
                "the checkpoint %s held %d result(s) from before a change to their files, such as "
                "%s. They are %s, since on_change=%r.",
                *(path, self._changed, self._first),
                *("kept" if on_change == "keep" else "deleted", on_change),
            )
