"""How one upstream call ended, in terms that every format shares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from foldline.codec.jsonio import Json
from foldline.formats import errors
from foldline.formats.items import Item, Kind, part_text
from foldline.formats.overflow import Overflow, could_be_overflow, overflow_in


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens that one call was billed for. `input` includes `cached` and `cache_write`."""

    input: int = 0
    cached: int = 0
    output: int = 0
    cache_write: int = 0  # of every lifetime
    cache_write_1h: int = 0  # the part of `cache_write` that is kept for an hour, at a higher price


@dataclass
class Outcome(ABC):
    """The base of each format's outcome. Its reply fills it in as the answer arrives."""

    status: int
    error: Json = field(default_factory=dict)
    ended: bool = False  # by a final event or a whole body, not by a broken stream
    retry_after: int = 0  # seconds

    @property
    @abstractmethod
    def id(self) -> str: ...

    @property
    @abstractmethod
    def output(self) -> list[Item]: ...

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """All zero where the upstream reported none."""

    @property
    @abstractmethod
    def completed(self) -> bool:
        """The model stopped by itself."""

    @property
    @abstractmethod
    def ran_out_of_room(self) -> bool:
        """The model was stopped for length."""

    @property
    def succeeded(self) -> bool:
        """Also where the output was cut short: the client may go on from it."""
        return self.ended and self.status < 300 and not self.error

    @property
    def pending(self) -> bool:
        """The upstream is still working on it."""
        return False

    @property
    def rejects_compaction_item(self) -> bool:
        """The upstream could not read something that it had encrypted or signed."""
        return False

    @property
    def rejects_reasoning(self) -> bool:
        """Some reasoning was made after another history than the one that was sent."""
        return False

    @property
    def filled_window(self) -> int:
        """The model's window in tokens, if the answer was stopped by running into it; else 0."""
        return 0

    @property
    def overflow(self) -> Overflow | None:
        return overflow_in(self.status, self.error) if self.error or self.status >= 400 else None

    @property
    def could_be_overflow(self) -> bool:
        """A refusal in unknown words, or an answer that ran out of room before its first token."""
        if self.ran_out_of_room:
            return not (self.usage.output or self.output)
        return bool(self.error) and could_be_overflow(max(self.status, 400), self.error)

    @property
    def cause(self) -> str:
        """Why it is of no use, in words that are safe to log."""
        if self.succeeded:
            return "cut off"
        return errors.cause_of(self.status, self.error) if self.ended or self.error else "broken stream"

    @property
    def compactions(self) -> list[Item]:
        return [item for item in self.output if item.kind is Kind.COMPACTION]

    @property
    def final_text(self) -> str:
        """The last assistant message. A refusal has no text."""
        messages = [item for item in self.output if item.kind is Kind.ASSISTANT]
        return "".join(map(part_text, messages[-1].parts())).strip() if messages else ""

    @property
    def measures_input(self) -> bool:
        """Hosted tools and the upstream's own compaction bill more than the request held."""
        return bool(self.usage.input) and not any(item.kind in (Kind.HOSTED, Kind.COMPACTION) for item in self.output)
