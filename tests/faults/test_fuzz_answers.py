"""The readers of event streams and WebSocket frames."""

import json
import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from foldline.codec import jsonio, sse
from foldline.context import recall
from foldline.formats.responses import frames
from foldline.formats.responses.frames import Frame
from foldline.formats.responses.reply import FINAL_EVENTS, OPENING_EVENTS
from foldline.formats.responses.reply import ResponsesReply as Reply
from tests.faults.effort import fuzz
from tests.faults.strategies import objects, styles, texts, typed_objects, wounded, wounds, written
from tests.faults.streams import encoded, response_events
from tests.support import items

KINDS = [
    *FINAL_EVENTS,
    *OPENING_EVENTS,
    "error",
    "keepalive",
    "response.output_item.done",
    "response.output_text.delta",
]
KINDS += [frames.CREATE, frames.STEER, frames.STEER_FAILED]
newlines = st.sampled_from([b"\n", b"\r\n"])
cut_points = st.lists(st.floats(0, 1), max_size=12)
any_events = st.builds(
    lambda kind, rest, part: {"type": kind} | rest | part | {"type": kind},
    st.sampled_from(KINDS),
    objects,
    st.dictionaries(st.sampled_from(["response", "item", "error", "steer"]), objects | typed_objects, max_size=1),
)


def pieces(data, cuts):
    return [data[a:b] for a, b in pairwise(sorted({0, len(data), *(int(cut * len(data)) for cut in cuts)}))]


def read_by_a_client(data):
    """Each event's data, as the standard for server-sent events defines it."""
    found, lines = [], []
    for line in re.split(rb"\r?\n", data)[:-1]:
        if line.startswith(b"data:"):
            lines.append(line[5:].removeprefix(b" "))
        elif not line:
            found, lines = [*found, b"\n".join(lines)], []
    return list(filter(None, found))


def hiding_recall(**options):
    reply = Reply(**options)
    reply.rounds.hidden_tool = recall.NAME
    return reply


def relayed(reply, data, cuts):
    framer = sse.Framer()
    reply.begin(200)
    return b"".join(reply.feed(framer.feed(piece)) for piece in pieces(data, cuts))


@fuzz(200)
@given(st.lists(st.sampled_from([b"\n", b"\r\n", b"\n\n", b"data: a", b"data:", b": note", b"event: b"])), cut_points)
def test_frames_are_the_same_wherever_the_chunks_end(parts, cuts):
    data, framer = b"".join([b"id: 0", *parts, b"\n\n"]), sse.Framer()
    runs = [framer.feed(piece) for piece in pieces(data, cuts)]
    assert b"".join(runs).rstrip(b"\r\n") == data.rstrip(b"\r\n")
    assert list(filter(None, (sse.data_of(frame) for run in runs for frame in sse.split(run)))) == read_by_a_client(
        data
    )


@fuzz()
@given(objects, styles)
def test_any_event_survives_being_framed(event, style):
    event = json.loads(json.dumps(event))
    for frame in (sse.frame(event), sse.wrap(written(event, style))):
        assert sse.split(frame) == [frame]
        assert sse.payload(frame) == event


@fuzz()
@given(st.lists(texts, max_size=3), newlines, cut_points, st.booleans())
def test_a_response_that_needs_no_change_passes_as_its_bytes(said, newline, cuts, hold):
    every = response_events(output := [items.assistant(text) for text in said])
    reply, data = hiding_recall(hold=hold), encoded(every, newline)
    shown = relayed(reply, data, cuts)
    assert b"event: response.completed" not in shown
    assert shown + reply.finish() == data
    assert reply.outcome.completed and reply.outcome.streamed_items == json.loads(json.dumps(output))


@fuzz()
@given(st.lists(st.lists(st.booleans(), max_size=3), min_size=1, max_size=3), newlines, cut_points)
def test_rounds_with_hidden_calls_make_one_orderly_response(rounds, newline, cuts):
    reply, shown, visible = hiding_recall(), b"", []
    for number, hidden in enumerate(rounds):
        if number:
            reply.rounds.next_round(reply.outcome.response, reply.outcome.output_values)
        output = [items.function_call(recall.NAME if hides else "shell", query="a") for hides in hidden]
        visible += [item for item in output if item["name"] == "shell"]
        shown += relayed(reply, encoded(response_events(output), newline), cuts)
    shown += reply.finish()
    events = [json.loads(data) for data in read_by_a_client(shown)]
    done = [(event["output_index"], event["item"]) for event in events if event["type"] == "response.output_item.done"]
    assert recall.NAME.encode() not in shown
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert done == list(enumerate(visible)) and events[-1]["response"]["output"] == visible
    assert [event["response"]["id"] for event in events if "response" in event] == [events[0]["response"]["id"]] * 2


@fuzz(200)
@given(st.lists(any_events, max_size=5), st.none() | wounds, cut_points)
def test_any_events_give_the_same_outcome_wherever_the_chunks_end(events, wound, cuts):
    data, results = wounded(b"".join(map(sse.frame, events)), wound), []
    for chunking in ([], cuts):
        reply = hiding_recall()
        shown = relayed(reply, data, chunking) + reply.finish()
        outcome = reply.outcome
        results.append((shown, outcome, outcome.usage, outcome.cause, outcome.final_text, outcome.measures_input))
        assert json.loads(read_by_a_client(reply.failure({"code": "x"}))[0])["error"] == {"code": "x"}
    assert results[0] == results[1]


@fuzz(200)
@given(any_events, styles, st.none() | wounds)
def test_a_frame_is_read_as_a_whole_parse_would_read_it(event, style, wound):
    data = wounded(written(event, style), wound)
    frame, fields = Frame.read(data), jsonio.load_object(data)
    assert all(isinstance(text, str) for text in (frame.type, frame.lane, frame.response_id, frame.steered))
    assert all(item.fingerprint for item in frame.steering_input)
    if fields:
        assert (frame.type, frame.lane) == (jsonio.as_text(fields.get("type")), jsonio.as_text(fields.get("stream_id")))
    if frame.type.startswith(frames.STEER):
        assert Frame.read(frame.steering("resp_other")).steered == "resp_other"
    if fields and "stream_id" not in fields:
        assert Frame.read(frames.on_lane(data, "lane")).lane == "lane"


def test_a_steer_that_is_no_object_is_left_as_it_is():
    frame = Frame.read(b'{"type":"response.steer","steer":"","previous_response_id":"resp_1"}')
    assert json.loads(frame.steering("resp_2")) == frame.fields | {"previous_response_id": "resp_2"}


def test_an_event_that_only_mentions_a_stream_id_is_put_on_its_lane():
    event = {"type": "response.completed", "response": {"metadata": {"stream_id": "a video"}}}
    assert json.loads(frames.on_lane(jsonio.dumps(event), "lane")) == event | {"stream_id": "lane"}
