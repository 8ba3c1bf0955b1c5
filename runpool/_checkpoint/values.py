"""How results and ids become bytes, and come back."""

from __future__ import annotations

import io
import json
import operator
import pickle
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, quote_plus, urlsplit

from .._base.credentials import is_credential, masked
from .objects import package_of

# Loading with these runs no code, so their files need not be private.
_DATA_ONLY = ("json", "orjson", "simplejson", "ujson", "msgpack")


class Codec(Protocol):
    def dumps(self, value: Any, /) -> str | bytes: ...

    def loads(self, data: Any, /) -> Any: ...


def codec_name(codec: Codec) -> str:
    return str(getattr(codec, "__name__", type(codec).__name__))


def can_run_code(codec: Codec) -> bool:
    return codec_name(codec) not in _DATA_ONLY


def other_codec(path: Path, stored: str, given: Codec) -> ValueError:
    return ValueError(
        f"the checkpoint {path} was written with the codec {stored}, not {codec_name(given)}: "
        "pass that as codec=, or choose another path"
    )


def encode(codec: Codec, value: object, secrets: Callable[[], list[str]] = list) -> str | bytes:
    """`secrets` gives the known credentials, which are kept out of an HTTP request."""
    if codec is not pickle or type(value) is str:
        return codec.dumps(value)
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.secrets = secrets
    pickler.dump(value)
    return buffer.getvalue()


def decode(path: Path, codec: Codec, row: int, data: str | bytes) -> Any:
    try:
        return codec.loads(data)
    except Exception as error:
        raise ValueError(
            f"row {row} of the checkpoint {path} can no longer be decoded ({type(error).__name__}: "
            f"{error}): bring back what it needs, or forget() its item to have that run again"
        ) from error


def stored_id(value: object) -> str | int | bytes:
    """As SQLite's own text or integer if it fits, so that other tools can read it."""
    if type(value) is int and abs(value) < 2**63:
        return value
    if type(value) is str and (value.isascii() or value.isprintable()):
        return value
    return encode(pickle, value)


class _Pickler(pickle.Pickler):
    """It writes ordinary pickles, which name nothing of runpool's."""

    secrets: Callable[[], list[str]]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            # pydantic makes `Reply[Answer]` as it is needed, so no module has it under that name.
            generic = vars(value).get("__pydantic_generic_metadata__")
            if generic and generic["origin"] is not None:
                return operator.getitem, (generic["origin"], generic["args"])
            return NotImplemented
        for base in type(value).__mro__:
            is_message = base.__name__ in ("Request", "PreparedRequest", "Response")
            if is_message and package_of(base) in ("httpx", "httpx2", "requests"):
                make, args, state, *_ = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
                is_request = base.__name__ != "Response"
                state = _without_credentials(state, is_request)
                return make, args, _without_known(state, self.secrets(), is_request)
        return NotImplemented


def _without_credentials(state: dict[str, Any], is_request: bool) -> dict[str, Any]:
    """A changed copy of what an HTTP request or response would be pickled as."""
    state = dict(state)
    if (headers := state.get("headers")) is not None:
        state["headers"] = headers = headers.copy()
        for name in [name for name in headers if _is_secret(name, is_request)]:
            del headers[name]
        if "location" in headers:
            headers["location"] = _bare_url(headers["location"])
    for name in ("cookies", "_cookies"):
        if state.get(name) is not None:
            state[name] = type(state[name])()
    if "hooks" in state:  # requests keeps a digest's password in one
        state["hooks"] = {event: [] for event in state["hooks"]}
    if (url := state.get("url")) is not None:
        state["url"] = _bare_url(url)
    return state


def _without_known(state: dict[str, Any], secrets: list[str], is_request: bool) -> dict[str, Any]:
    """Mask them in a URL, a header or a request's body. This changes `state`."""

    def mask(value: Any) -> Any:
        text = str(value, "latin-1") if isinstance(value, bytes) else str(value)
        if (clean := masked(text, spellings)) == text:
            return value
        return clean.encode("latin-1") if isinstance(value, bytes) else type(value)(clean)

    spellings = [spelt for each in secrets for spelt in _spellings(each)]
    for name in ("url", "_content", "body") if is_request else ("url",):
        if state.get(name) and (name == "url" or isinstance(state[name], str | bytes)):
            state[name] = mask(state[name])
    for name, value in list((state.get("headers") or {}).items()):
        if (clean := mask(value)) is not value:
            state["headers"][name] = clean
    return state


@lru_cache(256)
def _spellings(secret: str) -> set[str]:
    """As it is, and as a path, a form and JSON would have it."""
    raw = secret.encode("utf-8", "replace")
    quoted = {quote(raw), quote(raw, safe=""), quote_plus(raw), json.dumps(secret)[1:-1]}
    return {secret, raw.decode("latin-1"), *quoted}


def _bare_url(url: Any) -> Any:
    """It is of the same class, without its user or any parameter that is a credential."""
    try:
        parts = urlsplit(str(url))
    except ValueError:  # a server may send anything as a location
        return url
    query = [each for each in parts.query.split("&") if not _is_secret_parameter(each)]
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="&".join(query))
    return url if bare == parts else type(url)(bare.geturl())


def _is_secret_parameter(parameter: str) -> bool:
    """In a URL, a bare `key` is usually an API's, and a signature lets anyone in."""
    name = parameter.partition("=")[0]
    return is_credential(name) or name.lower() in ("key", "sig") or "signature" in name.lower()


def _is_secret(header: str, is_request: bool) -> bool:
    """Nobody reads the request's headers from a result, so there a hint is enough."""
    hints = ("auth", "key", "token", "secret", "session", "signature") if is_request else ()
    return is_credential(header) or any(hint in header.lower() for hint in hints)
