"""Sorting caught exceptions, and raising them again as the user should see them."""

from __future__ import annotations

import textwrap
import traceback

from ._errors import JobCancelled

_FULL_NOTES = 3  # past this many, an error like one already shown gets no traceback


def answers_cancellation(error: BaseException, cancelled: type[BaseException]) -> bool:
    """Whether `error` was raised together with a cancellation, or while one was being handled."""
    link: BaseException | None = error
    while link is not None and without_cancellation(link, cancelled) is link:
        link = link.__context__
    return link is not None


def note(error: BaseException, text: str) -> None:
    """`add_note`, for frozen exceptions too."""
    vars(error).setdefault("__notes__", []).append(f"runpool: {text}")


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
    exits, _ = error.split((KeyboardInterrupt, SystemExit))
    if exits is not None:
        leaf: BaseException = exits
        while isinstance(leaf, BaseExceptionGroup):
            leaf = leaf.exceptions[0]
        return leaf
    found, rest = error.split(cancelled)
    return error if found is None else rest


def own_frames_dropped(error: BaseException) -> BaseException:
    """Start the traceback at the user's code, which also frees the worker's frames."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return error.with_traceback(frames)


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


def add_notes(error: BaseException, others: list[BaseException]) -> None:
    """Tell of `others` in the notes of `error`."""
    shown = set()
    for count, other in enumerate(others):
        frames = traceback.walk_tb(other.__traceback__)
        sort = type(other), *((frame.f_code, line) for frame, line in frames)
        if count < _FULL_NOTES or sort not in shown:
            lines = traceback.format_exception(other)
        else:
            lines = traceback.format_exception_only(other)
        shown.add(sort)
        text = textwrap.indent("".join(lines).rstrip(), "    ")
        note(error, f"another error was raised while stopping:\n{text}")
