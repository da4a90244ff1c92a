"""What a link records besides its items."""

from dataclasses import dataclass

from foldline.codec import versions
from foldline.codec.jsonio import Json
from foldline.store.records import Link

_TYPES = {"model": str, "archived": bool, "pending": bool, "conversation": str, "deferred": str}
# Each field's key in the store. The keys never change, whatever the fields are called.
_KEYS = {
    "model": "model",
    "is_archived": "archived",
    "is_pending": "pending",
    "rounds": "disguise",
    "conversation": "conversation",
    "unappended": "deferred",
    "is_partial": "partial",
    "may_return": "may_return",
    "rules": "rules",
}


@dataclass(frozen=True, slots=True)
class LinkNotes:
    """How a stored response was edited, and what remains to be done for it."""

    model: str = ""
    is_archived: bool = False
    is_pending: bool = False  # a background response whose output hasn't been seen
    rounds: Json | None = None  # a `RoundMerger`, if the client was shown other than the upstream's response
    conversation: str = ""  # held upstream; it gets `unappended` and the output when the response is done
    unappended: str = "[]"
    is_partial: bool = False  # these three are as in `Chain`
    may_return: bool = False
    rules: str = ""

    @staticmethod
    def of(link: Link) -> "LinkNotes":
        """Another version's notes count as not archived, so the response is read back from the upstream."""
        try:
            saved = versions.load(link.notes, _TYPES)
        except ValueError:
            return LinkNotes()
        return LinkNotes(**{name: saved[key] for name, key in _KEYS.items() if key in saved})

    def dump(self) -> bytes:
        return versions.dump({key: getattr(self, name) for name, key in _KEYS.items()})
