"""Read a saved conversation: a Codex rollout, a Claude Code transcript, a request body, or a list of items or messages.

An agent's log is read as its raw history: its own compactions are left out, and turns that were undone stay in.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.items import Item, Kind
from foldline.formats.responses.items import ResponsesItem
from foldline.formats.transcripts import messages

_FORMATS = "expected a Codex rollout, a Claude Code transcript, a request body, or a list of items or messages"
_KEPT_FIELDS = ("instructions", "tools", "reasoning", "text", "max_output_tokens")


@dataclass(frozen=True)
class Transcript:
    """One conversation, from which each of its requests can be made again."""

    model: str  # empty if the file doesn't say
    fields: Json  # what each request has besides its model and input
    items: list[Item]
    window: int = 0  # as the client recorded it

    def steps(self) -> Iterator[tuple[int, int]]:
        """For each request that made this history, where its input ends and where its output does."""
        end = 0
        for from_model, run in groupby(self.items, lambda item: item.from_model):
            start, end = end, end + len(list(run))
            if from_model and start:  # no request has an empty input
                yield start, end
        if self.items and not self.items[-1].from_model:  # the last request has no answer
            yield end, end


def parse_transcript(data: bytes) -> Transcript:
    """Raises ValueError, with a message of one line."""
    try:
        values = list(_values(data.decode(json.detect_encoding(data))))
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 text (at byte {error.start})") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON (line {error.lineno}, column {error.colno}): {error.msg}") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    transcript = _transcript(values)
    if not any(transcript.steps()):
        raise ValueError(f"holds no conversation: {_FORMATS}")
    if all(item.kind is Kind.OTHER for item in transcript.items):
        raise ValueError(f"holds only records of unknown types, such as {transcript.items[0].type[:40]!r}: {_FORMATS}")
    return transcript


def _values(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (at := jsonio.skip_space(text, at)) < len(text):
        value, at = decoder.raw_decode(text, at)
        yield value


def _transcript(values: list[Any]) -> Transcript:
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and not as_object(values[0]).keys() & {"role", "payload", "message"}:
        return _request_body(as_object(values[0]))
    records = list(map(as_object, values))
    if any("payload" in record for record in records):
        return _rollout(records)
    if any(record.get("type") in ("user", "assistant") and "message" in record for record in records):
        return _claude_code(records)
    if any(record.get("type") == "message" and isinstance(record.get("message"), dict) for record in records):
        raise ValueError(f"looks like a pi session, which can't be replayed: {_FORMATS}")
    if any("record_type" in record for record in records) or (records and {"id", "timestamp"} <= records[0].keys()):
        return _early_rollout(records)
    if any(map(messages.is_foreign, values)) and not any("call_id" in record for record in records):
        values = list(messages.items_of(values))
    return Transcript("", {}, _items(values))


def _request_body(body: Json) -> Transcript:
    for name in ("previous_response_id", "conversation", "thread"):
        if body.get(name) and ("input" in body or "messages" in body):
            raise ValueError(f"has '{name}', so its history is upstream and not in the file")
    model = as_text(body.get("model"))
    if "messages" in body:
        return Transcript(model, messages.fields_of(body), _items(list(messages.items_of(as_list(body["messages"])))))
    given = body.get("input", body.get("items"))
    listed = [{"role": "user", "content": given}] if isinstance(given, str) else as_list(given)
    return Transcript(model, {name: body[name] for name in _KEPT_FIELDS if body.get(name)}, _items(listed))


def _rollout(records: list[Json]) -> Transcript:
    model, instructions, window, listed = "", "", 0, []
    for record in records:
        payload = as_object(record.get("payload"))
        match record.get("type"):
            case "response_item":
                listed.append(payload)
            case "session_meta":
                instructions = instructions or as_text(as_object(payload.get("base_instructions")).get("text"))
            case "turn_context":
                model = as_text(payload.get("model")) or model
            case "event_msg":
                window = as_count((as_object(payload.get("info")) or payload).get("model_context_window")) or window
    return Transcript(model, {"instructions": instructions} if instructions else {}, _items(listed), window)


def _early_rollout(records: list[Json]) -> Transcript:
    """Codex's, of September 2025: a header, then bare items among `record_type` lines."""
    header, *rest = records if "type" not in records[0] else [{}, *records]
    fields = {"instructions": text} if (text := as_text(header.get("instructions"))) else {}
    return Transcript("", fields, _items([record for record in rest if "record_type" not in record]))


def _claude_code(records: list[Json]) -> Transcript:
    """A subagent's lines count only in a file that has no others."""
    spoken = [record for record in records if "role" in as_object(record.get("message"))]
    spoken = [record for record in spoken if not record.get("isSidechain")] or spoken
    once = {record.get("uuid") or at: record for at, record in enumerate(spoken)}  # a resumed session repeats lines
    said = [as_object(record.get("message")) for record in once.values() if not record.get("isCompactSummary")]
    said = [message for message in said if message.get("model") != "<synthetic>"]  # errors that it showed as answers
    model = next((as_text(message["model"]) for message in reversed(said) if message.get("model")), "")
    # The log names no tools, and a request without any would be compacted as a plain chat.
    items = _items(list(messages.items_of([*said])))
    names = dict.fromkeys(item.call(str).name for item in items if item.kind is Kind.CALL)
    return Transcript(model, {"tools": [{"type": "function", "name": name} for name in names]} if names else {}, items)


def _items(values: list[Any]) -> list[Item]:
    items = [ResponsesItem.of(as_object(value)) for value in values]
    for number, item in enumerate(items, 1):
        if item.type == "message" and item.kind is Kind.OTHER:
            raise ValueError(f"item {number} has no known 'role'")
        if item.kind is Kind.REFERENCE:
            raise ValueError(f"item {number} only refers to an item that is upstream and not in the file")
        if not item.type:
            raise ValueError(f"item {number} has no 'type' or 'role': {_FORMATS}")
    return [item for item in items if item.kind is not Kind.TRIGGER]
