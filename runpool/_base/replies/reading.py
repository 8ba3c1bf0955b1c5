"""The one reading of a reply, for errors, for `check_response` and for the transports."""

from __future__ import annotations

import re
from typing import NamedTuple

from .headers import Headers, longest_reset
from .services import CODES, MESSAGES, STREAM_CODES, WAIT_FIELDS, Meaning

LONGEST_BODY = 64 * 1024  # bytes of an error's body that are looked at

# A body is searched, not parsed: it may be cut short, XML, or an SDK's dict in Python's notation.
# A prompt that the server repeats cannot match, since the quotes in it are escaped.
_FIELD = r"""(?<!\\)["'](?:{})["']\s{{0,9}}:\s{{0,9}}["']?"""
_CODE = re.compile(f"(?:{_FIELD.format('[cC]ode|type|error_code')}|<Code>)" + r"(\w{1,99})")
_MESSAGES = {re.compile(_FIELD.format("message") + each): MESSAGES[each] for each in MESSAGES}
_WAIT = re.compile(_FIELD.format("|".join(WAIT_FIELDS)) + r"([\d.]{1,20}s?)")


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: str  # as much of its start as is at hand
    origin: str  # "host:port", or "" if the client does not say


class Reading(NamedTuple):
    meaning: Meaning
    wait: float | None = None  # the seconds that a refusal has named
    reply: Reply | None = None
    members: tuple[Reading, ...] = ()  # for a group: the reading of each error in it


UNKNOWN = Reading(Meaning.UNKNOWN)


def read_reply(reply: Reply) -> Reading:
    """A status below 400 means nothing, unless the body is the error that ended its stream."""
    status, headers, body = reply.status, reply.headers, reply.body[:LONGEST_BODY]
    if status < 400 and not body:
        return Reading(Meaning.UNKNOWN, None, reply)
    table = CODES if status >= 400 else CODES | STREAM_CODES
    said = [meaning for pattern, meaning in _MESSAGES.items() if pattern.search(body)]
    said += [table[code] for code in _CODE.findall(body) if code in table]
    if Meaning.NO_CREDIT in said or status == 402:
        return Reading(Meaning.NO_CREDIT, None, reply)
    if status < 400 and not said:
        return Reading(Meaning.UNKNOWN, None, reply)
    if (should_retry := headers.get("x-should-retry", "").lower()) == "false":
        return Reading(Meaning.BAD_ITEM, None, reply)

    wait, spent = headers.wait(), headers.spent(was_refused=status == 429)
    if wait is None and (field := _WAIT.search(body)):
        wait = headers.seconds(field[1])
    if said:
        meaning = said[0]
    elif status == 429 or (status in (403, 503) and (spent or wait is not None)):
        meaning = Meaning.REFUSAL
    elif status in (408, 425) or (status >= 500 and status not in (501, 505)):
        meaning = Meaning.TROUBLE
    elif status < 500 and status != 409 and should_retry != "true":
        meaning = Meaning.BAD_ITEM
    else:
        meaning = Meaning.UNKNOWN
    if meaning is not Meaning.REFUSAL:
        return Reading(meaning, None, reply)
    return Reading(meaning, longest_reset(spent) if wait is None else wait, reply)
