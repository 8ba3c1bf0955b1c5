"""Errors say what happened in words, and never show a password."""

import base64
import logging
from contextlib import asynccontextmanager
from urllib.parse import quote

import anyio
import coredis
import pytest
from coredis.connection import TCPLocation
from coredis.credentials import AbstractCredentialProvider, UserPassCredentialProvider
from redis_connections import PAGE, SERVER_RIGHTS, chain, greeting, pretend_server, refusal
from redis_connections import shares_its_limits as shares
from redis_helpers import connect
from redis_servers import Server, free_port

from runpool.redis import StoreUnavailable
from runpool.redis._client import Connector

pytestmark = pytest.mark.usefixtures("redis_installed")

PASSWORD = "hunter2 \"é'\\/@#:" + "hunter2" * 30


@pytest.fixture(autouse=True)
def every_log(caplog):
    caplog.set_level(logging.DEBUG)


def ways_to_give_a_password(port):
    place, provider = ("127.0.0.1", port), UserPassCredentialProvider("default", PASSWORD)

    @asynccontextmanager
    async def entered():
        async with coredis.RedisCluster(*place, password=PASSWORD) as client:
            yield client

    def sentinel():
        options = {"password": PASSWORD}
        return coredis.Sentinel([TCPLocation(*place)], sentinel_kwargs=options).primary_for("main")

    return [
        f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}",
        f"redis://127.0.0.1:{port}?password={quote(PASSWORD, safe='')}",
        lambda: coredis.Redis(*place, password=PASSWORD),
        lambda: coredis.Redis(*place, credential_provider=provider),
        lambda: coredis.RedisCluster(*place, password=PASSWORD),
        sentinel,
        entered,
    ]


async def all_that_is_shown(url):
    with pytest.raises(Exception) as raw:
        async with Connector(url).connect("t"):
            pass
    return chain(await refusal(url)) + chain(raw.value)


async def test_a_password_is_used_and_never_shown(two_backends, caplog):
    with Server("--requirepass", PASSWORD) as server:
        for n, way in enumerate(ways := ways_to_give_a_password(server.port)[:4]):
            await shares(way, str(n))
        async with connect(ways[0], lease=2) as limit:
            shown = repr(limit)
            server.kill()
            with pytest.raises(StoreUnavailable) as lost:
                await limit.statistics()
        server.start()
        assert "needs a password" in str(await refusal(server.url))
        shown += await all_that_is_shown(ways[0].replace("@", "x@"))
    assert "the user name or password was refused" in shown
    assert "hunter" not in shown + chain(lost.value) + caplog.text


async def test_a_server_without_hello_echoes_its_arguments(two_backends, caplog):
    with Server(config='rename-command HELLO ""') as server:
        assert "hunter" in server.cli("HELLO", 3, "AUTH", "default", PASSWORD)
        for way in ways_to_give_a_password(server.port):
            shown = await all_that_is_shown(way)
            assert "hunter" not in shown + caplog.text
            assert "Redis 7 or later" in shown


@pytest.mark.parametrize("frame", [b"-ERR %s\r\n", b"-WRONGPASS %s\r\n", b"+%s\r\n", b":%s\r\n"])
async def test_a_greeting_echoed_in_any_form(two_backends, caplog, frame):
    async with pretend_server(lambda data: frame % (b"echo" + base64.b64encode(data))) as port:
        for way in ways_to_give_a_password(port):
            shown = await all_that_is_shown(way) + caplog.text
            assert base64.b64encode(b"*5\r\n$5\r\nH").decode() not in shown


@pytest.mark.parametrize("echo", [PASSWORD[:9], PASSWORD[-20:], repr(PASSWORD.encode())[9:30]])
async def test_a_password_echoed_after_the_greeting(two_backends, caplog, echo):
    def answer(data):
        return greeting() if b"HELLO" in data else f"-ERR upstream refused {echo}\r\n".encode()

    async with pretend_server(answer) as port:
        for way in ways_to_give_a_password(port)[:4]:
            shown = chain(await refusal(way))
            assert "may repeat the password" in shown
            assert echo not in shown + caplog.text
        assert "upstream refused" in str(await refusal(f"redis://:other@127.0.0.1:{port}"))


async def test_an_error_in_the_users_code_shows_its_place_and_not_its_message(
    two_backends, redis, caplog
):
    class Broken(AbstractCredentialProvider):
        async def get_credentials(self):
            raise ConnectionError(PASSWORD)

    for way, expected in [
        (lambda: coredis.Redis.from_url("redis://localhost:hunter"), "raised ValueError"),
        (lambda: coredis.Redis("127.0.0.1", redis.port, credential_provider=Broken()), "provider"),
    ]:
        shown = await all_that_is_shown(way)
        assert "hunter" not in shown + caplog.text
        assert expected in shown and f"at {__file__}:" in shown


async def test_a_function_that_gives_no_client(two_backends):
    async def awaited():
        pass

    with pytest.raises(TypeError, match="not an async one"):
        connect(awaited)
    for wrong in (None, "redis://:hunter@localhost", coredis.Sentinel([])):
        shown = str(await refusal(lambda wrong=wrong: wrong))
        assert "must give a coredis.Redis" in shown and "hunter" not in shown
    nowhere = await refusal(lambda: coredis.Redis.from_url("redis://:hunter/2@localhost"))
    assert "with no host" in str(nowhere)


async def test_the_wrong_kind_of_server(two_backends, redis):
    assert "Connection refused" in str(await refusal(f"redis://127.0.0.1:{free_port()}"))
    assert "no database of that number" in str(await refusal(f"{redis.url}/99"))
    with Server("--replicaof", "127.0.0.1", redis.port) as replica:
        assert f"{replica.port} is a read-only replica" in str(await refusal(replica.url))
    with Server(sentinel=True) as sentinel:
        assert "is a Sentinel" in str(await refusal(sentinel.url))
        sentinels = coredis.Sentinel([TCPLocation("127.0.0.1", sentinel.port)])
        assert "no service called 'x'" in str(await refusal(lambda: sentinels.primary_for("x")))
    with Server("--cluster-enabled", "yes", "--cluster-port", free_port()) as empty:
        assert "no Cluster node serves" in str(await refusal(empty.url))
        told = str(await refusal(f"{empty.url}/99"))
        assert "only database 0" in told or "no database of that number" in told  # on Valkey 9
    for reply, words in [
        (greeting("6.2.14"), "is Redis 6"),
        (b"-NOPROTO unsupported protocol version\r\n", "Redis 7 or later"),
        (b"HTTP/1.1 400\r\n", "not Redis"),
    ]:
        async with pretend_server(lambda _, reply=reply: reply) as port:
            assert words in str(await refusal(f"redis://127.0.0.1:{port}"))


@pytest.mark.parametrize("taken", ["resetchannels", "resetkeys", "-eval", "-time", "-ssubscribe"])
async def test_a_missing_right(two_backends, redis, taken):
    assert redis.cli(*SERVER_RIGHTS, taken) == "OK"
    url = f"redis://app:password@127.0.0.1:{redis.port}"
    assert "the ACL user lacks a right (" in str(await refusal(url))


@pytest.mark.parametrize(
    ("option", "right"),
    [
        ("db=1", "select"),
        ("client_name=me", "client|setname"),
        ("noevict=true", "client|no-evict"),
        ("notouch=true", "client|no-touch"),
    ],
)
async def test_an_option_names_the_right_that_it_lacks(two_backends, redis, option, right):
    if redis.cli(*SERVER_RIGHTS, f"-{right}") != "OK":
        pytest.skip(f"this server has no {right}")
    url = f"redis://app:password@127.0.0.1:{redis.port}?{option}"
    told = str(await refusal(url))
    assert f"lacks a right (+{right}, which {option.partition('=')[0]} needs)" in told
    # The manual's rights are enough, with any that it says to add.
    to_add = [f"+{right}"] if f"`+{right}`" in PAGE else []
    assert redis.cli(*SERVER_RIGHTS, *to_add) == "OK"
    await shares(url)


async def test_the_options_under_the_documented_rights(two_backends, redis):
    redis.cli(*SERVER_RIGHTS)
    url = f"redis://app:password@127.0.0.1:{redis.port}"
    await shares(f"{url}?db=1&client_name=me&noevict=false")
    assert "+client|no-evict" in str(await refusal(f"{url}?noevict=true"))
    if redis.cli("CLIENT", "NO-TOUCH", "ON") == "OK":
        await shares(f"{url}?notouch=true")
    else:
        assert "Redis 7.2" in str(await refusal(f"{url}?notouch=true"))


async def test_an_option_whose_command_the_server_lacks(two_backends):
    with Server(config='rename-command CLIENT ""\nrename-command SELECT ""') as server:
        for option in ("db=1", "client_name=me", "noevict=true", "notouch=true"):
            told = str(await refusal(f"{server.url}?{option}"))
            assert f"which {option.partition('=')[0]} needs" in told


async def test_a_right_is_named_without_quoting_the_greeting(two_backends, caplog):
    reply = f"-NOPERM {PASSWORD} may not run the 'client|no-evict' command\r\n".encode()
    async with pretend_server(lambda _: reply) as port:
        for way in ways_to_give_a_password(port):
            shown = await all_that_is_shown(way)
            assert "+client|no-evict" in shown and "hunter" not in shown + caplog.text


async def test_a_refused_subscription_is_noticed_with_no_command_in_flight(two_backends, redis):
    redis.cli(*SERVER_RIGHTS, "resetchannels")
    connector = Connector(f"redis://app:password@127.0.0.1:{redis.port}")
    with pytest.raises(Exception) as caught, anyio.fail_after(5):
        async with connector.connect("t") as connection:
            connection.subscribe("runpool:news")
            await connection.listen(print)
    assert "lacks a right" in connector.describe(caught.value)


async def test_a_frozen_server_logs_nothing_but_other_users_of_coredis_do(
    two_backends, redis, caplog
):
    redis.freeze()
    for way in (redis.url, lambda: coredis.Redis("127.0.0.1", redis.port)):
        assert "did not answer in time" in str(await refusal(way, lease=2))
    assert [record for record in caplog.records if record.name != "asyncio"] == []
    logging.getLogger("coredis").warning("theirs")
    assert "theirs" in caplog.text
