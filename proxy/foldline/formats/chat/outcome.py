"""How one call for a chat completion ended."""

from dataclasses import dataclass, field
from typing import Self

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats import errors
from foldline.formats.chat import deltas, items
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome, Usage

_NO_ROOM = ("length", "model_length")
_STOPPED_SHORT = (*_NO_ROOM, "content_filter", "error", "insufficient_system_resource")
# An answer has these, and a request has no use for them.
_ONLY_IN_ANSWERS = ("annotations", "index")


@dataclass
class ChatOutcome(Outcome):
    """Of the first choice. A streamed message is put together only if it is asked for."""

    completion_id: str = ""
    finish_reason: str = ""
    counts: Json = field(default_factory=dict)  # the `usage` object
    completion: Json = field(default_factory=dict)  # where it came as one body
    pieces: list[bytes | Json] = field(default_factory=list)  # of a stream: chunks, and frames that passed unread
    _read: tuple[int, Json, list[Item]] | None = None

    @classmethod
    def of_body(cls, status: int, body: Json) -> Self:
        if status >= 300:
            return cls(status, errors.error_in(body), ended=True)
        outcome = cls(status, ended=True, completion=body)
        outcome.note(body)
        return outcome

    def note(self, chunk: Json) -> None:
        """Takes what a chunk or a completion says of the whole call."""
        choice = deltas.first_choice(chunk)
        self.completion_id = self.completion_id or as_text(chunk.get("id"))
        self.finish_reason = self.finish_reason or as_text(choice.get("finish_reason"))
        self.counts = as_object(chunk.get("usage") or as_object(chunk.get("x_groq")).get("usage")) or self.counts
        if chunk.get("error") or "choices" not in chunk:
            self.error = self.error or errors.error_in(chunk)
        elif choice.get("error"):  # OpenRouter
            self.error = self.error or errors.error_in(choice)

    @property
    def id(self) -> str:
        return self.completion_id

    @property
    def completed(self) -> bool:
        return self.succeeded and self.finish_reason not in _STOPPED_SHORT

    @property
    def ran_out_of_room(self) -> bool:
        return self.finish_reason in _NO_ROOM

    @property
    def measures_input(self) -> bool:
        return bool(self.usage.input)

    @property
    def message(self) -> Json:
        """As it can be sent back to the upstream."""
        return self._message_and_items()[0]

    @property
    def output(self) -> list[Item]:
        return self._message_and_items()[1]

    @property
    def usage(self) -> Usage:
        counts, details = self.counts, as_object(self.counts.get("prompt_tokens_details"))
        return Usage(
            input=as_count(counts.get("prompt_tokens")),
            cached=as_count(details.get("cached_tokens") or counts.get("prompt_cache_hit_tokens")),
            output=as_count(counts.get("completion_tokens")),
            cache_write=as_count(details.get("cache_write_tokens")),
        )

    def _message_and_items(self) -> tuple[Json, list[Item]]:
        if not self._read or self._read[0] != len(self.pieces):
            whole = as_object(deltas.first_choice(self.completion).get("message"))
            said = _sendable(whole or deltas.assembled(self.pieces))
            said = {"role": "assistant", "content": None} | said
            if calls := as_list(said.get("tool_calls")):
                said["tool_calls"] = [_sendable(as_object(call)) for call in calls]
            is_empty = not any(value for name, value in said.items() if name != "role")
            self._read = len(self.pieces), said, [] if is_empty else list(items.split(jsonio.dumps(said), said))
        return self._read[1:]


def _sendable(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, []) and name not in _ONLY_IN_ANSWERS}
