"""What the engine relies on in a `HistorySource`. Each is watched as it serves a real client."""

from typing import NamedTuple

import pytest

from foldline.engine.ports import HistorySource
from foldline.engine.resolve import Resolver
from foldline.engine.whole_history import WholeHistory
from foldline.formats.registry import FORMATS
from tests.behaviour.helpers import IN_ORDER, STEP, WINDOW, checkpoint_in, extends
from tests.support import items
from tests.support.agent import TASK

# Each kind of client, and the source that its requests get once it has had an answer.
SOURCES = {
    "history": "ResponsesHistory",
    "chain": "Chained",
    "websocket": "Chained",
    "conversation": "InConversation",
    "messages": "MessagesHistory",
} | {name: "WholeHistory" for name in FORMATS if name not in ("responses", "messages")}


class Served(NamedTuple):
    """A client, and the source of each of its requests so far."""

    client: object
    sources: list


@pytest.fixture(params=SOURCES)
async def served(request, proxy, agent, monkeypatch):
    sources, resolve = [], Resolver.resolve

    async def watched(*arguments):
        resolved = await resolve(*arguments)
        sources.append(resolved[1])
        return resolved

    monkeypatch.setattr(Resolver, "resolve", watched)
    client = await agent((await proxy(WINDOW, IN_ORDER)).url, request.param, max_output_tokens=200)
    await client.step()
    await client.step(output="first result")
    return Served(client, sources)


def texts(source):
    return [item.text for item in source.loaded.history.items]


def test_every_source_is_in_this_suite():
    import foldline.server.app  # noqa: F401  it imports them all

    def family(parent):
        return {parent.__name__}.union(*map(family, parent.__subclasses__()))

    assert family(WholeHistory) == {"WholeHistory", *SOURCES.values()}


async def test_it_has_every_member_of_the_protocol(served):
    source = served.sources[-1]
    members = {*HistorySource.__annotations__, *(name for name in vars(HistorySource) if not name.startswith("_"))}
    assert type(source).__name__ == SOURCES[served.client.transport]
    assert [name for name in members if not hasattr(source, name)] == []
    assert source.loaded.can_rewrite and source.compact_for_client is None and source.reply.outcome.succeeded


async def test_it_loads_the_whole_raw_history_before_and_after_a_checkpoint(served, upstream):
    await served.client.grow(12, STEP)
    assert checkpoint_in(upstream.turns[-1]) and "first result" not in texts_of(upstream.turns[-1])
    assert texts(served.sources[-1])[0] == TASK and "first result" in texts(served.sources[-1])
    heads = [source.loaded.history.head for source in served.sources]
    positions = list(map(served.sources[-1].loaded.history.position, heads))
    assert None not in positions and positions == sorted(set(positions))


def texts_of(call):
    return [items.text_of(item) for item in call.items]


async def test_with_no_checkpoint_the_upstream_gets_what_the_client_sent(served, upstream):
    client = served.client
    new = items.function_output(client.open_calls[0], "second result")
    sent = client.written(client.fields | await client._context([new]))
    await client.send(new)
    for name in ("input", "messages", "previous_response_id", "conversation", "tools"):
        assert upstream.turns[-1].body.get(name) == sent.get(name)


async def test_after_a_checkpoint_the_model_sees_it_and_then_only_more(served, upstream):
    while not checkpoint_in(upstream.turns[-1]):
        await served.client.step(STEP)
    first = upstream.turns[-1]
    await served.client.step(output="a later result")
    assert extends(upstream.turns[-1], first) and texts_of(upstream.turns[-1])[-1] == "a later result"
    assert not upstream.refusals


async def test_another_process_loads_the_same_history(served, proxy):
    await served.client.grow(9, STEP)
    before = served.sources[-1].loaded.history
    await served.client.disconnect()
    served.client.url = (await proxy(WINDOW, IN_ORDER)).url
    await served.client.step(20)
    assert served.sources[-1].loaded.history.position(before.head)


async def test_a_refusal_of_another_kind_is_not_repaired_and_leaves_no_trace(served, upstream):
    asked = len(upstream.turns)
    stray = items.function_output({"call_id": "call_never_made"}, "a refused result")
    refused = await served.client.send(stray, check=False)
    assert refused.status == 400 and len(upstream.turns) == asked + 1
    await served.client.step(output="another result")
    assert texts(served.sources[-1])[-1] == "another result" and "a refused result" not in texts(served.sources[-1])
