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


def _rows(meaning: Meaning, names: str) -> dict[str, Meaning]:
    return dict.fromkeys(names.split(), meaning)


# An error body's `code` or `type`. It outranks the status, and a stream's error has nothing else.
CODES = {
    # OpenAI's guides to error codes and rate limits
    **_rows(Meaning.NO_CREDIT, "insufficient_quota credit_balance_exhausted"),
    **_rows(Meaning.NO_CREDIT, "organization_spend_limit_exceeded project_spend_limit_exceeded"),
    **_rows(Meaning.NO_CREDIT, "organization_usage_limit_exceeded"),
    # Anthropic's pages on errors and rate limits
    **_rows(Meaning.NO_CREDIT, "enforced_spend_limit_reached billing_error"),
    # The throttling errors of botocore's standard retry mode
    **_rows(
        Meaning.REFUSAL,
        """Throttling ThrottlingException ThrottledException RequestThrottled SlowDown
        RequestThrottledException TooManyRequestsException RequestLimitExceeded
        ProvisionedThroughputExceededException LimitExceededException BandwidthLimitExceeded
        TransactionInProgressException PriorRequestNotComplete EC2ThrottledException""",
    ),
    # Its transient ones, which come with a 400
    **_rows(Meaning.TROUBLE, "RequestTimeout RequestTimeoutException"),
}

# These count only in mid-stream. A reply with a status is judged by that and its headers.
STREAM_CODES = {
    **_rows(Meaning.TROUBLE, "server_error server_is_overloaded"),  # OpenAI's guide to error codes
    **_rows(Meaning.TROUBLE, "overloaded_error api_error timeout_error"),  # Anthropic's
    **_rows(Meaning.REFUSAL, "rate_limit_exceeded rate_limit_error"),  # one from each
}

# Patterns for how an error body's `message` begins, where its code is shared with other errors.
MESSAGES = {
    "Request too large": Meaning.BAD_ITEM,  # OpenAI's 429, from users' reports
    # Azure OpenAI's, for a request that is above the tokens for a whole minute. Likewise.
    "Requests to .{0,150} token rate limit .{0,99} after 86400 seconds": Meaning.BAD_ITEM,
    "Your credit balance is too low": Meaning.NO_CREDIT,  # Anthropic's 400, likewise
    "You have exceeded a secondary rate limit": Meaning.REFUSAL,  # GitHub's 403, likewise
}

# Headers that name a wait, the most exact first, with the unit of a bare number.
WAIT_HEADERS = {
    "retry-after-ms": "ms",  # Azure OpenAI's page on quotas, and the OpenAI SDK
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
]


class Carries(Enum):
    """Where an error keeps its reply."""

    RESPONSE = "in `response`"
    ITSELF = "it has a `status` and `headers` of its own"
    DICT = "in `response`, as botocore's dict"
    EVENT = "in `body`, as the event that ended a stream"
    NOTHING = "the connection has failed, dropped or timed out"


def _classes(packages: str, names: str, kind: Carries | Meaning) -> dict[str, Carries | Meaning]:
    return {f"{package}.{name}": kind for package in packages.split() for name in names.split()}


# By top-level package and name, from each client's own source. The nearest base class counts.
ERRORS = {
    **_classes("httpx httpx2", "HTTPStatusError", Carries.RESPONSE),
    **_classes("httpx httpx2", "TransportError", Carries.NOTHING),
    **_classes("httpx httpx2", "UnsupportedProtocol LocalProtocolError", Meaning.BAD_ITEM),
    **_classes("requests", "HTTPError", Carries.RESPONSE),
    **_classes("requests", "ConnectionError Timeout ChunkedEncodingError", Carries.NOTHING),
    **_classes("aiohttp", "ClientResponseError", Carries.ITSELF),
    **_classes("aiohttp", "ClientConnectionError ClientPayloadError", Carries.NOTHING),
    **_classes("urllib", "HTTPError", Carries.ITSELF),
    **_classes("urllib", "URLError", Carries.NOTHING),
    **_classes("http", "IncompleteRead", Carries.NOTHING),
    **_classes("botocore", "ClientError", Carries.DICT),
    **_classes("botocore", "ConnectionError HTTPClientError IncompleteReadError", Carries.NOTHING),
    **_classes("openai anthropic", "APIStatusError", Carries.RESPONSE),
    **_classes("openai anthropic", "APIConnectionError", Carries.NOTHING),
    **_classes("openai anthropic", "APIError", Carries.EVENT),
    **_classes("builtins", "ConnectionError TimeoutError", Carries.NOTHING),
    **_classes("ssl", "SSLCertVerificationError", Meaning.BAD_ITEM),
    **_classes("aiohttp", "ClientConnectorCertificateError", Meaning.BAD_ITEM),
    **_classes("runpool", "RunpoolError", Meaning.UNKNOWN),  # which an SDK may have wrapped
}

# A proxy's answer to CONNECT is given only as text, by httpcore and by `http.client`.
PROXY_WANTS_A_LOGIN = re.compile(r"^407 |Tunnel connection failed: 407")
