"""Sorting caught exceptions, and raising them again as the user should see them.

An exception's class is the user's, and may be frozen, falsy or unprintable. So nothing here
assigns to one in the ordinary way, or compares it other than by identity.

One exception object may also be raised in call after call: a cached failure, or that of a job
that many others await. Python then puts each new traceback in front of the old one, and keeps
the notes. To stop both from growing, a repeated stretch of traceback is cut out, and one of our
notes is stale once the part of the traceback that it was written about has gone.
"""

from __future__ import annotations

import dis
import re
import textwrap
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from .credentials import known_credentials, without_credentials
from .errors import JobCancelled, Rejected

_FULL_NOTES = 3  # past this many, an error like one already shown gets no traceback
_LONGEST_NOTE = 20_000  # characters. A note quotes another error's notes, so they could multiply.
_LONGEST_LINE = 300
_ADVICE = re.compile(r"\s*For more information check: \S+")  # httpx links each status to MDN
_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])


class _Note(str):
    about: TracebackType | None  # where the user's part of the traceback began at the time

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # a traceback cannot be pickled


def leaves(error: BaseException) -> list[BaseException]:
    """The errors in a group and in the groups inside it. Any other error stands for itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def answers_cancellation(error: BaseException, cancelled: type[BaseException]) -> bool:
    """Whether `error` was raised together with a cancellation, or while one was being handled."""
    link: BaseException | None = error
    while link is not None and without_cancellation(link, cancelled) is link:
        link = link.__context__
    return link is not None


def note(error: BaseException, text: str) -> None:
    """`add_note`, for frozen exceptions too. Many jobs may share an error, so it is said once."""
    _append_notes(error, [text])
    if isinstance(notes := vars(error).get("__notes__"), list) and notes[-1] in notes[:-1]:
        notes.pop()


def _append_notes(error: BaseException, texts: list[str]) -> None:
    _cut_repeats(error)
    _drop_stale_notes(error)
    added = [_Note(f"runpool: {text}") for text in texts]
    about = _users_part(error.__traceback__)
    for each in added:
        each.about = about
    notes = vars(error).get("__notes__", [])
    if isinstance(notes, list | tuple):  # anything else is the class's own affair
        vars(error)["__notes__"] = [*notes, *added]


def chain(fault: BaseException, error: BaseException) -> BaseException:
    """Show that `fault` arose in dealing with `error`."""
    if fault.__context__ is None and fault is not error:
        object.__setattr__(fault, "__context__", error)
    return fault


def stray(error: BaseException) -> JobCancelled:
    failure = JobCancelled("it awaited a future or task that something else cancelled")
    failure.__cause__ = error
    return failure


def without_cancellation(
    error: BaseException, cancelled: type[BaseException]
) -> BaseException | None:
    """What is left of `error` once cancellation is taken out. An exit request comes out bare."""
    if not isinstance(error, BaseExceptionGroup):
        return None if isinstance(error, cancelled) else error
    inside = leaves(error)
    for leaf in inside:
        if isinstance(leaf, KeyboardInterrupt | SystemExit):
            return leaf
    # Splitting makes copies and assigns to them, which not every subclass allows.
    mixed = any(isinstance(leaf, cancelled) for leaf in inside)
    return error.split(cancelled)[1] if mixed else error


def is_only_cancellation(error: BaseException, cancelled: type[BaseException]) -> bool:
    """Whether it is one, or a group of nothing else, as a trio nursery raises."""
    return without_cancellation(error, cancelled) is None


def own_frames_dropped(error: BaseException) -> BaseException:
    """Start the traceback at the user's code, which also frees the worker's frames.

    The frames and notes of earlier raisings of the same object go too.
    """
    BaseException.with_traceback(error, first := _users_part(error.__traceback__))
    if first is not None and first.tb_next is not None:
        _cut_repeats(error)
    _drop_stale_notes(error)
    return error


def _is_ours(entry: TracebackType) -> bool:
    return str(entry.tb_frame.f_globals.get("__name__")).startswith("runpool.")


def _is_at_raise(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_code.startswith(_RAISE, entry.tb_lasti)


def _users_part(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and _is_ours(entry):
        entry = entry.tb_next
    return entry


def _cut_repeats(error: BaseException) -> None:
    entries = _entries(error)
    # The latest raising reaches down to the first `raise` statement. If that one is ours, the
    # error is only on its way out of nested calls, which may well look alike.
    last = next((n for n, entry in enumerate(entries) if _is_at_raise(entry)), -1)
    if 0 <= last < len(entries) - 1 and not _is_ours(entries[last]):
        places = [(entry.tb_frame.f_code, entry.tb_lineno) for entry in entries]
        for start in range(len(places) - last - 1, last, -1):
            if places[start : start + last + 1] == places[: last + 1]:
                entries[last].tb_next = entries[start + last].tb_next
                break


def _drop_stale_notes(error: BaseException) -> None:
    if isinstance(notes := vars(error).get("__notes__"), list):
        current = {None, *_entries(error)}
        notes[:] = [each for each in notes if type(each) is not _Note or each.about in current]


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], _users_part(error.__traceback__)
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def reraise(error: BaseException | None) -> None:
    """Raise a stored error, if there is one, with the context that it had."""
    if error is None:
        return
    context = error.__context__
    try:
        raise error
    finally:
        object.__setattr__(error, "__context__", context)  # it may be frozen
        del error, context


def reraise_afresh(error: BaseException) -> NoReturn:
    """`reraise`, without the frames that earlier calls of this have added to its traceback."""
    start = entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_code is reraise_afresh.__code__:
            start = entry.tb_next
        entry = entry.tb_next
    context = error.__context__
    try:
        raise BaseException.with_traceback(error, start)
    finally:
        object.__setattr__(error, "__context__", context)
        del error, context, start


def add_notes(error: BaseException, others: list[BaseException]) -> None:
    """Tell of `others` in the notes of `error`: of each object once, and never of itself."""
    distinct = {id(other): other for other in others if other is not error}
    if not distinct:
        return
    shown, texts = set(), []
    for count, other in enumerate(distinct.values()):
        frames = traceback.walk_tb(other.__traceback__)
        sort = type(other), *((frame.f_code, line) for frame, line in frames)
        text = _describe(other, in_full=count < _FULL_NOTES or sort not in shown)
        shown.add(sort)
        texts.append(f"another error was raised while stopping:\n{textwrap.indent(text, '    ')}")
    _append_notes(error, texts)  # only now, since `error` may be the cause of the others


def is_rejection(error: BaseException) -> bool:
    """An SDK may have wrapped it."""
    return isinstance(error, Rejected) or isinstance(error.__cause__, Rejected)


def in_one_line(error: BaseException | None) -> str:
    """For a log or another error's text."""
    text = message_of(error)
    return type(error).__name__ + f" ({text})" * bool(text)


def message_of(error: BaseException | None) -> str:
    """A server's words may be long, or repeat a credential."""
    with suppress(Exception):
        return shortened(_ADVICE.sub("", str(error)), credentials_near(error))
    return ""


def credentials_near(error: BaseException | None) -> list[str]:
    """Those that an error may repeat, the longest first: any that the code it came through had."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))]
    modules = {id(frame.f_globals): frame.f_globals for frame in frames}
    found = known_credentials(*modules.values(), *(frame.f_locals for frame in frames))
    return sorted(found, key=len, reverse=True)


def shortened(text: str, secrets: Iterable[str] = ()) -> str:
    printable = (each if each.isprintable() else " " for each in text[: 4 * _LONGEST_LINE])
    text = without_credentials(" ".join("".join(printable).split()), secrets)
    return text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "..."


def _describe(error: BaseException, in_full: bool) -> str:
    text = f"{type(error).__name__}, which cannot be printed"
    with suppress(Exception):
        show = traceback.format_exception if in_full else traceback.format_exception_only
        text = "".join(show(error)).rstrip()
    half = _LONGEST_NOTE // 2
    return text if len(text) <= _LONGEST_NOTE else f"{text[:half]}\n[...]\n{text[-half:]}"
