"""What an error means, by its shape. The shapes are those of real clients' errors."""

import enum
import errno
import http.client
import io
import socket
import sqlite3
from types import SimpleNamespace as Bag

import anyio
import httpx
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from loopback import serve
from loops import now

from runpool import Adaptive, Rejected, Retry, RunpoolError, check_response, map_settled
from runpool._base.replies.errors import read_error
from runpool._base.replies.services import Meaning

REFUSAL, TROUBLE, NO_CREDIT, BAD_ITEM, UNKNOWN, LIKE_TROUBLE = Meaning
WAIT = {"Retry-After": "7"}
Code = enum.Enum("Code", "NOT_FOUND RESOURCE_EXHAUSTED DEADLINE_EXCEEDED ABORTED")


def error(name="Error", *args, base=Exception, **attributes):
    made = type(name, (base,), {})(*args)
    for key, value in attributes.items():
        setattr(made, key, value)
    return made


def rpc(code, text=""):
    return error("RpcError", text, code=lambda: code, details=lambda: text)


SHAPES = {
    "on its response": (error(response=Bag(status_code=429, headers=WAIT)), REFUSAL, 7),
    "on itself": (error(status=429, headers=WAIT), REFUSAL, 7),
    "as text": (error(status_code="503"), TROUBLE),
    "stripe's": (error(http_status=402, json_body={"code": "card_declined"}), BAD_ITEM),
    "elasticsearch's": (error(status_code=429, meta=Bag(headers=WAIT)), REFUSAL, 7),
    "googleapiclient's": (
        error(status_code=403, resp={}, content=b'{"errors": [{"reason": "rateLimitExceeded"}]}'),
        REFUSAL,
    ),
    "a code beside a response": (error(code=404, response=None), BAD_ITEM),
    "a code alone": (error(code=450, details={"code": 450}), UNKNOWN),
    "an exit status": (error(status=1), UNKNOWN),
    "by its cause": (error(__cause__=error(__cause__=error(status=404))), BAD_ITEM),
    "a status outranks a cause": (error(status=400, __cause__=ConnectionError()), BAD_ITEM),
    "a stream that broke": (error(status=200, __cause__=ConnectionError()), TROUBLE),
    "mid-stream, by number": (error(body={"error": {"code": 502}}), TROUBLE),
    "mid-stream, by words": (error(response={"Error": {"Code": "throttlingException"}}), REFUSAL),
    "a prompt that is repeated": (
        error(status=400, body={"message": '"code": "throttled"'}),
        BAD_ITEM,
    ),
    "gRPC's refusal": (rpc(Code.RESOURCE_EXHAUSTED), REFUSAL),
    "gRPC's trouble": (error(status=Code.ABORTED), TROUBLE),
    "gRPC's bad item": (rpc(Code.NOT_FOUND), BAD_ITEM),
    "a message that cannot fit": (
        rpc(Code.RESOURCE_EXHAUSTED, "larger than max (5 vs. 4)"),
        BAD_ITEM,
    ),
    "a connection as its cause": (error(__cause__=ConnectionResetError()), TROUBLE),
    "as its context": (error(__context__=TimeoutError()), LIKE_TROUBLE),
    "as an argument": (error("Error", httpx.ReadError("")), LIKE_TROUBLE),
    "as an attribute": (error(reason=error(inner=ConnectionError())), LIKE_TROUBLE),
    "no route": (OSError(errno.EHOSTUNREACH, ""), LIKE_TROUBLE),
    "no such name": (socket.gaierror(), LIKE_TROUBLE),
    **{
        name: (error("Error", base=type(error(name))), LIKE_TROUBLE)
        for name in [
            "NoConnection",
            "TimedOut",
            "Unavailable",
            "Overloaded",
            "BusyLoading",
            "RateLimited",
        ]
    },
    "a database's": (sqlite3.OperationalError("database is locked"), LIKE_TROUBLE),
    "by its SQLSTATE": (error(sqlstate="57P03"), LIKE_TROUBLE),
    "another SQLSTATE": (error("OperationalError", sqlstate="28P01"), UNKNOWN),
    "a file that is missing": (FileNotFoundError(), UNKNOWN),
    "ours": (error(base=Rejected, __module__="runpool", __cause__=ConnectionError()), UNKNOWN),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape(shape):
    given, meaning, *wait = SHAPES[shape]
    assert read_error(given)[:2] == (meaning, *(wait or [None]))


@pytest.mark.parametrize(("first_fails_at", "lost"), [(0, 20), (5, 0)])
async def test_what_looks_like_trouble_is_waited_for_after_a_success(clock, first_fails_at, lost):
    async def job(item):
        await anyio.sleep(0.1)
        if item >= first_fails_at and now() < 20:
            raise error("ServerBusy")

    outcomes = await map_settled(job, range(20), concurrency=Adaptive(), retry=Retry())
    assert sum(hasattr(each, "error") for each in outcomes) == lost and (now() < 10) == bool(lost)


async def test_declined_cards_are_no_lack_of_credit(clock):
    async def charge(item):
        if 10 <= item < 25:
            said = {"code": "card_declined", "message": "Your credit card has insufficient funds."}
            raise error(http_status=402, json_body={"error": said})

    outcomes = await map_settled(charge, range(100), concurrency=Adaptive(), retry=Retry())
    assert [n for n, each in enumerate(outcomes) if hasattr(each, "error")] == [*range(10, 25)]


def test_check_response_raises_for_a_client_that_cannot():
    with (
        serve(lambda _: (429, "words", WAIT)) as server,
        urllib3.PoolManager(retries=False) as pool,
    ):
        plain = http.client.HTTPConnection("127.0.0.1", server.server_port)
        plain.request("GET", "/")
        for response in (
            pool.request("GET", server.url, preload_content=False),
            plain.getresponse(),
        ):
            with pytest.raises(RunpoolError, match="the server answered 429") as raised:
                check_response(response)
            assert read_error(raised.value)[:2] == (REFUSAL, 7)
            assert raised.value.response.read() == b"words"
        plain.close()


class Network(io.RawIOBase):
    """A response whose body has yet to be read."""

    reads, status, headers = 0, 429, WAIT

    def read(self, *_):
        Network.reads += 1

    json = text = readinto = read
    content = data = body = details = property(read)


def broken(*_):
    raise RuntimeError


class Hostile:
    __getattr__ = __repr__ = __bool__ = __eq__ = __iter__ = items = broken
    __class__ = __dict__ = property(broken)


NAMES = """status status_code http_status code response resp meta headers body details data content
    json_body sqlstate errno grpc_status_code reason""".split()  # noqa: SIM905
HUGE = ["x" * 10**7, b"{" * 10**7, [[0] * 1000] * 10**5, 10**5000, {"code": "9" * 10**6}]
ODD = [None, True, -1, 429, 200, "429", "٤٢٩", 4.29, broken, Code.ABORTED, WAIT, {1: 2}, b"\xff"]
VALUES = [*ODD, *HUGE, Hostile(), Network(), property(broken)]
INDEXES = st.integers(0, len(VALUES) - 1)  # Hypothesis would look into the values themselves
MEMBERS = st.lists(st.tuples(st.sampled_from(NAMES), INDEXES, st.booleans()), max_size=6)


def with_members(members, base):
    """Each is the class's or the instance's."""
    kind = type("Error", (base,), {name: VALUES[n] for name, n, is_own in members if not is_own})
    vars(made := kind()).update((name, VALUES[n]) for name, n, is_own in members if is_own)
    return made


@given(st.lists(st.tuples(MEMBERS, MEMBERS, st.booleans()), min_size=1, max_size=3), st.booleans())
def test_no_error_makes_it_raise_or_read_from_the_network(drawn, is_group):
    errors = []
    for own, of_response, has_response in drawn:
        errors.append(with_members(own, Exception))
        if has_response:
            vars(errors[-1])["response"] = with_members(of_response, object)
    for each, following in zip(errors, [*errors[1:], errors[0]], strict=True):
        each.__cause__ = each.__context__ = each.inner = following  # they form a circle
    reading = read_error(ExceptionGroup("", errors) if is_group else errors[0])
    assert reading.meaning in Meaning and not Network.reads
    assert reading.reply is None or len(reading.reply.body) < 10**6
