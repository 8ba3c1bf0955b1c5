"""Values that libraries define, such as arrays, tables and URLs, taken apart into plainer ones.

No library is imported here: a class is known by its package and its name. Stored digests of items
depend on these parts, so a row can be added but not changed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from .objects import package_of


def _array(array: Any) -> object:
    dtype = array.dtype
    if dtype.names:  # field by field, since the padding between fields holds anything
        return array.shape, [(name, array[name]) for name in dtype.names]
    if dtype.kind not in "biufcmM":  # objects, or text padded to the longest in its table
        return array.shape, array.ravel().tolist()
    flat = array.__array__().ravel()
    return array.shape, dtype.str, hashlib.sha256(flat.view("u1")).digest()


def _column(column: Any) -> object:
    """The values of a pandas Series or Index."""
    dtype = column.dtype
    is_numpys = package_of(type(dtype)) == "numpy" or hasattr(dtype, "tz")
    return str(dtype), column.to_numpy(dtype.base if is_numpys else object)


def _frame(frame: Any) -> object:
    return frame.index, [(name, _column(column)) for name, column in frame.items()]


_PARTS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("builtins", "range"): lambda it: (it.start, it.stop, it.step),
    ("array", "array"): lambda it: (it.typecode, it.tobytes()),
    ("re", "Pattern"): lambda it: (it.pattern, int(it.flags)),
    ("string", "Template"): lambda it: it.template,
    ("_contextvars", "ContextVar"): lambda it: it.get(),
    ("typing", "ForwardRef"): lambda it: it.__forward_arg__,
    ("annotationlib", "ForwardRef"): lambda it: it.__forward_arg__,
    ("datetime", "timezone"): lambda it: it.utcoffset(None),
    ("zoneinfo", "ZoneInfo"): str,
    ("ipaddress", "_IPAddressBase"): str,
    ("numpy", "MaskedArray"): lambda it: (it.filled(), it.mask),
    ("numpy", "ndarray"): _array,
    ("numpy", "void"): lambda it: (it.dtype.names, it.item()),  # a row of `to_records()`
    ("numpy", "datetime64"): str,
    ("numpy", "timedelta64"): lambda it: (it.dtype.str, str(it)),
    ("numpy", "dtype"): str,
    ("numpy", "vectorize"): lambda it: it.pyfunc,
    ("pandas", "GroupBy"): lambda it: (it.obj, it.keys, it.level),
    ("pandas", "DataFrame"): _frame,
    ("pandas", "Series"): lambda it: (it.name, it.index, _column(it)),
    ("pandas", "RangeIndex"): lambda it: (it.name, range(it.start, it.stop, it.step)),
    ("pandas", "Index"): lambda it: (list(it.names), _column(it)),
    ("pandas", "ExtensionArray"): lambda it: it.to_numpy(object),
    ("pandas", "NAType"): str,
    ("pandas", "Period"): lambda it: (it.freqstr, it.ordinal),
    ("pandas", "Interval"): lambda it: (it.left, it.right, it.closed),
    ("polars", "DataFrame"): lambda it: it.get_columns(),
    ("polars", "Series"): lambda it: (it.name, it.to_list()),
    ("pyarrow", "Table"): lambda it: list(it.to_pydict().items()),
    ("torch", "Tensor"): lambda it: it.tolist(),
    ("sklearn", "Tree"): lambda it: it.__getstate__(),
    ("httpx", "URL"): str,
    ("httpx2", "URL"): str,
    ("yarl", "URL"): str,
    ("pydantic", "TypeAdapter"): lambda it: it._type,
    ("pydantic", "_BaseUrl"): str,
    ("pydantic", "_BaseMultiHostUrl"): str,
    ("pydantic_core", "Url"): str,
    ("pydantic_core", "MultiHostUrl"): str,
}


def taken_apart(value: object) -> tuple[str, object] | None:
    """The name of the value's kind and its parts, if it is of a kind that is listed here."""
    for base in type(value).__mro__:
        if parts_of := _PARTS.get((package_of(base), base.__name__)):
            return base.__name__, parts_of(value)
    return None
