"""Finds the HTTP reply in any client's error or response, by the attributes that clients share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from .headers import Headers
from .reading import LONGEST_BODY, Reply

T = TypeVar("T")

PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}

_STATUSES = ("status_code", "status", "http_status")
_RESPONSES = ("response", "http_response", "raw_response", "resp", "meta")
_BODIES = ("body", "json_body", "details", "data", "content", "text")
# An error that has none of these has no status.
CARRIERS = frozenset({*_STATUSES, *_RESPONSES, "code", "grpc_status_code", "body"})


def attribute(holder: object, name: str) -> Any:
    """None if it is missing, or is a property that raises."""
    try:
        return getattr(holder, name, None)
    except Exception:
        return None


def stored_in(holder: object) -> dict[str, Any]:
    """What it holds already, by name and without leading underscores. No property is run."""
    with suppress(Exception):
        return {k.rpartition("__")[2].lstrip("_"): v for k, v in vars(holder).items()}
    return {}


def reply_of(response: Any) -> Reply | None:
    """None unless it has a status and headers."""
    if isinstance(response, Mapping):
        return _reply_of_botocore(response)
    status, headers = status_of(response), _headers_of(response)
    if status is None or headers is None:
        return None
    return Reply(status, headers, _body_of(response) if status >= 400 else "", _origin_of(response))


def reply_in(error: BaseException) -> Reply | None:
    """None if it shows none. An error that has ended a stream has a body, and the status 200."""
    responses = (attribute(error, name) for name in _RESPONSES)
    holders = [error, *(each for each in responses if each is not None)]
    for each in holders[1:]:
        if isinstance(each, Mapping) and (reply := _reply_of_botocore(each)) is not None:
            return reply
    headers = _first(map(_headers_of, holders))
    status = _first(map(status_of, holders))
    # Alone, a `code` may be anything: SMTP has a 450, and so has MongoDB.
    if status is None and (headers is not None or "response" in stored_in(error)):
        status = _as_status(attribute(error, "code"))
    if status is None:
        event = _as_text(stored_in(error).get("body"))
        return Reply(200, Headers({}), event, "") if event else None
    # An SDK may have kept only a part of the body, and a streamed response has none at hand.
    body = " ".join(filter(None, map(_body_of, holders if status >= 400 else [error])))
    origin = next(filter(None, map(_origin_of, holders)), "")
    return Reply(status, headers or Headers({}), body, origin)


def _first(values: Iterator[T | None]) -> T | None:
    return next((each for each in values if each is not None), None)


def status_of(holder: object) -> int | None:
    for name in _STATUSES:
        if (status := _as_status(attribute(holder, name))) is not None:
            return status
    return None


def _as_status(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch("[0-9]{3}", value):
        value = int(value)
    return int(value) if isinstance(value, int) and 100 <= value <= 999 else None


def _headers_of(holder: Any) -> Headers | None:
    """httplib2's response is a dict of its headers."""
    with suppress(Exception):
        return Headers(holder if isinstance(holder, dict) else holder.headers)
    return None


def _body_of(holder: object) -> str:
    """Only what is at hand, since to ask a response for its body may read from the network."""
    stored = stored_in(holder)
    return next(filter(None, (_as_text(stored.get(name)) for name in _BODIES)), "")


def _as_text(body: object) -> str:
    import json

    with suppress(Exception):
        if isinstance(body, str | bytes):
            start = body[:LONGEST_BODY]
            return start if isinstance(start, str) else str(start, "utf-8", "replace")
        if isinstance(body, dict | list):
            return _start_of(json.JSONEncoder(default=lambda _: None).iterencode(body))
    return ""


def _start_of(pieces: Iterator[str]) -> str:
    text = ""
    for piece in pieces:
        if len(text := text + piece) >= LONGEST_BODY:
            break
    return text


def _origin_of(response: Any) -> str:
    from urllib.parse import urlsplit

    with suppress(Exception):  # it has no request, or no valid port
        url = urlsplit(str(getattr(response, "request_info", response).url))
        return f"{url.hostname}:{url.port or PORTS[url.scheme]}"
    return ""


def _reply_of_botocore(response: Mapping[str, Any]) -> Reply | None:
    """It gives a dict. For an error in mid-stream, that has only the `Error`."""
    with suppress(Exception):
        about, error = response.get("ResponseMetadata", {}), _as_text(response.get("Error"))
        if about or error:
            status = _as_status(about.get("HTTPStatusCode")) or 200
            return Reply(status, Headers(about.get("HTTPHeaders", {})), error, "")
    return None
