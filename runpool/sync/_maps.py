"""The blocking maps and streams, with every option spelt out for editors and `help()`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack, overload

import runpool

from .._api import limiter as api
from .._api.maps import make_buffer
from .._base.checks import Seconds, StrPath
from .._run.maps.inputs import Items
from .._run.maps.progress import Progress
from .._run.maps.results import ResultList, Results
from .._values.events import Settled
from .._values.options import NO_KEY
from .._values.outcomes import Outcomes
from .._values.pushback import Adaptive
from .._values.retry import Retry
from .._values.stop import Stop
from ._limiter import BaseLimiter
from ._map_run import BlockingMapRun, StreamBlock

AnyLimiter: TypeAlias = BaseLimiter[Any] | api.Limiter

T = TypeVar("T")
R = TypeVar("R")
Kept = TypeVar("Kept", bound=Results)


class _Options(TypedDict, Generic[T, R], total=False):
    concurrency: float | Adaptive | None
    limiter: AnyLimiter | None
    stop: Stop | None
    on_settled: Callable[[Settled[T, R]], object] | None
    progress: Progress
    checkpoint: StrPath | runpool.Checkpoint | None
    timeout: Seconds | None
    retry: Retry | None
    priority: float | Callable[[T], float]
    key: Callable[[T], Hashable] | Hashable
    weight: int | Callable[[T], int]
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None


class _StreamOptions(_Options[T, R], total=False):
    ordered: bool
    buffer: float | None


class _SettledOptions(_Options[T, R], total=False):
    max_failures: int | None


class _SettledStreamOptions(_StreamOptions[T, R], total=False):
    max_failures: int | None


@overload
def map_concurrent(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_Options[T, R]]
) -> list[R]: ...
@overload
def map_concurrent(
    fn: Callable[[T], R], items: Items[T], **options: Unpack[_Options[T, R]]
) -> list[R]: ...
def map_concurrent(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    concurrency: float | Adaptive | None = None,
    limiter: AnyLimiter | None = None,
    stop: Stop | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: Progress = False,
    checkpoint: StrPath | runpool.Checkpoint | None = None,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = NO_KEY,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> list[R]:
    """The blocking form of `runpool.map_concurrent`, which describes the options.

    ``fn`` may be async or plain; a plain one runs in threads, which ``timeout`` cannot stop. A
    plain input is read, and ``on_settled`` is called, in the calling thread. Ctrl-C cancels the
    batch, waits for its jobs and is then raised.
    """
    results, count = _run(locals(), ResultList(), fail_fast=True)
    return results.values(count)


@overload
def map_settled(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_SettledOptions[T, R]]
) -> Outcomes[R]: ...
@overload
def map_settled(
    fn: Callable[[T], R], items: Items[T], **options: Unpack[_SettledOptions[T, R]]
) -> Outcomes[R]: ...
def map_settled(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    max_failures: int | None = None,
    concurrency: float | Adaptive | None = None,
    limiter: AnyLimiter | None = None,
    stop: Stop | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: Progress = False,
    checkpoint: StrPath | runpool.Checkpoint | None = None,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = NO_KEY,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> Outcomes[R]:
    """The blocking form of `runpool.map_settled`."""
    results, count = _run(locals(), ResultList(), fail_fast=False)
    return results.outcomes(count)


@overload
def for_each(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_Options[T, R]]
) -> None: ...
@overload
def for_each(fn: Callable[[T], R], items: Items[T], **options: Unpack[_Options[T, R]]) -> None: ...
def for_each(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    concurrency: float | Adaptive | None = None,
    limiter: AnyLimiter | None = None,
    stop: Stop | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: Progress = False,
    checkpoint: StrPath | runpool.Checkpoint | None = None,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = NO_KEY,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> None:
    """The blocking form of `runpool.for_each`."""
    _run(locals(), Results(), fail_fast=True)


@overload
def stream_concurrent(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_StreamOptions[T, R]]
) -> StreamBlock[R]: ...
@overload
def stream_concurrent(
    fn: Callable[[T], R], items: Items[T], **options: Unpack[_StreamOptions[T, R]]
) -> StreamBlock[R]: ...
def stream_concurrent(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    ordered: bool = True,
    buffer: float | None = None,
    concurrency: float | Adaptive | None = None,
    limiter: AnyLimiter | None = None,
    stop: Stop | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: Progress = False,
    checkpoint: StrPath | runpool.Checkpoint | None = None,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = NO_KEY,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> StreamBlock[R]:
    """The blocking form of `runpool.stream_concurrent`.

    ::

        with sync.stream_concurrent(fetch, urls) as pages:
            for page in pages:
                ...

    Leaving the block cancels the rest. A plain input is read only while the next result is asked
    for.
    """
    return _stream(locals(), fail_fast=True)


@overload
def stream_settled(
    fn: Callable[[T], Awaitable[R]], items: Items[T], **options: Unpack[_SettledStreamOptions[T, R]]
) -> StreamBlock[Settled[T, R]]: ...
@overload
def stream_settled(
    fn: Callable[[T], R], items: Items[T], **options: Unpack[_SettledStreamOptions[T, R]]
) -> StreamBlock[Settled[T, R]]: ...
def stream_settled(
    fn: Callable[[T], Any],
    items: Items[T],
    *,
    max_failures: int | None = None,
    ordered: bool = True,
    buffer: float | None = None,
    concurrency: float | Adaptive | None = None,
    limiter: AnyLimiter | None = None,
    stop: Stop | None = None,
    on_settled: Callable[[Settled[T, R]], object] | None = None,
    progress: Progress = False,
    checkpoint: StrPath | runpool.Checkpoint | None = None,
    timeout: Seconds | None = None,
    retry: Retry | None = None,
    priority: float | Callable[[T], float] = 0,
    key: Callable[[T], Hashable] | Hashable = NO_KEY,
    weight: int | Callable[[T], int] = 1,
    cost: Mapping[str, float] | Callable[[T], Mapping[str, float]] | None = None,
) -> StreamBlock[Settled[T, R]]:
    """The blocking form of `runpool.stream_settled`."""
    return _stream(locals(), fail_fast=False)


def _run(given: dict[str, Any], results: Kept, *, fail_fast: bool) -> tuple[Kept, int]:
    blocking = BlockingMapRun(given, results, fail_fast=fail_fast)
    blocking.run()
    return results, blocking.map_run.count


def _stream(given: dict[str, Any], *, fail_fast: bool) -> StreamBlock[Any]:
    buffer = make_buffer(given, fail_fast=fail_fast)
    return StreamBlock(BlockingMapRun(given, buffer, fail_fast=fail_fast), buffer)
