"""Reloading, adjustments, locks, pinned text and shadow mode, through a running proxy."""

import asyncio

import pytest
from structlog.testing import capture_logs

from foldline.codec import jsonio
from foldline.policy import load_policy
from tests.policy.helpers import checkpoints, hook_table, rewritten, rows, until_refused
from tests.support import items
from tests.support.agent import TRANSPORTS
from tests.support.proxies import eventually

NOW, RESET = {"x-foldline-compact": "now"}, {"x-foldline-compact": "reset"}
NATIVE = {"truncation": "auto", "context_management": [{"type": "compaction", "compact_threshold": 1000}]}
CHAT = {"model": "test-model", "messages": [{"role": "user", "content": "hi"}]}


async def test_a_changed_file_takes_effect_and_a_bad_one_does_not(proxy, agent, write, tmp_path):
    path = write('defaults.producer = "baseline"')
    client = await agent((await proxy(policy=path)).url)
    await client.grow(14, 600)
    assert {row["policy"] for row in checkpoints(tmp_path)} == {load_policy(path).label}

    write('defaults.refuse_ungoverned = true\nrules = [{ name = "new", match.model = "*", producer = "baseline" }]')
    label = f"policy/new@{load_policy(path).hash}"
    async with asyncio.timeout(20):
        while (await client.request("POST", "/completions", CHAT)).status == 404:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    with capture_logs() as logs:
        write("defaults.compact_at = 85")
        await eventually(lambda: any("compact_at" in entry.get("cause", "") for entry in logs))
    await client.grow(12, 600)
    assert checkpoints(tmp_path)[-1]["policy"] == label


@pytest.mark.parametrize("locked", ["false", "true", '["compact_at"]'])
async def test_a_header_lowers_the_threshold_unless_that_is_locked(proxy, agent, upstream, locked):
    running = await proxy(window=20_000, policy=f'defaults = {{ producer = "baseline", locked = {locked} }}')
    client = await agent(running.url, headers={"x-foldline-policy": "compact_at=0.5"})
    await client.grow(14, 1000)
    assert bool(rewritten(upstream)) == (locked == "false")
    assert not any("x-foldline-policy" in turn.headers for turn in upstream.turns)


async def test_a_bad_header_is_a_400_and_costs_nothing(proxy, agent, upstream):
    client = await agent((await proxy()).url)
    reply = await client.step(check=False, headers={"x-foldline-policy": "compact_a=0.5"})
    assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")
    assert "compact_at" in reply.error["message"] and not upstream.calls


@pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
@pytest.mark.parametrize(
    ("locked", "passed"),
    [
        ("false", set(NATIVE)),
        ("true", set()),
        ('["truncation"]', {"context_management"}),
        ('["context_management"]', {"truncation"}),
    ],
)
async def test_a_lock_holds_against_the_apis_own_forgetting(proxy, agent, upstream, transport, locked, passed):
    client = await agent((await proxy(policy=f"defaults.locked = {locked}")).url, transport, **NATIVE)
    await client.grow(2, 50)
    for turn in upstream.turns:
        assert {name for name, value in NATIVE.items() if turn.body.get(name) == value} == passed


@pytest.mark.parametrize("order", [NOW, RESET], ids=["now", "reset"])
@pytest.mark.parametrize("locked", ["false", "true", '["manual"]'])
async def test_a_lock_holds_against_manual_compaction(proxy, agent, tmp_path, locked, order):
    client = await agent((await proxy(policy=f"defaults.locked = {locked}")).url)
    await client.grow(8, 600)
    await client.ask("Carry on.", headers=order)
    assert [row["trigger"] for row in checkpoints(tmp_path)] == (["manual"] if locked == "false" else [])


@pytest.mark.parametrize("path", ["/completions", "/completions/", "//%63ompletions"])
async def test_ungoverned_generation_is_refused_only_on_request(proxy, agent, upstream, path):
    strict = await agent((await proxy(policy="defaults.refuse_ungoverned = true")).url)
    reply = await strict.request("POST", path, CHAT)
    assert reply.status == 403 and reply.error["message"]
    assert not upstream.requests
    assert (await strict.request("GET", "/models")).status == 200
    lenient = await agent((await proxy()).url)
    await lenient.request("POST", path, CHAT)
    assert upstream.requests[-1].body == CHAT


async def test_a_rule_for_a_model_can_refuse_ungoverned_generation(proxy, agent, upstream):
    policy = 'rules = [{ name = "strict", match.model = "test-*", refuse_ungoverned = true }]'
    client = await agent((await proxy(policy=policy)).url)
    assert (await client.request("POST", "/completions", CHAT)).status == 403
    assert not upstream.requests


@pytest.mark.parametrize("producer", ["summary", "baseline", "remote_v1", "remote_v2", "auto", "reset"])
async def test_pinned_rules_are_once_in_every_replacement(proxy, agent, upstream, tmp_path, producer):
    policy = f'defaults = {{ producer = "{producer}", pinned_rules = ["Deploy on Tuesdays only."] }}'
    client = await agent((await proxy(policy=policy)).url)
    await client.grow(26, 700)
    assert len(checkpoints(tmp_path)) >= 2
    assert {turn.text.count("Deploy on Tuesdays only.") for turn in rewritten(upstream)} == {1}


async def test_a_pinned_line_outlasts_many_checkpoints(proxy, agent, upstream, tmp_path):
    client = await agent((await proxy(policy="defaults.pins = ['(?i)^note:']")).url)
    await client.step()
    await client.step(output=f"{items.filler(200)}\nNOTE: the blue one is the spare\n{items.filler(200)}")
    await client.grow(26, 700)
    assert len(checkpoints(tmp_path)) >= 2
    assert all("NOTE: the blue one is the spare" in turn.text for turn in rewritten(upstream))


async def test_shadow_changes_no_byte_calls_no_model_and_records_what_it_would_do(proxy, agent, upstream, tmp_path):
    upstream.window = 100_000
    client = await agent((await proxy(policy="shadow")).url)
    for steps in range(1, 30):
        history = [
            *client.history,
            *(items.function_output(call, items.filler(600, steps)) for call in client.open_calls),
        ]
        body = jsonio.dumps(client.fields | {"input": history or [items.user("Go.")]}).replace(b'":', b'" : ', 2)
        reply = await client.request("POST", "/responses", body)
        client.history = [*(history or [items.user("Go.")]), *reply.output]
        assert (len(upstream.calls), upstream.calls[-1].raw) == (steps, body)
    await eventually(lambda: len(rows(tmp_path, "turns")) == steps)
    events = rows(tmp_path, "events")
    assert len(events) >= 2 and {event["status"] for event in events} == {"shadow"}
    assert all(event["tokens_after"] < event["tokens_before"] for event in events)
    assert rows(tmp_path, "conversations")[0]["shadow_tokens"] > 0
    assert not rows(tmp_path, "segments")


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_shadow_enforces_nothing(proxy, agent, upstream, transport):
    upstream.window = 100_000
    policy = 'extends = "shadow"\n[defaults]\nlocked = true\nquota.account = 100\n'
    policy += hook_table("pre_compact", ["false"], on_failure="stop_turn")
    client = await agent((await proxy(policy=policy)).url, transport, truncation="auto")
    await client.grow(14, 700)
    assert upstream.calls == upstream.turns and not rewritten(upstream)
    assert all(turn.body["truncation"] == "auto" for turn in upstream.turns)


async def test_shadow_lets_an_overflow_through(proxy, agent, upstream):
    client = await agent((await proxy(policy="shadow")).url)
    assert (await until_refused(client, 1500)).error["code"] == "context_length_exceeded"
    assert len(upstream.calls) == len(client.replies)
