"""What counts of another package's object.

Most objects count by all of their attributes, so that a refitted model is seen. A *client* cannot:
its ids, times and pools differ in each process and change with use. But those are private or are
numbers, while what its user has chosen is a URL, a public text or a public mapping.
"""

from __future__ import annotations

import hashlib
import io
import operator
import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from ..._base.credentials import is_credential
from ..libraries import taken_apart
from ..objects import (
    WRITTEN_IN_C,
    attributes,
    class_attribute,
    has,
    instance_dict,
    is_a,
    is_model,
    package_of,
)

URL_DEPTH = 3  # of fifteen real clients, fourteen had their base URL within three objects

_OF_A_RESOURCE = ("close", "aclose", "dispose", "acquire", "wait", "__enter__", "__aenter__")
_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller, slice)
_DISPLAY = re.compile("Logger|Progress|tqdm")
_URL = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_VERSION = re.compile(r"/\d[\w.]*")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def is_record(kind: type) -> bool:
    return is_model(kind) or has(kind, "__dataclass_fields__")


def is_resource(kind: type) -> bool:
    """Whether its instances are locks or connections, or can be closed."""
    # Before Python 3.13 a path has an `__enter__`, which does nothing.
    return has(kind, *_OF_A_RESOURCE) and not is_record(kind) and not issubclass(kind, PurePath)


def holds_no_setting(kind: type) -> bool:
    """Whether it is a log, a bar, a file or a thread's storage. The environment counts by name."""
    is_display = any(_DISPLAY.search(base.__name__) for base in kind.__mro__)
    is_file = issubclass(kind, io.IOBase) and not issubclass(kind, io.BytesIO | io.StringIO)
    return is_display or is_file or issubclass(kind, threading.local | type(os.environ))


def is_client(value: object) -> bool:
    fields = named_attributes(value)
    kinds = {type(value), *map(type, fields.values())}
    return any(map(is_resource, kinds)) or any(map(is_credential, fields))


def named_attributes(value: object) -> dict[str, Any]:
    return {name: each for name, each in attributes(value).items() if type(name) is str}


def public_settings(client: object) -> dict[str, Any]:
    """A client's public texts and mappings. `_params` is public if there is a property `params`,
    and a mapping such as `_custom_headers` is if there is one such as `default_headers`."""
    members = [pair for base in type(client).__mro__ for pair in vars(base).items()]
    properties = {name for name, member in members if type(member) is property}
    last_words = {name.rpartition("_")[2] for name in properties} & {"headers", "query", "params"}
    found = {}
    for name, value in named_attributes(client).items():
        is_public = name[:1] != "_" or name[1:] in properties
        is_public |= is_a(value, Mapping) and name.rpartition("_")[2] in last_words
        if is_public and is_a(value, str | Mapping) and not is_credential(name):
            is_headers = name.endswith("headers") and is_a(value, Mapping)
            found[name] = _whatever_is_installed(members_of(value)) if is_headers else value
    return found


def _whatever_is_installed(headers: dict[Any, Any]) -> dict[Any, Any]:
    """A client fills in its own version and the codecs at hand, which change no answer."""
    kept = {str(name).lower(): value for name, value in headers.items()}
    kept.pop("accept-encoding", None)
    if "user-agent" in kept:
        kept["user-agent"] = _VERSION.sub("", str(kept["user-agent"]))
    return kept


def fields_within(holder: object, depth: int) -> Iterator[dict[Any, Any]]:
    """The attributes of an object, and of those that it holds. A dict is taken for an object.

    Lists are not gone into: in a client, they hold connections or requests, which come and go.
    """
    fields = dict(holder) if type(holder) is dict else attributes(holder)
    yield fields
    for value in fields.values() if depth > 1 else ():
        is_leaf = is_a(value, str | int | type | ModuleType | FunctionType)
        if not is_leaf and not holds_no_setting(type(value)):
            yield from fields_within(value, depth - 1)


def urls_among(fields: dict[Any, Any], owns: Callable[[type], bool]) -> Iterator[str]:
    for name, value in fields.items():
        if type(name) is str and not is_credential(name):
            is_url_object = type(value).__name__.lower().endswith("url") and not owns(type(value))
            text = _printed(str, value) if is_url_object else value
            if type(text) is str and _URL.fullmatch(text):
                yield text
    host, port, database = (fields.get(name) for name in ("host", "port", "db"))
    if type(host) is str and type(port) is int:  # a URL in pieces, as redis-py keeps one
        yield f"//{host}:{port}/{database if type(database) in (int, str) else ''}"


def members_of(mapping: Any) -> dict[Any, Any]:
    """A query or a set of headers may have several values under one key."""
    pairs = mapping.multi_items() if has(type(mapping), "multi_items") else mapping.items()
    found: dict[Any, list[Any]] = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    return {key: values if len(values) > 1 else values[0] for key, values in found.items()}


def state_in_c(value: object) -> str | None:
    """Its own `repr`, if it keeps state that no attribute shows. "" if that is of no use."""
    kind = type(value)
    has_c_base = any(base.__flags__ & WRITTEN_IN_C for base in kind.__mro__[:-1])
    if not has_c_base and has(kind, "__dict__", "__slots__") and _prints_in_python(kind):
        return None
    return "" if _ADDRESS.search(text := _printed(repr, value)) else text


def _printed(how: Callable[[object], str], value: object) -> str:
    with suppress(Exception):
        return how(value)
    return ""


def without_own_ids(fields: dict[str, Any]) -> dict[str, Any]:
    """An object may keep the `id()` of one of its attributes, as scikit-learn's vectorizers do."""
    ids = set(map(id, fields.values()))
    return {name: each for name, each in fields.items() if type(each) is not int or each not in ids}


def _prints_in_python(kind: type) -> bool:
    method = class_attribute(kind, "__repr__")
    return type(method) is FunctionType or method is object.__repr__


def state_of(generator: random.Random) -> object:
    """The module's own generator, behind `random.uniform`, is seeded anew in each process."""
    has_state = not isinstance(generator, random.SystemRandom) and not _is_its_modules(generator)
    return random.Random.getstate(generator) if has_state else None


def _is_its_modules(value: object) -> bool:
    modules = [instance_dict(sys.modules.get(name)) for name in ("random", "numpy.random.mtrand")]
    return any(each is value for names in modules for each in list(names.values()))


def parts_of(value: Any) -> tuple[str, object] | None:
    """The kind and the parts of a value whose attributes would tell too little, or too much."""
    kind = type(value)
    bases = {(package_of(base), base.__name__) for base in kind.__mro__}
    if ("torch", "Tensor") in bases:
        return "Tensor", _parts_of_tensor(value)
    if ("torch", "ScriptModule") in bases:
        return "ScriptModule", (value.code, dict(value.state_dict()))
    if ("numpy", "NpzFile") in bases:
        return "NpzFile", dict(value)
    if issubclass(kind, io.BytesIO | io.StringIO | memoryview):
        return kind.__name__, value.tobytes() if kind is memoryview else value.getvalue()
    if ("numpy", "Generator") in bases:
        return "Generator", _seed_of(value.bit_generator)
    if ("numpy", "RandomState") in bases:
        return "RandomState", None if _is_its_modules(value) else _seed_of(value._bit_generator)
    if ("jinja2", "Template") in bases:
        return "Template", (value.root_render_func, value.globals, value.environment)
    if ("string", "Template") in bases and has(kind, "interpolations"):  # a t-string
        holes = [(each.value, each.conversion, each.format_spec) for each in value.interpolations]
        return "Template", (value.strings, holes)
    if kind.__name__ == "TypeAliasType":
        return "alias", (value.__name__, value.__value__)
    if issubclass(kind, _GETTERS):
        return kind.__name__, value.__reduce__()[:2]
    return taken_apart(value)


def _parts_of_tensor(tensor: Any) -> object:
    """As an item, a tensor goes by its list of numbers. A network's would not fit in memory."""
    torch, tensor = sys.modules["torch"], tensor.detach().cpu()
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [*tensor.shape], sparse.indices(), sparse.values()
    raw = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
    return [*tensor.shape], str(tensor.dtype), hashlib.sha256(raw).digest()


def _seed_of(bits: Any) -> object:
    """A seed, unlike a state, stays the same with use. Given none, numpy draws one of 128 bits."""
    if (seeds := bits.seed_seq) is None:  # `RandomState(7)` keeps only its state
        return bits.state
    is_drawn = type(seeds.entropy) is int and seeds.entropy >= 2**64
    return type(bits), None if is_drawn else seeds.entropy, seeds.spawn_key
