"""A request belongs to the job that makes it: one slot, one history, one timeout and one cost."""

import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress

import anyio
import httpx
import pytest
from helpers import idle
from loops import now
from outcome import Value
from sweep import WAYS, cancel_after, sweep

from runpool import (
    Adaptive,
    Breaker,
    Limiter,
    Queue,
    Rate,
    Rejected,
    Retry,
    check_response,
    current_job,
    for_each,
    map_settled,
    sync,
)
from runpool.httpx import AsyncTransport, Transport
from runpool.redis import RedisLimiter


class Api:
    """`status(host, item)` gives a reply's status. A success takes `seconds`."""

    def __init__(self, status=lambda host, item: 200, seconds=1):
        self.status, self.seconds, self.calls = status, seconds, []
        self.running = self.peak = 0

    async def __call__(self, request):
        self.calls.append((now(), item := int(request.url.path[1:])))
        status, self.running = self.status(request.url.host, item), self.running + 1
        self.peak = max(self.peak, self.running)
        try:
            await anyio.sleep(self.seconds if status == 200 else 0.01)
        finally:
            self.running -= 1
        return httpx.Response(status)

    @property
    def times(self):
        return [round(when, 3) for when, _ in self.calls]

    @asynccontextmanager
    async def through(self, limit, **options):
        """Gives a function that posts an item, and raises for an error status."""

        async def post(item, host="a"):
            check_response(await client.post(f"http://{host}/{item}", content=b"body"))

        transport = AsyncTransport(limit, httpx.MockTransport(self), **options)
        async with httpx.AsyncClient(transport=transport) as client:
            yield post
        assert idle(limit)


def failed(outcomes):
    return {n: type(each.error) for n, each in enumerate(outcomes) if not isinstance(each, Value)}


@pytest.mark.parametrize("cap", [1, 3])
async def test_a_job_lends_its_slot_for_good_and_only_its_map_bounds_it_then(clock, cap):
    async def job(item):
        jobs.add(item)
        assert len(jobs) <= 2 * cap
        for _ in range(2):
            await post(item)
            await anyio.sleep(1)
        jobs.remove(item)

    jobs, limit = set(), Limiter(cap)
    async with (api := Api()).through(limit) as post:
        await for_each(job, range(4 * cap), limiter=limit, concurrency=2 * cap)
    assert api.peak == cap and now() == pytest.approx(9)


@pytest.mark.parametrize(("cap", "seconds"), [(1, 6), (3, 2)])
async def test_its_other_requests_wait_for_that_slot_or_another(clock, cap, seconds):
    limit = Limiter(cap)
    async with (api := Api()).through(limit) as post:

        async def job(item):
            async with anyio.create_task_group() as group:
                for _ in range(3):
                    group.start_soon(post, item)

        await for_each(job, range(2), limiter=limit)
    assert api.peak == cap and now() == pytest.approx(seconds)


async def test_a_queues_job_and_a_direct_call_lend_too(clock):
    async with Api().through(limit := Limiter(1)) as post:
        async with Queue(limiter=limit) as queue:
            queue.add(post, 0)
            queue.add(post, 1)
        await limit.run(post, 2)
    assert now() == pytest.approx(3)


@pytest.mark.parametrize("key", ["a:80", "user"])
async def test_a_key_that_both_have_is_lent_and_another_is_kept(clock, key):
    async with Api().through(limit := Limiter(9, per_key=1)) as post:
        job = lambda item: post(item, "a" if key == "a:80" else f"host{item}")  # noqa: E731
        await for_each(job, range(3), limiter=limit, key=key)
    assert now() == pytest.approx(3)


@pytest.mark.parametrize("delay", [0, 0.25])
@pytest.mark.parametrize("options", [{}, {"smooth": True}, {"from_finish": True}])
async def test_the_jobs_start_is_not_charged_on_top_of_its_request(clock, options, delay):
    async def job(item):
        if delay:
            await anyio.sleep(delay)
        await post(item)

    limit = Limiter(4, rate=Rate(1, per=10, **options))
    async with (api := Api(seconds=0)).through(limit) as post:
        await for_each(job, range(4), limiter=limit)
    gaps = [after - before for before, after in zip(api.times, api.times[1:], strict=False)]
    assert gaps == pytest.approx([10 + delay] * 3, abs=delay + 0.03) and min(gaps) > 9.97


async def test_a_request_obeys_the_rate_when_it_is_sent(clock):
    async def job(item):
        await anyio.sleep(100 - now())
        await post(item)

    limit = Limiter(4, rate=Rate(1, per=10))
    async with (api := Api()).through(limit) as post:
        await for_each(job, range(3), limiter=limit)
    assert api.times == [100, 110, 120]


async def test_the_first_request_bears_the_jobs_cost(clock):
    limit = Limiter(4, rate=Rate(100, per=10, unit="tokens"))
    async with (api := Api()).through(limit) as post:
        await for_each(post, range(4), limiter=limit, cost={"tokens": 50})
    assert api.times == [0, 0, 10, 10]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("actual", "times"), [(10, [0, 1, 2]), (100, [0, 10, 20])])
async def test_correct_cost_corrects_the_latest_request(clock, shared, actual, times):
    async def job(item):
        await post(item)
        current_job().correct_cost(tokens=actual)

    limit = Limiter(rate=Rate(100, per=10, unit="tokens"))
    async with (api := Api()).through(limit, cost={"tokens": 50}) as post:
        options = {"limiter": limit, "cost": {"tokens": 0}} if shared else {}
        await for_each(job, range(3), concurrency=1, **options)
    assert api.times == times


@pytest.mark.parametrize("shared", [True, False])
async def test_the_timeout_stands_still_while_its_requests_are_in_line(clock, shared):
    async def job(item):
        await post(item)
        await anyio.sleep(4.5 if item == 29 else 0)

    limit = Limiter(30, per_key=1)
    async with Api(seconds=0.8).through(limit) as post:
        options = {"limiter": limit, "key": None} if shared else {}
        assert failed(await map_settled(job, range(30), timeout=5, **options)) == {29: TimeoutError}


async def test_the_map_reads_on_past_a_dead_host_but_not_far(clock):
    def items():
        for item in range(3000):
            assert item - len(ended) < 1100
            yield item

    api, ended = Api(lambda host, _: 502 if host == "dead" else 200, 0.1), []
    async with api.through(limit := Limiter(8, breaker=Breaker())) as post:
        job = lambda item: post(item, "dead" if item % 10 == 0 else "a")  # noqa: E731
        options = {"limiter": limit, "retry": Retry(), "on_settled": ended.append}
        outcomes = await map_settled(job, items(), **options)
    assert list(failed(outcomes)) == list(range(0, 3000, 10))
    assert max(when for when, item in api.calls if item % 10) < 1.2 * 2700 * 0.1 / 8


def with_retries(post, retries):
    """As an SDK would."""

    async def job(item):
        for left in reversed(range(retries + 1)):
            try:
                return await post(item)
            except httpx.HTTPStatusError:
                if not left:
                    raise
                await anyio.sleep(0.5)

    return job


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("items", [4, 200])
async def test_an_outage_loses_nothing_however_the_retries_are_stacked(
    clock, retries, shared, status, items
):
    api = Api(lambda *_: status if items / 100 - 1 < now() < 100 else 200, 0.5)
    async with api.through(limit := Limiter(Adaptive())) as post:
        options = {"limiter": limit if shared else None, "retry": Retry(2)}
        assert not failed(await map_settled(with_retries(post, retries), range(items), **options))
    assert now() < 160


@pytest.mark.parametrize("lasts", range(92, 120, 2))
async def test_a_job_keeps_its_share_of_the_wait_while_its_sdk_backs_off(clock, lasts):
    api = Api(lambda *_: 503 if now() < lasts else 200, 0.5)
    async with api.through(limit := Limiter(Adaptive())) as post:
        job = with_retries(post, 2)
        assert not failed(await map_settled(job, range(4), limiter=limit, retry=Retry(2)))


@pytest.mark.parametrize("retries", [0, 2])
async def test_items_that_always_fail_cost_the_others_nothing(clock, retries):
    api = Api(lambda _, item: 504 if item % 50 == 7 else 200, 0.5)
    async with api.through(limit := Limiter(Adaptive())) as post:
        job = with_retries(post, retries)
        outcomes = await map_settled(job, range(1000), limiter=limit, retry=Retry())
    assert failed(outcomes) == dict.fromkeys(range(7, 1000, 50), httpx.HTTPStatusError)
    assert now() < 150


async def test_a_server_that_stays_down_is_given_up_on_once(clock):
    async with (api := Api(lambda *_: 503)).through(limit := Limiter(Adaptive())) as post:
        outcomes = await map_settled(post, range(300), limiter=limit, retry=Retry())
    kinds = Counter(failed(outcomes).values())
    assert kinds.total() == 300 and kinds[Rejected] > 200 and len(api.calls) < 120
    assert 300 <= now() < 400


@pytest.mark.parametrize(("backend", "way"), WAYS)
def test_cancelled_at_any_step_nothing_stays_lent(backend, way):
    async def trial(steps):
        statuses, limit = iter([429, 200, 503, 200, 200]), Limiter(1, rate=Rate(9, per=1))
        async with Api(lambda *_: next(statuses), 0).through(limit) as post:
            options = {"limiter": limit, "retry": Retry(backoff=0), "timeout": 9}
            finished = await cancel_after(steps, way, lambda: for_each(post, range(2), **options))
        assert not limit._scheduler.loans and not limit._scheduler.total.used
        return finished

    sweep(backend, trial)


def test_in_blocking_code():
    def respond(request):
        with lock:
            seen.append(running := len(busy) + 1)
            busy.append(running)
            status = 503 if len(seen) == 3 else 200
        time.sleep(0.01)
        busy.pop()
        return httpx.Response(status)

    def job(item):
        check_response(client.post("http://a", content=b"body"))
        current_job().correct_cost(tokens=1)

    lock, seen, busy = threading.Lock(), [], []
    limit = sync.Limiter(2, rate=Rate(130, per=999, unit="tokens"), max_wait=20)
    transport = Transport(limit, httpx.MockTransport(respond), cost={"tokens": 30})
    with httpx.Client(transport=transport) as client:
        options = {"retry": Retry(backoff=0), "timeout": 20, "cost": {"tokens": 0}}
        sync.for_each(job, range(12), limiter=limit, **options)
    assert len(seen) == 13 and max(seen) <= 2 and idle(limit)


async def test_on_a_redis_limiter(two_backends, redis):
    async def job(item):
        await post(item)
        current_job().correct_cost(tokens=3)

    rates, api = [Rate(7, per=999), Rate(20, per=999, unit="tokens")], Api(seconds=0.01)
    async with RedisLimiter.connect(redis.url, name="t", concurrency=1, rate=rates) as limit:
        with anyio.fail_after(30):
            async with api.through(limit, cost={"tokens": 1}) as post:
                await for_each(job, range(6), limiter=limit, cost={"tokens": 1})
            with pytest.raises(anyio.WouldBlock):
                await limit.slot(cost={"tokens": 3}, wait=False).__aenter__()
            await limit.run(anyio.sleep, 0, cost={"tokens": 2})
    assert api.peak == 1


async def test_a_maps_own_adaptive_learns_from_jobs_that_lend(clock):
    async with (api := Api()).through(limit := Limiter(100)) as post:
        await for_each(post, range(300), limiter=limit, concurrency=Adaptive())
    assert api.peak > 30


@pytest.mark.parametrize("options", [{"concurrency": Adaptive()}, {"breaker": Breaker()}])
@pytest.mark.parametrize("status", [429, 500])
async def test_a_good_request_before_the_bad_one_does_not_keep_a_job_going(clock, options, status):
    async def job(item):
        await post(100)
        await post(item)

    api = Api(lambda _, item: status if item == 9 else 200, 0.1)
    async with api.through(limit := Limiter(**options)) as post:
        with anyio.fail_after(200):
            outcomes = await map_settled(job, range(10), limiter=limit, retry=Retry())
    assert list(failed(outcomes)) == [9] and len(api.calls) < 60


async def test_jobs_of_several_requests_ride_out_an_outage(clock):
    async def job(item):
        for _ in range(3):
            await post(item)

    api = Api(lambda *_: 503 if 0.15 < now() < 100 else 200, 0.1)
    async with api.through(limit := Limiter(8, breaker=Breaker())) as post:
        assert not failed(await map_settled(job, range(8), limiter=limit, retry=Retry()))
    assert now() < 140


async def test_a_job_whose_request_is_given_up_on_waits_for_its_place(clock):
    async def job(item):
        with suppress(Rejected, httpx.HTTPStatusError):
            await post(item)
        busy.add(item)
        await anyio.sleep(0.01)
        assert len(busy) <= 2
        busy.remove(item)

    busy, limit = set(), Limiter(2, breaker=Breaker())
    async with Api(lambda *_: 503).through(limit) as post:
        await for_each(job, range(100), limiter=limit)


@pytest.mark.parametrize("inner", ["map", "limiter"])
async def test_a_job_lends_to_the_requests_of_the_jobs_inside_it(clock, inner):
    async def job(item):
        await (for_each(post, range(2)) if inner == "map" else Limiter(2).run(post, item))

    async with (api := Api()).through(limit := Limiter(2)) as post:
        await for_each(job, range(4), limiter=limit)
    assert api.peak == 2


async def test_jobs_may_go_on_to_each_others_keys(clock):
    async def job(hosts):
        for host in hosts:
            await post(0, host)

    async with Api().through(limit := Limiter(9, per_key=1)) as post:
        await for_each(job, ["ab", "ba"], limiter=limit, key=lambda hosts: f"{hosts[0]}:80")
    assert now() == pytest.approx(2)


@pytest.mark.parametrize("shares_limiter", [True, False])
async def test_one_hosts_outage_loses_no_job_that_has_no_key(clock, shares_limiter):
    api = Api(lambda host, _: 502 if host == "b" and 2 < now() < 10 else 200, seconds=0.1)
    limit = Limiter(Adaptive(max=8))
    options = {"limiter": limit} if shares_limiter else {"concurrency": 8}
    async with api.through(limit) as post:
        job = lambda item: post(item, "a" if item % 20 else "b")  # noqa: E731
        assert not failed(await map_settled(job, range(1000), retry=Retry(), **options))
