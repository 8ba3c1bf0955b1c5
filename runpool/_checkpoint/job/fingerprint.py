"""A job's fingerprint: one digest of its code and all that it reads, and one of each by name.

A function that lies within a setting counts there by its code and its variables. The globals that
it reads count apart, under their own names. So `ignore=` can leave one out, and change no other.

A dict's order counts, unless the job only looks up keys in it. An environment variable counts if
the job names it: whole, as a prefix and a name, or in a text, as `$MODEL` or `{MODEL}`.
"""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..._base.credentials import Secrets, is_credential, is_credential_file
from ..._values.options import KEY_OF_WRAPPER
from ..contents import digest_of_file
from ..objects import ABSENT, instance_dict, is_a
from . import foreign, source
from .files import Files
from .names import Names, Path, names_of, parameters
from .ownership import is_runpools
from .program import Bound, Program, Scope, scope_of, wrapped_by
from .settings import LONG, NOTHING, Settings, joined

VERSION = 3  # of these rules. A file records it, and one with another is compared by a migration.
FILE, VARIABLE = "the file ", "the environment variable "

_CONTAINERS = (dict, list, set, deque, bytearray, defaultdict, Counter, OrderedDict)
_UNNAMED_METHODS = {"__str__", "__repr__", "__format__", "__call__", "__getitem__", "__iter__"}
_SCALARS = (str, int, float, bool, type(None))
_NAME = re.compile(r"[A-Za-z]\w*")
# As in $NAME, ${NAME}, %NAME%, %(NAME)s and {NAME}.
_PLACEHOLDER = re.compile(r"[$%{]\(?(_*[A-Za-z]\w*)", re.ASCII)

Found = set[tuple[str, bytes]]  # labels, each with its digest


class Fingerprint(NamedTuple):
    whole: bytes
    parts: dict[str, set[bytes]]  # by label, which two may share
    # The variables of each function, under the route to it: `small.ask` and `large.ask` both have a
    # `self.model`, and it matters which has which.
    variables: dict[str, Found]
    labels: set[str]  # those of the parts, and all others that `ignore=` might mean
    opaque: set[str]  # those of objects whose state could not be seen
    credentials: set[str]  # that it came across, so that they can be kept out of the file


def fingerprint(job: Any, ignore: Collection[str] = (), key: object = ABSENT) -> Fingerprint:
    return Walk(job, ignore, key, Secrets()).fingerprint()


def covers(name: str, label: str) -> bool:
    """Whether to ignore that name is to ignore what has this label."""
    is_reached_through = label.startswith((f"{name}.", f"{name}[", f"{name} (now "))
    return is_reached_through or label in (name, FILE + name, VARIABLE + name)


class Walk:
    """Goes from the job to all that it reads. Each method that finds a part also notes it."""

    def __init__(self, job: Any, ignore: Collection[str], key: object, secrets: Secrets) -> None:
        self._job, self._ignore, self._secrets = job, ignore, secrets
        self._program, self._sources = Program(job), source.Sources()
        self.settings = Settings(self._program, secrets, self._of_call)
        self.functions: dict[CodeType, tuple[Any, Names]] = {}  # the tree and the names of each
        self._parts: defaultdict[str, set[bytes]] = defaultdict(set)
        self._files = Files(self._program, self._read, self._is_ignored)
        self._variables: defaultdict[str, Found] = defaultdict(set)
        self._route = ""  # the labels of the settings that we are within
        self._labels: set[str] = set()
        self._opaque: set[str] = set()
        self._shared: set[bytes] = set()  # what functions read besides their own variables
        self._looked_up: set[str] = set()  # in the environment, if its names have no case
        self._keys = [key]  # the `key=` of the map, and of each wrapper

    def fingerprint(self) -> Fingerprint:
        found = self.settings.whole(partial(self._job))
        self._note_value("the job", self._job, NOTHING)
        if any("key" in names.loose for _, names in self.functions.values()):  # `current_job().key`
            found += [self._setting("key=", None, key) for key in list(self._keys)]
        found += self._of_environment()
        whole = joined("job", *filter(None, found), *sorted(self._shared))
        parts, variables = dict(self._parts), dict(self._variables)
        return Fingerprint(whole, parts, variables, self._labels, self._opaque, self._secrets.seen)

    # Labels

    def _is_ignored(self, label: str) -> bool:
        self._labels.add(label)
        return any(covers(name, label) for name in self._ignore)

    def _note(self, label: str, digest: bytes, even_nothing: bool = False) -> bytes:
        if self._is_ignored(label):
            return NOTHING
        if digest or even_nothing:
            self._parts[label].add(digest)
        return digest

    def _setting(self, label: str, name: object, value: Any, only_looked_up: bool = False) -> bytes:
        if self._is_ignored(label):
            return NOTHING
        outer, self._route = self._route, f"{self._route} {label}"
        if callable(value):  # even if it has been met by another route
            self._note_variables(set())
        digest = self.settings.named(name, value, only_looked_up)
        self._route = outer
        self._note_value(label, value, digest)
        if id(value) in self.settings.opaque:
            self._opaque.add(label)
        return digest

    def _note_value(self, label: str, value: object, digest: bytes) -> None:
        """A change within one of the program's functions is noted under that function's name."""
        if not self._program.owns_function(function := self._program.innermost(value)):
            self._note(label, digest)
        elif not label.endswith(name := function.__code__.co_name):
            self._note(f"{label} (now {name})", joined(name))

    def _note_variables(self, found: Found) -> None:
        parts = {(label, digest) for label, digest in found if digest in self._parts.get(label, ())}
        self._variables[self._route] |= parts

    # Functions

    def _read(self, function: FunctionType) -> tuple[Any, Names]:
        if (code := function.__code__) not in self.functions:
            tree = self._sources.tree_of(code)
            self.functions[code] = tree, names_of(function, tree)
            self.settings.texts.update(source.texts_in(code))
        return self.functions[code]

    def _of_call(self, bound: Bound) -> bytes:
        """The digest of a function with the arguments that are bound to it."""
        found = []
        *wrappers, innermost = self._program.layers(bound)
        for wrapper, _, _ in wrappers:
            self._keys.append(instance_dict(wrapper).get(KEY_OF_WRAPPER, ABSENT))
            if self._program.owns_function(wrapper):
                found.append(self._of_own(Bound(wrapper, (), {})))
            else:  # a decorator's options may be settings, such as a model
                found += self._closure(wrapper, with_functions=False)
                # `singledispatch` keeps the functions that it chooses among in this attribute.
                found.append(self.settings.of(instance_dict(wrapper).get("registry", ABSENT)))
        is_own = self._program.owns_function(innermost.function)
        found.append(self._of_own(innermost) if is_own else self._of_foreign(innermost))
        return joined("call", *filter(None, found))

    def _of_foreign(self, bound: Bound) -> bytes:
        """Another package's function goes by its name, and by all that it is given."""
        function, args, kwargs = bound
        if type(function) is FunctionType:
            package = str(function.__globals__.get("__name__")).partition(".")[0]
            label, name = f"the function {function.__qualname__}", f"{package}.{function.__name__}"
            names = parameters(function.__code__)
            found = [self._note(label if names else function.__qualname__, joined(name))]
            if "<locals>" in function.__qualname__:
                found += self._closure(function, with_functions=True)
            if is_runpools(function):  # the others are its limits
                self._keys.append(kwargs.get("key", ABSENT))
                kwargs = {}
        else:
            digest = NOTHING if wrapped_by(function) is not ABSENT else self.settings.of(function)
            names, found = (), [self._note("the job", digest)]
        given = {names[n] if n < len(names) else f"argument {n}": v for n, v in enumerate(args)}
        arguments = [(k, self._setting(k, k, v)) for k, v in sorted((given | kwargs).items())]
        self._note_variables(set(arguments))
        return joined("foreign", *found, *[joined(*pair) for pair in arguments])

    def _closure(self, function: Any, with_functions: bool) -> list[bytes]:
        if type(function) is not FunctionType or is_runpools(function):
            return []
        values = scope_of(Bound(function, (), {})).values
        closure = [(name, values.get(name, ABSENT)) for name in function.__code__.co_freevars]
        return [self._setting(n, n, v) for n, v in closure if with_functions or not callable(v)]

    def _of_own(self, bound: Bound) -> bytes:
        code, scope = bound.function.__code__, scope_of(bound)
        if self._is_ignored(label := f"the code of {code.co_name}"):
            return NOTHING
        tree, names = self._read(bound.function)
        digest = self._note(label, source.digest_of(code, tree, self._secrets))
        own: Found = set()
        shared: Found = set()
        # In one order, since what is met first must not depend on the process.
        for path in sorted(self._paths_read(scope, names), key=lambda path: (str(path), path.kind)):
            (own if path.kind == "variable" else shared).update(self._of_path(scope, path))
        shared.update(self._of_the_unnamed(scope, names))
        shared.update(map(self._of_file, self._files.read_by(bound)))
        if sys.platform == "win32":
            self._looked_up.update(self._files.variables_read_by(bound))
        extra = [name for name in bound.kwargs if name not in parameters(code)]  # for `**kwargs`
        for label, given in (("the job's arguments", scope.others), ("the job's keywords", extra)):
            own.add((label, self._setting(label, None, given) if given else NOTHING))
        self._note_variables(own)
        return self._of_function(digest, own, shared)

    def _of_function(self, code: bytes, own: Found, shared: Found) -> bytes:
        self._shared.update(joined(label, code, digest) for label, digest in shared if digest)
        return joined("own", code, *[joined(*pair) for pair in sorted(own) if pair[1]])

    # What a function reads

    def _paths_read(self, scope: Scope, names: Names) -> set[Path]:
        """What it only assigns to, or adds to, cannot change an answer."""
        paths = set(names.reads)
        for path in names.additions:
            values = self._program.follow(scope, path)
            keys = path.steps[len(values) - 1 : -1]  # as in `groups[key].append(item)`
            if type(values[-1]) not in _CONTAINERS or any(step.is_attribute for step in keys):
                paths.add(path)
        named = names.reads | names.additions | names.targets
        self._labels.update(map(str, named))
        # It may get at a variable without naming it. `self` is there whether it is needed or not.
        unnamed = scope.values.keys() - {path.root for path in named if path.kind == "variable"}
        if not names.paths or _uses_any(names, "super", "locals", "vars", "eval"):
            unnamed = set(scope.values)
        else:
            unnamed -= {"self", "cls"}
        return paths | {Path("variable", name) for name in unnamed}

    def _of_the_unnamed(self, scope: Scope, names: Names) -> Iterator[tuple[str, bytes]]:
        """What it may read from an item's class, or by way of `globals()`."""
        attributes = set(names.loose)
        for path in names.reads | names.additions:
            if path.kind == "variable" and path.root not in scope.values:
                attributes.update(step.key for step in path.steps if step.is_attribute)
        for kind, name, value in self._members_of_items(scope, attributes):
            label = f"{kind.__name__}.{name}"
            yield label, self._setting(label, name, value)
        if _uses_any(names, "globals", "eval") and not self._is_ignored("globals()"):
            digest = self.settings.of_namespace(scope.function.__globals__)
            yield "globals()", self._note("globals()", digest)

    def _members_of_items(self, scope: Scope, named: set[str]) -> Iterator[tuple[type, str, Any]]:
        return self._program.members_of_items(scope, named | _UNNAMED_METHODS)

    def _of_path(self, scope: Scope, path: Path) -> Iterator[tuple[str, bytes]]:
        values = self._program.follow(scope, path)
        for length in self._lengths_that_count(path, values):
            followed, rest = path._replace(steps=path.steps[:length]), path.steps[length:]
            names = [path.root, *(step.key for step in followed.steps)]
            is_member = followed.steps and not followed.steps[-1].is_attribute
            if is_member and is_credential(str(names[-2])):  # as in `API_KEYS["search"]`
                names.pop()
            only_looked_up = bool(rest) and (not rest[0].is_attribute or rest[0].key == "get")
            label = str(followed)
            yield label, self._setting(label, names[-1], values[length], only_looked_up)

    def _lengths_that_count(self, path: Path, values: list[Any]) -> list[int]:
        """How many steps lead to each value on a path that counts. That is nearly always its end.

        But a library's module or client acts by its own settings, so it counts itself. What lies
        within it changes with its version or with use, and counts only if that is a setting.
        """
        end, last, owns = len(values) - 1, values[-1], self._program.owns
        for length, value in enumerate(values):
            if is_a(value, ModuleType) and not owns(value):
                is_code = callable(last) or is_a(last, ModuleType)
                is_setting = not is_code or owns(self._program.innermost(last))
                found = [] if path.kind == "import" else [length]  # it may not be loaded yet
                return [*found, end] if is_setting else found
            if length < end and foreign.is_resource(type(value)) and not owns(type(value)):
                return [length, end] if type(last) in _SCALARS else [length]
        return [end]

    def _of_file(self, file: os.PathLike[str]) -> tuple[str, bytes]:
        label = FILE + os.path.basename(file)
        if is_credential_file(file) or self._is_ignored(label):
            return label, NOTHING
        return label, self._note(label, digest_of_file(file) or NOTHING, even_nothing=True)

    def _of_environment(self) -> list[bytes]:
        """Windows finds PATH under any spelling, but the text in `row["path"]` does not mean it.

        So a text must be spelt as the environment lists it, unless the job is seen to look it up.
        """
        values = dict(os.environ) | {name: os.environ.get(name) for name in self._looked_up}
        names = _variables_named_by(self.settings.texts) | self._looked_up
        return [self._of_variable(name, values.get(name)) for name in sorted(names)]

    def _of_variable(self, name: str, value: str | None) -> bytes:
        if value is None:
            return self._note(VARIABLE + name, NOTHING, even_nothing=True)
        if name != "PWD" and self._secrets.is_secret(name, value):  # that one is a folder
            self._labels.add(VARIABLE + name)
            return NOTHING
        text = self._secrets.without_password(value)
        return self._note(VARIABLE + name, joined(name, os.fsencode(text)))


def _uses_any(names: Names, *builtins: str) -> bool:
    return any(path.kind == "global" and path.root in builtins for path in names.reads)


def _variables_named_by(texts: set[str]) -> set[str]:
    """There are many ways to read the environment, so every text is tried as a name in it."""
    names = {text for text in texts if len(text) < LONG and _NAME.fullmatch(text)}
    placeholders = {name for text in texts for name in _PLACEHOLDER.findall(text)}
    return names | {name for name in os.environ if name in placeholders or _is_made_of(name, texts)}


def _is_made_of(name: str, texts: set[str]) -> bool:
    """Whether two of the texts give that name, as a prefix and a setting's name give APP_MODEL."""
    return any(
        (name[:at] in texts or name[: at + 1] in texts)
        and (name[at:] in texts or name[at + 1 :] in texts)
        for at in range(1, len(name) - 1)
        if name[at] == "_"
    )
