"""A URL is obeyed or refused, never half read."""

import pytest
import trustme
from redis_connections import chain, refusal, shares_its_limits
from redis_helpers import connect
from redis_servers import Server, free_port

pytestmark = pytest.mark.usefixtures("redis_installed")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://localhost?ssl_cert_reqs=required", "plain text: use rediss://"),
        ("valkey://localhost?ssl_ca_certs=/ca", "plain text: use valkeys://"),
        ("redis://localhost?ssl=false&ssl_certfile=/c", "plain text"),
        ("redis://localhost?tls=true", "unknown parameter, 'tls'"),
        ("redis://localhost?SSL=true", "unknown parameter, 'SSL'"),
        ("redis://localhost?ssl", "ssl must be true or false"),
        ("redis://localhost?ssl=hunter", "ssl must be true or false"),
        ("rediss://localhost?ssl=false", "means TLS"),
        ("unix:///sock?ssl=true", "does not have"),
        ("rediss://localhost?ssl_keyfile=/k", "needs ssl_certfile"),
        ("rediss://localhost?ssl_cert_reqs=hunter", "required, optional or none"),
        ("rediss://localhost?ssl_cert_reqs=none&ssl_check_hostname=1", "every check off"),
        ("rediss://localhost?ssl_cert_reqs=none&ssl_ca_certs=/ca", "every check off"),
        ("rediss://localhost?ssl_ca_certs=", "must be a path"),
        ("redis://localhost/db3", "db must be a whole number"),
        ("redis://localhost/1/2", "db must be a whole number"),
        ("redis://localhost/-1", "db must be a whole number"),
        ("redis://localhost/1?db=2", "db twice"),
        ("redis://localhost?db=1&db=2", "db twice"),
        ("redis://:hunter@localhost?password=hunter2", "password twice"),
        ("redis://localhost?password=a&hunter", r"unknown parameter\."),
        ("redis://localhost?noreply=true", "unknown parameter, 'noreply'"),
        ("redis://localhost?connect_timeout=nan", "positive number"),
        ("redis://localhost?client_name=a+b", "without spaces"),
        ("redis://localhost?password=a#hunter", "must look like"),
        ("redis://:hun\nter@localhost", "must look like"),
        ("redis://:hunter%ff@localhost", "must look like"),
        ("redis://user:hunter", "must look like"),
        ("redis://:[hunter]@localhost:x", "must look like"),
        ("redis://localhost,localhost", "must look like"),
        ("unix://tmp/sock", "must look like"),
        ("unix://:hunter/2@/sock", "must look like"),
        ("redis+sentinel://localhost", "must look like"),
    ],
)
def test_refused(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        connect(url)
    assert "hunter" not in chain(caught.value)


async def test_obeyed(two_backends, redis):
    redis.cli("ACL", "SETUSER", "a@b", "on", ">p&w", "~*", "&*", "+@all")
    place = f"127.0.0.1:{redis.port}"
    for n, (url, expected) in enumerate(
        [
            (f"valkey://{place}/3", "db=3"),
            (f" REDIS://{place}/?db=4&ssl=false\n", "db=4"),
            (f"unix://a%40b:p%26w@{redis.socket}?db=5", "db=5 user=a@b"),
            (f"redis://{place}?username=a%40b&password=p%26w", "user=a@b"),
            (f"redis://{place}?client_name=me&connect_timeout=2&stream_timeout=2.5", "name=me"),
            (f"redis://{place}?noevict=true", "flags=Pe"),
        ]
    ):
        async with connect(url, name=str(n)):
            lines = redis.cli("CLIENT", "LIST").splitlines()
            assert any(set(expected.split()) <= set(line.split()) for line in lines), url
    for flag in ("True", "false"):
        await shares_its_limits(f"{redis.url}?decode_responses={flag}", flag)


@pytest.fixture
def tls(tmp_path):
    """A server that demands a client's certificate, and whose own is for localhost."""
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    issued = authority.issue_cert("localhost")
    issued.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    files = ["--tls-cert-file", both, "--tls-key-file", both, "--tls-ca-cert-file", ca]
    with Server("--tls-port", port, *files):
        yield port


@pytest.mark.parametrize(
    "url",
    [
        "rediss://localhost:{port}?ssl_ca_certs={at}/ca&ssl_certfile={at}/both",
        "valkeys://localhost:{port}?ssl_ca_certs={at}/ca&ssl_certfile={at}/cert&ssl_keyfile={at}/key",
        "redis://localhost:{port}?ssl=true&ssl_ca_certs={at}/ca&ssl_certfile={at}/both",
        "rediss://127.0.0.1:{port}?ssl_ca_certs={at}/ca&ssl_certfile={at}/both&ssl_check_hostname=0",
        "rediss://127.0.0.1:{port}?ssl_cert_reqs=CERT_NONE&ssl_certfile={at}/both",
    ],
)
async def test_tls(two_backends, tls, tmp_path, url):
    await shares_its_limits(url.format(port=tls, at=tmp_path))


async def test_tls_that_fails_says_why(two_backends, tls, tmp_path):
    mine, trusted = f"ssl_certfile={tmp_path}/both", f"ssl_ca_certs={tmp_path}/ca"
    for rest, message in [
        (f"localhost:{tls}?{mine}", "certificate verify failed"),
        (f"localhost:{tls}?{mine}&ssl_cert_reqs=optional", "certificate verify failed"),
        (f"127.0.0.1:{tls}?{mine}&{trusted}", "certificate verify failed: IP address mismatch"),
        (f"localhost:{tls}?ssl_ca_certs={tmp_path}/none", "ssl_ca_certs cannot be read: No such"),
        (f"localhost:{tls}?ssl_certfile={tmp_path}/cert", "ssl_certfile and its key cannot be"),
    ]:
        assert message in str(await refusal(f"rediss://{rest}"))


async def test_asking_for_tls_never_gives_plain_text(two_backends, redis):
    await refusal(f"{redis.url}?ssl=true", lease=2)
    assert "hello" not in redis.command_stats()
