"""What format 2 recorded of a job. A file of that format is compared by it, once.

It had a digest of each function's code and of each setting, by label. Code and plain values have
the same digests still, but that it left out clients and whatever the job wrote to. So a part that
differs is looked at again without those. What it saw of anything else cannot be compared.
"""

from __future__ import annotations

import ast
import enum
import os
import string
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from ..._base.credentials import Secrets
from ..objects import ABSENT, attributes, has, is_a, is_model, package_of
from .fingerprint import VARIABLE, Found, Walk
from .names import Names, Path
from .program import Scope
from .settings import NOTHING, Settings, joined

_ADDING = {"add", "append", "appendleft", "extend", "extendleft", "insert", "setdefault", "update"}
_OF_A_RESOURCE = ("close", "aclose", "acquire", "__enter__", "__aenter__")
_NAMING_KEYS = ("update", "setdefault")
_SEEN_ANEW = {"Random", "RandomState", "Generator", "Tensor", "Template", "TypeAliasType"}
_SEEN_ANEW |= {"BytesIO", "StringIO", "memoryview", "NpzFile", "ScriptModule"}


def changes_since(stored: dict[str, str], job: object, ignore: Collection[str]) -> list[str]:
    """`stored` has a short digest of each part, under a short digest of its label."""
    walk = Walk(job, ignore, ABSENT, Secrets())
    now = _shortened(walk.fingerprint().parts)
    written = {name for code, found in walk.functions.items() for name in _written(code, *found)}
    # What cannot be compared gets a random digest, and so differs between these two.
    plain, again = (_shortened(_PlainWalk(job, ignore, written).fingerprint().parts) for _ in "12")
    changes = []
    for label in now | plain:
        if (was := stored.get(_short(joined(label)))) is None:
            is_code = label.startswith(("the code of ", "the function ")) or " (now " in label
            # It took a library's method for the program's own, if that was the job.
            was_own = _short(joined(f"the code of {label.rpartition('.')[2]}")) in stored
            is_changed = is_code and label in plain and not was_own
        else:
            is_plain = plain.get(label) == again.get(label)
            is_changed = is_plain and was not in (now.get(label), plain.get(label))
        if is_changed:
            changes.append(label)
    return changes


def _short(digest: bytes) -> str:
    return digest[:8].hex()


def _shortened(parts: dict[str, set[bytes]]) -> dict[str, str]:
    def short(label: str, digests: set[bytes]) -> str:
        is_unset = label.startswith(VARIABLE) and digests == {NOTHING}
        return "" if is_unset else _short(joined("part", *sorted(digests)))

    return {label: short(label, digests) for label, digests in parts.items()}


def _written(code: Any, tree: Any, names: Names) -> Iterator[object]:
    """The names, attributes and keys that a function gives a value to, or adds to."""
    for node, path in names.paths.items():
        if code.co_name == "__init__" and path.kind == "variable":  # it only makes a new object
            continue
        keys = [path.root, *(step.key for step in path.steps if type(step.key) in (str, int))]
        if path in names.targets and not isinstance(getattr(node, "ctx", None), ast.Load):
            yield keys[-1]
        elif keys[-1] in _ADDING:
            yield from keys[-2:-1]
    for call in ast.walk(tree) if tree else ():
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in _NAMING_KEYS:
            given = [key for each in call.args[:1] for key in getattr(each, "keys", [each])]
            yield from (each.value for each in given if isinstance(each, ast.Constant))
            yield from (each.arg for each in call.keywords)


class _OldSecrets(Secrets):
    def is_secret(self, name: str, value: object) -> bool:
        is_new = name.lower().endswith(("pgpassword", "pat", "bedrock", "string"))
        return not is_new and super().is_secret(name, value)

    def without_password(self, text: str) -> str:
        return text


class _PlainSettings(Settings):
    written: Collection[object] = ()

    def _pairs(self, pairs: dict[Any, Any], sort: bool = False) -> bytes:
        return super()._pairs({k: v for k, v in pairs.items() if k not in self.written}, sort)

    def _of_own(self, value: Any) -> bytes:
        is_written = any(name in self.written for name in attributes(value))
        is_plain = not is_written and not self._kept_by_clients(type(value))
        return super()._of_own(value) + (NOTHING if is_plain else os.urandom(8))

    def _of_module(self, module: ModuleType) -> bytes:
        is_own = self._program.owns(module)
        return super()._of_module(module) if is_own else self.of(module.__name__)

    def _of_record(self, value: Any) -> bytes:
        fields = attributes(value).items()
        shown = {k: v for k, v in fields if k[:1] != "_" or not is_model(type(value))}
        return joined(type(value).__name__, self._pairs(shown))

    def _content(self, value: Any, is_own: bool) -> bytes | None:
        is_seen_anew = any(base.__name__ in _SEEN_ANEW for base in type(value).__mro__)
        is_seen_anew = is_seen_anew and type(value) is not string.Template
        return os.urandom(8) if is_seen_anew else super()._content(value, is_own)

    def _of_origin(self, origin: Any) -> bytes:
        return self.of(origin)

    def _of_foreign(self, value: Any) -> bytes:
        if has(type(value), *_OF_A_RESOURCE):
            return NOTHING
        is_marker = not attributes(value) or package_of(type(value)) == "typing"  # as `Literal` is
        return joined(type(value).__name__, self._pairs({})) if is_marker else os.urandom(8)


class _PlainWalk(Walk):
    def __init__(self, job: object, ignore: Collection[str], written: set[object]) -> None:
        super().__init__(job, ignore, ABSENT, secrets := _OldSecrets())
        self.settings = _PlainSettings(self._program, secrets, self._of_call)
        self.settings.written = written

    def _paths_read(self, scope: Scope, names: Names) -> set[Path]:
        return super()._paths_read(scope, names) | set(names.imports.values())

    def _of_path(self, scope: Scope, path: Path) -> Iterator[tuple[str, bytes]]:
        yield from super()._of_path(scope, path)
        root = self._program.follow(scope, path)[0]
        if path.kind == "import" or (is_a(root, ModuleType) and not self._program.owns(root)):
            yield "the module, which had another label", os.urandom(8)

    def _members_of_items(self, scope: Scope, named: set[str]) -> Iterator[tuple[type, str, Any]]:
        for kind, name, value in self._program.members_of_items(scope, named):
            if not issubclass(kind, enum.Enum) and not name.startswith("__"):
                yield kind, name, value

    def _of_function(self, code: bytes, own: Found, shared: Found) -> bytes:
        has_more = any(label.startswith("the ") for label, digest in own | shared if digest)
        if has_more or self._ignore:  # such as a file
            return os.urandom(8)
        return super()._of_function(code, own | shared, set())
