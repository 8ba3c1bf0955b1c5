"""Reading a Redis URL. Every part of it is obeyed, or the whole is refused.

coredis has a reader of its own, but that skips what it does not know, so that `?ssl=true` would
connect in plain text. No message here quotes a value: one that is not percent-encoded can put a
piece of the password anywhere in a URL.
"""

from __future__ import annotations

import math
import os
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from coredis.connection import Location, TCPLocation, UnixDomainSocketLocation

from ._nodes import Nodes

_SHAPE = (
    "url must look like redis://[user:password@]host[:port][/db], rediss://... or "
    "unix:///path, with special characters in the password percent-encoded"
)
_PLAIN_SCHEMES, _TLS_SCHEMES = ("redis", "valkey"), ("rediss", "valkeys")
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
# To a client, "optional" means the same as "required": a server always sends a certificate.
_VERIFY = {"required": True, "optional": True, "none": False}


def _matching(pattern: str, text: str) -> str | None:
    return text if re.fullmatch(pattern, text, re.DOTALL) else None


def _seconds(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if 0 < float(text) < math.inf else None
    return None


# What a value must be, and a function that reads it or gives None.
_Reader = tuple[str, Callable[[str], Any]]
_TEXT: _Reader = "some text", lambda text: text or None
_PATH: _Reader = "a path", lambda text: _matching("[^\0]+", text)
_FLAG: _Reader = "true or false", lambda text: _FLAGS.get(text.lower())
_SECONDS: _Reader = "a positive number of seconds", _seconds
_PARAMETERS: dict[str, _Reader] = {
    "db": ("a whole number", lambda text: int(text) if _matching("[0-9]{1,9}", text) else None),
    "username": _TEXT,
    "password": _TEXT,
    "client_name": ("ASCII without spaces", lambda text: _matching("[!-~]+", text)),
    "connect_timeout": _SECONDS,
    "stream_timeout": _SECONDS,
    "decode_responses": _FLAG,
    "noevict": _FLAG,
    "notouch": _FLAG,
    "ssl": _FLAG,
    "ssl_ca_certs": _PATH,
    "ssl_certfile": _PATH,
    "ssl_keyfile": _PATH,
    "ssl_check_hostname": _FLAG,
    "ssl_cert_reqs": (
        "required, optional or none",
        lambda text: _VERIFY.get(text.lower().removeprefix("cert_")),
    ),
}


@dataclass(frozen=True, repr=False)
class Url:
    location: Location
    options: dict[str, Any]  # for a coredis connection
    tls: dict[str, Any] | None  # the `ssl_` parameters; None for plain text

    def nodes(self) -> Nodes:
        """The TLS files are read anew each time, so a renewed certificate is picked up."""
        context = None if self.tls is None else _tls_context(self.tls)
        return Nodes([self.location], self.options | {"ssl_context": context})


def read_url(url: str) -> Url:
    if (parts := _split(url.strip())) is None:
        raise ValueError(_SHAPE)
    scheme, location, given = parts
    options: dict[str, Any] = {}
    for name, text in given:
        if name not in _PARAMETERS:
            # After a password, this may be the rest of it: "?password=salt&pepper".
            safe = "password" not in dict(given) and _matching("[a-zA-Z_]{1,40}", name)
            raise ValueError(
                f"url has an unknown parameter{f', {name!r}' if safe else ''}. "
                f"It may have {', '.join(_PARAMETERS)}"
            )
        if name in options:
            raise ValueError(f"url gives {name} twice")
        expected, read = _PARAMETERS[name]
        if (value := read(text)) is None:
            raise ValueError(f"url's {name} must be {expected}")
        options[name] = value
    tls = {name: options.pop(name) for name in list(options) if name.startswith("ssl_")}
    secure = options.pop("ssl", scheme in _TLS_SCHEMES)
    _check_tls(scheme, secure, tls)
    return Url(location, options, tls if secure else None)


def _split(url: str) -> tuple[str, Location, list[tuple[str, str]]] | None:
    """The scheme, the place, and all else as parameters. None if the URL is misshapen."""
    if re.search("[#\t\r\n]", url):  # urlsplit would drop these, and whatever follows a "#"
        return None
    with suppress(ValueError):  # whose message may quote the password
        url.encode()
        parts = urlsplit(url)
        given = parse_qsl(parts.query, keep_blank_values=True, errors="strict")
        for name, text in ("username", parts.username), ("password", parts.password):
            if text:
                given.append((name, unquote(text, errors="strict")))
        if parts.scheme == "unix":
            if parts.path and not parts.netloc.rpartition("@")[2]:
                return parts.scheme, UnixDomainSocketLocation(unquote(parts.path)), given
        elif parts.scheme in _PLAIN_SCHEMES + _TLS_SCHEMES and "@" not in parts.path + parts.query:
            if database := parts.path.strip("/"):
                given.append(("db", database))
            if _matching(r"[^\s,;]+", host := unquote(parts.hostname or "")) and parts.port != 0:
                return parts.scheme, TCPLocation(host, parts.port or 6379), given
    return None


def _check_tls(scheme: str, secure: bool, tls: dict[str, Any]) -> None:
    if scheme == "unix" and (secure or tls):
        raise ValueError("url asks for TLS, which a unix:// socket does not have")
    if scheme in _TLS_SCHEMES and not secure:
        raise ValueError(f"url has ssl=false, but {scheme}:// means TLS")
    if tls and not secure:
        raise ValueError(f"url has {min(tls)}, but {scheme}:// is plain text: use {scheme}s://")
    if "ssl_keyfile" in tls and "ssl_certfile" not in tls:
        raise ValueError("url has ssl_keyfile, which needs ssl_certfile")
    for name in ("ssl_check_hostname", "ssl_ca_certs"):
        if tls.get(name) and tls.get("ssl_cert_reqs") is False:
            raise ValueError(f"url has {name}, but ssl_cert_reqs=none turns every check off")


def _tls_context(tls: dict[str, Any]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    verify = tls.get("ssl_cert_reqs", True)
    context.check_hostname = tls.get("ssl_check_hostname", verify)
    context.verify_mode = ssl.CERT_REQUIRED if verify else ssl.CERT_NONE
    try:
        reading = "ssl_ca_certs"
        if (path := tls.get(reading)) and os.path.isdir(path):
            context.load_verify_locations(capath=path)
        elif path:
            context.load_verify_locations(cafile=path)
        reading = "ssl_certfile and its key"
        if path := tls.get("ssl_certfile"):
            # Given no password, OpenSSL would ask at the terminal for that of an encrypted key.
            context.load_cert_chain(path, tls.get("ssl_keyfile"), password="")
    except OSError as error:
        raise ConnectionError(f"the url's {reading} cannot be read: {error.strerror}") from None
    return context
