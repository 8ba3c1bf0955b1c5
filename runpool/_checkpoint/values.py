"""How results and ids become bytes, and come back."""

from __future__ import annotations

import io
import operator
import pickle
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from .._base.credentials import is_credential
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


def encode(codec: Codec, value: object) -> str | bytes:
    if codec is not pickle or type(value) is str:
        return codec.dumps(value)
    _Pickler(buffer := io.BytesIO()).dump(value)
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
                return make, args, _without_credentials(state, base.__name__ != "Response")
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
