"""Responses that a job checks with `check_response`, or returns.

A job such as `client.get` returns a 429 as it would a page. If something would act on that reply
as an error, the attempt fails with a *stand-in*, which goes the way of any error. Should the job
end with it, the response is its value after all: see `Ticket.stand_in`.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any, TypeVar

import anyio

from .._base.errors import ResponseError
from .._base.raising import shortened
from .._base.replies.reading import Reply, read_reply
from .._base.replies.services import IDEMPOTENT, PUSHBACK, Meaning
from .._base.replies.shapes import attribute, reply_of, status_of
from .._pushback import pushback_of
from .job import JobRecord, running

R = TypeVar("R")

READ_BY_TRANSPORT = "runpool"  # the mark in a response's `extensions`
_LONGEST_READ = 1.0  # seconds for the body of an error that is streamed
_MOST_KINDS = 1000

# Classes that are known to be no client's response, so that looking at a result costs one look-up.
NOT_RESPONSES: set[type] = set()
_responses: set[type] = set()


def check_response(response: R) -> R:
    """Raise for an HTTP error status, and else return the response.

    ::

        page = check_response(await client.get(url)).text

    It takes any client's response, or an SDK's raw one. It raises the client's own error if the
    response has ``raise_for_status``, and else a `RunpoolError` that has the ``response``. Inside a
    job, it also tells an `Adaptive` of the quota that the headers advertise.
    """
    inner = _unwrapped(response)
    if (reply := reply_of(inner)) is None:
        raise TypeError(
            f"response must be an HTTP client's response, got {type(response).__name__}"
            + ": await the call first" * inspect.isawaitable(response)
        )
    if hasattr(inner, "raise_for_status"):
        inner.raise_for_status()
    elif isinstance(inner, Exception):  # urllib's `HTTPError` is a response too
        raise inner
    elif reply.status >= 400:
        raise _error_for(response, reply)
    if (found := running.get()) is not None:
        _tell_quotas(reply, *found)
    return response


def _unwrapped(response: Any) -> Any:
    """An SDK's raw response holds that of its HTTP client."""
    inner = attribute(response, "http_response")
    return response if inner is None else inner


def _error_for(response: Any, reply: Reply) -> ResponseError:
    error = ResponseError(f"the server answered {reply.status} {shortened(reply.body)}".strip())
    error.response = _unwrapped(response)
    return error


def _tell_quotas(reply: Reply, job: JobRecord, index: int | None) -> None:
    for each in filter(None, (job, job.outer)):
        if each.scheduler.listener is not None:
            each.hear(read_reply(reply), index)


# A response that is returned


def is_response(value: object) -> bool:
    """Whether it is a library's response, as a client gets one. A server's cannot be read."""
    kind = type(value)
    if kind in _responses:
        return True
    if kind not in NOT_RESPONSES:
        is_named_so = any("Response" in each.__name__ for each in kind.__mro__)
        members = {name for each in kind.__mro__ for name in vars(each)}
        is_clients = not members.isdisjoint({"raise_for_status", "read", "http_request"})
        known = _responses if is_named_so and is_clients and _is_librarys(kind) else NOT_RESPONSES
        if len(known) >= _MOST_KINDS:  # a program may make classes without end
            known.clear()
        known.add(kind)
    return kind in _responses


def _is_librarys(kind: type) -> bool:
    from .._checkpoint.job.ownership import Ownership  # slow to import

    bases = [each for each in kind.__mro__ if "Response" in each.__name__]
    return not all(map(Ownership().owns, bases))


def error_in(value: object) -> ResponseError | None:
    """If a result is a refusal or the server's trouble, an error that says so."""
    is_error = is_response(value) and (status_of(_unwrapped(value)) or 0) >= 400
    reply = reply_of(_unwrapped(value)) if is_error else None
    if reply is None or read_reply(reply).meaning not in PUSHBACK:
        return None
    return _error_for(value, reply)


def is_to_read(job: JobRecord) -> bool:
    """Whether the job has returned a response, and something would act on what that says."""
    if not is_response(job.value) or job.exchange is not None:
        return False
    retry, pushback = job.retry, pushback_of(job.scheduler)
    would_retry = retry is not None and retry.on is None
    if not would_retry and not (pushback is not None and pushback.understands_http(job)):
        return False
    inner = _unwrapped(job.value)
    if pushback is None and (status_of(inner) or 0) < 400:  # nobody wants its quotas
        return False
    extensions = attribute(inner, "extensions")
    return not (isinstance(extensions, dict) and READ_BY_TRANSPORT in extensions)


async def read_ahead(response: Any) -> None:
    """An async stream cannot be closed from the scheduler, so an error's is used up at once."""
    inner = _unwrapped(response)
    if attribute(inner, "is_closed") is False and hasattr(inner, "aread") and error_in(response):
        with suppress(Exception):  # such as for a blocking stream, which `close()` ends
            try:
                with anyio.move_on_after(_LONGEST_READ):
                    await inner.aread()
            finally:
                with anyio.CancelScope(shield=True):
                    await inner.aclose()


def read_returned(job: JobRecord) -> None:
    """Raise the stand-in for the job's response, if that is a refusal or the server's trouble."""
    if (reply := reply_of(inner := _unwrapped(job.value))) is None:
        return
    meaning = read_reply(reply).meaning
    if meaning not in PUSHBACK:
        _tell_quotas(reply, job, job.index)
        return
    job.stand_in = _error_for(job.value, reply)
    job.stand_in.may_repeat = meaning is Meaning.REFUSAL or _is_safe_to_repeat(inner)
    raise job.stand_in


def _is_safe_to_repeat(response: Any) -> bool:
    """After a redirect, the method that it shows need not be the one that the job sent."""
    method = attribute(response, "method") or attribute(attribute(response, "request"), "method")
    return str(method).upper() in IDEMPOTENT and not attribute(response, "history")
