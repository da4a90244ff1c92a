"""The client's one message, made from the upstream's events as they come.

Invariants: frames that need no change pass as the bytes received, and deltas are not parsed unless a call was hidden.
The client sees one start, blocks numbered without gaps, and the last round's ending, which is held until `finish`.
"""

from foldline.codec import jsonio, sse
from foldline.codec.jsonio import Json, as_count, as_object, as_text
from foldline.formats import errors
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.messages.errors import error_event
from foldline.formats.messages.outcome import INPUT_COUNTS, MessagesOutcome

# Every event that matters has one of these, and few deltas have any.
_MARKS = (b'"content_block"', b'"message_', b'"error"')


class MessagesReply:
    """A `Reply` for the Messages API, streamed or not."""

    def __init__(self, *, hold: bool = True) -> None:
        self.started = False
        self._hold, self._hidden_tool = hold, ""
        self._earlier: list[Json] = []  # the blocks that the client is shown of earlier rounds
        self._earlier_output = 0  # tokens
        self._is_merged = False
        self._opening_counts: Json = {}  # in the start that the client saw
        self.begin(0)

    def begin(self, status: int) -> None:
        self.outcome = MessagesOutcome(status)
        self.has_output = self.called_hidden_tool = False
        self._held: list[bytes] = []
        self._ending: list[tuple[bytes, Json]] = []
        self._body = self._trailer = b""
        self._hidden_indexes: list[int] = []
        self._calls_client = False

    @property
    def over(self) -> bool:
        return self.outcome.ended or bool(self.outcome.error)

    def expect(self, envelope: Envelope, changes: Changes, hidden_tool: str) -> None:
        self._hidden_tool = hidden_tool

    def next_round(self) -> None:
        self._earlier += self._visible_blocks()
        self._earlier_output += as_count(self.outcome.counts.get("output_tokens"))
        self._is_merged = True

    def feed(self, frames: bytes) -> bytes:
        self.outcome.frames.append(frames)
        shown, scanner = [], sse.Scanner(frames, _MARKS)
        while not self.over:
            if self.has_output and not (self._hidden_indexes or self._earlier or self._ending):
                shown.append(scanner.unmarked())
            if not (frame := scanner.frame()):
                break
            shown.append(self._take(frame))
        self._trailer += scanner.rest()
        return b"".join(shown)

    def take_body(self, status: int, body: bytes) -> None:
        self.begin(status)
        answer, self._body = errors.load_answer(status, body), body
        self.outcome = MessagesOutcome(status, errors.error_in(answer), True, message=answer if status < 300 else {})
        for block in self.outcome.blocks:
            self._note(block)

    def body(self) -> bytes:
        if not (self._is_changed and self.outcome.succeeded):
            return self._body
        content = self._earlier + self._visible_blocks()
        return jsonio.dumps(self._stopped(self.outcome.message) | {"content": content, "usage": self._counts()})

    def finish(self) -> bytes:
        frames = [self._release()]
        for frame, event in self._ending:
            if self._is_changed and event["type"] == "message_delta":
                delta = self._stopped(as_object(event.get("delta")))
                frames.append(sse.frame(event | {"delta": delta, "usage": self._counts()}))
            else:
                frames.append(frame)
        return b"".join(frames) + self._trailer

    def failure(self, error: Json) -> bytes:
        return sse.frame(error_event(error))

    @property
    def _is_changed(self) -> bool:
        return self._is_merged or self.called_hidden_tool

    def _take(self, frame: bytes) -> bytes:
        event, outcome = sse.payload(frame), self.outcome
        kind = as_text(event.get("type"))
        if kind.startswith("content_block_"):
            return self._of_block(frame, event)
        if kind == "error" or (not kind and "error" in event):
            outcome.error, self._trailer = errors.error_in(event) or {"type": "api_error"}, frame
        elif kind in ("message_delta", "message_stop"):
            counts = {name: count for name, count in as_object(event.get("usage")).items() if count is not None}
            outcome.message |= as_object(event.get("delta")) | {"usage": outcome.counts | counts}
            outcome.message |= {name: event[name] for name in ("context_management",) if name in event}
            outcome.ended = kind == "message_stop"
            self._ending.append((frame, event))
        elif kind == "message_start":
            outcome.message = as_object(event.get("message"))
            if not self.started:
                self._held.append(frame)
                self._opening_counts = outcome.counts
                return b"" if self._hold else self._release()
        elif self.started:
            return frame
        else:
            self._held.append(frame)
        return b""

    def _of_block(self, frame: bytes, event: Json) -> bytes:
        index = as_count(event.get("index"))
        if event["type"] == "content_block_start" and self._note(as_object(event.get("content_block"))):
            self._hidden_indexes.append(index)
        if index in self._hidden_indexes:
            return b""
        self.has_output = True
        shift = len(self._earlier) - sum(hidden < index for hidden in self._hidden_indexes)
        return self._release() + (sse.frame(event | {"index": index + shift}) if shift else frame)

    def _note(self, block: Json) -> bool:
        """Takes in what a block's start tells. True if the block is hidden."""
        kind, is_hidden = as_text(block.get("type")), self._hides(block)
        self.called_hidden_tool |= is_hidden
        self._calls_client |= kind == "tool_use" and not is_hidden
        self.outcome.has_hosted_blocks |= kind == "compaction" or kind.endswith(("_tool_use", "_tool_result"))
        return is_hidden

    def _hides(self, block: Json) -> bool:
        return bool(self._hidden_tool) and (block.get("type"), block.get("name")) == ("tool_use", self._hidden_tool)

    def _visible_blocks(self) -> list[Json]:
        return [block for block in self.outcome.blocks if not self._hides(block)]

    def _release(self) -> bytes:
        held, self._held, self.started = b"".join(self._held), [], True
        return held

    def _stopped(self, fields: Json) -> Json:
        is_idle = fields.get("stop_reason") == "tool_use" and not self._calls_client
        return fields | {"stop_reason": "end_turn"} if is_idle else fields

    def _counts(self) -> Json:
        """The last round's input, by which clients judge how full their window is, and every round's output."""
        given = self.outcome.counts
        inputs = {name: as_count(given.get(name)) for name in INPUT_COUNTS}
        largest = max(inputs, key=inputs.__getitem__)
        for name in INPUT_COUNTS:
            # Claude Code lets no zero overwrite a count of the start, and would add up those of two rounds.
            if self._opening_counts.get(name) and not inputs[name] and inputs[largest] > 1:
                inputs[name], inputs[largest] = 1, inputs[largest] - 1
        return given | inputs | {"output_tokens": self._earlier_output + as_count(given.get("output_tokens"))}
