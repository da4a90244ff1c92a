"""How one call for a response ended."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats import errors
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome, Usage
from foldline.formats.responses.items import ResponsesItem


@dataclass
class ResponsesOutcome(Outcome):
    """Read from the response object as it was last seen."""

    response: Json = field(default_factory=dict)
    streamed_items: list[Json] = field(default_factory=list)

    @classmethod
    def of_body(cls, status: int, body: Json) -> Self:
        return cls(status, errors.error_in(body), ended=True, response=body if status < 300 else {})

    @property
    def id(self) -> str:
        return as_text(self.response.get("id"))

    @property
    def previous(self) -> str:
        return as_text(self.response.get("previous_response_id"))

    @property
    def succeeded(self) -> bool:
        return super().succeeded and self.response.get("status") != "failed"

    @property
    def completed(self) -> bool:
        return self.succeeded and self.response.get("status") in ("completed", None)

    @property
    def ran_out_of_room(self) -> bool:
        return as_object(self.response.get("incomplete_details")).get("reason") == "max_output_tokens"

    @property
    def pending(self) -> bool:
        return self.response.get("status") in ("queued", "in_progress")

    @property
    def rejects_compaction_item(self) -> bool:
        return self.error.get("code") == "invalid_encrypted_content"

    @property
    def output_values(self) -> list[Json]:
        """Some upstreams leave the final `output` empty."""
        return [as_object(value) for value in as_list(self.response.get("output"))] or self.streamed_items

    @property
    def output(self) -> list[Item]:
        return self._final_output if self.ended else list(map(ResponsesItem.of, self.output_values))

    @cached_property
    def _final_output(self) -> list[Item]:
        return list(map(ResponsesItem.of, self.output_values))

    @property
    def usage(self) -> Usage:
        usage = as_object(self.response.get("usage"))
        details = as_object(usage.get("input_tokens_details"))
        return Usage(
            input=as_count(usage.get("input_tokens")),
            cached=as_count(details.get("cached_tokens")),
            output=as_count(usage.get("output_tokens")),
            cache_write=as_count(details.get("cache_write_tokens")),
        )
