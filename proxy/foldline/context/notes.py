"""What one checkpoint hands to the next, whole, however little of it the window had room for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from foldline.codec import versions
from foldline.formats.items import Item
from foldline.formats.protocols import Format

_MOST_GAPS = 6
_MADE = {"summary": str, "opaque": list, "comp_hash": str}
_MATERIAL = _MADE | {"implementation": str, "unseen_steps": int, "keep": list, "detail": str}
_NOTES = _MADE | {"steps": int, "gaps": list, "pinned": list, "patterns": str}


@dataclass(frozen=True, slots=True)
class ProducerOutput:
    """What a producer made to stand for the folded steps. It may be nothing."""

    implementation: str
    summary: str = ""
    opaque: list[Item] = field(default_factory=list)  # a provider's compaction item and what came with it
    compaction_family: str = ""
    unseen_steps: int = 0  # the oldest ones, which didn't fit the producer's request
    keep: list[str] = field(default_factory=list)  # from hooks
    detail: str = ""  # the producers that failed on the way
    starts_afresh: bool = False  # the earlier summary and the name index go too

    @property
    def is_empty(self) -> bool:
        return not (self.summary or self.opaque)

    @classmethod
    def load(cls, data: bytes, format: Format) -> Self:
        """Raises ValueError for another version's."""
        saved = versions.load(data, _MATERIAL)
        made = saved["summary"], [format.item(raw.encode()) for raw in saved["opaque"]], saved["comp_hash"]
        return cls(saved["implementation"], *made, saved["unseen_steps"], saved["keep"], saved["detail"])

    def dump(self) -> bytes:
        own = {"implementation": self.implementation, "unseen_steps": self.unseen_steps}
        return versions.dump(_made(self) | own | {"keep": self.keep, "detail": self.detail})


@dataclass(frozen=True, slots=True)
class Notes:
    """A checkpoint's summary and pinned lines, and which steps they cover."""

    summary: str = ""
    opaque: list[Item] = field(default_factory=list)
    compaction_family: str = ""
    steps: int = 0  # how many are folded
    gaps: list[list[int]] = field(default_factory=list)  # first and last of each run of steps that no summary covers
    pinned: list[str] = field(default_factory=list)
    patterns: str = ""  # hash of the redaction and pin patterns that were applied

    @classmethod
    def load(cls, data: bytes, format: Format) -> Self:
        """Raises ValueError for another version's."""
        saved = versions.load(data, _NOTES)
        made = saved["summary"], [format.item(raw.encode()) for raw in saved["opaque"]], saved["comp_hash"]
        return cls(*made, saved["steps"], saved["gaps"], saved["pinned"], saved["patterns"])

    def dump(self) -> bytes:
        own = {"steps": self.steps, "gaps": self.gaps, "pinned": self.pinned, "patterns": self.patterns}
        return versions.dump(_made(self) | own)

    def after(self, material: ProducerOutput, steps: int, earlier_summaries: Sequence[str]) -> "Notes":
        """With `steps` more folded. A producer saw all that these notes showed, so its material takes their place."""
        if material.starts_afresh:
            total = self.steps + steps
            return Notes(
                steps=total, gaps=[[1, total]] * bool(total), pinned=self.pinned, patterns=self.patterns
            ).pinning(material.keep)
        unseen = steps if material.is_empty else min(material.unseen_steps, steps)
        notes = replace(self, steps=self.steps + steps, gaps=self._gaps_with(unseen)).pinning(material.keep)
        if not material.is_empty:
            notes = replace(
                notes, summary=material.summary, opaque=material.opaque, compaction_family=material.compaction_family
            )
        if earlier_summaries and (material.is_empty or unseen):
            return replace(notes, summary="\n\n".join(filter(None, [earlier_summaries[-1], notes.summary])))
        return notes

    def pinning(self, texts: Sequence[str]) -> "Notes":
        fresh = dict.fromkeys(texts)
        return replace(self, pinned=[*(text for text in self.pinned if text not in fresh), *fresh][-1_000:])

    def _gaps_with(self, unseen: int) -> list[list[int]]:
        if not unseen:
            return self.gaps
        if self.gaps and self.gaps[-1][1] == self.steps:
            return [*self.gaps[:-1], [self.gaps[-1][0], self.steps + unseen]]
        return [*self.gaps, [self.steps + 1, self.steps + unseen]][-_MOST_GAPS:]


def _made(value: ProducerOutput | Notes) -> dict[str, object]:
    opaque = [item.raw.decode() for item in value.opaque]
    return {"summary": value.summary, "opaque": opaque, "comp_hash": value.compaction_family}
