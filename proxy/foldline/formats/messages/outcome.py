"""How one call for a message ended."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from foldline.codec import jsonio, sse
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.items import Item, Kind
from foldline.formats.messages.items import of_block
from foldline.formats.outcome import Outcome, Usage
from foldline.formats.overflow import Overflow

INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")

_WINDOW_FULL = "model_context_window_exceeded"
_TEXT_CLOSING = re.compile(rb'"\} *\} *\n\n')
_TEXT_RUN = re.compile(
    rb'(?P<opening>event: content_block_delta\ndata: \{"type": ?"content_block_delta", ?"index": ?\d+, ?"delta": ?'
    rb'\{"type": ?"text_delta", ?"text": ?")%(rest)b(?:(?P=opening)%(rest)b)*+'
    % {b"rest": rb'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+' + _TEXT_CLOSING.pattern}
)
_ANSWERS_SHARE = 0.15  # of the window: what the usual threshold leaves free
_APPENDED = ("text", "thinking", "partial_json")  # any other field of a delta replaces the block's


@dataclass
class MessagesOutcome(Outcome):
    """A stream's blocks are put together only if someone asks for them, which most requests never do."""

    message: Json = field(default_factory=dict)
    frames: list[bytes] = field(default_factory=list)
    has_hosted_blocks: bool = False

    @property
    def id(self) -> str:
        return as_text(self.message.get("id"))

    @property
    def stop_reason(self) -> str:
        return as_text(self.message.get("stop_reason"))

    @property
    def completed(self) -> bool:
        return self.succeeded and self.stop_reason in ("end_turn", "tool_use", "stop_sequence", "compaction")

    @property
    def ran_out_of_room(self) -> bool:
        return self.stop_reason in ("max_tokens", _WINDOW_FULL)

    @property
    def filled_window(self) -> int:
        return self.context_tokens + self.usage.output if self.stop_reason == _WINDOW_FULL else 0

    @property
    def overflow(self) -> Overflow | None:
        """An answer that ran into the window counts only if it was the input that left it too little room."""
        if (window := self.filled_window) and self.usage.output <= window * _ANSWERS_SHARE:
            return Overflow(window, input_tokens=self.context_tokens)
        return super().overflow

    @property
    def could_be_overflow(self) -> bool:
        return bool(self.filled_window and self.overflow) or super().could_be_overflow

    @property
    def rejects_reasoning(self) -> bool:
        """Only this sentence tells a changed history from a damaged signature."""
        return "bound to a different conversation" in as_text(self.error.get("message"))

    @property
    def rejects_compaction_item(self) -> bool:
        return self.status == 400 and "compaction" in as_text(self.error.get("message"))

    @property
    def blocks(self) -> list[Json]:
        return self._final_blocks if self.ended else self._blocks()

    @property
    def output(self) -> list[Item]:
        return self._final_output if self.ended else self._output()

    @property
    def compactions(self) -> list[Item]:
        return super().compactions if self.has_hosted_blocks else []

    @property
    def final_text(self) -> str:
        """Citations split one answer into many blocks."""
        return "".join(item.text for item in self.output if item.kind is Kind.ASSISTANT).strip()

    @property
    def counts(self) -> Json:
        return as_object(self.message.get("usage"))

    @property
    def usage(self) -> Usage:
        """The upstream's own compaction is billed on top of the totals."""
        billed = [self.counts, *self._iterations("compaction")]
        names = ("cache_read_input_tokens", "output_tokens", "cache_creation_input_tokens")
        cached, output, written = (sum(as_count(each.get(name)) for each in billed) for name in names)
        lasting = sum(
            as_count(as_object(each.get("cache_creation")).get("ephemeral_1h_input_tokens")) for each in billed
        )
        return Usage(sum(map(_input_of, billed)), cached, output, written, lasting)

    @property
    def context_tokens(self) -> int:
        """What the model last read. With a server's tools, the totals add up several readings."""
        return _input_of([self.counts, *self._iterations("message")][-1])

    @property
    def measures_input(self) -> bool:
        is_edited = as_object(self.message.get("context_management")).get("applied_edits")
        return not (is_edited or self.has_hosted_blocks) and 0 < self.usage.input == self.context_tokens

    def _iterations(self, kind: str) -> list[Json]:
        return [each for each in map(as_object, as_list(self.counts.get("iterations"))) if each.get("type") == kind]

    @cached_property
    def _final_blocks(self) -> list[Json]:
        return self._blocks()

    @cached_property
    def _final_output(self) -> list[Item]:
        return self._output()

    def _output(self) -> list[Item]:
        return [of_block("assistant", block) for block in self.blocks]

    def _blocks(self) -> list[Json]:
        return list(map(as_object, as_list(self.message.get("content")))) + _assembled(b"".join(self.frames))


def _input_of(counts: Json) -> int:
    return sum(as_count(counts.get(name)) for name in INPUT_COUNTS)


def _events(stream: bytes) -> Iterator[Json]:
    """A run of text deltas comes as one, since parsing each would cost more than relaying them all did."""
    at = 0
    while at < len(stream):
        if run := _TEXT_RUN.match(stream, at):
            opening = run["opening"]
            # No text holds a line end, so neither the opening nor the closing can be found inside one.
            text = _TEXT_CLOSING.sub(b"", run[0].replace(opening, b""))
            yield sse.payload(opening + text + b'"}}')
            at = run.end()
        else:
            yield sse.payload(stream[at : (at := sse.frame_end(stream, at))])


def _assembled(stream: bytes) -> list[Json]:
    blocks: dict[int, tuple[Json, list[Json]]] = {}
    for event in _events(stream):
        index = as_count(event.get("index"))
        if event.get("type") == "content_block_start":
            blocks[index] = as_object(event.get("content_block")), []
        elif event.get("type") == "content_block_delta" and index in blocks:
            blocks[index][1].append(as_object(event.get("delta")))
    return [_with_deltas(*each) for each in blocks.values()]


def _with_deltas(block: Json, deltas: list[Json]) -> Json:
    for delta in deltas:
        block |= {name: value for name, value in delta.items() if name not in ("type", "citation", *_APPENDED)}
    for name in _APPENDED:
        if text := "".join(as_text(each.get(name)) for each in deltas):
            block[name] = as_text(block.get(name)) + text
    if citations := [delta["citation"] for delta in deltas if "citation" in delta]:
        block["citations"] = as_list(block.get("citations")) + citations
    if arguments := block.pop("partial_json", ""):
        block["input"] = jsonio.load_object(as_text(arguments).encode(errors="replace"))
    return block
