"""What each reply means. The headers and bodies are in the forms that the services document."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runpool import RetryAfter
from runpool._base.replies.headers import Headers
from runpool._base.replies.reading import Reply, read_reply
from runpool._base.replies.services import QUOTA_HEADERS, WAIT_HEADERS, Meaning

REFUSAL, TROUBLE, NO_CREDIT, BAD_ITEM, UNKNOWN, _ = Meaning
DATE, UNIX = {"Date": "Wed, 01 May 2030 12:00:00 GMT"}, 1903867200


def github(remaining):
    return DATE | {"X-RateLimit-Remaining": remaining, "X-RateLimit-Reset": UNIX + 3000}


def openai(requests, tokens):
    return {
        "x-ratelimit-remaining-requests": requests,
        "x-ratelimit-reset-requests": "1.5s",
        "x-ratelimit-remaining-tokens": tokens,
        "x-ratelimit-reset-tokens": "6m0s",
    }


def error(**fields):
    return json.dumps({"error": fields})


ANTHROPIC = DATE | {
    "anthropic-ratelimit-input-tokens-remaining": 0,
    "anthropic-ratelimit-input-tokens-reset": "2030-05-01T12:00:20Z",
}
GOOGLE = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}]
DISCORD = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 1, "X-RateLimit-Reset-After": 2.5}
TOO_LARGE = error(message="Request too large for gpt-4o", code="rate_limit_exceeded")


@pytest.mark.parametrize(
    ("status", "headers", "body", "meaning", "wait"),
    [
        (429, {}, "", REFUSAL, None),
        (429, {"Retry-After": "2.0"} | github(0), "", REFUSAL, 2),
        (429, {"retry-after-ms": 250, "Retry-After": 1}, "", REFUSAL, 0.25),
        (429, openai(0, 900), "", REFUSAL, 1.5),
        (429, openai(0, 0), "", REFUSAL, 360),
        (429, openai(5, -1), "", REFUSAL, None),
        (429, ANTHROPIC, "", REFUSAL, 20),
        (429, DISCORD, "", REFUSAL, 2.5),
        (429, {}, '{"message": "Slow down.", "retry_after": 0.529}', REFUSAL, 0.529),
        (429, {}, error(status="RESOURCE_EXHAUSTED", details=GOOGLE), REFUSAL, 37),
        (429, {"RateLimit": '"api";r=0;t=55'}, "", REFUSAL, 55),
        (429, {"RateLimit": '"day";r=9;t=5000, "minute"; r=0; t=8'}, "", REFUSAL, 8),
        (429, {"RateLimit-Reset": 9}, "", REFUSAL, 9),
        (429, github(4990), "", REFUSAL, None),
        (403, github(0), "", REFUSAL, 3000),
        (403, {"Retry-After": 60}, "", REFUSAL, 60),
        (403, github(9), '{"message":"You have exceeded a secondary rate limit"}', REFUSAL, None),
        (403, github(4990), "", BAD_ITEM, None),
        (503, {"Retry-After": 5}, "", REFUSAL, 5),
        (503, {}, "<Error><Code>SlowDown</Code></Error>", REFUSAL, None),
        (503, github(4990), "", TROUBLE, None),
        (503, {"X-RateLimit-Reset": 3000}, "", TROUBLE, None),
        *[(status, {}, "", TROUBLE, None) for status in (408, 425, 500, 502, 504, 520, 529)],
        *[(status, {}, "", BAD_ITEM, None) for status in (400, 401, 404, 407, 413, 422)],
        *[(status, {}, "", UNKNOWN, None) for status in (200, 302, 409, 501, 505)],
        (200, github(0), "", UNKNOWN, None),
        (429, {"Retry-After": 5}, TOO_LARGE, BAD_ITEM, None),
        (403, {}, error(errors=[{"reason": "userRateLimitExceeded"}]), REFUSAL, None),
        (400, {}, error(code="RATE-LIMITED"), REFUSAL, None),
        (498, {}, error(code="capacity_exceeded"), REFUSAL, None),
        (498, {}, "", TROUBLE, None),
        (402, {"Retry-After": 3}, error(message="Too many credits are in flight"), REFUSAL, 3),
        (402, {}, "", BAD_ITEM, None),
        (402, {}, error(message="Insufficient credits. Add more."), NO_CREDIT, None),
        (402, {}, error(message="Insufficient Balance"), NO_CREDIT, None),
        (429, {}, error(message="Your prepayment credits are depleted."), NO_CREDIT, None),
        (413, {"Retry-After": 5}, TOO_LARGE, BAD_ITEM, None),
        (500, {"x-should-retry": "false"}, "", BAD_ITEM, None),
        (400, {"x-should-retry": "true"}, "", UNKNOWN, None),
        (429, {}, error(type="insufficient_quota"), NO_CREDIT, None),
        (429, {}, error(details={"error_code": "enforced_spend_limit_reached"}), NO_CREDIT, None),
        (400, {}, error(message="Your credit balance is too low to go on."), NO_CREDIT, None),
        (400, {}, error(message='Bad prompt: {"code": "insufficient_quota"}'), BAD_ITEM, None),
    ],
)
def test_a_reply(status, headers, body, meaning, wait):
    assert read_reply(Reply(status, Headers(headers), body, ""))[:2] == (meaning, wait)


def test_from_headers_reads_them_the_same_way():
    assert RetryAfter.from_headers({"RateLimit": '"api";r=0;t=55'}).seconds == 55
    assert RetryAfter.from_headers(github(4990)).seconds == 1


def test_hugging_faces_policy():
    policy = {"RateLimit-Policy": '"fixed window";"api";q=500;w=300'}
    (quota,) = Headers(policy | {"RateLimit": '"api";r=489;t=189'}).quotas()
    assert (quota.limit, quota.remaining, quota.reset, quota.is_bucket) == (500, 489, 189, False)


NAMES = [row.name.format(part) for row in QUOTA_HEADERS for part in ("limit", "remaining", "reset")]
NAMES += [*WAIT_HEADERS, "date", "ratelimit", "ratelimit-policy"]
PIECES = ["0", "-1", "nan", "inf", "1e999", "9" * 5000, "1s" * 5000, "," * 5000, "²", ";r=", ";t="]
PIECES += ["9999-12-31T23:59:59-23:59", "0001-01-01T00:00:00+23:59", "1 Jan 99999999999 0:0", '"']
PIECES += ['"retry_after":', '"code":', "<Code>", ".", "{" * 5000, " " * 5000, "\x00"]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=9), max_size=5).map("".join)


class Repeating(list):
    def items(self):
        return self


@given(
    st.sampled_from([200, 403, 429, 503]), st.lists(st.tuples(st.sampled_from(NAMES), TEXT)), TEXT
)
def test_nothing_that_a_server_sends_makes_it_raise(status, pairs, body):
    headers = Headers(Repeating(pairs))
    figures = [read_reply(Reply(status, headers, body, "")).wait]
    figures += [figure for quota in headers.quotas() for figure in quota[3:]]
    assert all(each is None or 0 <= each < math.inf for each in figures)
    assert max(map(len, headers.values()), default=0) <= 1000
