"""Exports, in every format, are requests that the strict upstream takes without the proxy."""

import json

import pytest

from foldline.errors import ConfigError
from foldline.formats.body import read_request
from foldline.formats.items import Kind
from foldline.formats.registry import FORMATS
from foldline.formats.responses.format import RESPONSES
from tests.console.test_with_proxy import WITHOUT_RECALL, until_compacted
from tests.support import items

TRANSPORTS = ["history", "chat", "chat_strict", "messages"]


def said(body, format):
    return [span.item.text for span in read_request(body.encode(), format)[1] if span.item.kind is not Kind.REASONING]


def next_request(client, text):
    return client.written(client.fields | {"input": client.history + client._outputs(text)})


async def accepted(agent, upstream, transport, body):
    direct = await agent(upstream.url, transport)
    return await (direct.post_native(body) if direct.native else direct.post(body))


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_last_request_brings_the_newest_steps(proxy, agent, upstream, cli, store, recorded, transport):
    client = await agent((await proxy()).url, transport)
    await client.step()
    await client.step(output="OLDEST\n" + items.filler(700))
    await until_compacted(client, store, 2)
    await client.step(output="NEWER")
    id, path = await recorded(client), cli.path.with_name("last.json")
    path.write_text(json.dumps(last := next_request(client, "NEWEST")))
    alone, whole = await cli.run("export", id, "--compacted"), await cli.run("export", id, "--request", path)
    assert ("NEWER" in alone.stdout, "--request" in alone.stderr) == (False, True)
    assert [word in whole.stdout for word in ("OLDEST", "Foldline checkpoint", "NEWER", "NEWEST")] == [0, 1, 1, 1]
    assert json.loads(whole.stdout).keys() == last.keys()
    assert (
        await cli.run("export", id, "--request", "-", input=path.read_text().encode("utf-16"))
    ).stdout == whole.stdout
    for exported in (alone, whole):
        reply = await accepted(agent, upstream, transport, json.loads(exported.stdout))
        assert reply.ok, reply.error
    upstream.window = 100_000
    reply = await accepted(agent, upstream, transport, raw := await cli.json("export", id))
    assert (reply.ok, "OLDEST" in str(raw)) == (True, True), reply.error


async def test_a_request_that_does_not_belong_is_refused_by_cause(proxy, agent, cli, store, recorded):
    client = await agent((await proxy()).url)
    await until_compacted(client, store)
    id, body = await recorded(client), next_request(client, "ok")
    for given, cause in [
        (
            json.dumps(body | {"input": [items.user("Another task."), *body["input"][1:]]}),
            "no checkpoint of .* matches",
        ),
        (json.dumps(body)[:-5], "not a request body in JSON"),
        (json.dumps({"messages": body["input"]}), 'no list of "input"'),
        (json.dumps(body | {"previous_response_id": "resp_1"}), "the upstream stores"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await cli.run("export", id, "--request", "-", input=given)
    with pytest.raises(ConfigError, match="No such file"):
        await cli.run("export", id, "--request", cli.path.with_name("absent.json"))


@pytest.mark.parametrize("transport", ["history", "chat", "messages"])
async def test_a_history_that_its_client_tidied_is_exported_as_it_is_sent(
    proxy, agent, upstream, cli, store, recorded, transport
):
    client = await agent((await proxy(policy=WITHOUT_RECALL)).url, transport)
    await until_compacted(client, store)
    oldest = next(item for item in client.history if item.get("type") == "function_call_output")
    oldest["output"] = "[Old tool result content cleared]"
    client.key = "sk-refreshed"
    await until_compacted(client, store, 2)
    last = next_request(client, "NEWEST")
    await client.step(output="NEWEST")
    exported = await cli.run("export", await recorded(client), "--request", "-", input=json.dumps(last))
    format = FORMATS[store.conversation(await recorded(client)).format]
    assert said(exported.stdout, format) == said(json.dumps(upstream.turns[-1].body), format)


async def test_an_export_resumes_at_the_cursor_after_the_client_dropped_reasoning(
    proxy, agent, upstream, cli, store, recorded
):
    client = await agent((await proxy(policy=WITHOUT_RECALL)).url)
    await until_compacted(client, store)
    client.history = [
        item if item.get("type") != "function_call" else item | {"id": None}
        for item in client.history
        if item.get("type") != "reasoning"
    ]
    await until_compacted(client, store, 2)
    exported = await cli.run("export", await recorded(client), "--compacted")
    assert said(exported.stdout, RESPONSES) == said(json.dumps(upstream.turns[-1].body), RESPONSES)
