"""Reads any client's error by its shape. No table of classes would ever be long enough.

It goes by the first of these that the error has, and if it has none, by its `__cause__`:

1. A gRPC status, or an HTTP status.
2. A timeout or a failed connection, which is the server's trouble.

Failing that, it may only *look like* trouble, by its name or by what it holds. A wrong password
looks the same, so that is believed only once something has succeeded: see `Reading.given`.

To take every unknown error for trouble is worse: a run of corrupt files then passes for an outage.
"""

from __future__ import annotations

import enum
import errno
import functools
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from .reading import UNKNOWN, Reading, read_reply
from .services import CLASSES, GRPC_TROUBLE, PROXY_WANTS_A_LOGIN, Meaning
from .shapes import CARRIERS, attribute, reply_in

MOST_CAUSES = 12  # an SDK, httpx, httpcore and anyio each wrap an error once or twice
_MOST_HELD = 50  # errors that are looked at within another
_LONGEST_TEXT = 1000

_WORDS = re.compile(r"connect|timed?_?out|unavailable|overload|busy|throttl|rate_?limit", re.I)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_GRPC_SILENCE = ("UNAVAILABLE", "DEADLINE_EXCEEDED")  # which the client says for itself
_SQL_TROUBLE = ("08", "53", "57")  # SQLSTATE's classes: connection, resources, and intervention
_MISTAKES = (NameError, AttributeError, TypeError, LookupError)  # in a handler, of whatever error


def read_error(error: BaseException) -> Reading:
    with suppress(Exception):  # an error's class can make even `isinstance` raise
        if isinstance(error, BaseExceptionGroup):
            return _read_group(error)
        return _read_with_causes(error)
    return UNKNOWN


def _read_with_causes(error: BaseException) -> Reading:
    reading = UNKNOWN
    for each in _chain(error):
        if (found := _read_one(each)) is not None:
            if _says_enough(found):
                return found
            reading = found
    is_like_trouble = any(map(_looks_like_trouble, _chain(error)))
    return Reading(Meaning.LIKE_TROUBLE) if is_like_trouble else reading


def _says_enough(reading: Reading) -> bool:
    """A reply that is no error, such as the 200 of a stream that then broke, leaves it open."""
    is_no_error = reading.reply is not None and reading.reply.status < 400
    return reading.meaning is not Meaning.UNKNOWN or not is_no_error


def _read_group(group: BaseExceptionGroup[Any]) -> Reading:
    """It means what all of its errors do, with the longest wait."""
    inside = map(read_error, group.exceptions)
    members = tuple(leaf for each in inside for leaf in each.members or [each])
    return Reading.of_group(members)


def _chain(error: Any, or_context: bool = False) -> Iterator[Any]:
    for _ in range(MOST_CAUSES):  # they may lead in a circle
        yield error
        cause = error.__cause__
        if (error := error.__context__ if cause is None and or_context else cause) is None:
            return


def _read_one(error: Any) -> Reading | None:
    """None if it says nothing."""
    meaning = _listed_meaning(error.__class__)
    may_have_status = _has_carriers(error.__class__) or not CARRIERS.isdisjoint(vars(error))
    if may_have_status and (status := _grpc_status(error)) is not None:
        return _read_grpc(status, error)
    reply = reply_in(error) if may_have_status else None
    reading = None if reply is None else read_reply(reply)
    if meaning is None or (reading is not None and _says_enough(reading)):
        return reading
    return Reading(_why_it_failed(error) if meaning is Meaning.TROUBLE else meaning)


@functools.lru_cache(256)
def _has_carriers(kind: Any) -> bool:
    """Most errors have none, and to ask for each in turn would double the cost of a failure."""
    names = {name for each in kind.__mro__ for name in vars(each)}
    return "__getattr__" in names or not CARRIERS.isdisjoint(names)


@functools.lru_cache(256)
def _listed_meaning(kind: Any) -> Meaning | None:
    names = (f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in kind.__mro__)
    return next((CLASSES[name] for name in names if name in CLASSES), None)


def _why_it_failed(error: BaseException) -> Meaning:
    """Clients report a bad certificate as any other failure to connect, so look at its causes."""
    for each in _chain(error, or_context=True):
        meaning = _listed_meaning(each.__class__)
        if meaning is not None and meaning is not Meaning.TROUBLE:
            return meaning
        if PROXY_WANTS_A_LOGIN.search(_text_of(each)):
            return Meaning.BAD_ITEM
    return Meaning.TROUBLE


def _text_of(error: BaseException) -> str:
    with suppress(Exception):
        return str(error)[:_LONGEST_TEXT]
    return ""


# gRPC


def _grpc_status(error: BaseException) -> str | None:
    """It is a member of an enum. grpcio gives it by a method, and other clients as an attribute."""
    for name in ("grpc_status_code", "code", "status"):
        with suppress(Exception):
            status = getattr(error, name, None)
            if name == "code" and callable(status) and hasattr(error, "details"):
                status = status()
            if isinstance(status, enum.Enum) and "DEADLINE_EXCEEDED" in type(status).__members__:
                return status.name
    return None


def _read_grpc(status: str, error: BaseException) -> Reading:
    """A message that is "larger than max" can never fit."""
    if status == "RESOURCE_EXHAUSTED" and "larger than max" not in _text_of(error):
        return Reading(Meaning.REFUSAL)
    if status in GRPC_TROUBLE:
        return Reading(Meaning.TROUBLE, is_reply=status not in _GRPC_SILENCE)
    return Reading(Meaning.BAD_ITEM, is_reply=True)


# What only looks like trouble


def _looks_like_trouble(error: Any) -> bool:
    state = attribute(error, "sqlstate") or attribute(error, "pgcode")
    if type(state) is str:
        return state.startswith(_SQL_TROUBLE)
    if _is_named_as_trouble(error.__class__) or _is_unreachable(error):
        return True
    held = () if isinstance(error, _MISTAKES) else islice(_errors_in(error), _MOST_HELD)
    return any(_listed_meaning(e.__class__) is Meaning.TROUBLE or _is_unreachable(e) for e in held)


@functools.lru_cache(256)
def _is_named_as_trouble(kind: Any) -> bool:
    names = [each.__name__ for each in kind.__mro__]
    return "OperationalError" in names or any(map(_WORDS.search, names))  # that one is PEP 249's


def _is_unreachable(error: BaseException) -> bool:
    """Python has no class of `ConnectionError` for these."""
    number = attribute(error, "errno") if isinstance(error, OSError) else None
    return isinstance(error, socket.gaierror) or (type(number) is int and number in _NO_ROUTE)


def _errors_in(error: BaseException) -> Iterator[Any]:
    """Its context, arguments and attributes that are errors, and theirs. This may never end."""
    pending: list[Any] = [error]
    for each in pending:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        links = each.__cause__, each.__context__
        for value in (*links, *each.args[:_MOST_HELD], *members, *vars(each).values()):
            if issubclass(type(value), BaseException):
                pending.append(value)
                yield value
