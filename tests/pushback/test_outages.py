"""`Breaker`, and the same ride through an outage that `Adaptive` gives."""

import contextlib
import gc
import itertools
import math
import pickle

import anyio
import pytest
from helpers import Counted, background, echo, idle
from loops import now, run
from outcome import Value

from runpool import (
    Adaptive,
    Breaker,
    Limiter,
    Queue,
    Rejected,
    Retry,
    RetryAfter,
    for_each,
    map_concurrent,
    map_settled,
    stream_settled,
    sync,
)

DOWN = ConnectionError
BREAKER, ADAPTIVE = Breaker(on=DOWN), Adaptive(on=DOWN)


class Server:
    """40 workers, 0.2 s a call. While it is down it fails a call in 10 ms, or lets it hang."""

    def __init__(self, down_from=0, until=math.inf, error=DOWN):
        self.down_from, self.until, self.error = down_from, until, error
        self.dead_calls, self.served, self.free_at = [], [], [0] * 40

    async def __call__(self, item=None):
        if self.down_from <= now() < self.until:
            self.dead_calls.append((now(), item))
            await anyio.sleep(math.inf if self.error is None else 0.01)
            raise self.error
        worker = self.free_at.index(min(self.free_at))
        self.free_at[worker] = done = max(self.free_at[worker], now()) + 0.2
        await anyio.sleep_until(done)
        self.served.append(item)
        return item


WAYS = {
    "Breaker": lambda: {"limiter": Limiter(32, breaker=BREAKER)},
    "Breaker by key": lambda: {"limiter": Limiter(32, breaker=BREAKER), "key": "k"},
    "Adaptive": lambda: {"concurrency": ADAPTIVE},
    "Adaptive with a key": lambda: {"concurrency": ADAPTIVE, "key": "k"},
    "Adaptive limiter": lambda: {"limiter": Limiter(ADAPTIVE)},
    "Adaptive by key": lambda: {"limiter": Limiter(200, per_key=ADAPTIVE), "key": "k"},
}


@pytest.mark.turns("way")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("begins", "error"), [(3, DOWN), (0, DOWN), (3, None)])
def test_a_batch_through_an_outage(way, begins, error):
    async def main():
        options = {"retry": Retry(3), "timeout": 5, **WAYS[way]()}
        assert await map_concurrent(server, range(2000), **options) == list(range(2000))
        assert now() < 30 + 10 + 2000 / 160

    server = Server(begins, begins + 30, error)
    run("asyncio" if begins else "trio", main)
    assert len(server.dead_calls) < 200 and len(server.served) == 2000


@pytest.mark.parametrize("way", [way for way in WAYS if "Adaptive" in way])
@pytest.mark.parametrize("begins", [0, 3])
async def test_an_adaptive_rides_out_a_server_that_refuses_everyone_for_a_while(clock, way, begins):
    server = Server(begins, begins + 30, RetryAfter(1))
    await for_each(server, range(1000), retry=Retry(3), **WAYS[way]())
    assert len(server.dead_calls) < 200


async def test_a_quota_that_comes_back_after_give_up_would_have_passed(clock):
    server = Server(1, 600, RetryAfter(600))
    await for_each(server, range(500), concurrency=ADAPTIVE, retry=Retry(3))
    assert len(server.served) == 500


@pytest.mark.parametrize("way", WAYS)
async def test_a_server_that_never_returns_ends_the_batch_soon_after_give_up(clock, way):
    server = Server(1)
    outcomes = await map_settled(server, range(1000), retry=Retry(3), **WAYS[way]())
    errors = [each.error for each in outcomes if not isinstance(each, Value)]
    assert 301 <= now() < 312 and len(errors) == 1000 - len(server.served) > 0
    tried = {item for _, item in server.dead_calls}
    assert {
        n for n, each in enumerate(outcomes) if type(getattr(each, "error", 0)) is DOWN
    } == tried
    untried = [each for each in errors if type(each) is not DOWN]
    assert {(each.reason, type(each.__cause__)) for each in untried} == {("unavailable", DOWN)}
    assert "after ConnectionError" in str(untried[0])


@pytest.mark.parametrize("options", [{"per_key": 8, "breaker": BREAKER}, {"per_key": ADAPTIVE}])
@pytest.mark.parametrize("error", [DOWN, None])
@pytest.mark.parametrize("kind", ["map", "stream"])
def test_a_dead_key_hardly_delays_the_healthy_ones(options, error, kind):
    async def time_taken(hosts):
        async def fetch(item):
            await (dead if item[1] == "dead" else healthy[item[1]])(item)
            ends.append(now())

        dead, healthy, ends = Server(error=error), {host: Server(until=0) for host in "abc"}, []
        items = list(itertools.product(range(600), hosts))
        given = {"limiter": Limiter(64, **options), "key": lambda item: item[1]}
        given |= {"retry": Retry(3), "timeout": 2}
        if kind == "map":
            await map_settled(fetch, items, **given)
        else:
            async with stream_settled(fetch, items, ordered=False, **given) as results:
                assert len([each async for each in results]) == len(items)
        assert len(ends) == 1800
        return max(ends)

    assert run("asyncio", time_taken, ["dead", *"abc"]) < 1.1 * run("asyncio", time_taken, "abc")


async def test_probes_go_one_at_a_time_ever_further_apart_and_are_chosen_from_all_over(
    clock, caplog
):
    server, items, events = Server(0, 250), Counted(range(500)), []
    limit = Limiter(4, breaker=Breaker(DOWN, failures=4))
    limit.subscribe(lambda event: "breaker" in event.kind and events.append((event.kind, now())))
    await for_each(server, items, limiter=limit, retry=Retry(3, backoff=999, max_backoff=999))
    times, probes = zip(*server.dead_calls[7:], strict=True)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(set(probes)) > len(probes) / 2 and gaps[0] == pytest.approx(1)
    assert min(gaps) > 0.99 and max(gaps) == pytest.approx(10)
    assert [kind for kind, _ in events] == ["breaker_opened", "breaker_closed"]
    assert events[0][1] == 0.01 and 250 < events[1][1] < 261
    (warning,) = caplog.messages
    assert "500 job(s) are held after ConnectionError, until" in warning


async def test_a_lone_job_is_its_own_probe_and_uses_up_no_attempt(clock):
    server, limit = Server(0, 20), Limiter(breaker=Breaker(DOWN, failures=2))
    await limit.run(server, retry=Retry(3))
    assert 15 < len(server.dead_calls) < 22 and now() < 22.5


async def test_a_run_of_bad_items_does_not_pass_for_an_outage(clock):
    async def job(item):
        await anyio.sleep(0.2)
        if 100 <= item < 125:
            raise DOWN

    limit = Limiter(8, breaker=BREAKER)
    outcomes = await map_settled(job, range(2000), limiter=limit, retry=Retry(3))
    failed = {n: type(each.error) for n, each in enumerate(outcomes) if not isinstance(each, Value)}
    assert failed == dict.fromkeys(range(100, 125), DOWN) and now() < 150


@pytest.mark.parametrize("retry", [None, Retry(1), Retry(3, on=KeyError)])
async def test_a_job_that_is_not_to_be_retried_is_never_run_twice(clock, retry):
    server, limit = Server(0, 5), Limiter(2, breaker=Breaker(DOWN, failures=2))
    outcomes = await map_settled(server, range(20), limiter=limit, retry=retry)
    assert sorted([item for _, item in server.dead_calls] + server.served) == list(range(20))
    assert sum(isinstance(each, Value) for each in outcomes) == len(server.served) > 10


async def test_only_failures_in_a_row_and_of_the_right_kind_open_it(clock):
    async def attempt(error):
        try:
            async with limit.slot(key="k"):
                if error:
                    raise error
        except Exception as raised:
            return type(raised)

    limit = Limiter(breaker=Breaker(lambda error: "down" in error.args, failures=2, give_up=0))
    for error in [
        OSError("down"),
        None,
        OSError("down"),
        KeyError(),
        TimeoutError(),
    ]:
        assert await attempt(error) is (error and type(error))
    assert await attempt(None) is Rejected
    await limit.run(echo, key="another")
    await limit.run(echo)


async def test_failing_fast_while_probes_go_on(clock):
    server, events = Server(0, 3), []
    limit = Limiter(1, breaker=Breaker(DOWN, failures=1, give_up=0))
    limit.subscribe(events.append)
    async with background() as tasks:
        for n in range(3):
            await tasks.start(n, limit.run, server, key="k")
        for n in range(3, 20):
            await anyio.sleep(0.25)
            await tasks.start(n, limit.run, server, key="k")
    assert [time for time, _ in server.dead_calls] == [0, 1.25, 2.25]
    rejected = [n for n, error in tasks.errors.items() if isinstance(error, Rejected)]
    assert len(rejected) == limit.statistics().rejected == 20 - 3 - len(server.served) == 12
    told = {(event.kind, event.key) for event in events if event.kind.startswith(("br", "rej"))}
    assert told == {("breaker_opened", "k"), ("rejected", "k"), ("breaker_closed", "k")}
    assert pickle.loads(pickle.dumps(tasks.errors[1])).reason == "unavailable" and idle(limit)


async def test_a_batch_that_comes_long_after_it_gave_up_is_not_refused_on_old_news(clock):
    server, limit = Server(0, 50), Limiter(4, breaker=Breaker(DOWN, give_up=5))
    await map_settled(server, range(50), limiter=limit, retry=Retry(3))
    await anyio.sleep(100)
    await for_each(server, range(50), limiter=limit)


async def test_a_queue_waits_out_an_outage_or_is_told(clock):
    for until, status in [(now() + 5, "succeeded"), (math.inf, "failed")]:
        server, limit = Server(0, until), Limiter(4, breaker=Breaker(DOWN, failures=3, give_up=20))
        async with Queue(limiter=limit, retry=Retry(3), on_error=lambda *_: None) as queue:
            jobs = [queue.add(server, n) for n in range(30)]
        assert {job.status for job in jobs} == {status}
    assert queue.statistics().rejected == 30 - len({item for _, item in server.dead_calls})


def test_the_blocking_face():
    def job():
        raise DOWN

    limit = sync.Limiter(Adaptive(2, 9), breaker=Breaker(DOWN, failures=1, give_up=0))
    assert sync.map_concurrent(int, "123", limiter=limit, concurrency=ADAPTIVE) == [1, 2, 3]
    for error in (DOWN, Rejected):
        with pytest.raises(error):
            limit.run(job)
    assert 2 <= limit.concurrency <= 9


def test_what_it_has_learnt_carries_over_to_the_next_loop():
    limit = Limiter(breaker=Breaker(DOWN, failures=1, give_up=0))
    with pytest.raises(DOWN):
        run("asyncio", limit.run, Server())
    with pytest.raises(Rejected):
        run("trio", limit.run, echo, jumping=False)


@pytest.mark.parametrize("options", [{"breaker": BREAKER}, {"per_key": ADAPTIVE}])
async def test_keys_leave_nothing_behind(clock, options):
    class Key:
        pass

    async def job(item):
        if item % 2:
            raise DOWN

    limit = Limiter(**options)
    await map_settled(job, range(300), limiter=limit, key=lambda _: Key())
    await anyio.sleep(301)
    limit.statistics()
    gc.collect()
    assert not any(type(each) is Key for each in gc.get_objects())


async def test_a_fault_in_on_is_the_jobs_failure_and_blocks_nobody(clock):
    limit = Limiter(1, breaker=Breaker(lambda error: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        await limit.run(Server())
    assert await limit.run(echo, 1) == 1


def test_bad_input():
    for make, error, words in [
        (lambda: Breaker(on=503), TypeError, "on must be an exception type"),
        (lambda: Breaker(DOWN, failures=0), ValueError, "failures"),
        (lambda: Breaker(DOWN, give_up=-1), ValueError, "give_up"),
        (lambda: Limiter(breaker=DOWN), TypeError, "must be a Breaker"),
        (lambda: Adaptive(5, 2), ValueError, "min must be no more than max"),
        (lambda: Adaptive(0), ValueError, "min"),
        (lambda: Adaptive(max=math.inf), ValueError, "max"),
        (lambda: Adaptive(on="429"), TypeError, "on must be"),
        (lambda: Limiter(Adaptive), TypeError, r"write Adaptive\(\)"),
        (lambda: Limiter(per_key=Adaptive), TypeError, r"write Adaptive\(\)"),
    ]:
        with pytest.raises(error, match=words):
            make()
    assert Adaptive(on=[DOWN]) == Adaptive(1, 200, on=(DOWN,))
    with pytest.raises(AttributeError):
        ADAPTIVE.max = 3


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("timeout", [10, 120])
async def test_it_gives_up_even_if_probes_are_slow(clock, way, timeout):
    options = {"retry": Retry(3), "timeout": timeout, **WAYS[way]()}
    with anyio.fail_after(300 + 10 * timeout):
        await map_settled(Server(error=None), range(200), **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seconds", [300, 1800, 86400])
async def test_a_server_that_always_names_a_long_wait_ends_the_batch(clock, way, seconds):
    with anyio.fail_after(14 * seconds if seconds <= 3600 else 5):
        await map_settled(
            Server(error=RetryAfter(seconds)), range(20), retry=Retry(3), **WAYS[way]()
        )


@pytest.mark.turns("way")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("hangs", [False, True])
async def test_scattered_bad_items_end_with_their_own_errors_and_slow_little(clock, way, hangs):
    async def job(item):
        await anyio.sleep(99 if hangs and item % 20 == 7 else 0.1)
        if item % 20 == 7:
            raise DOWN

    outcomes = await map_settled(job, range(2000), retry=Retry(3), timeout=1, **WAYS[way]())
    errors = [type(each.error) for each in outcomes if not isinstance(each, Value)]
    assert errors == [TimeoutError if hangs else DOWN] * 100 and now() < 60


@pytest.mark.parametrize("run_length", [16, 300])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("key", [None, "k"])
async def test_a_stream_gets_past_a_long_run_of_bad_items(clock, run_length, ordered, key):
    async def job(item):
        await anyio.sleep(0.1)
        if item in bad:
            raise DOWN

    bad, limit = range(100, 100 + run_length), Limiter(4, breaker=BREAKER)
    options = {"limiter": limit, "retry": Retry(3), "ordered": ordered, "key": key}
    async with stream_settled(job, range(2000), **options) as results:
        failed = [each async for each in results if not isinstance(each.outcome, Value)]
    assert sorted((each.item, type(each.outcome.error)) for each in failed) == [
        (n, DOWN) for n in bad
    ]


async def test_a_job_that_calls_its_own_limiter_does_not_keep_the_probe_from_that_call(clock):
    server, limit = Server(1, 2), Limiter(10, breaker=Breaker(DOWN, failures=2))
    options = {"limiter": limit, "concurrency": 2, "retry": Retry(3)}
    await for_each(lambda item: limit.run(server, item), range(40), **options)
    assert now() < 10


async def test_keys_whose_breakers_opened_are_forgotten_too(clock):
    class Key:
        pass

    limit = Limiter(breaker=Breaker(DOWN, failures=1, give_up=1e6))
    await map_settled(Server(), range(50), limiter=limit, key=lambda _: Key())
    await anyio.sleep(301)
    limit.statistics()
    gc.collect()
    assert not any(type(each) is Key for each in gc.get_objects())


@pytest.mark.parametrize("error", [DOWN, RetryAfter(20)])
def test_one_keys_trouble_does_not_lower_the_limit_of_the_whole_map(error):
    async def time_taken(troubled):
        async def job(item):
            await anyio.sleep(0.1)
            if troubled and item % 10 == 0:
                raise error
            ends.append(now())

        ends, options = [], {"concurrency": ADAPTIVE, "retry": Retry(3)}
        await map_settled(job, range(3000), key=lambda item: item % 10, **options)
        return max(ends)

    assert run("asyncio", time_taken, True) < 1.1 * run("asyncio", time_taken, False)


@pytest.mark.parametrize("way", WAYS)
async def test_a_probe_that_hangs_does_not_hide_the_servers_return(clock, way):
    async def job(item):
        if 1 < now() < 30:  # only a probe goes then
            hung.append(item)
            await anyio.sleep(1000)
        return await server(item)

    server, hung = Server(0, 30), []
    results = await map_concurrent(job, range(200), retry=Retry(3), **WAYS[way]())
    assert results == list(range(200)) and server.served[-1:] == hung


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seconds", [0.5, 10])
async def test_a_server_that_finishes_its_calls_before_a_restart(clock, way, seconds):
    async def job(item):
        if 5 * seconds < now() < 5 * seconds + 60:
            await anyio.sleep(0.005)
            raise DOWN
        await anyio.sleep(seconds * (0.5 + item % 17 / 17))

    await for_each(job, range(1000), retry=Retry(3), **WAYS[way]())


async def test_a_breaker_can_count_refusals(clock):
    server, limit = Server(1, 100, RetryAfter(1)), Limiter(32, breaker=Breaker((DOWN, RetryAfter)))
    await for_each(server, range(1000), limiter=limit, retry=Retry(3))
    assert len(server.dead_calls) < 200


@pytest.mark.parametrize("way", WAYS)
async def test_it_waits_for_a_probe_that_takes_longer_than_give_up(clock, way):
    async def job(item):
        await server(item)
        await anyio.sleep(400)

    server = Server(0, 30)
    await for_each(job, range(100), retry=Retry(3), **WAYS[way]())


async def test_it_waits_one_more_give_up_for_probes_that_never_end(clock):
    async def job(item):
        await anyio.sleep(0.01 if now() < 1 else math.inf)
        raise DOWN

    with pytest.raises(DOWN):
        await for_each(job, range(50), limiter=Limiter(2, breaker=BREAKER), retry=Retry(3))
    assert 601 < now() < 602


async def test_the_last_items_are_not_lost_to_a_second_outage(clock):
    """Each has failed once while others were served, as a bad item would."""

    async def job(item):
        await anyio.sleep(0.1)
        if 10 < now() < 30 or (item in victims and now() > 30 and not second):
            second.append(now()) if now() > 30 else victims.add(item)
            raise DOWN
        if second and now() < second[0] + 60:
            raise DOWN

    victims, second = set(), []
    retry = Retry(4, backoff=lambda attempt, error: 100 if attempt == 1 else 0.1)
    await for_each(job, range(3300), limiter=Limiter(32, breaker=Breaker(DOWN)), retry=retry)
    assert second


async def test_failing_fast_while_a_hung_call_keeps_the_probe_from_its_slot(clock):
    limit = Limiter(2, breaker=Breaker(DOWN, failures=1, give_up=0))
    async with background() as tasks:
        await tasks.start("hung", limit.run, anyio.sleep, 100)
        await tasks.start("down", limit.run, Server())
        await anyio.sleep(2)
        limit.concurrency = 1
        for n in range(5):
            await tasks.start(n, limit.run, echo)
        await anyio.sleep(0.01)
        assert [type(tasks.errors.get(n)) for n in range(5)].count(Rejected) == 4


async def test_a_key_that_was_given_up_on_recovers_while_the_limiter_is_busy(clock):
    async def busy():
        while True:
            await limit.run(anyio.sleep, 1, key="busy")

    async def call():
        with contextlib.suppress(DOWN, Rejected):
            await limit.run(server, key="k")

    server, limit = Server(0, 10), Limiter(4, breaker=Breaker(DOWN, failures=1, give_up=0))
    async with anyio.create_task_group() as tasks:
        for _ in range(12):
            tasks.start_soon(busy)
        while not server.served and now() < 20:
            tasks.start_soon(call)
            await anyio.sleep(0.3)
        tasks.cancel_scope.cancel()
    assert server.served


async def test_it_gives_up_on_a_server_that_hangs_until_callers_leave(clock):
    async def job():
        if now() > 0.5:
            await anyio.sleep_forever()
        raise DOWN

    limit = Limiter(breaker=Breaker(DOWN, failures=1, give_up=100))
    with pytest.raises(DOWN):
        await limit.run(job)
    await anyio.sleep(1)

    async def caller():
        with anyio.move_on_after(20):
            try:
                await limit.run(job)
            except Rejected:
                tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        while now() < 300:
            tasks.start_soon(caller)
            await anyio.sleep(1)
    assert 200 < now() < 205
