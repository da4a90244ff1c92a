"""A quota follows the credential, and counts all that went upstream, whatever became of the store or the client."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.behaviour.helpers import NOW, policy
from tests.behaviour.operating import Operator
from tests.policy.helpers import until_refused
from tests.support import items
from tests.support.proxies import eventually
from tests.support.upstream import MODEL, error_answer

KEY, OTHER_KEY, THIRD_KEY = "sk-proj-7Hq2Lm9Xw4Rt6Yb1Zc8V", "0a1b2c3d4e5f60718293", "f9e8d7c6b5a493827160"
QUOTA, ROOMY = 5_000, 100_000
HELLO = {"model": MODEL, "input": "Hello."}
APIM = "Ocp-Apim-Subscription-Key"


def quota(kind="account", tokens=QUOTA):
    return policy(f"quota.{kind} = {tokens}")


def spent(calls):
    return sum(call.response["usage"]["total_tokens"] for call in calls)


async def status(client, headers=None, query=""):
    return (await client.request("POST", f"/responses{query}", HELLO, headers)).status


async def never(call):
    await asyncio.Event().wait()


@pytest.mark.parametrize("key", [KEY, "EMPTY"], ids=["key", "placeholder"])
async def test_no_header_buys_a_fresh_quota(start, key):
    _, client = await start(window=ROOMY, policy=quota(), key=key)
    await until_refused(client, 2_000)
    names = ["OpenAI-Project", "OpenAI-Organization", "x-made-up", "x-made-up-token", "cookie"]
    assert [name for name in names if await status(client, {name: OTHER_KEY}) != 429] == []
    assert await status(client, query=f"?made_up_token={OTHER_KEY}") == 429
    assert await status(client, {"authorization": f"Bearer {OTHER_KEY}"}) == 200


async def test_a_keys_projects_spend_one_quota_across_a_restart(start):
    running, client = await start(window=ROOMY, policy=quota(), key=KEY)
    for project in ("proj_a", "proj_b"):
        client.history = []
        await client.ask(items.filler(3_000, project), headers={"OpenAI-Project": project})
    await running.flush()
    client.url = (await start(window=ROOMY, policy=quota()))[0].url
    assert [await status(client, {"OpenAI-Project": project}) for project in ("proj_a", "proj_c")] == [429, 429]


async def test_each_subscription_key_has_its_own_quota(start):
    running, client = await start(window=ROOMY, policy=quota())
    statuses = []
    for key in (OTHER_KEY, OTHER_KEY, THIRD_KEY):
        body = HELLO | {"input": items.filler(6_000)}
        async with client.session.post(f"{running.url}/responses", json=body, headers={APIM: key}) as answer:
            await answer.read()
            statuses.append(answer.status)
    assert statuses == [200, 429, 200]


async def test_a_subscription_key_beside_another_key_is_ambiguous_under_a_quota(start, upstream):
    _, client = await start(policy=quota(), key=KEY)
    reply = await client.request("POST", "/responses", HELLO, {APIM: OTHER_KEY})
    assert (reply.status, reply.error and reply.error["code"]) == (400, "ambiguous_credential")
    assert not upstream.calls


@pytest.mark.parametrize(("counts", "other"), [(APIM, "authorization"), ("authorization", "x-api-key")])
async def test_the_policy_can_say_which_of_two_credentials_counts(start, counts, other):
    chosen = f'credential_header = "{counts}"\n{quota()}'
    _, client = await start(window=ROOMY, policy=chosen, headers={counts: KEY, other: OTHER_KEY})
    assert (await until_refused(client, 2_000)).status == 429
    assert await status(client, {other: THIRD_KEY}) == 429
    assert await status(client, {counts: THIRD_KEY}) == 200


@pytest.mark.parametrize("transport", ["history_plain", "history", "websocket", "bridged"])
async def test_requests_that_the_client_abandons_count(start, upstream, transport):
    running, client = await start(transport, window=ROOMY, policy=quota())
    upstream.script = never
    for number in range(2):
        asking = asyncio.create_task(client.ask(items.filler(3_000, number)))
        await eventually(lambda: len(upstream.turns) > number)  # noqa: B023
        asking.cancel()
        await asyncio.wait([asking])
        await client.disconnect()
        await eventually(lambda: upstream.turns[-1].cancelled)
    upstream.script = lambda call: "Done."
    await running.flush()
    assert await status(client) == 429


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_is_abandoned_before_any_answer_counts(start, upstream, stream):
    running, client = await start(window=ROOMY, policy=quota(), stream=stream)
    upstream.intercept = lambda call: never(call) if call.body else None
    asking = asyncio.create_task(client.ask(items.filler(6_000)))
    await eventually(lambda: upstream.turns)
    asking.cancel()
    await eventually(lambda: upstream.turns[-1].cancelled)
    upstream.intercept = None
    await running.flush()
    assert await status(client) == 429


async def test_a_request_that_times_out_counts_by_estimate(proxy, agent, upstream, tmp_path):
    running = await proxy(ROOMY, quota(), timeout=0.3)
    client = await agent(running.url, "history_plain")
    upstream.queue(never)
    assert (await client.ask(items.filler(6_000), check=False)).status == 504
    await running.flush()
    counted = (await Operator(tmp_path).usage())["input_tokens"]
    assert counted == pytest.approx(upstream.turns[0].tokens, rel=0.2)
    assert await status(client) == 429


async def test_a_summary_that_times_out_counts_by_estimate(proxy, agent, upstream, tmp_path):
    running = await proxy(8_000, policy(), timeout=0.5)
    client = await agent(running.url)
    upstream.summarise = never
    await client.grow(5, 800)
    await client.step(20, headers=NOW)
    await running.flush()
    counted = (await Operator(tmp_path).usage())["own_tokens"]
    assert counted == pytest.approx(sum(call.tokens for call in upstream.summaries), rel=0.2)
    assert counted > 0


@pytest.mark.parametrize("refusal", [400, 429, 503])
async def test_a_request_that_the_upstream_refuses_costs_nothing(start, upstream, refusal):
    _, client = await start(window=ROOMY, policy=quota())
    upstream.intercept = lambda call: error_answer(refusal)
    assert (await client.ask(items.filler(6_000), check=False)).status == refusal
    upstream.intercept = None
    assert await status(client) == 200


@contextmanager
def unwritable(path):
    """Reads go on working, and each write fails at once."""
    with closing(sqlite3.connect(path, timeout=20, isolation_level=None)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
        names = [name for (name,) in tables]
        for name in names:
            database.execute(f'CREATE TRIGGER "no_{name}" BEFORE INSERT ON "{name}" BEGIN SELECT json(\'{{\'); END')
        try:
            yield
        finally:
            for name in names:
                database.execute(f'DROP TRIGGER "no_{name}"')


@pytest.mark.expects_fault("store")
class TestWhileTheStoreCannotBeWritten:
    @pytest.mark.parametrize("kind", ["account", "conversation"])
    @pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
    async def test_a_quota_holds(self, start, upstream, tmp_path, transport, kind):
        running, client = await start(transport, window=ROOMY, policy=quota(kind))
        await client.grow(3)
        await running.flush()
        with unwritable(tmp_path / "store.db"):
            assert (await until_refused(client, most=10)).status == 429
            await running.flush()
            assert (await Operator(tmp_path).usage())["turns"] == 3
        assert spent(upstream.calls[:-1]) < QUOTA <= spent(upstream.calls)

    async def test_what_was_counted_in_memory_counts_once_when_it_is_written(self, start, upstream, tmp_path):
        running, client = await start(window=ROOMY, policy=quota())
        with unwritable(tmp_path / "store.db"):
            await client.grow(4)
            await running.flush()
        async with asyncio.timeout(30):
            while (await Operator(tmp_path).usage())["turns"] < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        await until_refused(client, 20)
        assert spent(upstream.calls[:-1]) < QUOTA <= spent(upstream.calls)
