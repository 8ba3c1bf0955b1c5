"""Argument checks. Each error names the argument, what it got and the remedy."""

from __future__ import annotations

import inspect
import math
import os
import reprlib
from collections.abc import Callable, Hashable, Mapping
from datetime import timedelta
from functools import partial
from types import CoroutineType, FunctionType, MethodType
from typing import Any, NoReturn, TypeAlias

Seconds: TypeAlias = float | timedelta
StrPath: TypeAlias = str | os.PathLike[str]

_OWN_OPTIONS = {"Rate": "a Limiter's rate=", "Bucket": "a Limiter's rate=", "Limiter": "limiter="}

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_brief = reprlib.Repr()
_brief.maxother = 80
show = _brief.repr


def number(name: str, value: Any, wanted: str, fits: Callable[[float], bool]) -> float:
    """Return `value` as a plain int or float, if it is a number that `fits`."""
    plain: float = value
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be {wanted}, got {type(value).__name__} {show(value)}")
        plain = float(value)
    if not fits(plain):
        raise ValueError(f"{name} must be {wanted}, got {show(value)}")
    return plain


def _is_count(value: float) -> bool:
    return value >= 1 and value % 1 == 0


def count(name: str, value: Any) -> int:
    return int(number(name, value, "a whole number from 1", _is_count))


def cap(name: str, value: Any) -> float:
    if type(value) is int and value >= 1:
        return value
    wanted = "a whole number from 1, or math.inf for no limit"
    if option := _OWN_OPTIONS.get(type(value).__name__):
        wanted += f" (a {type(value).__name__} goes in {option})"
    checked = number(name, value, wanted, lambda n: n == math.inf or _is_count(n))
    return checked if checked == math.inf else int(checked)


def amount(name: str, value: Any, *, zero: bool = False) -> float:
    wanted = "a finite number " + ("from 0" if zero else "above 0")
    return number(name, value, wanted, lambda n: 0 < n < math.inf or (zero and n == 0))


def seconds(name: str, value: Any, *, zero: bool = False, endless: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    wanted = f"a {'' if endless else 'finite '}number of seconds {'from' if zero else 'above'} 0"
    return number(
        name, value, wanted, lambda n: (n >= 0 if zero else n > 0) and (endless or n < math.inf)
    )


def timeout(value: Any) -> float | None:
    return None if value is None else seconds("timeout", value, endless=True)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {show(value)}")
    return value


def choice(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {show(value)}")
    return str(value)


def priority(value: Any) -> float:
    return number("priority", value, "a number (higher starts first)", lambda n: not math.isnan(n))


def weight(value: Any) -> int:
    return count("weight", value)


def key(value: Any, name: str = "key") -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} must be hashable, such as a string or a tuple, got {type(value).__name__}"
        ) from None
    return value  # type: ignore[no-any-return]


def cost(value: Any) -> dict[str, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f'cost must map units to amounts, as in {{"tokens": 9}}, got {show(value)}')
    return {unit: amount(f"cost[{unit!r}]", n, zero=True) for unit, n in value.items()} or None


def is_table(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


def not_table(items: object) -> None:
    if is_table(items):
        raise TypeError(
            f"items is a {type(items).__name__}, and iterating over one gives its columns: pass "
            "its rows, such as items.itertuples() in pandas or items.iter_rows() in Polars"
        )


def not_generator(name: str, fn: Any) -> None:
    """Refuse a callable that yields: calling it would run none of its code."""
    while type(fn) is not FunctionType:
        if isinstance(fn, MethodType):
            fn = fn.__func__
        elif isinstance(fn, partial):
            fn = fn.func
        elif type(fn := type(fn).__call__) is not FunctionType:
            return
    flags = fn.__code__.co_flags
    if flags & _YIELDS and not flags & inspect.CO_ITERABLE_COROUTINE:  # see types.coroutine
        raise TypeError(
            f"{name} must return its result, but {fn.__qualname__} is a generator function, so "
            "calling it runs none of its code: collect what it yields in a list, and return that"
        )


def function(fn: object) -> None:
    if type(fn) is FunctionType and not fn.__code__.co_flags & _YIELDS:
        return  # the usual case, kept quick since `run` and `add` come here for every job
    if callable(fn):
        not_generator("fn", fn)
        return
    if inspect.iscoroutine(fn):
        fn.close()  # else a "never awaited" warning would follow this error
        raise TypeError(
            f"fn must be a function, got a coroutine object: pass {fn.__name__} itself, not "
            f"{fn.__name__}(...), and let runpool call it"
        )
    raise TypeError(f"fn must be an async function, got {type(fn).__name__}")


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def name_of(fn: object) -> str:
    """A function's name, for a message. The arguments of a `partial` may be secret."""
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__name__))


def refusal(message: str) -> Callable[..., NoReturn]:
    """A method for the wrong kind of `with`, which says what to write instead."""

    def refuse(*_: object) -> NoReturn:
        raise TypeError(message)

    return refuse


def set_setting(self: object, name: str, value: object) -> None:
    """A `__setattr__`, so that a misspelt setting does not pass for a change of limits."""
    kind = type(self)
    if (
        not name.startswith("_")
        and not hasattr(kind, name)
        and kind.__module__.partition(".")[0] == "runpool"
    ):
        settings = [each for each in dir(kind) if getattr(getattr(kind, each, None), "fset", None)]
        raise AttributeError(
            f"a {kind.__name__} has no setting {name!r}: "
            + (f"it has {', '.join(settings)}" if settings else "use its set_ methods")
        )
    object.__setattr__(self, name, value)


def blocking(name: str, fn: object) -> None:
    """Require a function that does its work when it is called."""
    if not callable(fn):
        raise TypeError(f"{name}() takes a function, got {type(fn).__name__}: do not call it")
    not_generator("fn", fn)
    if is_async(fn):
        raise TypeError(f"{name}() takes a blocking function, got an async one: pass it as it is")


def callback(name: str, value: object) -> None:
    """Require a plain function: runpool calls these without awaiting them."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {show(value)}")
    not_generator(name, value)
    if is_async(value):
        raise TypeError(
            f"{name} must be a plain function, got the async function {show(value)}: "
            "use 'def', and do any awaiting inside the job"
        )


def call(name: str, fn: Callable[..., Any], /, *args: object) -> Any:
    return not_coroutine(name, fn(*args))


def not_coroutine(name: str, result: Any) -> Any:
    """Pass on a callback's result, refusing the lambda that hides an async function."""
    if type(result) is CoroutineType:
        result.close()
        raise TypeError(f"{name} must be a plain function, but it returned a coroutine")
    return result
