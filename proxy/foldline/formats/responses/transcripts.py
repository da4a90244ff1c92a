"""Read a saved conversation: a Codex rollout, a list of items (JSON or JSON Lines) or a request body.

A rollout is read as its raw history: Codex's own compactions are left out, and turns that were undone stay in.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.items import Item, Kind
from foldline.formats.responses.items import ResponsesItem

_FORMATS = "expected a Codex rollout, a list of Responses API items, or a request body with 'input'"
_KEPT_FIELDS = ("instructions", "tools", "reasoning", "text", "max_output_tokens")


@dataclass(frozen=True)
class Transcript:
    """A recorded conversation, read from a file."""

    model: str  # empty if the file doesn't say
    fields: Json  # what each request has besides its model and input
    items: list[Item]
    window: int = 0  # as the client recorded it

    def steps(self) -> Iterator[tuple[int, int]]:
        """For each request that made this history, where its input ends and where its output does."""
        start = None
        for at, item in enumerate(self.items):
            if item.from_model and start is None:
                start = at
            elif not item.from_model and start is not None:
                if start:
                    yield start, at
                start = None
        if start != 0:  # no request has an empty input
            yield start or len(self.items), len(self.items)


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
    if not any(transcript.steps()) or not transcript.items:
        raise ValueError(f"holds no conversation: {_FORMATS}")
    return transcript


def _values(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (at := jsonio.skip_space(text, at)) < len(text):
        value, at = decoder.raw_decode(text, at)
        yield value


def _transcript(values: list[Any]) -> Transcript:
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and not as_object(values[0]).keys() & {"role", "payload"}:
        return _request_body(as_object(values[0]))
    if any("payload" in as_object(value) for value in values):
        return _rollout([as_object(value) for value in values])
    return Transcript("", {}, _items(values))


def _request_body(body: Json) -> Transcript:
    for name in ("previous_response_id", "conversation"):
        if body.get(name) and "input" in body:
            raise ValueError(f"has '{name}', so its history is upstream and not in the file")
    given = body.get("input", body.get("items"))
    listed = [{"role": "user", "content": given}] if isinstance(given, str) else as_list(given)
    fields = {name: body[name] for name in _KEPT_FIELDS if body.get(name)}
    return Transcript(as_text(body.get("model")), fields, _items(listed))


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


def _items(values: list[Any]) -> list[Item]:
    items = [ResponsesItem.of(as_object(value)) for value in values]
    for number, (item, value) in enumerate(zip(items, values, strict=True), 1):
        if item.type == "message" and (item.kind is Kind.OTHER or "tool_calls" in value):
            raise ValueError(f"item {number} is not a Responses API message (Chat Completions can't be replayed)")
        if item.kind is Kind.REFERENCE:
            raise ValueError(f"item {number} only refers to an item that is upstream and not in the file")
        if not item.type:
            raise ValueError(f"item {number} has no 'type' or 'role': {_FORMATS}")
    return [item for item in items if item.kind is not Kind.TRIGGER]
