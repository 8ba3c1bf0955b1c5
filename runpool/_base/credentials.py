"""Telling a credential by its name, and keeping credentials out of text that is stored or shown."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

# A name is judged by its last word, so PASSWORD_RULES and TOKEN_LIMIT are ordinary settings.
_ALWAYS = re.compile(
    r"(api|access|secret)(key|token)s?|secrets?|passw(or)?ds?|pwd|passphrase|credentials?"
    r"|auth|authorization|bearer|cookies?"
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
_ISSUED = re.compile(r"(Bearer )?(?=\D*\d)[\w.~+/=:|-]{16,}", re.ASCII)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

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
    if words[-2:] == ["key", "id"]:  # AWS_ACCESS_KEY_ID is replaced together with its secret
        words.pop()
    before, last = words[-2:]
    if last in ("key", "keys"):
        joined = words[-3] + before if len(words) > 2 else before  # "OpenAI" splits in two
        return any(_BEFORE_A_SECRET_KEY.fullmatch(word) for word in (before, joined))
    if last == "token":
        return not _BEFORE_A_PLAIN_TOKEN.fullmatch(before)
    return bool(_ALWAYS.fullmatch(last))


def is_surely_credential(name: str, text: str | bytes | None) -> bool:
    """Whether a new text under this name can be taken for a replaced credential, and ignored.

    To hide too much does no harm, but to ignore a model's YES_TOKEN does. So a token needs either a
    name that says what it is for, or the look of an issued one: a long run that has a digit in it.
    """
    if not is_credential(name):
        return False
    before, last = _words(name)[-2:]
    if last != "token" or _BEFORE_A_SECRET_TOKEN.fullmatch(before) or text is None:
        return True
    return bool(_ISSUED.fullmatch(text if isinstance(text, str) else str(text, "latin-1")))


def _words(name: str) -> list[str]:
    return ["", "", *(word.lower() for word in _WORD.findall(name))]


def without_credentials(text: str, known: Iterable[str] = ()) -> str:
    """Drop each URL's user and query, and mask what is `known` or is named as a credential."""
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    for hint, pattern, replacement in _CLEANING:
        if any(map(text.__contains__, hint)):  # a search for nothing takes longer than a job
            text = pattern.sub(replacement, text)
    return text


def _masked(found: re.Match[str]) -> str:
    return f"{found[1]}{found[2]}***" if is_credential(found[1]) else found[0]


_CLEANING: list[tuple[tuple[str, ...], re.Pattern[str], Any]] = [
    (("@",), _USER, ""),
    (("?", "#"), _QUERY, lambda found: found[1]),
    (("Bearer ", "Basic "), _SCHEME, r"\1 ***"),
    (("=", "':", '":', "', b"), _NAMED, _masked),
    (("-", "Authorization: "), _HEADER, _masked),
]
