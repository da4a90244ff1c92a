"""The client's one response, made from the upstream's events as they come.

Invariants: frames that need no change pass as the bytes received, and most are never parsed. The opening events are
held until there is something to show, so that an overflow can be healed unseen. The final event is held until
`finish`, so that whatever the next request depends on is committed first.
"""

import secrets
import time

from foldline.codec import jsonio, sse
from foldline.codec.jsonio import Json, as_object, as_text
from foldline.formats import errors
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.responses.envelope import of_responses
from foldline.formats.responses.outcome import ResponsesOutcome
from foldline.formats.responses.rounds import RoundMerger

FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")
_SILENT_EVENTS = ("", "keepalive", "ping")
# Every event that matters has one of these keys, and text deltas have none.
_MARKS = (b'"response"', b'"item"', b'"error"')


class ResponsesReply:
    """A `Reply` for the Responses API, streamed or not."""

    def __init__(self, *, hold: bool = True) -> None:
        self.rounds = RoundMerger()
        self.started = False  # the client has been given bytes
        self.outcome = ResponsesOutcome(0)
        self._hold = hold
        self._sequence = 0
        self._shown: Json = {}
        self._skipped = b""  # the last frames that passed unread
        self.begin(0)

    def begin(self, status: int) -> None:
        """Starts a round: one upstream call."""
        self.outcome = ResponsesOutcome(status)
        self._held: list[bytes] = []
        self._final, self._final_event, self._trailer = b"", Json(), b""
        self._hidden: set[object] = set()  # ids of hidden items
        self._hidden_indexes: list[int] = []
        self._resumed = self.started
        self._renumbers = self.started or bool(self.rounds.earlier)
        self.has_output = False  # the client has seen some of this round
        if not self.started:
            self._sequence, self.rounds.id = 0, ""

    @property
    def over(self) -> bool:
        outcome = self.outcome
        return outcome.ended or bool(
            outcome.error and not self.has_output and (outcome.status >= 400 or outcome.overflow)
        )

    @property
    def called_hidden_tool(self) -> bool:
        return any(map(self.rounds.hides, self.outcome.output_values))

    def expect(self, envelope: Envelope, changes: Changes, hidden_tool: str) -> None:
        self.rounds.hidden_tool = hidden_tool
        self.rounds.echo(of_responses(envelope), list(changes))

    def next_round(self) -> None:
        self.rounds.next_round(self.outcome.response, self.outcome.output_values)

    def feed(self, frames: bytes) -> bytes:
        """Takes whole frames, and gives what the client may see now."""
        shown, scanner = [], sse.Scanner(frames, _MARKS)
        while not self.over:
            if self.has_output and not self._renumbers and (unread := scanner.unmarked()):
                shown.append(unread)
                self._skipped = unread
            if not (frame := scanner.frame()):
                break
            shown.append(self._take(frame))
        self._trailer += scanner.rest()
        return b"".join(shown)

    def take_body(self, status: int, body: bytes) -> None:
        """A round that came as one JSON body."""
        self.begin(status)
        self.outcome, self._final = ResponsesOutcome.of_body(status, errors.load_answer(status, body)), body

    def body(self) -> bytes:
        response = self.outcome.response
        shown = self.rounds.response(response, self.outcome.output_values) if response else response
        return self._final if shown == response else jsonio.dumps(shown)

    def finish(self) -> bytes:
        """The end of the stream."""
        opening, event = self._release(), self._final_event
        if event:
            shown = self.rounds.response(self.outcome.response, self.outcome.output_values)
            return opening + self._edited(self._final, event, event | {"response": shown}) + self._trailer
        return opening + self._trailer

    def failure(self, error: Json) -> bytes:
        """Ends a stream that the client has begun to see, in both forms that clients read."""
        last = sse.payload(self._skipped[sse.frame_start(self._skipped, len(self._skipped) - 2) :])
        self._sequence = max(self._sequence, jsonio.as_count(last.get("sequence_number")) + bool(last))
        events = [{**error, "type": "error", "error": error}]
        if self._shown:
            events.append({"type": "response.failed", "response": self._shown | {"status": "failed", "error": error}})
        return b"".join(self._numbered(event) for event in events)

    def _take(self, frame: bytes) -> bytes:
        event = sse.payload(frame)
        kind = as_text(event.get("type"))
        if kind in FINAL_EVENTS:
            self.outcome.response, self.outcome.ended = as_object(event.get("response")), True
            self.outcome.error = self.outcome.error or errors.error_in(event)
            self._final, self._final_event = frame, event
            return b""
        if kind in OPENING_EVENTS:
            return self._opening(frame, event)
        if kind == "error" or (not kind and "error" in event):
            self.outcome.error = errors.error_in(event)
            self.outcome.status = jsonio.as_count(event.get("status")) or self.outcome.status
            if self.over:
                self._trailer = frame
                return b""
        elif kind in _SILENT_EVENTS and not self.started:
            self._held.append(frame)
            return b""
        if kind == "response.output_item.done":
            self.outcome.streamed_items.append(as_object(event.get("item")))
        if self._is_hidden(event):
            return b""
        self.has_output |= kind not in _SILENT_EVENTS
        return self._release() + self._edited(frame, event, self._reindexed(event))

    def _opening(self, frame: bytes, event: Json) -> bytes:
        self.outcome.response = as_object(event.get("response"))
        if self._resumed:
            return b""
        self._shown = self.rounds.response(self.outcome.response)
        self._held.append(self._edited(frame, event, event | {"response": self._shown}))
        return self._release() if self.started or not self._hold else b""

    def _release(self) -> bytes:
        if not self.started:
            self.started, self.rounds.id = True, self.outcome.id
            self._held += map(self._numbered, item_events(self.rounds.earlier))
        held, self._held = b"".join(self._held), []
        return held

    def _is_hidden(self, event: Json) -> bool:
        item, index = as_object(event.get("item")), event.get("output_index")
        if self.rounds.hides(item):
            if not self._renumbers:
                self._sequence, self._renumbers = jsonio.as_count(event.get("sequence_number")), True
            self._hidden.add(as_text(item.get("id")))
            if isinstance(index, int) and index not in self._hidden_indexes:
                self._hidden_indexes.append(index)
            return True
        return index in self._hidden_indexes or as_text(event.get("item_id")) in self._hidden - {""}

    def _reindexed(self, event: Json) -> Json:
        if not (self._renumbers and isinstance(index := event.get("output_index"), int)):
            return event
        shift = len(self.rounds.earlier) - sum(hidden < index for hidden in self._hidden_indexes)
        return event | {"output_index": index + shift}

    def _edited(self, frame: bytes, event: Json, shown: Json) -> bytes:
        if self._renumbers and "sequence_number" in event:
            return self._numbered(shown)
        self._sequence = max(self._sequence, jsonio.as_count(event.get("sequence_number")) + bool(event))
        return frame if shown == event else sse.frame(shown)

    def _numbered(self, event: Json) -> bytes:
        self._sequence += 1
        return sse.frame(event | {"sequence_number": self._sequence - 1})


def item_events(items: list[Json]) -> list[Json]:
    return [
        {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
        for index, item in enumerate(items)
        for stage in ("added", "done")
    ]


def own_response(model: str, output: list[Json], input_tokens: int, output_tokens: int) -> Json:
    """A response that Foldline gives without the upstream."""
    usage = {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }
    return {
        "id": f"resp_{secrets.token_hex(24)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "model": model,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": usage,
    }


def as_compacted(response: Json) -> Json:
    """The answer of the compact endpoint."""
    shared = {name: response[name] for name in ("id", "created_at", "output", "usage")}
    return shared | {"object": "response.compaction"}


def as_stream(response: Json) -> bytes:
    opening = {
        "type": "response.created",
        "response": response | {"status": "in_progress", "output": [], "usage": None},
    }
    events = [opening, *item_events(response["output"]), {"type": "response.completed", "response": response}]
    return b"".join(sse.frame(event | {"sequence_number": number}) for number, event in enumerate(events))
