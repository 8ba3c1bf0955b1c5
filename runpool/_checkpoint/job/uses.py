"""What a function reads, assigns to and calls, found in its bytecode.

The bytecode is what will run, and is there when the source is not. It is stepped through once, with
a stack that holds *paths* in place of values: loading `CONFIG` pushes a path, and `.model` makes it
longer. A path that is consumed in any other way counts as read, whole. So an instruction that is
not known here, as a newer Python's may be, can only make the job depend on more.
"""

from __future__ import annotations

import dis
import inspect
from dataclasses import dataclass, field
from itertools import zip_longest
from types import CodeType
from typing import Any, Literal, NamedTuple

ANY: Any = object()  # a key that is worked out as the job runs

# Instructions that leave no result on the stack, and those that take nothing from it.
_NO_RESULT = (
    "POP_",
    "STORE_",
    "DELETE_",
    "JUMP",
    "NOP",
    "NOT_TAKEN",
    "RESUME",
    "END_FOR",
    "MAKE_C",
)
_NO_OPERAND = ("LOAD_", "PUSH_NULL", "BUILD_")
_ENTERING = ("BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL")
_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE")


class Step(NamedTuple):
    is_attribute: bool
    key: Any


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...] | None  # after `from module import`


@dataclass(eq=False)
class Path:
    """Such as `CONFIG.models["big"]`. A variable is a parameter, or belongs to a closure."""

    kind: Literal["global", "variable", "import"]
    root: Any  # a name, or an `Import`
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> Path:
        return Path(self.kind, self.root, (*self.steps, *steps))

    def __str__(self) -> str:
        text = str(self.root.module if self.kind == "import" else self.root)
        for is_attribute, key in self.steps:
            text += f".{key}" if is_attribute else "[...]" if key is ANY else f"[{key!r}]"
        return text


class Constant(NamedTuple):
    value: Any


Operand = Path | Constant | None


class Call(NamedTuple):
    function: Path
    args: list[Operand]
    kwargs: dict[str, Operand]


@dataclass
class Uses:
    reads: dict[Path, None] = field(default_factory=dict)  # a set that keeps its order
    writes: list[Path] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    entered: list[Path] = field(default_factory=list)  # by `with`
    rebound: set[str] = field(default_factory=set)  # variables that are given another value
    loose: set[str] = field(default_factory=set)  # attributes of what has no path, such as a local
    texts: set[str] = field(default_factory=set)  # its string constants


def parameters(code: CodeType) -> tuple[str, ...]:
    """The names of all but `*args` and `**kwargs`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def uses_of(code: CodeType) -> Uses:
    """Those of a function, and of the functions and comprehensions inside it."""
    uses = Uses()
    pending = [(code, {*parameters(code), *code.co_freevars})]
    while pending:
        each, variables = pending.pop()
        _Stepper(each, variables, uses).run()
        constants = list(each.co_consts)
        for constant in constants:
            if inspect.iscode(constant):
                pending.append((constant, variables & set(constant.co_freevars)))
            elif isinstance(constant, tuple | frozenset):
                constants += constant
            elif isinstance(constant, str):
                uses.texts.add(constant)
    return uses


class _Stepper:
    def __init__(self, code: CodeType, variables: set[str], uses: Uses) -> None:
        self._code, self._variables, self._uses = code, variables, uses
        self._stack: list[Operand] = []
        self._keywords: tuple[str, ...] = ()  # of the next call

    def run(self) -> None:
        at_targets: dict[int, list[Operand]] = {}
        falls_through = True
        for op in dis.get_instructions(self._code):
            if not falls_through:
                self._stack = at_targets.get(op.offset, [])
            else:
                self._stack = _either(self._stack, at_targets.get(op.offset))
            if op.opcode in dis.hasjrel:
                before = list(self._stack)
                self._any_other(op, jump=True)
                at_targets[op.argval] = _either(self._stack, at_targets.get(op.argval))
                self._stack = before
            if op.opname not in ("EXTENDED_ARG", "PRECALL"):
                self._step(op)
            falls_through = not op.opname.startswith(_NO_NEXT)

    def _step(self, op: dis.Instruction) -> None:
        name, value, stack = op.opname, op.argval, self._stack
        if name in _ENTERING and isinstance(top := self._top(), Path):
            self._uses.entered.append(top)
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            self._any_other(op)
            self._replace_top(Path("global", value))
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._any_other(op)
            self._uses.writes.append(Path("global", value))
        elif name.endswith(("_DEREF", "CLASSDEREF")) or "_FAST" in name:
            self._variable(op)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Constant(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            path = self._longer(self._top(), Step(True, value))
            if path is None:
                self._uses.loose.add(value)
            self._any_other(op, operands=1)
            self._replace_top(path)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and op.argrepr == "[]"):
            holder, key = self._pop(2)
            self._push(self._longer(holder, _key_step(key)))
        elif name == "CONTAINS_OP":  # it looks up a key, as a subscript does
            self._push(self._longer(self._pop(2)[1], Step(False, ANY)))
            self._replace_top(None)
        elif name == "STORE_ATTR":
            self._write(self._pop(2)[1], Step(True, value))
        elif name == "STORE_SUBSCR":
            _, holder, key = self._pop(3)
            self._write(holder, _key_step(key))
        elif name == "COPY" and len(stack) >= value:
            original = stack[-value]
            self._push(original.then() if isinstance(original, Path) else original)
        elif name == "SWAP" and len(stack) >= value:
            stack[-1], stack[-value] = stack[-value], stack[-1]
        elif name.startswith("IMPORT_"):
            self._import(op)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[op.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            self._call(op)
        elif name == "BUILD_MAP":
            self._build_dict(self._pop(2 * value)[::2])
        elif name == "BUILD_CONST_KEY_MAP":
            keys = self._pop(value + 1)[-1]
            self._build_dict([*map(Constant, keys.value)] if isinstance(keys, Constant) else [None])
        else:
            self._any_other(op)

    def _variable(self, op: dis.Instruction) -> None:
        """Newer Pythons join two of these in one, as in STORE_FAST_LOAD_FAST."""
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        cells = (*self._code.co_cellvars, *self._code.co_freevars)
        if "FROM_DICT" in op.opname:
            self._pop(1)
        for verb, name in zip(verbs, names, strict=True):
            # A "fast" instruction on a cell moves the cell itself, to make a closure.
            matters = name in self._variables and not ("_FAST" in op.opname and name in cells)
            if verb == "LOAD":
                self._push(Path("variable", name) if matters and "CLEAR" not in op.opname else None)
                continue
            self._pop(verb == "STORE")
            if matters:
                self._uses.rebound.add(name)

    def _import(self, op: dis.Instruction) -> None:
        if op.opname == "IMPORT_FROM":
            module = self._top()
            self._push(self._longer(module, Step(True, op.argval)))
            return
        level, names = (getattr(each, "value", None) for each in self._pop(2))
        self._push(Path("import", Import(op.argval, level or 0, names)))

    def _call(self, op: dis.Instruction) -> None:
        keywords, self._keywords = self._keywords, ()
        if op.opname == "CALL_KW":
            keywords = getattr(self._pop(1)[0], "value", ())
        args = self._pop(op.argval)
        first_keyword = len(args) - len(keywords)
        for function in self._pop(2):  # the other one is Python's place for `self`
            if isinstance(function, Path):
                named = dict(zip(keywords, args[first_keyword:], strict=True))
                self._uses.calls.append(Call(function, args[:first_keyword], named))
        self._push(None)

    def _build_dict(self, keys: list[Operand]) -> None:
        """Only its keys matter, for `settings.update({"prompt": ...})`."""
        known = [key.value for key in keys if isinstance(key, Constant)]
        self._push(Constant(dict.fromkeys(known)) if len(known) == len(keys) else None)

    def _any_other(self, op: dis.Instruction, jump: bool = False, operands: int = 0) -> None:
        effect = dis.stack_effect(op.opcode, op.arg, jump=jump)
        if op.opname.startswith(_NO_RESULT):
            operands = max(-effect, 0)
        elif effect <= 0 or not op.opname.startswith(_NO_OPERAND):
            operands = max(1 - effect, 1)
        self._pop(operands)
        self._stack += [None] * (operands + effect)

    def _longer(self, path: Operand, step: Step) -> Path | None:
        if not isinstance(path, Path):
            return None
        self._uses.reads.pop(path, None)
        return path.then(step)

    def _write(self, holder: Operand, step: Step) -> None:
        if target := self._longer(holder, step):
            self._uses.writes.append(target)

    def _top(self) -> Operand:
        return self._stack[-1] if self._stack else None

    def _push(self, operand: Operand) -> None:
        self._stack.append(operand)
        if isinstance(operand, Path):
            self._uses.reads[operand] = None

    def _replace_top(self, operand: Operand) -> None:
        self._pop(1)
        self._push(operand)

    def _pop(self, count: int) -> list[Operand]:
        """An exception handler begins on a stack that is not known, so this may run short."""
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]


def _either(stack: list[Operand], other: list[Operand] | None) -> list[Operand]:
    """The stack where two branches meet, as after `key or "default"`: only what both have."""
    if other is None:
        return stack
    pairs = zip_longest(reversed(stack), reversed(other))
    return [one if one is another else None for one, another in pairs][::-1]


def _key_step(key: Operand) -> Step:
    is_named = isinstance(key, Constant) and isinstance(key.value, str | int)
    return Step(False, key.value if is_named else ANY)  # type: ignore[union-attr]
