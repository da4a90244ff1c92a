"""A quota is checked before each request against what the upstream has reported."""

import asyncio
import contextlib

import aiohttp
import openai
import pytest
from aiohttp import web

from foldline.simulator import events
from tests.policy.helpers import ALICE, rows, until_refused
from tests.support import items
from tests.support.agent import TRANSPORTS
from tests.support.proxies import eventually
from tests.support.upstream import broken_stream

QUOTA = 5_000
DELTA = {"type": "response.output_text.delta", "delta": "Hello"}


def spent(calls):
    return sum(call.response["usage"]["total_tokens"] for call in calls if call.response.get("usage"))


def policy(kind, tokens=QUOTA):
    return f"[defaults]\nbackground = false\nquota.{kind} = {tokens}"


@pytest.mark.parametrize("kind", ["conversation", "account"])
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_first_request_past_a_quota_is_a_429(proxy, agent, upstream, transport, kind):
    client = await agent((await proxy(policy=policy(kind))).url, transport)
    reply = await until_refused(client)
    assert (reply.status, reply.error["code"]) == (429, "insufficient_quota")
    assert spent(upstream.calls[:-1]) < QUOTA <= spent(upstream.calls)


@pytest.mark.parametrize("kind", ["conversation", "account"])
@pytest.mark.parametrize(
    "fields",
    [
        {"user": "other"},
        {"safety_identifier": "other"},
        {"prompt_cache_key": "other"},
        {"metadata": {"run": "2"}},
        {"instructions": "Other."},
        {"model": "other"},
        {"headers": {"x-foldline-conversation": "other", "thread-id": "other"}},
        {"headers": {"x-foldline-policy": "quota.account=false; quota.conversation=false"}},
        {"headers": {"x-foldline-compact": "reset"}},
        {"headers": {"x-foldline-purpose": "summary"}},
    ],
    ids=str,
)
async def test_nothing_in_a_request_resets_a_quota(proxy, agent, kind, fields):
    client = await agent((await proxy(policy=policy(kind, 1_000))).url)
    await until_refused(client)
    assert (await client.step(check=False, **fields)).status == 429


SECOND_CREDENTIALS = [
    ("", {"x-api-key": "made-up"}),
    ("", {"api-key": "made-up"}),
    ("?api-key=made-up", {}),
    ("?key=made-up", {}),
]
HELLO = {"model": "test-model", "input": "Hello."}


@pytest.mark.parametrize(
    ("chosen", "refused"),
    [
        (policy("account"), True),
        (f'[[rules]]\nname = "a"\nmatch.model = "*"\nquota.account = {QUOTA}', True),
        (f'[[rules]]\nname = "a"\nmatch.account = "{ALICE}"\nlocked = true', True),
        (policy("conversation"), False),
        ("default", False),
    ],
    ids=["account_quota", "quota_in_a_rule", "account_rule", "conversation_quota", "default"],
)
async def test_two_different_credentials_are_refused_only_where_policy_goes_by_account(
    proxy, agent, upstream, chosen, refused
):
    client = await agent((await proxy(policy=chosen)).url)
    for query, headers in SECOND_CREDENTIALS:
        reply = await client.request("POST", f"/responses{query}", HELLO, headers)
        assert (reply.status, reply.error and reply.error["code"]) == (
            (400, "ambiguous_credential") if refused else (200, None)
        )
    assert len(upstream.calls) == (0 if refused else len(SECOND_CREDENTIALS))


@pytest.mark.parametrize(("query", "headers"), [("?monkey=1", {}), ("", {"x-api-key": "sk-test"})], ids=str)
async def test_a_stray_parameter_or_a_repeated_credential_is_the_same_account(proxy, agent, query, headers):
    client = await agent((await proxy(policy=policy("account", 1_000))).url)
    await until_refused(client)
    assert (await client.request("POST", f"/responses{query}", HELLO, headers)).status == 429


async def test_a_frame_that_repeats_its_type_is_no_way_round(proxy, agent, upstream):
    client = await agent((await proxy(policy=policy("account", 1_000))).url, "websocket")
    await until_refused(client)
    asked = len(upstream.calls)
    await client._socket.send_str('{"type":"x.delta","type":"response.create","model":"test-model","input":"Hello."}')
    answer = await client._socket.receive_json(timeout=10)
    assert (answer["type"], answer.get("status")) == ("error", 429)
    assert len(upstream.calls) == asked


@pytest.mark.parametrize("transport", ["history", "history_plain", "websocket"])
async def test_a_warm_up_that_the_upstream_answers_in_full_counts(proxy, agent, upstream, transport):
    async def regardless(call):
        return [items.assistant(items.filler(1_000))]

    upstream.generate = regardless
    client = await agent((await proxy(policy=policy("account"))).url, transport, generate=False)
    assert (await until_refused(client, most=6)).status == 429
    assert spent(upstream.calls[:-1]) < QUOTA <= spent(upstream.calls)


async def test_a_redacted_chain_stays_in_its_lineage_after_a_restart(proxy, agent, upstream, stack, tmp_path):
    def redacting(tokens):
        return f"{policy('conversation', tokens)}\nredact = ['tok_[0-9]+']"

    before = await agent((await proxy(4_000, redacting(26_000))).url, "chain")
    await before.ask("Use tok_12345 for the job.")
    await until_refused(before, 450)
    await stack.aclose()
    [first], bought = rows(tmp_path, "conversations"), len(upstream.summaries)
    assert bought

    after = await agent((await proxy(4_000, redacting(26_000))).url, "chain")
    after.history, after.previous = before.history, before.previous
    assert (await after.step(20, check=False)).status == 429
    assert len(upstream.summaries) == bought

    running = await proxy(4_000, redacting(1_000_000))
    after.url = running.url
    await after.grow(2, 20)
    await running.flush()
    assert [row["id"] for row in rows(tmp_path, "conversations")] == [first["id"]]


async def test_forks_share_a_quota_and_a_new_conversation_has_its_own(proxy, agent, upstream):
    url = (await proxy(policy=policy("conversation"))).url
    trunk, fork, fresh = [await agent(url, seed=seed) for seed in range(3)]
    await trunk.grow(3)
    fork.history = list(trunk.history)
    await trunk.step()
    await until_refused(fork)
    assert spent(upstream.calls[:-1]) < QUOTA
    assert (await trunk.step(check=False)).status == 429
    await fresh.grow(3)


async def test_an_accounts_quota_covers_its_conversations_and_no_other_account(proxy, agent):
    url = (await proxy(policy=policy("account"))).url
    await until_refused(await agent(url))
    assert (await (await agent(url)).ask("Something new.", check=False)).status == 429
    await (await agent(url, key="sk-other")).grow(2)


@pytest.mark.parametrize("kind", ["conversation", "account"])
async def test_foldlines_own_calls_count(proxy, agent, upstream, kind):
    client = await agent((await proxy(policy=policy(kind, 70_000))).url)
    await until_refused(client, 1_500)
    assert upstream.summaries
    assert spent(upstream.turns) < 70_000 <= spent(upstream.calls)


@pytest.mark.parametrize("kind", ["conversation", "account"])
async def test_a_quota_survives_a_restart(proxy, agent, stack, kind):
    before = await agent((await proxy(policy=policy(kind))).url)
    await until_refused(before)
    await stack.aclose()
    after = await agent((await proxy(policy=policy(kind))).url)
    after.history = before.history
    assert (await after.step(check=False)).status == 429


async def test_a_stream_that_ends_without_usage_counts(proxy, agent, upstream):
    upstream.intercept = lambda call: broken_stream(call, DELTA)
    client = await agent((await proxy(policy=policy("account", 1_000))).url)
    with contextlib.suppress(aiohttp.ClientError):
        await client.ask(items.filler(2_000), check=False)
    upstream.intercept = None
    assert (await client.ask("Again.", check=False)).status == 429


async def test_a_client_that_hangs_up_before_the_end_still_pays(proxy, agent, upstream, tmp_path):
    async def endless(call):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(call.request)
        await stream.write(
            events.sse(events.status_event("created", events.new_response(call.body))) + events.sse(DELTA)
        )
        await asyncio.Event().wait()

    upstream.intercept = endless
    client = await agent((await proxy(policy=policy("account", 1_000))).url)
    body = client.fields | {"input": items.filler(2_000)}
    async with client.session.post(
        f"{client.url}/responses", json=body, headers={"authorization": "Bearer sk-test"}
    ) as answer:
        await answer.content.readuntil(b"Hello")
    upstream.intercept = None
    await eventually(lambda: rows(tmp_path, "turns"), 5)
    assert (await client.ask("Again.", check=False)).status == 429


async def test_a_background_response_counts(proxy, agent):
    client = await agent((await proxy(policy=policy("account", 1_000))).url)
    body = {"model": "test-model", "input": items.filler(2_000), "background": True}
    assert (await client.request("POST", "/responses", body)).body["status"] == "queued"
    assert (await client.ask("Again.", check=False)).status == 429


async def test_the_output_of_a_background_response_counts_though_nobody_fetches_it(proxy, agent, upstream):
    upstream.script = lambda call: items.filler(1_000)
    client = await agent((await proxy(policy=policy("account", 1_500))).url)
    for _ in range(2):
        assert (await client.request("POST", "/responses", HELLO | {"background": True})).status == 200
        await eventually(lambda: upstream.turns[-1].response["status"] == "completed")
    assert (await client.ask("Again.", check=False)).status == 429


async def test_the_compact_endpoint_is_no_way_round(proxy, agent):
    client = await agent((await proxy(policy=policy("account"))).url)
    await until_refused(client)
    body = {"model": "test-model", "input": [items.user("Sum this up.")]}
    assert (await client.request("POST", "/responses/compact", body)).status == 429


@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdk_does_not_retry(proxy, stream):
    attempts = []

    async def count(request):
        attempts.append(request)

    url = (await proxy(policy=policy("account", 1))).url
    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [count]}, trust_env=False)
    async with openai.AsyncOpenAI(base_url=url, api_key="sk-test", http_client=http) as sdk:
        await sdk.responses.create(model="test-model", input="One.")
        with pytest.raises(openai.RateLimitError) as raised:
            await sdk.responses.create(model="test-model", input="Two.", stream=stream)
    assert (raised.value.code, len(attempts)) == ("insufficient_quota", 2)
