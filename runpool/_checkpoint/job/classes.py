"""What there is to a class of the program's own: its methods, constants and declared fields.

A class's source cannot be found in a notebook, so this goes by what the class holds. The fields and
the docstring matter because a model's class is often sent to a server as the schema of its answer.
"""

from __future__ import annotations

import enum
import inspect
import re
import sys
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import GenericAlias, GetSetDescriptorType, MemberDescriptorType, UnionType
from typing import Any

from ..objects import attributes, class_attribute, instance_dict, is_a, package_of
from .program import Program, getter_of

# What dataclasses, attrs and pydantic say about a field, besides its default.
_ABOUT_A_FIELD = (
    *("annotation", "default_factory", "converter", "validator", "metadata", "alias", "title"),
    *("description", "examples", "json_schema_extra"),
)


def members(kind: type, program: Program) -> dict[str, Any]:
    """Leaves out what Python or a library has put there, which differs between versions."""
    found: dict[str, Any] = {}
    is_enum = issubclass(kind, enum.Enum)
    for name, member in list(vars(kind).items()):
        if type(member) is property and program.owns_function(member.fset):
            found[f"the setter of {name}"] = member.fset
        member = getter_of(member)
        is_special = is_enum or (name.startswith("_") and (name.endswith("_") or callable(member)))
        if is_special and ("annotate" in name or not program.owns(program.innermost(member))):
            continue
        if type(member) not in (GetSetDescriptorType, MemberDescriptorType):
            found[name] = member
    if is_enum:
        values = {k: v._value_ for k, v in class_attribute(kind, "_member_map_").items()}
        found |= values | {"the order of its members": list(values)}
    for name, about in _fields(kind).items():
        found[name] = about.get("default")
        found[f"the field {name} is"] = [about.get(each) for each in _ABOUT_A_FIELD]
    for name, private in vars(kind).get("__private_attributes__", {}).items():  # pydantic's
        found[name] = [attributes(private).get(each) for each in ("default", "default_factory")]
    if program.owns(type(kind)):
        found["its metaclass"] = type(kind)
    with suppress(NameError):  # they name what is imported only for type checkers
        annotations = inspect.get_annotations(kind)
        found["__annotations__"] = list(annotations.items())
        names = instance_dict(sys.modules.get(kind.__module__))
        for name in _quoted_names(annotations.values()):
            named = names.get(name)
            if (is_a(named, type) and program.owns(named)) or _is_generic(named):
                found[f"the type {name}"] = named
    text = vars(kind).get("__doc__")
    if is_a(text, str) and not text.startswith(f"{kind.__name__}("):  # type: ignore[union-attr]
        found["__doc__"] = text.split()  # type: ignore[union-attr]
    return found


def _is_generic(value: object) -> bool:
    """Whether it is such as `list[Part]`, `Part | None`, `Literal["yes"]` or a `type` alias."""
    is_typings = is_a(value, GenericAlias | UnionType) or package_of(type(value)) == "typing"
    return (is_typings and bool(typing.get_args(value))) or type(value).__name__ == "TypeAliasType"


def _quoted_names(annotations: Iterable[Any]) -> Iterator[str]:
    """The names in types that are still text, as under `from __future__ import annotations`."""
    for each in annotations:
        if is_a(each, typing.ForwardRef):
            each = each.__forward_arg__
        if type(each) is str:
            yield from re.findall(r"\w+", each)
        elif _is_generic(each):
            yield from _quoted_names(typing.get_args(each))


def _fields(kind: type) -> dict[str, dict[str, Any]]:
    own = vars(kind)
    fields = {each.name: each for each in own.get("__attrs_attrs__", ())}
    fields |= own.get("__dataclass_fields__", {}) | own.get("__pydantic_fields__", {})
    return {name: attributes(field) for name, field in fields.items()}


def environment_names(kind: type) -> list[str]:
    """The variables that a class of pydantic-settings reads when it is called."""
    config = vars(kind).get("model_config")
    if type(config) is not dict or "env_prefix" not in config:
        return []
    names = [config["env_prefix"] + name for name in _fields(kind)]
    return [*names, *map(str.upper, names)]
