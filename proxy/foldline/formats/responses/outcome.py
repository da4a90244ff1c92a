"""How one upstream call ended."""

from dataclasses import dataclass, field
from functools import cached_property

from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.items import Item, Kind, part_text, parts_of
from foldline.formats.overflow import Overflow, could_be_overflow, overflow_in
from foldline.formats.responses import failures


@dataclass(frozen=True, slots=True)
class Usage:
    input: int = 0
    cached: int = 0
    output: int = 0


@dataclass
class Outcome:
    status: int
    response: Json = field(default_factory=dict)  # as last seen
    error: Json = field(default_factory=dict)
    streamed_items: list[Json] = field(default_factory=list)
    ended: bool = False  # by a final event or a whole body, not by a broken stream
    retry_after: int = 0  # seconds

    @classmethod
    def of_body(cls, status: int, body: Json) -> "Outcome":
        return cls(status, body if status < 300 else {}, failures.error_in(body), ended=True)

    @property
    def id(self) -> str:
        return as_text(self.response.get("id"))

    @property
    def previous(self) -> str:
        return as_text(self.response.get("previous_response_id"))

    @property
    def overflow(self) -> Overflow | None:
        return overflow_in(self.status, self.error) if self.error or self.status >= 400 else None

    @property
    def could_be_overflow(self) -> bool:
        """A refusal in unknown words, or an answer that ran out of room before its first token."""
        reason = as_object(self.response.get("incomplete_details")).get("reason")
        if reason == "max_output_tokens":
            return not (self.output_values or self.usage.output)
        return could_be_overflow(400 if self.error and self.status == 200 else self.status, self.error)

    @property
    def succeeded(self) -> bool:
        """Also where the output was cut short: the client may go on from it."""
        return self.ended and self.status < 300 and not self.error and self.response.get("status") != "failed"

    @property
    def completed(self) -> bool:
        return self.succeeded and self.response.get("status") in ("completed", None)

    @property
    def pending(self) -> bool:
        return self.response.get("status") in ("queued", "in_progress")

    @property
    def cause(self) -> str:
        if self.succeeded:
            return "cut off"
        return failures.cause_of(self.status, self.error) if self.ended or self.error else "broken stream"

    @property
    def output_values(self) -> list[Json]:
        """Some upstreams leave the final `output` empty."""
        return [as_object(value) for value in as_list(self.response.get("output"))] or self.streamed_items

    @property
    def output(self) -> list[Item]:
        return self._final_output if self.ended else [Item.of(value) for value in self.output_values]

    @cached_property
    def _final_output(self) -> list[Item]:
        return [Item.of(value) for value in self.output_values]

    @property
    def compactions(self) -> list[Item]:
        return [item for item in self.output if item.kind is Kind.COMPACTION]

    @property
    def final_text(self) -> str:
        """The last assistant message. A refusal has no text."""
        messages = [item for item in self.output if item.kind is Kind.ASSISTANT]
        return "".join(map(part_text, parts_of(messages[-1]))).strip() if messages else ""

    @property
    def usage(self) -> Usage:
        usage = as_object(self.response.get("usage"))
        cached = as_object(usage.get("input_tokens_details")).get("cached_tokens")
        return Usage(as_count(usage.get("input_tokens")), as_count(cached), as_count(usage.get("output_tokens")))

    @property
    def measures_input(self) -> bool:
        """Hosted tools and the upstream's own compaction bill more than the request held."""
        return bool(self.usage.input) and not any(item.kind in (Kind.HOSTED, Kind.COMPACTION) for item in self.output)
