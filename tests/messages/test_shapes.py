"""Blocks as items, and back."""

import json
from random import Random

import pytest

from foldline.codec import sse
from foldline.formats import steps
from foldline.formats.body import read_request
from foldline.formats.items import Kind
from foldline.formats.messages.format import MESSAGES
from tests.support.messages import rules

MARKER = {"cache_control": {"type": "ephemeral"}}


def said(role, *content, **fields):
    return {"role": role, "content": [text(each) if isinstance(each, str) else each for each in content], **fields}


def text(words):
    return {"type": "text", "text": words}


def call(name, kind="tool_use"):
    return {"type": kind, "id": name, "name": "shell", "input": {}}


def result(name, content="ok", kind="tool_result", **fields):
    return {"type": kind, "tool_use_id": name, "content": content, **fields}


def read(*messages, **fields):
    body = json.dumps({"model": "m", "max_tokens": 9, "messages": messages, **fields}).encode()
    envelope, spans = read_request(body, MESSAGES)
    return envelope, [span.item for span in spans]


def valid(envelope, items):
    body = json.loads(envelope.body(items, {}))
    rules.check_request(body, set(), counting=False, system_messages=True)
    return body["messages"]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({"role": "user", "content": "Hi"}, said("user", text("Hi") | MARKER), True),
        (said("user", result("a")), said("user", result("a", [text("ok") | MARKER], is_error=False)), True),
        (said("assistant", "Hi"), said("assistant", text("Hi") | {"citations": None}), True),
        (said("user", "Hi"), said("assistant", "Hi"), False),
        (said("user", result("a")), said("user", result("a", is_error=True)), False),
        (said("assistant", call("a")), said("assistant", call("a") | {"input": MARKER}), False),
    ],
)
def test_a_fingerprint_covers_meaning_and_not_spelling(one, other, same):
    first, second = read(one, other)[1]
    assert (first.fingerprint == second.fingerprint) is same


def test_a_split_message_keeps_the_bytes_of_its_blocks():
    use = b'{"type": "tool_use", "id": "a", "name": "n", "input": {"x": 1.10, "y": 1e400}}'
    raw = b'{"content": [{"type": "thinking", "thinking": "", "signature": "s"}, %b], "role": "assistant"}' % use
    envelope, spans = read_request(b'{"messages":[%b]}' % raw, MESSAGES)
    items = [span.item for span in spans]
    assert [item.kind for item in items] == [Kind.REASONING, Kind.CALL]
    assert raw in envelope.body(items, {})
    assert use in envelope.body([MESSAGES.message("Hm.", "assistant"), items[1]], {})


@pytest.mark.parametrize(
    "odd", [7, None, {}, {"role": 1, "content": "x"}, said("user"), said("user", 1, 2), {"role": "user", "content": {}}]
)
def test_a_message_that_makes_no_sense_is_kept_as_it_is(odd):
    envelope, items = read(said("user", "Hi"), odd, said("user", "Ho"))
    assert json.loads(envelope.body(items, {}))["messages"][1] == odd and all(item.tokens for item in items)


def test_no_cut_parts_a_servers_call_from_its_late_result():
    _, items = read(
        said("user", "Go"),
        said("assistant", call("s", "server_tool_use"), call("a")),
        said("user", result("a")),
        said("assistant", result("s", [], "web_search_tool_result"), "Done."),
        said("user", "More"),
        said("assistant", "Yes."),
    )
    assert steps.cuts(items) == [1, 6, 7, 8]


def test_what_is_still_in_force_is_carried_and_valid():
    reference = {"type": "tool_reference", "tool_name": "deploy"}
    envelope, items = read(
        said("user", "Go"),
        said("system", "Be brief.", output_config={"effort": "low"}),
        said("assistant", call("find"), call("slow"), call("plain")),
        said("user", result("find", [reference]), result("slow", status="running"), result("plain")),
        said("system", output_config={"effort": "high"}),
        said("assistant", "Waiting."),
        said("user", result("slow")),
        tools=[{"name": "deploy", "input_schema": {}, "defer_loading": True}],
    )
    carried = MESSAGES.carried(items[:-1], 1_000)
    sent = valid(envelope, MESSAGES.arranged([*carried, MESSAGES.message("Note.")], items[-1:]) + items[-1:])
    assert [item.call_id for item in carried if item.kind is Kind.CALL] == ["find", "slow"]
    assert [each["output_config"] for each in sent if "output_config" in each] == [{"effort": "high"}]
    short = MESSAGES.carried(items, 10)
    assert not any(item.call_id for item in short) and "Search again" in short[0].text


def test_a_system_message_waits_for_a_place_where_it_may_stand():
    envelope, (system, first, answer, second) = read(
        said("system", "Be brief."), said("user", "Go"), said("assistant", "Done."), said("user", "More")
    )
    for items, roles in (
        ([system, first, answer, second], "user system assistant user"),
        ([first, system, second], "user system"),
        ([first, answer, system, second], "user assistant user system"),
    ):
        assert [each["role"] for each in valid(envelope, items)] == roles.split()


def test_deferred_tools_cost_nothing():
    tool = {"name": "deploy", "description": "word " * 500, "input_schema": {}}
    assert read(tools=[tool | {"defer_loading": True}])[0].tokens < 50 < read(tools=[tool])[0].tokens


def stream(usage, *blocks):
    events = [{"type": "message_start", "message": {"id": "msg_1", "content": [], "usage": usage}}]
    for index, (block, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 5}})
    return b"".join(map(sse.frame, [*events, {"type": "message_stop"}]))


def watching():
    reply = MESSAGES.reply(hold=True)
    reply.expect(read()[0], {}, "hidden")
    reply.begin(200)
    return reply


def test_deltas_pass_unparsed_while_recall_is_watched_for(monkeypatch):
    given = stream({"input_tokens": 1}, [text(""), *[{"type": "text_delta", "text": 'an "error" '}] * 200])
    parsed, payload = [], sse.payload
    monkeypatch.setattr(sse, "payload", lambda frame: parsed.append(frame) or payload(frame))
    reply = watching()
    assert reply.feed(given) + reply.finish() == given and len(parsed) == 4
    assert reply.outcome.final_text == ('an "error" ' * 200).strip()


def test_no_count_of_a_first_round_outlives_the_last():
    reply = watching()
    reply.feed(stream({"cache_read_input_tokens": 900}, [text("Hm.")], [call("a") | {"name": "hidden"}]))
    reply.next_round()
    reply.begin(200)
    reply.feed(stream({"input_tokens": 1_000, "cache_read_input_tokens": 0}, [text("Yes.")]))
    ending = sse.payload(sse.split(reply.finish())[0])
    usage = ending["usage"]
    assert usage["cache_read_input_tokens"] and usage["cache_read_input_tokens"] + usage["input_tokens"] == 1_000
    assert (usage["output_tokens"], ending["delta"]["stop_reason"]) == (10, "end_turn")


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_is_read_alike_however_its_text_is_cut_and_spelt(seed):
    random = Random(seed)
    words = ['"', "\\", '"}}', "\n\n", "é😀", " ", "event: content_block_delta\ndata: ", "word"]
    texts = [random.choices(words, k=40) for _ in range(2)]
    given = stream({}, *[[text(""), *({"type": "text_delta", "text": each} for each in run)] for run in texts])
    spellings = (
        lambda frame: frame,
        lambda frame: frame.replace(b'"}}\n', b'"}   }\n'),
        lambda frame: frame.replace(b"\n", b"\r\n"),
        lambda frame: sse.wrap(json.dumps(sse.payload(frame)).encode()),
    )
    reply = watching()
    reply.feed(b"".join(random.choices(spellings, (8, 4, 1, 1))[0](frame) for frame in sse.split(given)))
    assert reply.outcome.blocks == [text("".join(run)) for run in texts]
