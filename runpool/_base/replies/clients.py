"""Finds the reply in a client's error or response, by the names of its classes and attributes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from .headers import Headers
from .reading import LONGEST_BODY, UNKNOWN, Reading, Reply, read_reply
from .services import ERRORS, PROXY_WANTS_A_LOGIN, Carries, Meaning

MOST_CAUSES = 12  # an SDK, httpx, httpcore and anyio each wrap an error once or twice
PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def read_error(error: Any) -> Reading:
    """A group means what all of its errors do, with the longest wait."""
    if isinstance(error, BaseExceptionGroup):
        inside = map(read_error, error.exceptions)
        members = tuple(leaf for each in inside for leaf in each.members or [each])
        is_mixed = len({each.meaning for each in members}) > 1
        whole = UNKNOWN if is_mixed else max(members, key=lambda each: each.wait or 0)
        return whole._replace(members=members)
    if (kind := _kind_of(error.__class__)) is None:
        return UNKNOWN
    if isinstance(kind, Meaning):
        return Reading(kind)
    with suppress(Exception):  # a test's double, or an error that was pickled, may lack any part
        if kind is Carries.NOTHING:
            return Reading(_why_it_failed(error))
        return read_reply(_reply_in(error, kind))
    return UNKNOWN


@functools.lru_cache(256)
def _kind_of(error: Any) -> Carries | Meaning | None:
    names = (f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in error.__mro__)
    return next((ERRORS[name] for name in names if name in ERRORS), None)


def _why_it_failed(error: Any) -> Meaning:
    """Clients report a bad certificate as any other failure to connect, so look at its causes."""
    for _ in range(MOST_CAUSES):
        if isinstance(kind := _kind_of(error.__class__), Meaning):
            return kind
        if PROXY_WANTS_A_LOGIN.search(str(error)):
            return Meaning.BAD_ITEM
        if (error := error.__cause__ or error.__context__) is None:
            break
    return Meaning.TROUBLE


def _reply_in(error: Any, kind: Carries) -> Reply:
    if kind is Carries.EVENT:
        return Reply(200, Headers({}), repr(error.body), "")
    reply = reply_of(error if kind is Carries.ITSELF else error.response)
    if (parsed := getattr(error, "body", None)) is not None:  # an SDK's, also in mid-stream
        return reply._replace(body=repr(parsed))
    return reply._replace(body=reply.body or _body_at_hand(getattr(error, "response", None)))


def reply_of(response: Any) -> Reply:
    """Without its body, but for botocore's. This raises if `response` is not one."""
    if isinstance(response, Mapping):
        about = response["ResponseMetadata"]
        headers = Headers(about.get("HTTPHeaders", {}))
        return Reply(about["HTTPStatusCode"], headers, repr(response.get("Error", "")), "")
    status = getattr(response, "status_code", None) or response.status
    origin = ""
    with suppress(Exception):  # it has no request, or no valid port
        url = urlsplit(str(getattr(response, "request_info", response).url))
        origin = f"{url.hostname}:{url.port or PORTS[url.scheme]}"
    return Reply(int(status), Headers(response.headers or {}), "", origin)


def _body_at_hand(response: Any) -> str:
    """Nothing is read from the network. httpx raises for that, and requests must be asked first."""
    with suppress(Exception):
        if getattr(getattr(response, "raw", None), "closed", True):
            return str(response.content[:LONGEST_BODY], "utf-8", "replace")
    return ""
