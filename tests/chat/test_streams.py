"""Streams in shapes that only some servers send, however their frames are grouped."""

import json
import random

import pytest

from foldline.codec import jsonio
from foldline.formats.chat.format import CHAT
from tests.support.chat.client import ChatClient
from tests.support.native import sse_frames

HIDDEN, DONE = "foldline_recall", "[DONE]"
USAGE = {"prompt_tokens": 9, "completion_tokens": 2}


def chunk(delta, finish=None, index=0, **fields):
    return {"id": "c1", "choices": [{"index": index, "delta": delta, "finish_reason": finish}], **fields}


def calls(*entries, finish=None):
    return chunk({"tool_calls": list(entries)}, finish)


def entry(index, call_id=None, **function):
    given = {"index": index, "id": call_id, "type": call_id and "function", "function": function}
    return {name: value for name, value in given.items() if value is not None}


OPENING = chunk({"role": "assistant", "content": ""})


@pytest.fixture(params=[0, 1, 2, 3])
def relay(request):
    """Gives the reply, what was sent, and what the client got before and at the finish."""
    spaced, crlf = divmod(request.param, 2)
    dice, end = random.Random(request.param), b"\r\n\r\n" if crlf else b"\n\n"

    def encoded(each):
        return each.encode() if each == DONE else json.dumps(each, separators=None if spaced else (",", ":")).encode()

    def relayed(*chunks, changes=(), hidden=HIDDEN):
        frames, reply, shown = [b"data: " + encoded(each) + end for each in chunks], CHAT.reply(hold=True), b""
        reply.expect(CHAT.envelope({}, {}, 0), dict.fromkeys(changes), hidden)
        reply.begin(200)
        sent = b"".join(frames)
        while frames:
            count = dice.choice([1, 2, 99])
            shown, frames = shown + reply.feed(b"".join(frames[:count])), frames[count:]
        return reply, sent, shown, reply.finish()

    return relayed


def message_in(stream):
    return ChatClient().assemble(sse_frames(stream), {})["choices"][0]["message"]


def test_text_that_looks_like_the_protocol_passes_as_it_came(relay):
    texts = ["A ", DONE, "error", '"finish_reason":"stop"', "\ud83d", "\ude00", ',"usage":null', "\\", '"delta"']
    reply, sent, shown, end = relay(OPENING, *(chunk({"content": each}) for each in texts), chunk({}, "stop"), DONE)
    assert shown + end == sent and len(sse_frames(end)) == 2
    assert reply.outcome.completed and reply.outcome.final_text == "".join(texts).replace("\ud83d\ude00", "😀")


def test_text_and_arguments_are_not_parsed_on_their_way(relay, monkeypatch):
    parsed, load = [], jsonio.load_object
    monkeypatch.setattr(jsonio, "load_object", lambda data: parsed.append(data) or load(data))
    words, arguments = [chunk({"content": "a", "tool_calls": None})] * 50, [calls(entry(0, arguments=" "))] * 50
    start = calls(entry(0, "a", name="shell", arguments="{}"))
    reply, sent, shown, end = relay(OPENING, *words, start, *arguments, chunk({}, "tool_calls"), DONE)
    assert shown + end == sent and len(parsed) == 5
    assert reply.outcome.message["tool_calls"][0]["function"]["arguments"] == "{}" + " " * 50


@pytest.mark.parametrize(
    "given",
    [
        # The name comes late, and in pieces.
        [
            calls(entry(0, "h")),
            calls(entry(0, name="foldline_")),
            calls(entry(0, name="recall", arguments="{}")),
            calls(entry(1, "v", name="fold")),
            calls(entry(1, arguments="{}")),
            chunk({}, "tool_calls"),
        ],
        # The calls' arguments interleave.
        [
            calls(entry(0, "h", name=HIDDEN), entry(1, "v", name="fold", arguments="{")),
            calls(entry(0, arguments="{}")),
            calls(entry(1, arguments="}")),
            chunk({}, "tool_calls"),
        ],
        # Both ride on the finish, under one index.
        [calls(entry(0, "h", name=HIDDEN, arguments="{}"), entry(0, "v", name="fold", arguments="{}"), finish="stop")],
    ],
)
def test_a_hidden_call_leaves_no_trace(relay, given):
    reply, _, shown, end = relay(OPENING, *given, DONE)
    assert message_in(shown + end)["tool_calls"] == [entry(0, "v", name="fold", arguments="{}")]
    assert reply.called_hidden_tool and [item.call(str).name for item in reply.outcome.output] == [HIDDEN, "fold"]


def test_one_choice_goes_on_after_another_has_finished(relay):
    first, second = (chunk({"content": text}, index=index) for index, text in enumerate("AB"))
    given = [OPENING, first, second, first, chunk({}, "stop"), second, second, chunk({}, "length", 1), DONE]
    reply, sent, shown, end = relay(*given, hidden="")
    assert shown + end == sent and len(sse_frames(end)) == 2
    assert reply.outcome.completed and reply.outcome.final_text == "AA"


@pytest.mark.parametrize("last", [{"id": "c1", "choices": [], "usage": USAGE}, chunk({}, usage=USAGE)])
def test_usage_that_foldline_asked_for_is_read_and_not_shown(relay, last):
    given = [OPENING, chunk({"content": "A"}), chunk({}, "stop"), last, DONE]
    reply, _, shown, end = relay(*given, changes=["stream_options"])
    assert reply.outcome.usage.input == 9 and b"usage" not in shown + end


def test_groq_ends_without_done_and_keeps_usage_in_its_own_field(relay):
    reply, sent, shown, end = relay(OPENING, chunk({"content": "A"}), chunk({}, "stop", x_groq={"usage": USAGE}))
    assert shown + end == sent and reply.outcome.completed and reply.outcome.usage.input == 9


def test_a_stream_without_a_finish_has_not_ended(relay):
    assert relay(OPENING, chunk({"content": "A"}))[0].outcome.cause == "broken stream"


def test_mistral_thinks_in_parts(relay):
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    deltas = [{"content": each} for each in ([thought("H")], [thought("m.")], "S", "o.")]
    reply, *_ = relay(OPENING, *map(chunk, deltas), chunk({}, "stop"), DONE)
    assert reply.outcome.message["content"] == [thought("Hm."), {"type": "text", "text": "So."}]
    assert reply.outcome.final_text == "So."
