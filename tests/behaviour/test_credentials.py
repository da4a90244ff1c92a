"""Credentials and redacted secrets reach the upstream, and never the store."""

import json

import pytest

from tests.behaviour.helpers import (
    STEP,
    checkpoint_in,
    conversation_of,
    conversations,
    policy,
    until_compacted,
    window_of,
)
from tests.behaviour.operating import Operator
from tests.support import items
from tests.support.agent import TASK

KEY = "sk-proj-7Hq2Lm9Xw4Rt6Yb1Zc8V"
MCP_TOKEN, MCP_HEADER = "oauth-5d1c9e7a3b8f2046", "tenant-pass-81f3a6c0"
REDACTING = policy("redact = ['tok_[a-z_]+_[0-9]{4}']")
TRANSPORTS = ["history", "chain", "conversation", "websocket"]


def mcp_tool(upstream):
    server = {"type": "mcp", "server_label": "crm", "server_url": f"{upstream.origin}/mcp"}
    return server | {"authorization": MCP_TOKEN, "headers": {"X-Tenant": MCP_HEADER}}


def added(tool):
    return [{"type": "additional_tools", "role": "developer", "tools": [tool]}]


def searched(tool):
    pair = {"call_id": items.new_id("call"), "execution": "client", "status": "completed"}
    return [
        {"type": "tool_search_call", "arguments": {"query": "crm"}, **pair},
        {"type": "tool_search_output", "tools": [tool], **pair},
    ]


async def offer(client, tool, place):
    """The first two steps of a conversation that has the tool in that place."""
    if place == "tools":
        client.fields["tools"] = [items.SHELL, tool]
    await client.send(*added(tool) * (place == "opening"), items.user(TASK))
    later = {"additional_tools": added, "tool_search_output": searched}.get(place, lambda tool: [])
    await client.send(items.function_output(client.open_calls[0], "ok"), *later(tool))


def offered(call):
    holders = [call.body, *call.items]
    return [tool for holder in holders for tool in holder.get("tools") or [] if tool["type"] == "mcp"]


async def leaked(running, folder, *secrets):
    """Those that are in the store's bytes, or in an export."""
    operator, exported = Operator(folder), ""
    for conversation in await conversations(running):
        exported += await operator.export(conversation.id) + await operator.export(conversation.id, "--compacted")
    assert operator.finds(TASK) and TASK in exported, "the rest of the conversation is there to be found"
    return [secret for secret in secrets if operator.finds(secret) or secret in exported]


@pytest.mark.parametrize("place", ["tools", "opening", "additional_tools", "tool_search_output"])
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_an_mcp_tools_credentials_go_upstream_and_are_not_stored(start, upstream, tmp_path, transport, place):
    running, client = await start(transport)
    await offer(client, mcp_tool(upstream), place)
    await until_compacted(client, upstream)
    await client.step(20)
    assert offered(upstream.turns[-1]) == [mcp_tool(upstream)]
    assert await leaked(running, tmp_path, MCP_TOKEN, MCP_HEADER) == []


@pytest.mark.parametrize("place", ["opening", "additional_tools", "tool_search_output"])
async def test_a_folded_mcp_tool_has_its_credentials_after_a_restart(start, upstream, tmp_path, place):
    running, client = await start()
    await offer(client, mcp_tool(upstream), place)
    made = await until_compacted(client, upstream)
    await running.flush()
    running, _ = await start()
    client.url, asked = running.url, len(upstream.turns)
    assert window_of(await client.step(20)) == window_of(made)
    await until_compacted(client, upstream)
    assert all(offered(turn) == [mcp_tool(upstream)] for turn in upstream.turns[asked:])
    assert await leaked(running, tmp_path, MCP_TOKEN, MCP_HEADER) == []


async def echo(client, upstream, secret):
    """The secret comes up in every kind of text, and is then folded."""
    client.fields["instructions"] = f"Sign in with {secret}."
    client.headers |= {"x-foldline-conversation": f"job {secret}", "user-agent": f"agent/1 ({secret})"}
    upstream.summarise = lambda call: f"The work goes on, with {secret}."
    await client.step()
    command = items.function_call("shell", command=f"env TOKEN={secret} ./deploy.sh /srv/{secret}/app.py")
    upstream.queue([items.assistant(f"I will use {secret}."), command])
    await client.ask(f"Always deploy with {secret}.")
    await client.step(output=f"Exit code: 1\nOPENAI_API_KEY={secret}\nValueError: {secret} was refused")
    assert f"OPENAI_API_KEY={secret}" in upstream.turns[-1].text
    await until_compacted(client, upstream)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_requests_own_key_is_not_stored_wherever_it_is_echoed(start, upstream, tmp_path, transport):
    running, client = await start(transport, key=KEY)
    await echo(client, upstream, KEY)
    assert await leaked(running, tmp_path, KEY[8:]) == []
    assert KEY not in checkpoint_in(upstream.turns[-1])
    assert {call.key for call in upstream.calls} == {KEY}


@pytest.mark.parametrize(
    ("header", "secret"),
    [
        ("api-key", KEY),
        ("x-api-key", KEY),
        ("Ocp-Apim-Subscription-Key", KEY),
        ("x-gateway-token", KEY),
        ("api-key", "onlylettersinkey"),
        ("api-key", "hunter2x"),
        ("api-key", "a+b/c(d.e*f$9=="),
    ],
)
async def test_any_credential_of_the_request_is_kept_out_of_the_store(start, upstream, tmp_path, header, secret):
    running, client = await start(headers={header: secret})
    await echo(client, upstream, secret)
    assert await leaked(running, tmp_path, secret) == []


@pytest.mark.parametrize("placeholder", ["EMPTY", "ollama", "not-needed", "sk-1234"])
async def test_a_placeholder_for_a_key_stays_ordinary_text(start, upstream, tmp_path, placeholder):
    running, client = await start("chain", key=placeholder)
    await client.ask(said := f"Why does the log say {placeholder} twice?")
    await running.flush()
    assert said in await Operator(tmp_path).export(conversation_of(client.replies[0]))


@pytest.mark.parametrize("secret", [KEY, "tok_deploy_1234", "mcp"], ids=["own_key", "pattern", "mcp"])
@pytest.mark.parametrize("where", ["folded", "recent"])
async def test_a_redacted_chain_keeps_its_conversation_and_checkpoint_after_a_restart(
    start, upstream, tmp_path, secret, where
):
    async def tell():
        told = added(mcp_tool(upstream)) if secret == "mcp" else [items.user(f"Use {secret}.")]
        await client.send(items.function_output(client.open_calls[0], "ok"), *told)

    running, client = await start("chain", policy=REDACTING, key=KEY)
    await client.step()
    if where == "folded":
        await tell()
    made = await until_compacted(client, upstream)
    if where == "recent":
        await tell()
    await running.flush()
    running, _ = await start(policy=REDACTING)
    client.url = running.url
    replies = await client.grow(2, 20)
    assert {(conversation_of(each), window_of(each)) for each in replies} == {(conversation_of(made), window_of(made))}
    assert len(upstream.summaries) == 1
    await until_compacted(client, upstream)
    assert [each.id for each in await conversations(running)] == [conversation_of(made)]
    assert await leaked(running, tmp_path, MCP_TOKEN if secret == "mcp" else secret) == []
    assert not upstream.refusals


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_redaction_covers_every_string_that_is_stored(start, upstream, tmp_path, transport):
    secrets = []

    def secret(place):
        secrets.append(f"tok_{place}_1234")
        return secrets[-1]

    tool = items.function_tool("lookup", f"Use {secret('tool_description')}.", secret("parameter_name"))
    headers = {"x-foldline-conversation": secret("label"), "user-agent": f"agent/1 {secret('user_agent')}"}
    running, client = await start(
        transport, policy=REDACTING, headers=headers, tools=[items.SHELL, tool], metadata={"run": secret("metadata")}
    )
    cited = items.assistant("See the page.")
    cited["content"][0]["annotations"] = [
        {"type": "url_citation", "url": f"{upstream.origin}/?k={secret('cited_url')}", "title": secret("cited_title")},
        {"type": "file_citation", "file_id": "file-1", "filename": secret("cited_file"), "index": 0},
    ]
    call = items.function_call("shell", command="ls")
    call["parsed_arguments"] = {"command": secret("parsed_arguments"), secret("object_key"): 1}
    upstream.queue([cited, call])
    await client.step()
    attached = {"type": "input_file", "filename": f"{secret('file_name')}.txt", "file_id": "file-1"}
    await client.send(
        items.function_output(call, json.dumps({secret("key_in_output"): 1})),
        {"type": "message", "role": "user", "content": [attached], "note": {"deep": [secret("unknown_field")]}},
        {"type": "future_item", "detail": secret("unknown_item")},
    )
    assert all(each in json.dumps(upstream.turns[-1].items) for each in secrets[5:])
    await until_compacted(client, upstream, STEP)
    assert await leaked(running, tmp_path, *secrets) == []
