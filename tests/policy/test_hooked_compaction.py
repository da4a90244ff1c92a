"""Hooks around real compactions."""

import json
import re

import pytest

from tests.policy.helpers import GUIDE, checkpoints, hook_table, json_lines, rewritten, rows, until_refused
from tests.support import items
from tests.support.proxies import eventually

RECORDING = "".join(hook_table(event, ["tee", "-a", "hooks.jsonl"]) for event in ("pre_compact", "post_compact"))


def answering(reply, event="pre_compact"):
    return hook_table(event, ["printf", "%s", json.dumps(reply)])


async def reach_the_threshold(client, upstream):
    while not rewritten(upstream):  # a summary in the background takes an unknown number of steps
        await client.step(600)


async def ask_for_it(client, upstream):
    await client.grow(8, 600)
    await client.ask("Carry on.", headers={"x-foldline-compact": "now"})


async def overflow(client, upstream):
    await client.grow(8, 600)
    upstream.window = 4_800
    await client.step(600)


async def grow_enough(client, upstream):
    client.headers = {"x-foldline-policy": "compact_after=4500"}
    await reach_the_threshold(client, upstream)


def documented_facts():
    section = GUIDE.partition("### What a hook is told")[2].partition("###")[0]
    return {name for cell in re.findall(r"^\| (.*?) \|", section, re.M) for name in re.findall(r"`(\w+)`", cell)}


@pytest.mark.parametrize("cause", [reach_the_threshold, ask_for_it, overflow, grow_enough])
@pytest.mark.parametrize("producer", ["summary", "baseline", "remote_v1", "remote_v2", "auto", "reset"])
async def test_hooks_surround_every_compaction(proxy, agent, upstream, tmp_path, producer, cause):
    log, hooks_before_own_calls = tmp_path / "hooks.jsonl", []

    def watch(call):
        if call.purpose != "turn":
            hooks_before_own_calls.append(len(json_lines(log)))

    upstream.intercept = watch
    policy = f'defaults.producer = "{producer}"\n{RECORDING}{answering({"additionalContext": "Mind the gap."})}'
    await cause(await agent((await proxy(policy=policy)).url), upstream)
    [checkpoint] = checkpoints(tmp_path)
    await eventually(lambda: len(json_lines(log)) >= 2)
    before, after = json_lines(log)
    assert (before["hook_event_name"], after["hook_event_name"]) == ("PreCompact", "PostCompact")
    assert before["trigger"] == after["trigger"] == ("manual" if cause is ask_for_it else "auto")
    assert before["session_id"] == after["session_id"] == checkpoint["conversation"]
    assert before.keys() == after.keys() == documented_facts()
    assert after["window_id"] == checkpoint["id"]
    assert after["implementation"] == checkpoint["implementation"]
    assert all(hooks_before_own_calls)
    assert "Mind the gap." in upstream.turns[-1].text
    assert "sk-test" not in log.read_text()


async def test_a_hook_is_told_the_sizes_that_the_checkpoint_records(proxy, agent, upstream, tmp_path):
    await reach_the_threshold(await agent((await proxy(policy=RECORDING)).url), upstream)
    [checkpoint], told = checkpoints(tmp_path), json_lines(tmp_path / "hooks.jsonl")[-1]
    assert (told["tokens_before"], told["tokens_after"]) == (checkpoint["tokens_before"], checkpoint["tokens_after"])


async def test_a_post_compact_hook_can_still_discard_the_checkpoint(proxy, agent, upstream, tmp_path):
    client = await agent((await proxy(policy=answering({"decision": "block"}, "post_compact"))).url)
    assert (await until_refused(client, 600)).error["code"] == "context_length_exceeded"
    assert not (rewritten(upstream) or checkpoints(tmp_path))
    assert len(upstream.summaries) == 1


async def test_a_post_compact_hook_can_add_text(proxy, agent, upstream):
    policy = answering({"additionalContext": "Mind the gap."}, "post_compact")
    await (await agent((await proxy(policy=policy)).url)).grow(26, 700)
    assert {turn.text.count("Mind the gap.") for turn in rewritten(upstream)} == {1}


async def test_a_hook_stops_the_compaction_and_the_request_goes_on(proxy, agent, upstream, tmp_path):
    client = await agent((await proxy(policy=answering({"decision": "block"}))).url)
    reply = await until_refused(client, 600)
    assert reply.error["code"] == "context_length_exceeded"
    assert not (upstream.summaries or rewritten(upstream) or checkpoints(tmp_path))
    assert {event["status"] for event in await eventually(lambda: rows(tmp_path, "events"))} == {"stopped"}


@pytest.mark.parametrize("transport", ["history", "history_plain", "websocket"])
@pytest.mark.parametrize("event", ["pre_compact", "post_compact"])
async def test_a_hook_stops_the_turn_with_its_reason(proxy, agent, upstream, event, transport):
    policy = answering({"continue": False, "stopReason": "Ask a person first."}, event)
    reply = await until_refused(await agent((await proxy(policy=policy)).url, transport), 600)
    assert "Ask a person first." in reply.error["message"]
    assert reply.status not in (408, 409, 429) and reply.status < 500  # SDKs would retry those
    assert not rewritten(upstream)
    assert bool(upstream.summaries) == (event == "post_compact")


@pytest.mark.parametrize(
    ("on_failure", "error"), [("continue", None), ("stop_compaction", "context window"), ("stop_turn", "exit status 1")]
)
async def test_policy_decides_what_a_failed_hook_does(proxy, agent, on_failure, error):
    client = await agent((await proxy(policy=hook_table("pre_compact", ["false"], on_failure=on_failure))).url)
    await client.grow(4, 1_500)
    reply = await client.step(output=items.filler(4_000), check=False)
    assert error in reply.error["message"] if error else reply.ok


async def test_a_hook_can_stop_a_compaction_that_the_client_asks_the_upstream_for(proxy, agent, upstream):
    client = await agent((await proxy(policy=answering({"continue": False, "stopReason": "Not here."}))).url)
    await client.grow(2)
    body = {"model": "test-model", "input": client.history[:-2]}
    assert "Not here." in (await client.request("POST", "/responses/compact", body)).error["message"]
    body["input"].append({"type": "compaction_trigger"})
    assert "Not here." in (await client.request("POST", "/responses", body)).error["message"]
    assert len(upstream.calls) == 2
