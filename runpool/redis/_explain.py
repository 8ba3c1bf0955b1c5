"""Errors in words, and without the password.

A server may echo a password cut short or escaped in any way, so searching its reply for the
password is not enough. Instead, the reply to the greeting, which is the only command that carries
one, is never quoted: it is recognised and put in our own words. Nor is an error from the user's
code, which may hold a password that we were never given. Later replies are quoted, unless they
hold a piece of a password that was sent.

A plain built-in `ConnectionError` is one that runpool raised, and its message is already fit to
show. Each is raised outside any `except` block, or it would carry the original as its context.
"""

from __future__ import annotations

import logging
import os
import re
import socket
import ssl
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote

from coredis import exceptions as redis

TOO_OLD = "runpool needs Redis 7 or later, or Valkey"
REPLICA = "is a read-only replica, and a limiter needs the primary"
_WITHHELD = "its reply is not shown, since it may repeat the password"
_PIECE = 6  # this many characters in a row give away part of a password

# The first that fits is used.
_KINDS: list[tuple[type[Exception], str]] = [
    (redis.AuthenticationFailureError, "the user name or password was refused"),
    (redis.AuthenticationRequiredError, "the server needs a password"),
    (redis.AuthorizationError, "the ACL user lacks a right"),
    (redis.ReadOnlyError, f"the server {REPLICA}"),
    (redis.BusyLoadingError, "the server is still loading its data"),
    (redis.ClusterDownError, "the Cluster is down"),
    (redis.TryAgainError, "the limiter's keys are moving to another Cluster node"),
    (redis.InvalidResponse, "what answered is not Redis"),
]
# Replies that coredis has no class for, by a phrase in them.
_PHRASES = {
    "can't run this command": "the ACL user lacks a right",
    "can't access at least one": "the ACL user lacks a right",
    "can't publish": "the ACL user lacks a right",
    "ACL failure": "the ACL user lacks a right",
    "unsupported protocol version": f"the server does not speak RESP3: {TOO_OLD}",
    "DB index is out of range": "the server has no database of that number",
    "SELECT is not allowed": "a Cluster has only database 0",
    "max number of clients": "the server has too many clients",
    "protected mode": "the server is in protected mode, and takes only local connections",
    "OOM command": "the server is out of memory",
    "Connection lost": "the connection was lost",
    "Connection not usable": "the connection was lost",
}
# What an option adds to the greeting, by the command's last word: the option, and the command.
_OPTIONS = {
    "select": ("db", "select"),
    "setname": ("client_name", "client|setname"),
    "no-evict": ("noevict", "client|no-evict"),
    "no-touch": ("notouch", "client|no-touch"),
}
_REFUSED_WORD = re.compile(
    r"(?:run the|unknown (?:sub)?command) '(?:client\||client', with args beginning with: ')?"
    r"([\w-]+)'"
)


def _causes(error: BaseException | None) -> list[BaseException]:
    """From the outermost to the root, without the groups that tasks wrap them in."""
    found: list[BaseException] = []
    while error is not None and error not in found:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            found.append(error)
            error = error.__cause__
    return found


def _recognise(error: BaseException) -> str | None:
    """Words for `error` that take nothing from the server's reply."""
    if isinstance(error, redis.RedisError):
        kinds = [words for kind, words in _KINDS if isinstance(error, kind)]
        phrases = [words for phrase, words in _PHRASES.items() if phrase in str(error)]
        return next(iter(kinds + phrases), None)
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error}"
    if isinstance(error, socket.gaierror):
        return f"its address could not be looked up: {error.strerror}"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return None


def failed_greeting(error: BaseException, *, with_password: bool) -> str:
    """Why a connection could not be opened."""
    causes = _causes(error)
    for cause in causes:
        if type(cause) is ConnectionError:
            return str(cause)
    return _failed_greeting(causes, with_password)


def _failed_greeting(causes: list[BaseException], with_password: bool) -> str:
    for cause in reversed(causes):
        if words := _refused_option(cause):
            return words
        if isinstance(cause, redis.UnknownCommandError):
            return f"the server does not know HELLO, or another command of the greeting: {TOO_OLD}"
        if words := _recognise(cause):
            return words
    root = causes[-1]
    return f"it refused to connect: {_WITHHELD if with_password else str(root) or repr(root)}"


def _refused_option(error: BaseException) -> str | None:
    """The reply only chooses among our own words, so none of it is shown."""
    found = _REFUSED_WORD.search(str(error).lower())
    if found is None or found[1] not in _OPTIONS:
        return None
    option, command = _OPTIONS[found[1]]
    if isinstance(error, redis.AuthorizationError):
        return f"the ACL user lacks a right (+{command}, which {option} needs)"
    since = " (it came with Redis 7.2)" if option == "notouch" else ""
    return f"the server lacks {command.replace('|', ' ').upper()}, which {option} needs{since}"


def failed_user_code(what: str, error: BaseException) -> str:
    causes = _causes(error)
    if isinstance(causes[0], redis.RedisError):  # it made a connection of its own
        return f"{what} could not connect: {_failed_greeting(causes, with_password=True)}"
    # The first frame is ours, which called it.
    frames = traceback.extract_tb(error.__traceback__)[1:]
    theirs = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
    return (
        f"{what} raised {type(causes[0]).__name__}{where} "
        "(the message is not shown, since it may hold a password)"
    )


class Explainer:
    """Describes what goes wrong after the greeting."""

    def __init__(self) -> None:
        self._passwords: deque[str] = deque(maxlen=64)  # a provider may give a new one each time

    def hide(self, password: str | bytes) -> None:
        text = password.decode(errors="replace") if isinstance(password, bytes) else str(password)
        if text and text not in self._passwords:
            self._passwords.append(text)

    def describe(self, error: BaseException) -> str:
        error = _causes(error)[0]
        if type(error) is ConnectionError:
            return str(error)
        text, words = str(error), _recognise(error)
        if isinstance(error, redis.MovedError):
            words, text = "another Cluster node has the limiter's keys", text.split()[-1]
        elif isinstance(error, redis.AskError):
            words, text = "the limiter's keys are moving to another Cluster node", text.split()[-1]
        elif isinstance(error, redis.UnknownCommandError):
            words = f"the server lacks a command, and {TOO_OLD}"
        elif words and not isinstance(error, redis.ResponseError):
            return words
        if any(piece in text for piece in self._pieces()):
            text = _WITHHELD
        if words is None and isinstance(error, redis.ResponseError):
            words = "the server refused a command"
        return f"{words or type(error).__name__} ({text})" if text else words or repr(error)

    def _pieces(self) -> Iterator[str]:
        for password in self._passwords:
            data = password.encode(errors="replace")
            for form in {password, repr(data)[2:-1], ascii(password)[1:-1], quote(data, safe="")}:
                for start in range(max(len(form) - _PIECE, 0) + 1):
                    yield form[start : start + _PIECE]


_ours: ContextVar[bool] = ContextVar("runpool's own connection", default=False)
logging.getLogger("coredis").addFilter(lambda record: not _ours.get())


@contextmanager
def unlogged() -> Iterator[None]:
    """Drop what coredis logs here, and in tasks started here. Its other users are not affected.

    It logs a traceback, with the server's reply, for each greeting that fails or is cancelled.
    """
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)
