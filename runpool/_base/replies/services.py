"""What is particular to a service or an HTTP client. Each row says where it came from."""

from __future__ import annotations

import re
from enum import Enum
from typing import NamedTuple


class Meaning(Enum):
    REFUSAL = "the item is fine, and the server wants time"
    TROUBLE = "the server is down or overloaded"
    NO_CREDIT = "the account can pay for no item, and no wait cures that"
    BAD_ITEM = "the item would fail again"
    UNKNOWN = "nothing to go by"
    LIKE_TROUBLE = "it may be the server's trouble, or else a mistake such as a wrong password"


PUSHBACK = (Meaning.REFUSAL, Meaning.TROUBLE, Meaning.NO_CREDIT)  # which no item is to blame for

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})


def _rows(meaning: Meaning, names: str) -> dict[str, Meaning]:
    return dict.fromkeys(names.lower().split(), meaning)


# An error body's `code`, `type` or `reason`, in lower case. It outranks the status, and a stream's
# error has nothing else.
CODES = {
    # OpenAI's guides to error codes and rate limits
    **_rows(Meaning.NO_CREDIT, "insufficient_quota credit_balance_exhausted"),
    **_rows(Meaning.NO_CREDIT, "organization_spend_limit_exceeded project_spend_limit_exceeded"),
    **_rows(Meaning.NO_CREDIT, "organization_usage_limit_exceeded"),
    # Anthropic's pages on errors and rate limits
    **_rows(Meaning.NO_CREDIT, "enforced_spend_limit_reached billing_error"),
    # The throttling errors of botocore's standard retry mode that `REFUSAL_WORDS` misses
    **_rows(
        Meaning.REFUSAL,
        """RequestLimitExceeded ProvisionedThroughputExceededException LimitExceededException
        BandwidthLimitExceeded TransactionInProgressException PriorRequestNotComplete""",
    ),
    # Its transient ones, which come with a 400
    **_rows(Meaning.TROUBLE, "RequestTimeout RequestTimeoutException"),
}

# Any other code is read by its words, as `rateLimitExceeded`, `capacity_exceeded` and `SlowDown`.
REFUSAL_WORDS = re.compile(r"rate.?limit|throttl|capacity|too.?many.?requests|slow.?down")
# In mid-stream, so are OpenAI's `server_error` and Anthropic's `overloaded_error` and `api_error`.
TROUBLE_WORDS = re.compile(r"server.?error|internal|overload|unavailable|timeout|^api_error")
# What the body of a 402 says if it is about the account. Stripe's is about one card.
NO_CREDIT_WORDS = re.compile(r"(?i)\bcredits\b|(insufficient|no).(credit|balance)\b(?! card)")

# gRPC's statuses that are the server's trouble. `RESOURCE_EXHAUSTED` is a refusal.
GRPC_TROUBLE = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN", "ABORTED")

# Patterns for how an error body's `message` begins, where its code is shared with other errors.
MESSAGES = {
    "Request too large": Meaning.BAD_ITEM,  # OpenAI's 429, from users' reports
    # Azure OpenAI's, for a request that is above the tokens for a whole minute. Likewise.
    "Requests to .{0,150} token rate limit .{0,99} after 86400 seconds": Meaning.BAD_ITEM,
    "Your credit balance is too low": Meaning.NO_CREDIT,  # Anthropic's 400, likewise
    "You have reached your specified API usage limits": Meaning.NO_CREDIT,  # its page on errors
    "Your prepayment credits are depleted": Meaning.NO_CREDIT,  # Gemini's 429, from users' reports
    "You have exceeded a secondary rate limit": Meaning.REFUSAL,  # GitHub's 403, likewise
}

# Headers that name a wait, the most exact first, with the unit of a bare number.
WAIT_HEADERS = {
    "retry-after-ms": "ms",  # Azure OpenAI's page on quotas, and the OpenAI SDK
    "x-ms-retry-after-ms": "ms",  # azure-core
    "x-amz-retry-after": "ms",  # botocore
    "retry-after": "",  # RFC 9110
}

# Fields of a body that name a wait: Google's `RetryInfo`, and Discord's page on rate limits.
WAIT_FIELDS = ("retryDelay", "retry_after")


class QuotaHeaders(NamedTuple):
    """`{}` in a name stands for "limit", "remaining" or "reset"."""

    name: str
    unit: str
    is_bucket: bool  # it refills steadily, and the reset is when it is full. Else it is a window.


QUOTA_HEADERS = [
    # OpenAI's guide to rate limits. Azure OpenAI sends the same names.
    QuotaHeaders("x-ratelimit-{}-requests", "requests", True),
    QuotaHeaders("x-ratelimit-{}-tokens", "tokens", True),
    QuotaHeaders("x-ratelimit-{}-project-tokens", "tokens", True),
    # Anthropic's page on rate limits
    QuotaHeaders("anthropic-ratelimit-requests-{}", "requests", True),
    QuotaHeaders("anthropic-ratelimit-tokens-{}", "tokens", True),
    QuotaHeaders("anthropic-ratelimit-input-tokens-{}", "tokens", True),
    QuotaHeaders("anthropic-ratelimit-output-tokens-{}", "tokens", True),
    QuotaHeaders("ratelimit-{}", "requests", False),  # early IETF drafts
    QuotaHeaders("x-ratelimit-{}", "requests", False),  # GitHub's and Discord's pages
    QuotaHeaders("x-rate-limit-{}", "requests", False),  # the same, in another spelling
]


def _classes(packages: str, names: str, meaning: Meaning) -> dict[str, Meaning]:
    return {f"{package}.{name}": meaning for package in packages.split() for name in names.split()}


# The classes that no shape serves for, by top-level package and name. The nearest base counts.
CLASSES = {
    # A connection has failed, dropped or timed out. These need not have one of Python's as their
    # cause, and yet must count before anything has succeeded.
    **_classes("builtins", "ConnectionError TimeoutError", Meaning.TROUBLE),
    **_classes("httpx httpx2", "TransportError", Meaning.TROUBLE),
    **_classes("requests", "ConnectionError Timeout ChunkedEncodingError", Meaning.TROUBLE),
    **_classes("aiohttp", "ClientConnectionError ClientPayloadError", Meaning.TROUBLE),
    **_classes("urllib", "URLError", Meaning.TROUBLE),
    **_classes("http", "IncompleteRead", Meaning.TROUBLE),
    **_classes("botocore", "ConnectionError HTTPClientError IncompleteReadError", Meaning.TROUBLE),
    **_classes("openai anthropic", "APIConnectionError", Meaning.TROUBLE),
    # These look the same, and would come again.
    **_classes("httpx httpx2", "UnsupportedProtocol LocalProtocolError", Meaning.BAD_ITEM),
    **_classes("ssl", "SSLCertVerificationError", Meaning.BAD_ITEM),
    **_classes("aiohttp", "ClientConnectorCertificateError", Meaning.BAD_ITEM),
    # Ours, which an SDK may have wrapped, and whose cause has been dealt with.
    **_classes("runpool", "RunpoolError", Meaning.UNKNOWN),
}

# A proxy's answer to CONNECT is given only as text, by httpcore and by `http.client`.
PROXY_WANTS_A_LOGIN = re.compile(r"^407 |Tunnel connection failed: 407")
