"""Telling a credential by its name, and keeping credentials out of text that is stored or shown.

Under a doubtful name, such as `YES_TOKEN`, a text must also look like one: 16 or more characters,
with a digit and no spaces.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

# A name is judged by its last word, so PASSWORD_RULES and TOKEN_LIMIT are ordinary settings.
_ALWAYS = re.compile(
    r"(api|access|secret)(key|token)s?|secrets?|\w*passw(or)?ds?|pwd|passphrase|credentials?"
    r"|auth|authorization|bearer|cookies?|(connection|conn)str(ing)?"
)
# Most keys are not credentials (sort_key), and most tokens are (GITHUB_TOKEN). The word before
# the last tells the exceptions.
_BEFORE_A_SECRET_KEY = re.compile(
    r"\w*api|access|secret|private|auth|app|client|consumer|account|admin|master|service|signing"
    r"|license|subscription|openai|anthropic|gemini|google|azure|aws|stripe"
)
_BEFORE_A_PLAIN_TOKEN = re.compile(
    r"bos|eos|eot|pad|padding|sep|separator|cls|unk|unknown|mask|special|start|stop|end|first|last"
    r"|max|min|per|next|page|continuation|split|prefix|suffix|delimiter|target|placeholder"
)
_BEFORE_A_SECRET_TOKEN = re.compile(
    rf"{_BEFORE_A_SECRET_KEY.pattern}|oauth|bearer|refresh|session|bot|git|gitlab|github|gh|hf|hub"
)
# A PAT is a personal access token, but `pat` is as often a pattern.
_BEFORE_A_SECRET_PAT = re.compile(r"git|gitlab|github|gh|hub|azure|devops|ado|jira|airtable|docker")
_ISSUED = re.compile(r"(Bearer )?(?=\D*\d)[\w.~+/=:|-]{16,}", re.ASCII)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/]*)(?=@)")
# As in a query, in `host=a password='b c'`, and in `Server=a;Pwd={b;c}`.
_PAIR = re.compile(r"""(?<![^\s?&;])([\w-]+)=('[^']*'|"[^"]*"|\{[^}]*\}|[^\s&;]*)""")
_IS_CONNECTION = re.compile(r"[\w+.:-]+://\S+|\w[\w ]*=.*[ ;]\w+=.*")

_USER = re.compile(r"(?<=://)[^\s/]*@")
_QUERY = re.compile(r"""(/[^\s/?#"'<>]*)[?#][^\s"<>]*[^\s"'<>),.]""")
_SCHEME = re.compile(r"\b(Bearer|Basic) [\w.~+/=-]{8,}")
_NAMED = re.compile(r"""(?<![\w-])([\w-]+)(["']?(?:=b?["']?|: ?b?["']|, b["']))([^\s"'&,;]+)""")
# Without quotes, only a name that is no ordinary word will do: "invalid token: expired".
_HEADER = re.compile(r"""(?<![\w-])(Authorization|\w+-[\w-]+)(: (?:[A-Z][a-z]+ )?)([^\s"',;]+)""")
_SHORTEST_SECRET = 6  # characters. A shorter one, such as "none", is too like an ordinary word.


@functools.lru_cache(1024)
def is_credential(name: str) -> bool:
    """Whether a variable, key or header of this name may hold a credential, and so is hidden."""
    words = _words(name)
    before, last = words[-2:]
    if last in ("key", "keys"):
        joined = words[-3] + before if len(words) > 2 else before  # "OpenAI" splits in two
        return any(_BEFORE_A_SECRET_KEY.fullmatch(word) for word in (before, joined))
    if last == "token":
        return not _BEFORE_A_PLAIN_TOKEN.fullmatch(before)
    if last == "pat":
        return bool(_BEFORE_A_SECRET_PAT.fullmatch(before)) or name.endswith("_PAT")
    return bool(_ALWAYS.fullmatch(last))


def is_credential_file(path: str | os.PathLike[str]) -> bool:
    return is_credential(os.path.splitext(os.path.basename(path))[0])


def is_surely_credential(name: str, text: str | bytes | None) -> bool:
    """Whether a new text under this name can be taken for a replaced credential, and ignored.

    To hide too much does no harm, but to ignore a model's YES_TOKEN does. So a token needs either a
    name that says what it is for, or the look of an issued one: a long run that has a digit in it.
    """
    if not is_credential(name):
        return False
    before, last = _words(name)[-2:]
    if text is None:
        return True
    text = text if isinstance(text, str) else str(text, "latin-1")
    if last.startswith("conn"):  # it names a server too, so only its password is left out
        return not _IS_CONNECTION.fullmatch(text)
    surely = {"token": _BEFORE_A_SECRET_TOKEN, "pat": _BEFORE_A_SECRET_PAT}.get(last)
    return bool(surely is None or surely.fullmatch(before) or _ISSUED.fullmatch(text))


def _words(name: str) -> list[str]:
    """Those of a name, up to the one that says what it holds."""
    words = ["", "", *(word.lower() for word in _WORD.findall(name))]
    if words[-2:] == ["key", "id"]:  # AWS_ACCESS_KEY_ID is replaced together with its secret
        return words[:-1]
    if words[-3:-1] == ["bearer", "token"]:  # and then whose it is
        return words[:-1]
    if words[-2] in ("connection", "conn") and words[-1] in ("string", "str"):
        return [*words[:-2], "connectionstring"]
    return words


class Secrets:
    """Tells which settings are credentials, and remembers each one that it has seen."""

    def __init__(self) -> None:
        self.seen: set[str] = set()  # doubtful ones too, since to hide too much does no harm

    def is_secret(self, name: str, value: Any) -> bool:
        """A credential is text, or a collection of texts. A number or a regex so named is none."""
        if not is_credential(name):
            return False
        members = [value]
        if type(value) in (dict, list, tuple, set, frozenset):
            members = list(value.values() if type(value) is dict else value)
        if not all(each is None or issubclass(type(each), str | bytes) for each in members):
            return "Cookie" in type(value).__name__
        self.seen.update(each for each in members if type(each) is str)
        return all(is_surely_credential(name, each) for each in members)

    def note_among(self, fields: dict[Any, Any]) -> None:
        for name, value in fields.items():
            if type(name) is type(value) is str:
                self.is_secret(name, value)

    def without_password(self, text: str) -> str:
        """A URL or a connection string loses its credentials. Other text stays as it is."""

        def unless_secret(pair: re.Match[str]) -> str:
            return f"{pair[1]}=" if self.is_secret(pair[1], pair[2]) else pair[0]

        if ("=" in text or "@" in text) and _IS_CONNECTION.fullmatch(text):
            self.seen.update(password for _, password in _PASSWORD_IN_URL.findall(text))
            return _PAIR.sub(unless_secret, _PASSWORD_IN_URL.sub(r"\1", text))
        return text


def known_credentials(*namespaces: Mapping[Any, Any]) -> set[str]:
    """The texts that are named as credentials in those, the environment or the main script."""
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    environment = {name: value for name, value in os.environ.items() if name != "PWD"}  # a folder
    pairs = [pair for each in (environment, main, *namespaces) for pair in list(each.items())]
    return {v for name, v in pairs if type(name) is type(v) is str and is_credential(name)}


def masked(text: str, known: Iterable[str]) -> str:
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def without_credentials(text: str, known: Iterable[str] = ()) -> str:
    """Drop each URL's user and query, and mask what is `known` or is named as a credential."""
    text = masked(text, known)
    for hint, pattern, replacement in _CLEANING:
        if any(map(text.__contains__, hint)):  # a search for nothing takes longer than a job
            text = pattern.sub(replacement, text)
    return text


def _masked_if_named(found: re.Match[str]) -> str:
    return f"{found[1]}{found[2]}***" if is_credential(found[1]) else found[0]


_CLEANING: list[tuple[tuple[str, ...], re.Pattern[str], Any]] = [
    (("@",), _USER, ""),
    (("?", "#"), _QUERY, lambda found: found[1]),
    (("Bearer ", "Basic "), _SCHEME, r"\1 ***"),
    (("=", "':", '":', "', b"), _NAMED, _masked_if_named),
    (("-", "Authorization: "), _HEADER, _masked_if_named),
]
