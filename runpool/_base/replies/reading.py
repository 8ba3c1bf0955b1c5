"""The one reading of a reply: for errors, `check_response`, returned responses and transports."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import NamedTuple

from .headers import Headers, longest_reset
from .services import (
    CODES,
    MESSAGES,
    NO_CREDIT_WORDS,
    REFUSAL_WORDS,
    TROUBLE_WORDS,
    WAIT_FIELDS,
    Meaning,
)

LONGEST_BODY = 64 * 1024  # bytes of an error's body that are looked at

# A body is searched, not parsed: it may be cut short, or XML. A prompt that the server repeats
# cannot match, since the quotes in it are escaped.
_FIELD = r"""(?<!\\)["'](?:{})["']\s{{0,9}}:\s{{0,9}}["']?"""
_CODE = re.compile(
    f"(?:{_FIELD.format('code|_{0,2}type|error_?code|error_?type|reason')}|<Code>)"
    r"([\w .#-]{1,99})",
    re.IGNORECASE,
)
_MESSAGES = {re.compile(_FIELD.format("message") + each): MESSAGES[each] for each in MESSAGES}
_WAIT = re.compile(_FIELD.format("|".join(WAIT_FIELDS)) + r"([\d.]{1,20}s?)")
_REGISTERED = frozenset(HTTPStatus)


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: str  # as much of its start as is at hand
    origin: str  # "host:port", or "" if the client does not say


class Reading(NamedTuple):
    meaning: Meaning
    wait: float | None = None  # the seconds that a refusal has named
    reply: Reply | None = None
    is_reply: bool = False  # whether the server has answered, by HTTP or otherwise
    members: tuple[Reading, ...] = ()  # for a group: the reading of each error in it

    @classmethod
    def of_group(cls, members: tuple[Reading, ...]) -> Reading:
        is_mixed = len({each.meaning for each in members}) > 1
        whole = UNKNOWN if is_mixed else max(members, key=lambda each: each.wait or 0)
        return whole._replace(members=members)

    def given(self, *, has_succeeded: bool) -> Reading:
        """What looks like trouble is trouble once the map or limiter has had a success."""
        if self.members:
            return self.of_group(tuple(m.given(has_succeeded=has_succeeded) for m in self.members))
        if self.meaning is Meaning.LIKE_TROUBLE:
            return Reading(Meaning.TROUBLE) if has_succeeded else UNKNOWN
        return self


UNKNOWN = Reading(Meaning.UNKNOWN)


def read_reply(reply: Reply) -> Reading:
    """A status below 400 means nothing, unless the body is the error that ended its stream."""
    if reply.status < 400 and not reply.body:
        return Reading(Meaning.UNKNOWN, None, reply, True)
    headers, body = reply.headers, reply.body[:LONGEST_BODY]
    codes = [code.strip().lower() for code in _CODE.findall(body)]
    status = reply.status if reply.status >= 400 else _status_among(codes)
    wait, spent = headers.wait(), headers.spent(was_refused=status == 429)
    if wait is None and (field := _WAIT.search(body)):
        wait = headers.seconds(field[1])
    said = _what_it_says(body, codes, is_mid_stream=reply.status < 400)
    meaning = _meaning(status, said, headers, names_a_wait=wait is not None, is_spent=bool(spent))
    if meaning is Meaning.BAD_ITEM and status == 402 and NO_CREDIT_WORDS.search(body):
        meaning = Meaning.NO_CREDIT
    if meaning is not Meaning.REFUSAL:
        return Reading(meaning, None, reply, True)
    return Reading(meaning, longest_reset(spent) if wait is None else wait, reply, True)


def _status_among(codes: list[str]) -> int:
    """An error in mid-stream may give, as its code, the status that it would have had."""
    return next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), 200)


def _what_it_says(body: str, codes: list[str], *, is_mid_stream: bool) -> Meaning | None:
    """No credit outranks the rest. A message outranks a code, which other errors may share."""
    said = [meaning for pattern, meaning in _MESSAGES.items() if pattern.search(body)]
    said += [CODES[name] for code in codes if (name := code.rpartition("#")[2]) in CODES]
    said += [Meaning.REFUSAL for code in codes if REFUSAL_WORDS.search(code)]
    if is_mid_stream:  # a reply that has a status is judged by that
        said += [Meaning.TROUBLE for code in codes if TROUBLE_WORDS.search(code)]
    return Meaning.NO_CREDIT if Meaning.NO_CREDIT in said else next(iter(said), None)


def _meaning(
    status: int, said: Meaning | None, headers: Headers, *, names_a_wait: bool, is_spent: bool
) -> Meaning:
    if said is Meaning.NO_CREDIT:
        return said
    if status < 400 and said is None:
        return Meaning.UNKNOWN
    should_retry = headers.get("x-should-retry", "").lower()
    if should_retry == "false":
        return Meaning.BAD_ITEM
    if said is not None:
        return said
    if (names_a_wait and (status < 500 or status == 503)) or (is_spent and status in (403, 503)):
        return Meaning.REFUSAL
    meaning = _meaning_of_status(status)
    return Meaning.UNKNOWN if meaning is Meaning.BAD_ITEM and should_retry == "true" else meaning


def _meaning_of_status(status: int) -> Meaning:
    if status == 429:
        return Meaning.REFUSAL
    if status in (409, 501, 505):  # these may pass or not, but no less load would help
        return Meaning.UNKNOWN
    # A 4xx that is not registered is a vendor's own way to say that it cannot cope.
    is_trouble = status in (408, 425) or status >= 500 or status not in _REGISTERED
    return Meaning.TROUBLE if is_trouble else Meaning.BAD_ITEM
