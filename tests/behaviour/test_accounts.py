"""Callers who may be different people never share an account, and one caller never has two."""

import pytest

from tests.behaviour.helpers import conversation_of, conversations
from tests.support.upstream import MODEL

KNOWN = {"authorization": "Bearer sk-proj-7Hq2Lm9Xw4Rt6Yb1Zc8V"}
BESIDE = {"a_key": KNOWN, "a_placeholder": {"authorization": "Bearer EMPTY"}, "nothing": {}}
ALICE, BOB = "0a1b2c3d4e5f60718293", "f9e8d7c6b5a493827160"
beside_anything = pytest.mark.parametrize("beside", BESIDE.values(), ids=BESIDE)


@pytest.fixture
async def splits(start):
    """`await splits(names, beside)` gives the headers and `?parameters` whose value decides the account."""
    running, client = await start()

    async def account(name, value, beside):
        query, headers = (f"{name}={value}", beside) if name.startswith("?") else ("", beside | {name: value})
        body = {"model": MODEL, "input": "Hello."}
        async with client.session.post(f"{running.url}/responses{query}", json=body, headers=headers) as answer:
            assert answer.status == 200, await answer.text()
            await answer.read()
        return {each.id: each.account for each in await conversations(running)}[conversation_of(answer)]

    async def those_that_split(names, beside):
        found = []
        for name in names:
            alice, bob, again = [await account(name, value, beside) for value in (ALICE, BOB, ALICE)]
            assert alice == again, name
            found += [name] * (alice != bob)
        return found

    return those_that_split


@beside_anything
async def test_whatever_looks_like_a_credential_tells_callers_apart(splits, beside):
    names = ["api-key", "x-api-key", "Ocp-Apim-Subscription-Key", "x-goog-api-key", "x-portkey-api-key"]
    names += ["x-auth-token", "x-access-token", "cf-access-client-secret", "helicone-auth"]
    names += ["?key", "?api_key", "?subscription-key", "?access_token", "?apikey"]
    assert await splits(names, beside) == names


@pytest.mark.parametrize("beside", ["a_placeholder", "nothing"])
async def test_without_a_real_key_any_unknown_header_tells_callers_apart(splits, beside):
    names = ["x-acme-badge", "x-forwarded-user", "cookie"]
    assert await splits(names, BESIDE[beside]) == names


async def test_beside_a_real_key_an_unknown_header_splits_nothing(splits):
    assert await splits(["x-acme-badge", "x-build-number", "?monkey"], KNOWN) == []


async def test_projects_and_organisations_have_their_own_accounts(splits):
    names = ["OpenAI-Project", "OpenAI-Organization"]
    assert await splits(names, KNOWN) == names


@beside_anything
async def test_what_changes_with_each_request_never_splits_an_account(splits, beside):
    names = ["traceparent", "tracestate", "baggage", "sentry-trace", "x-b3-traceid", "x-amzn-trace-id"]
    names += ["x-request-id", "x-client-request-id", "x-ms-client-request-id", "idempotency-key", "x-idempotency-key"]
    names += ["x-stainless-retry-count", "x-stainless-read-timeout", "x-foldline-conversation"]
    assert await splits(names, beside) == []
