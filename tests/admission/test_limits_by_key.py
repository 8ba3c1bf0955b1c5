import anyio
import pytest
from helpers import Counted, Probe, background, echo, idle
from loops import now
from outcome import Value

from runpool import (
    Limiter,
    Queue,
    Rate,
    Retry,
    current_job,
    for_each,
    map_settled,
    stream_settled,
    sync,
)


def times_of(probe, key):
    return [time for item, time in probe.starts if item == key]


async def test_each_key_has_what_the_functions_give_it_when_it_comes_into_use(clock):
    def cap(key):
        asked.append(key)
        return {"a": 1, "b": 2}.get(key)

    asked, probe = [], Probe()
    limit = Limiter(per_key=cap, per_key_rate={"c": Rate(2, per=5)}.get)
    await for_each(probe, "abcd" * 3, limiter=limit, key=str)
    starts = [times_of(probe, key) for key in "abcd"]
    assert starts == [[0, 1, 2], [0, 0, 1], [0, 0, 5], [0, 0, 0]] and asked == list("abcd")


async def test_a_cost_may_name_a_unit_that_only_some_keys_count(clock):
    async def job(_):
        current_job().correct_cost(tokens=5)

    limit = Limiter(per_key_rate={"a": Rate(5, unit="tokens")}.get)
    outcomes = await map_settled(job, "ab", limiter=limit, key=str, cost={"tokens": 6})
    assert "never fit" in str(outcomes[0].error) and outcomes[1] == Value(None)


@pytest.mark.parametrize(
    ("option", "bad", "error"),
    [
        ("per_key", lambda: 1 / 0, "division"),
        ("per_key", lambda: 0, "what per_key returns must be a whole number"),
        ("per_key", lambda: "4", "what per_key returns must be a whole number"),
        ("per_key", lambda: echo(), "plain function"),
        ("per_key_rate", lambda: 5, "what per_key_rate returns must be a Rate"),
    ],
)
async def test_a_bad_function_fails_that_job_alone(clock, option, bad, error):
    limit = Limiter(1, rate=Rate(2, per=9), **{option: lambda key: bad() if key == "x" else None})
    outcomes = await map_settled(echo, "axxb", limiter=limit, key=str)
    assert outcomes[::3] == [Value("a"), Value("b")] and (now(), idle(limit)) == (0, True)
    assert all(error in str(each.error) for each in outcomes[1:3])


async def test_both_can_be_changed_live(clock):
    limit, probe = Limiter(per_key=1), Probe(10)
    async with background() as tasks:
        await tasks.start("map", for_each, probe, "a" * 6, limiter=limit, key=str)
        await anyio.sleep(1)
        with pytest.raises(KeyError):
            limit.per_key = {}.__getitem__
        assert limit.per_key == 1
        limit.per_key_rate = Rate(2, per=5)  # the running job counts
        limit.per_key = lambda key: 4
        await anyio.sleep(6)
        limit.per_key_rate = None
        limit.per_key = 2
    assert probe.times == [0, 1, 5, 6, 15, 16] and not tasks.errors


async def test_one_key_can_be_paused_and_resumed(clock):
    limit, probe = Limiter(), Probe()
    limit.pause(key="a")
    limit.pause(30, key="b")
    async with background() as tasks:
        await tasks.start("map", for_each, probe, "abc", limiter=limit, key=str)
        limit.resume()
        await anyio.sleep(5)
        assert not limit.statistics().paused
        limit.resume(key="a")
    assert probe.starts == [("c", 0), ("a", 5), ("b", 30)]
    with pytest.raises(TypeError, match="hashable"):
        limit.pause(key=[])


@pytest.mark.parametrize("options", [{"per_key": 1}, {"per_key_rate": lambda key: None}])
async def test_a_forgotten_key_is_an_error_and_none_is_exempt(clock, options):
    async def block():
        async with limit:
            pass

    async def add():
        queue.add(echo)

    limit, items = Limiter(**options), Counted("ab")
    async with Queue(limiter=limit) as queue:
        calls = [block, add, limit(echo), lambda: limit.run(echo), lambda: queue.put(echo)]
        for call in [
            *calls,
            limit.slot().__aenter__,
            lambda: map_settled(echo, items, limiter=limit),
        ]:
            with pytest.raises(ValueError, match="no key was given"):
                await call()
    assert items.read == 0
    for key in (None, lambda _: None):
        await for_each(probe := Probe(), "ab", limiter=limit, key=key)
        assert probe.peak == 2


@pytest.mark.parametrize("make", [Limiter, Queue, sync.Limiter])
def test_a_name_that_is_no_setting_cannot_be_assigned(make):
    with pytest.raises(AttributeError, match=r"no setting 'max_concurrency': it has concurrency"):
        make(1).max_concurrency = 2
    subclass = type("Named", (make,), {})(1)
    subclass.name = "its own affair"


@pytest.mark.parametrize("trouble", ["pause", "back-off"])
@pytest.mark.parametrize(("buffer", "b_starts_at_once"), [(None, True), (8, False)])
async def test_an_unordered_stream_reads_past_a_key_in_trouble(
    clock, trouble, buffer, b_starts_at_once
):
    async def job(item):
        if item == "a" and trouble == "back-off" and current_job().attempt == 1:
            raise OSError
        await probe(item)

    limit, probe = Limiter(2), Probe(0)
    limit.pause(30 * (trouble == "pause"), key="a")
    options = {"limiter": limit, "key": str, "retry": Retry(backoff=30), "buffer": buffer}
    async with stream_settled(job, "a" * 500 + "b", ordered=False, **options) as results:
        assert len([each async for each in results]) == 501
    assert (("b", 0) in probe.starts) == b_starts_at_once
