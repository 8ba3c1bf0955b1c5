"""A job's fingerprint: one digest of its code and its settings, and one of each by name.

The first decides whether the job has changed. The others only serve to say what has.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from ..._base.credentials import is_credential, is_surely_credential
from ..objects import ABSENT, instance_dict
from .program import Bound, Program, Scope, is_runpools, wrapped_by
from .settings import LONG, NOTHING, Settings, joined
from .source import Sources
from .uses import Path, parameters
from .writes import Writes

_VARIABLE = re.compile(r"[A-Za-z]\w*")
# As in $NAME, ${NAME}, %NAME%, %(NAME)s and {NAME}.
_PLACEHOLDER = re.compile(r"[$%{]\(?(_*[A-Za-z]\w*)", re.ASCII)


class Fingerprint(NamedTuple):
    whole: bytes
    parts: dict[str, bytes]
    credentials: set[str]  # that it came across, so that they can be kept out of messages

    def stored(self) -> dict[str, Any]:
        parts = {_short(joined(name)): _short(part) for name, part in self.parts.items()}
        return {"whole": self.whole.hex(), "parts": parts}

    def changes_since(self, stored: dict[str, Any]) -> list[str]:
        if self.whole.hex() == stored["whole"]:
            return []
        before = {name: stored["parts"].get(_short(joined(name))) for name in self.parts}
        changed = [
            name for name, was in before.items() if was not in (None, _short(self.parts[name]))
        ]
        added = [name for name, was in before.items() if was is None and self.parts[name]]
        return changed + added or ["the job's settings"]


def _short(digest: bytes) -> str:
    return digest[:8].hex()


def _is_made_of(name: str, texts: set[str]) -> bool:
    """Whether two of the texts give that name, as a prefix and a setting's name give APP_MODEL."""
    return any(
        (name[:at] in texts or name[: at + 1] in texts)
        and (name[at:] in texts or name[at + 1 :] in texts)
        for at in range(1, len(name) - 1)
        if name[at] == "_"
    )


def fingerprint(job: Any) -> Fingerprint:
    return _Walk(job).fingerprint()


class _Walk:
    def __init__(self, job: Any) -> None:
        self._job, self._program, self._sources = job, Program(job), Sources()
        self._writes = Writes(self._program, job)
        self._settings = Settings(self._program, self._writes, self._of_call)
        self._parts: defaultdict[str, set[bytes]] = defaultdict(set)  # two may share a name

    def fingerprint(self) -> Fingerprint:
        settings = self._settings
        found = [settings.whole(partial(self._job))]
        self._note_value("the job", self._job, NOTHING)
        unset = {}
        # There are many ways to read the environment, so every text is tried as a name in it.
        names = {text for text in settings.texts if len(text) < LONG and _VARIABLE.fullmatch(text)}
        names.update(name for name in os.environ if _is_made_of(name, settings.texts))
        placeholders = {name for text in settings.texts for name in _PLACEHOLDER.findall(text)}
        names.update(name for name in placeholders if name in os.environ)
        for name in sorted(names):
            label = f"the environment variable {name}"
            if name not in os.environ:
                unset[label] = NOTHING
            elif name == "PWD" or not is_surely_credential(name, os.environ[name]):  # no password
                found.append(self._note(label, joined(name, os.fsencode(os.environ[name]))))
        parts = {name: joined("part", *sorted(each)) for name, each in self._parts.items()}
        return Fingerprint(joined("job", *found), parts | unset, settings.credentials)

    def _note(self, name: str, digest: bytes) -> bytes:
        if digest:
            self._parts[name].add(digest)
        return digest

    def _of_call(self, bound: Bound) -> bytes:
        """The digest of a function with the arguments that are bound to it."""
        found = []
        *wrappers, innermost = self._program.layers(bound)
        for wrapper in wrappers:
            if self._program.owns_function(wrapper.function):
                found.append(self._of_own(Bound(wrapper.function, (), {})))
            else:  # a decorator's options may be settings, such as a model
                found += self._closure(wrapper.function, with_functions=False)
                # `singledispatch` keeps the functions that it chooses among in this attribute.
                registry = instance_dict(wrapper.function).get("registry", ABSENT)
                found.append(self._settings.of(registry))
        is_own = self._program.owns_function(innermost.function)
        found.append(self._of_own(innermost) if is_own else self._of_foreign(innermost))
        return joined("call", *filter(None, found))

    def _of_foreign(self, bound: Bound) -> bytes:
        """Another package's function goes by its name, and by all that it is given."""
        function, args, kwargs = bound
        settings, found = self._settings, []
        if type(function) is FunctionType:
            name = function.__qualname__
            package = str(function.__globals__.get("__name__")).partition(".")[0]
            found = [joined(f"{package}.{function.__name__}")]
            if "<locals>" in name:
                found += self._closure(function, with_functions=True)
            kwargs = {} if is_runpools(function) else kwargs  # those are its limits
            names = parameters(function.__code__)
        else:
            name, names = "the job", ()
            found = [NOTHING if wrapped_by(function) is not ABSENT else settings.of(function)]
        self._note(f"the function {name}" if names else name, found[0])
        given = {names[n] if n < len(names) else f"argument {n}": v for n, v in enumerate(args)}
        for key, value in sorted((given | kwargs).items()):
            found.append(joined(key, self._setting(key, key, value)))
        return joined("foreign", *found)

    def _closure(self, function: Any, with_functions: bool) -> list[bytes]:
        if type(function) is not FunctionType or is_runpools(function):
            return []
        scope = self._program.scope(Bound(function, (), {}))
        names = [n for n in scope.cells if with_functions or not callable(scope.values.get(n))]
        return [self._of_path(scope, Path("variable", name))[1] for name in sorted(names)]

    def _of_own(self, bound: Bound) -> bytes:
        function, settings = bound.function, self._settings
        scope, uses = self._program.scope(bound), self._program.uses(function)
        code = self._sources.digest_of(function.__code__)
        self._note(f"the code of {function.__code__.co_name}", code)
        settings.texts |= uses.texts
        named = {path.root for path in uses.reads if path.kind == "global"}
        mentioned = {path.root for path in (*uses.reads, *uses.writes) if path.kind == "variable"}
        # What it is given counts whole, unless all that it does with it is to read parts by name.
        whole = scope.values.keys() - (mentioned - uses.rebound)
        if named & {"super", "locals", "vars", "eval"}:
            whole = set(scope.values)
        paths = [*uses.reads, *(Path("variable", name) for name in whole)]
        paths.sort(key=str)  # what is met first must not depend on the Python version
        found = {pair for path in paths if (pair := self._of_path(scope, path))[1]}
        for label, place in self._program.members_of_items(scope):
            if not self._writes.covers(place):
                found.add((label, self._setting(label, place.key, place.value)))
        parts = [joined(label, digest) for label, digest in sorted(found)]
        if scope.others:
            parts.append(self._setting("the job's arguments", None, scope.others))
        if extra := [name for name in bound.kwargs if name not in parameters(function.__code__)]:
            parts.append(self._setting("the job's keywords", None, extra))  # `**kwargs` is a dict
        if named & {"globals", "eval"}:
            parts.append(self._note("globals()", settings.of_namespace(function.__globals__)))
        return joined("own", code, *parts)

    def _of_path(self, scope: Scope, path: Path) -> tuple[str, bytes]:
        """The part of a path that can be followed, as it is written, and its value's digest."""
        places = self._program.follow(scope, path)
        followed = Path(path.kind, path.root, path.steps[: len(places) - 1])
        label = str(followed)
        names = [path.root, *(step.key for step in followed.steps)]
        is_member = followed.steps and not followed.steps[-1].is_attribute
        if is_member and is_credential(str(names[-2])):  # as in `API_KEYS["search"]`
            names.pop()
        if any(map(self._writes.covers, places)):
            return label, NOTHING
        value, rest = places[-1].value, path.steps[len(places) - 1 :]
        if rest and rest[0].key in self._writes.keys_of(value):  # it is not there yet
            return label, NOTHING
        only_looked_up = bool(rest) and (not rest[0].is_attribute or rest[0].key == "get")
        return label, self._setting(label, names[-1], value, only_looked_up)

    def _setting(self, label: str, name: object, value: Any, only_looked_up: bool = False) -> bytes:
        digest = self._settings.named(name, value, only_looked_up)
        self._note_value(label, value, digest)
        return digest

    def _note_value(self, label: str, value: object, digest: bytes) -> None:
        """A change within one of the program's functions is noted under that function's name."""
        if not self._program.owns_function(function := self._program.innermost(value)):
            self._note(label, digest)
        elif not label.endswith(name := function.__code__.co_name):
            self._note(f"{label} (now {name})", joined(name))
