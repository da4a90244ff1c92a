"""What the engine relies on in a `Format`. Every entry of the registry passes this, against its strict fake API."""

import json

import pytest

from foldline.codec import sse
from foldline.context.body_reader import read_plain
from foldline.context.history import History
from foldline.errors import ApiError
from foldline.formats import steps
from foldline.formats.items import Kind, total_tokens
from foldline.formats.registry import FORMATS
from foldline.formats.stored import decode_stored, encode_stored
from tests.support import items
from tests.support.agent import TASK

CLIENTS = {"responses": "history", "chat": "chat", "messages": "messages"}  # a new format needs a fake and a client
SECRET = "tok_deploy_1234"


class Wire:
    """One format, with a client of it that talks straight to the fake."""

    def __init__(self, format, client):
        self.format, self.client = format, client

    def written(self, history, **fields):
        return json.dumps(self.client.written(self.client.fields | fields | {"input": history}), indent=1).encode()

    def read(self, data):
        return read_plain(data, History("account", self.format), History.extended)

    def body(self, history, **fields):
        return self.read(self.written(history, **fields))

    async def send(self, data):
        return await self.client.request("POST", f"/{self.format.path}", data)

    async def accepts(self, body, sent, changes=None):
        answer = await self.send(body.envelope.body(body.history.preamble + sent, changes or {}))
        assert answer.status == 200, answer.raw

    def relay(self, body, answer, *, hidden_tool="", hold=False):
        """The reply, and all that it gives the client when each event comes by itself."""
        reply = self.format.reply(hold=hold)
        if hidden_tool:
            reply.expect(body.envelope, {}, hidden_tool)
        if answer.headers["content-type"].startswith("application/json"):
            reply.take_body(answer.status, answer.raw)
            return reply, reply.body()
        reply.begin(answer.status)
        framer = sse.Framer()
        shown = b"".join(reply.feed(framer.feed(event + b"\n\n")) for event in answer.raw.split(b"\n\n")[:-1])
        assert reply.over
        return reply, shown + reply.finish()


@pytest.fixture(params=FORMATS)
async def wire(request, upstream, agent):
    client = await agent(upstream.url, CLIENTS[request.param], max_output_tokens=500)
    return Wire(FORMATS[request.param], client)


def history(steps=3, output=None):
    made = [items.tool_step(output or items.filler(200, n), f"cat part_{n}.py", reasoned=False) for n in range(steps)]
    return [items.user(TASK), *(item for step in made for item in step)]


def test_formats_share_no_name_path_or_digest():
    assert [each.name for each in FORMATS.values()] == list(FORMATS)
    assert len({each.path for each in FORMATS.values()}) == len(FORMATS)
    assert len({History("account", each).seed for each in FORMATS.values()}) == len(FORMATS)


def test_a_request_is_read_as_an_envelope_and_items(wire):
    body = wire.body(history(2, "done"))
    envelope, (task, call, result, *rest) = body.envelope, body.history.items
    assert (envelope.model, envelope.streams, envelope.output_cap) == (wire.client.fields["model"], True, 500)
    assert envelope.tool_names == ["shell"] and not envelope.is_delta
    assert [item.kind for item in (task, call, result, *rest)] == [Kind.USER, *[Kind.CALL, Kind.RESULT] * 2]
    assert task.text == TASK and call.call_id == result.call_id != rest[0].call_id
    assert call.call(str).name == "shell" and "cat part_0.py" in call.call(str).text
    assert result.result(str).text == "done"


def test_a_body_that_is_joined_again_is_the_same(wire):
    data = wire.written(history(), unknown_field={"kept": [1.5, None]})
    body = wire.read(data)
    assert json.loads(body.envelope.body(body.history.preamble + body.history.items, {})) == json.loads(data)


def test_a_longer_history_has_the_digests_of_its_start_and_an_edit_changes_them(wire):
    given = history()
    whole, start = wire.body(given).history, wire.body(given[:3], instructions="It is noon.").history
    edited = wire.body([items.user("Another task."), *given[1:]]).history
    assert whole.digests[:3] == start.digests
    assert not set(whole.digests) & set(edited.digests)


def test_items_come_out_of_the_store_with_their_fingerprints_and_without_a_secret(wire):
    given = wire.body(history(2, f"KEY={SECRET}")).history.items
    stored = encode_stored(given, lambda item: item.redacted(lambda text: text.replace(SECRET, "x")))
    restored = wire.format.restored(decode_stored(stored, wire.format), given)
    assert SECRET.encode() not in stored and restored[2].result(str).text == "KEY=x"
    for fact in ("kind", "call_id", "fingerprint"):
        assert [getattr(item, fact) for item in restored] == [getattr(item, fact) for item in given]


async def test_the_estimate_is_near_the_upstreams_count(wire, upstream):
    body = wire.body(history(8))
    await wire.accepts(body, body.history.items)
    estimate = body.envelope.tokens + total_tokens(body.history.preamble + body.history.items)
    assert estimate == pytest.approx(upstream.turns[-1].tokens, rel=0.25)


async def test_the_upstream_accepts_a_message_of_ours_in_place_of_all_before_any_cut(wire, upstream):
    body = wire.body([*history(), items.assistant("Done."), items.user("Go on.")])
    given, format = body.history.items, wire.format
    cuts, ended = steps.cuts(given), steps.settled(given)
    assert cuts == [1, 3, 5, 7, 8]
    for cut in cuts:
        own = [format.message("A rule.", "developer"), given[0], format.message("A checkpoint.")]
        laid_out = format.arranged(format.carried(given[:cut], 1_000) + own + given[cut:ended], given[ended:])
        await wire.accepts(body, laid_out + given[ended:])
        assert all(text in upstream.turns[-1].text for text in ("A rule.", TASK, "A checkpoint.", "Go on."))


async def test_the_upstream_accepts_a_shortened_result(wire):
    body = wire.body(history(1, items.filler(2_000)))
    *before, result = body.history.items
    short = result.shortened(200)
    assert 100 < short.tokens <= 220 and short.call_id == result.call_id
    await wire.accepts(body, [*before, short])


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_passes_unchanged_and_is_read(wire, upstream, stream, hold):
    body = wire.body(history(), stream=stream)
    upstream.queue([items.assistant("All done.")])
    answer = await wire.send(body.envelope.body(body.history.preamble + body.history.items, body.envelope.with_usage()))
    reply, shown = wire.relay(body, answer, hold=hold)
    assert shown == answer.raw
    assert reply.outcome.succeeded and reply.outcome.completed and not reply.outcome.overflow
    assert (reply.outcome.final_text, reply.outcome.usage.input) == ("All done.", upstream.turns[-1].tokens)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_to_a_hidden_tool_is_kept_from_the_client_and_can_be_answered(wire, upstream, stream):
    body = wire.body(history(), stream=stream)
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    changes = body.envelope.with_tool(wire.format.tool("look_up", "Looks it up.", schema))
    upstream.queue([items.function_call("look_up")])
    answer = await wire.send(body.envelope.body(body.history.preamble + body.history.items, changes))
    reply, shown = wire.relay(body, answer, hidden_tool="look_up")
    [call] = reply.outcome.output
    assert reply.called_hidden_tool and call.call_id.encode() in answer.raw and call.call_id.encode() not in shown
    await wire.accepts(body, [*body.history.items, call, call.answered("Found it.")], changes)
    assert "Found it." in upstream.turns[-1].text


async def test_the_upstream_accepts_a_request_for_a_summary(wire, upstream):
    body = wire.body(history())
    plan = wire.format.summary_plan(body.envelope, body.envelope.model, body.history.items, 400)
    sent = plan.items(body.history.preamble + body.history.items, "Sum it up.")
    answer = await wire.send(body.envelope.body(sent, plan.changes))
    assert answer.status == 200, answer.raw
    assert "Sum it up." in items.text_of(upstream.calls[-1].items[-1]) and TASK in upstream.calls[-1].text


async def test_the_upstreams_overflow_is_recognised(wire, upstream):
    upstream.window, body = 1_000, wire.body(history(10), stream=False)
    reply, _ = wire.relay(body, await wire.send(body.data))
    assert reply.outcome.overflow and not reply.outcome.succeeded and not reply.has_output


def test_our_errors_read_as_the_apis_own(wire):
    def read(error):
        reply = wire.format.reply(hold=False)
        reply.take_body(error.status, wire.format.error_body(error))
        return reply.outcome

    refused = read(ApiError(403, "refused", "Policy says no."))
    assert refused.error["message"] == "Policy says no." and not refused.overflow
    assert read(wire.format.overflow_error()).overflow
