"""A limiter's or a queue's figures as OpenTelemetry metrics. Needs the ``otel`` extra."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ._api.limiter import BaseLimiter
from ._api.queue import Queue
from ._base import checks
from ._base.errors import RetryAfter
from ._base.replies.errors import read_error
from ._values.events import Event
from .sync._limiter import BaseLimiter as BlockingLimiter

try:
    from opentelemetry import metrics
except ImportError:
    raise ImportError(
        "runpool.otel needs opentelemetry-api: install runpool's 'otel' extra, or "
        "'pip install opentelemetry-api'"
    ) from None

__all__ = ["instrument"]

# Seconds. The SDK's own suit milliseconds.
_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]


class _Watched(NamedTuple):
    source: Any
    name: str
    provider: metrics.MeterProvider | None


# The SDK keeps only the first callback that is given for an instrument, so that one must report
# every source.
_watched: dict[object, _Watched] = {}


def instrument(
    limit: BaseLimiter | BlockingLimiter[Any] | Queue,
    name: str = "default",
    meter_provider: metrics.MeterProvider | None = None,
) -> Callable[[], None]:
    """Report the figures of a limiter or a queue, until the result is called.

    Args:
        limit: Any limiter, or a `Queue`. The figures are those of this process.
        name: The value of the attribute ``runpool.name``. Those that share one are added up.
        meter_provider: By default the global one.
    """
    if not isinstance(limit, BaseLimiter | BlockingLimiter | Queue):
        raise TypeError(f"limit must be a limiter or a Queue, got {checks.show(limit)}")
    if not isinstance(name, str):
        raise TypeError(f'name must be some text, such as "upstream", got {checks.show(name)}')
    meter = metrics.get_meter("runpool", meter_provider=meter_provider)
    for metric, field, unit, about in [
        ("runpool.job.active", "active_count", "{job}", "Jobs that hold a slot."),
        ("runpool.job.pending", "pending_count", "{job}", "Jobs that wait or back off."),
        ("runpool.slot.limit", "concurrency", "{slot}", "The present cap, if there is one."),
    ]:
        observe = partial(_observe, meter_provider, field)
        meter.create_observable_up_down_counter(metric, [observe], unit, about)
    unsubscribe = limit.subscribe(_Recorder(meter, name).record)
    _watched[token := object()] = _Watched(limit, name, meter_provider)

    def undo() -> None:
        _watched.pop(token, None)
        unsubscribe()

    return undo


def _observe(
    provider: metrics.MeterProvider | None, field: str, _: object
) -> Iterator[metrics.Observation]:
    """The exporter calls this in a thread of its own, so it reads nothing but plain numbers."""
    totals: Counter[str] = Counter()
    default = metrics.get_meter_provider()
    for each in _watched.copy().values():
        if (each.provider or default) is (provider or default):
            totals[each.name] += getattr(each.source, field)
    for name, total in totals.items():
        if total < math.inf:
            yield metrics.Observation(total, {"runpool.name": name})


class _Recorder:
    """Keys are never attributes: there may be millions, and they may be secret."""

    def __init__(self, meter: metrics.Meter, name: str) -> None:
        self._name = name
        self._named: Mapping[str, str] = {"runpool.name": name}
        self._succeeded = {**self._named, "runpool.job.outcome": "succeeded"}
        self._cancelled = {**self._named, "runpool.job.outcome": "cancelled"}
        count = partial(meter.create_counter, unit="{job}")
        self._ended = count("runpool.job.ended", description="Jobs that are over, by outcome.")
        self._retries = count("runpool.job.retries", description="Attempts that another follows.")
        self._refusals = count("runpool.job.refusals", description="Jobs that were turned away.")
        time = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self._waits = time("runpool.job.wait.duration", description="How long attempts waited.")
        self._runs = time("runpool.job.run.duration", description="How long attempts ran.")

    def record(self, event: Event) -> None:
        kind, attempt = event.kind, self._named
        if kind == "started":
            if event.wait_time is not None:
                self._waits.record(event.wait_time, attempt)
        elif kind == "succeeded":
            self._ended.add(1, self._succeeded)
        elif kind == "failed":
            attempt, job = _of_failure(self._name, _error_type(event.error))
            self._ended.add(1, job)
        elif kind == "retrying":
            attempt, _ = _of_failure(self._name, _error_type(event.error))
            self._retries.add(1, attempt)
        elif kind == "cancelled":
            self._ended.add(1, self._cancelled)
        elif kind == "rejected":
            reason = getattr(event.error, "reason", "would_block")
            self._refusals.add(1, _of_refusal(self._name, reason))
        if event.run_time is not None:
            self._runs.record(event.run_time, attempt)


@lru_cache(256)
def _of_failure(name: str, error_type: str) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The attributes of an attempt that has failed, and of a job that has."""
    named, typed = {"runpool.name": name}, {"error.type": error_type}
    return named | typed, named | {"runpool.job.outcome": "failed"} | typed


@lru_cache(256)
def _of_refusal(name: str, reason: str) -> Mapping[str, str]:
    return {"runpool.name": name, "runpool.refusal.reason": reason}


def _error_type(error: BaseException | None) -> str:
    """The status of the reply that the error stands for, or else the full name of its class."""
    if error is None:
        return "_OTHER"
    if isinstance(error, BaseExceptionGroup):
        if len(types := set(map(_error_type, error.exceptions))) == 1:
            return types.pop()
    elif isinstance(error, RetryAfter):
        if error._status is not None:
            return str(error._status)
    elif (reply := read_error(error).reply) is not None and 300 <= reply.status <= 999:
        return str(reply.status)  # an error in mid-stream has a 200, which would tell nothing
    kind: type = type(error)
    return _class_name(kind)


@lru_cache(256)
def _class_name(kind: type) -> str:
    module = str(kind.__module__)
    if module.startswith("runpool."):  # by its public name, which stays the same
        module = module.partition("._")[0]
    return kind.__qualname__ if module == "builtins" else f"{module}.{kind.__qualname__}"
