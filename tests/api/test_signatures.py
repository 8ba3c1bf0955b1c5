"""Each entry point spells its options out, for editors and `help()`. This holds them together."""

import inspect
import typing

import pytest

import runpool
from runpool import Group, Limiter, Queue, sync
from runpool._values.options import NO_KEY
from runpool.redis import RedisLimiter

ADMISSION = [("priority", 0), ("key", NO_KEY), ("weight", 1), ("cost", None)]
ATTEMPT = [("timeout", None), ("retry", None)]
JOB = ADMISSION + ATTEMPT

# A map lists `timeout` and `retry` first, as the job options that most calls use.
MAP = [
    ("concurrency", None),
    ("limiter", None),
    ("cancel_scope", None),
    ("stop", None),
    ("on_settled", None),
    ("progress", False),
    ("checkpoint", None),
    *ATTEMPT,
    *ADMISSION,
]
# Only a stream hands results over as it goes.
STREAM = [("ordered", True), ("buffer", None), *MAP]
# A cancel scope belongs to an event loop, and a blocking caller has none.
BLOCKING_MAP = [option for option in MAP if option[0] != "cancel_scope"]
BLOCKING_STREAM = [option for option in STREAM if option[0] != "cancel_scope"]
# The others stop at the first failure.
SETTLED = [("max_failures", None)]
# A thread cannot be stopped.
IN_THREAD = [option for option in JOB if option[0] != "timeout"]
# A block cannot be run again, and its caller can put a deadline around it. Only it can be refused.
BLOCK = [*ADMISSION, ("wait", True)]
# An id and a place at the front are for one job of a queue, so `add_all` has neither.
QUEUED = [("id", None), ("front", False), *JOB]

OPTIONS = {
    runpool.map_concurrent: MAP,
    runpool.map_settled: SETTLED + MAP,
    runpool.for_each: MAP,
    runpool.stream_concurrent: STREAM,
    runpool.stream_settled: SETTLED + STREAM,
    sync.map_concurrent: BLOCKING_MAP,
    sync.map_settled: SETTLED + BLOCKING_MAP,
    sync.for_each: BLOCKING_MAP,
    sync.stream_concurrent: BLOCKING_STREAM,
    sync.stream_settled: SETTLED + BLOCKING_STREAM,
    sync.Limiter.run: IN_THREAD,
    sync.Limiter.__call__: IN_THREAD,
    sync.Limiter.slot: BLOCK,
    Limiter.run: JOB,
    Limiter.__call__: JOB,
    Limiter.slot: BLOCK,
    RedisLimiter.run: JOB,
    RedisLimiter.__call__: JOB,
    RedisLimiter.slot: BLOCK,
    Queue.add: QUEUED,
    Queue.put: QUEUED,
    Group.add: QUEUED,
    Group.add_all: JOB,
}


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"


def options_of(function):
    work = ("self", "fn", "fns", "args", "items")
    return [p for p in inspect.signature(function).parameters.values() if p.name not in work]


def defaults_of(function):
    return [(option.name, option.default) for option in options_of(function)]


@pytest.mark.parametrize("function", OPTIONS, ids=name_of)
def test_names_order_and_defaults(function):
    assert repr(defaults_of(function)) == repr(OPTIONS[function])  # 0 is not False


@pytest.mark.parametrize("function", OPTIONS, ids=name_of)
def test_options_are_keyword_only_except_where_there_is_no_function_to_come_first(function):
    kind = "POSITIONAL_OR_KEYWORD" if OPTIONS[function] is BLOCK else "KEYWORD_ONLY"
    assert {option.kind.name for option in options_of(function)} == {kind}


@pytest.mark.parametrize(
    "family", [[MAP, STREAM, BLOCKING_MAP, BLOCKING_STREAM], [JOB, QUEUED]], ids=["map", "job"]
)
def test_a_job_option_has_one_type(family):
    """The families differ in that a map knows its item's type, which its functions are given."""
    family = family + [SETTLED + options for options in family]
    functions = [function for function, options in OPTIONS.items() if options in family]
    for name, _ in JOB:
        assert len({function.__annotations__[name] for function in functions}) == 1, name


@pytest.mark.parametrize("wrap", [Limiter.__call__, sync.Limiter.__call__])
def test_a_wrappers_overloads_have_its_options(wrap):
    assert [defaults_of(overload) for overload in typing.get_overloads(wrap)] == [OPTIONS[wrap]] * 2


@pytest.mark.parametrize("name", [name for name in sync.__all__ if name.islower()])
def test_a_blocking_maps_overloads_have_its_options(name):
    overloads = typing.get_overloads(function := getattr(sync, name))
    assert overloads
    for overload in overloads:
        (keywords,) = typing.get_args(typing.get_type_hints(overload)["options"])
        assert set(typing.get_origin(keywords).__annotations__) == set(dict(OPTIONS[function]))


@pytest.mark.parametrize(
    ("blocking", "plain", "make"),
    [(sync.Limiter, Limiter, "__init__"), (sync.RedisLimiter, RedisLimiter, "connect")],
)
def test_a_blocking_limiter_has_all_that_the_async_one_has(blocking, plain, make):
    names = [name for name in dir(plain) if not name.startswith("_")]
    assert [name for name in dir(blocking) if not name.startswith("_")] == names
    for name in {make, *names} - {"run"}:
        ours, theirs = getattr(blocking, name), getattr(plain, name)
        if isinstance(theirs, property):
            assert (ours.fset is None) == (theirs.fset is None), name
        else:
            assert defaults_of(ours) == defaults_of(theirs), name


def test_a_queue_has_defaults_for_the_options_of_an_attempt_alone():
    assert [option for option in defaults_of(Queue) if option[0] in dict(JOB)] == ATTEMPT


def test_every_entry_point_is_listed_here():
    public = [getattr(module, name) for module in (runpool, sync) for name in module.__all__]
    for kind in [each for each in (*public, RedisLimiter) if inspect.isclass(each)]:
        public += [
            getattr(kind, name) for name in dir(kind) if name[0] != "_" or name == "__call__"
        ]
    functions = filter(inspect.isfunction, public)
    assert {each for each in functions if "weight" in dict(defaults_of(each))} == set(OPTIONS)
