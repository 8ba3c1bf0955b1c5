"""How a function gets to a worker, and the early refusal of one that cannot.

Pickle sends a function as its name. Under `@in_process` that name belongs to the async wrapper, or
to another round that. So the wrapper is marked with the function, and the worker follows the mark.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from typing import Any

from .messages import dump_if_small, unsendable
from .serving import import_script

_MARK = "_runpool_in_process"
_REMEDY = "define it at the top level of a module, or use in_thread"


def mark_wrapper(wrapper: object, fn: object) -> None:
    setattr(wrapper, _MARK, fn)


def module_of(fn: object) -> object:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__module__", None)


def check_early(fn: object) -> None:
    """Refuse what can never be sent, at a time when `fn` may not have been given its name yet."""
    name = getattr(fn, "__qualname__", None)
    if not isinstance(name, str) or "<" in name or inspect.ismethod(fn):
        check(fn)
    if module_of(fn) == "__main__" and _was_typed_in(fn):
        raise TypeError(
            "the function cannot be sent to a process, which has no way to import it from a "
            f"notebook or prompt: {_REMEDY}"
        )


def _was_typed_in(fn: object) -> bool:
    # Some prompts have a `__main__` of their own on disk: asyncio's, and that of Python 3.13.
    source = getattr(getattr(fn, "__code__", None), "co_filename", "")
    if source.startswith(("<python-input", "<console>", "<stdin")):
        return True
    script = sys.modules.get("__main__")
    file = getattr(script, "__file__", None) or ""
    return getattr(script, "__spec__", None) is None and not os.path.isfile(file)


def check(fn: object) -> None:
    try:
        dump_if_small(sendable(fn))
    except Exception as error:
        raise unsendable("the function", error, _REMEDY) from None


def sendable(fn: Any) -> object:
    """What to pickle, for the worker to get `fn`."""
    try:
        module, name = fn.__module__, fn.__qualname__
        named = _look_up(sys.modules[module], name)
    except (AttributeError, KeyError, TypeError):
        return fn
    return _Decorated(module, name) if named is not fn and _inside(named) is fn else fn


class _Decorated:
    def __init__(self, module: str, name: str) -> None:
        self._place = module, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, self._place


def _find(module: str, name: str) -> object:
    if module == "__main__":
        import_script()
    return _inside(_look_up(importlib.import_module(module), name))


def _look_up(module: object, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), module)


def _inside(named: Any) -> object:
    """The function that `in_process` was given, if `named` is or wraps its wrapper."""
    return getattr(inspect.unwrap(named, stop=lambda each: hasattr(each, _MARK)), _MARK, named)
