"""A fingerprint as the file keeps it, and how two are compared. It has only digests:

- `fingerprint`: the version of the rules that the rest was made by. Format 2's record has none.
- `whole`: of the job and all that it reads. If that is the same, so is the job.
- `parts`: those under each label, which say what has changed.
- `variables`: the label and digest of each variable, under the route to its function.
- `ignore`: of those names.

The whole may differ and the job still be accepted in two cases. A name has been added to `ignore`.
Or in a notebook, one cache is new again while another is as the last batch left it. Then each part
must be as in some accepted state, and no variable may have gone or changed places.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .identity import digest
from .job.fingerprint import VERSION, Fingerprint, covers

Record = dict[str, Any]


def record_of(found: Fingerprint, ignore: Collection[str]) -> Record:
    return {
        "fingerprint": VERSION,
        "whole": found.whole.hex(),
        "parts": {_short(k): sorted(map(_short, each)) for k, each in found.parts.items()},
        "variables": {
            _short(route): sorted([_short(label), _short(value)] for label, value in each)
            for route, each in found.variables.items()
        },
        "ignore": digest(set(ignore)).hex(),
    }


def _short(value: str | bytes) -> str:
    return digest(value)[:8].hex()


def differences(found: Fingerprint, ignore: Collection[str], accepted: list[Record]) -> list[str]:
    """The labels of what is as in none of the accepted states."""
    now = record_of(found, ignore)
    if any(now["whole"] == each["whole"] for each in accepted):
        return []
    if changed := _changed_parts(found, accepted):
        return changed
    is_ignore_new = any(now["ignore"] != each["ignore"] for each in accepted)
    ignored = {_short(label) for label in found.labels if any(covers(n, label) for n in ignore)}
    if (is_ignore_new or _is_mixed(now, accepted)) and _is_in_place(now, accepted, ignored):
        return []
    return ["the job's settings"]


def _changed_parts(found: Fingerprint, accepted: list[Record]) -> list[str]:
    changed, added = [], []
    for label, digests in found.parts.items():
        known = {was for each in accepted for was in each["parts"].get(_short(label), ())}
        if known and not known.issuperset(map(_short, digests)):
            changed.append(label)
        elif not known and any(digests):
            added.append(label)
    return changed + added


def _is_mixed(now: Record, accepted: list[Record]) -> bool:
    """Whether it has some parts from each state, and lacks none that they all have."""
    lasting = set.intersection(*(set(each["parts"]) for each in accepted))
    is_neither = len(accepted) > 1 and all(now["parts"] != each["parts"] for each in accepted)
    return is_neither and lasting <= now["parts"].keys()


def _is_in_place(now: Record, accepted: list[Record], ignored: set[str]) -> bool:
    for route, variables in now["variables"].items():
        before = [each["variables"].get(route, []) for each in accepted]
        lasting = set.intersection(*({label for label, _ in each} for each in before))
        has_gone = lasting - ignored - {label for label, _ in variables}
        if has_gone or not all(any(pair in each for each in before) for pair in variables):
            return False
    return True
