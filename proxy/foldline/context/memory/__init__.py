"""What a checkpoint remembers without a model's help: the world-state baseline and the name index.

    intents, outcomes, shell   read a call and its result by their shape
    update, failures, folders  keep the baseline up to date
    names, short_json          find paths, symbols and ids; shorten JSON
    baseline, index            write both for the model, within a budget

Memory is made from raw items only, so it doesn't decay. It depends on the items and their order, never on how they
were batched, and its size is bounded whatever their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import TypeAdapter

from foldline.context.memory import baseline, index, update
from foldline.context.memory.state import State
from foldline.formats.calls import Redact
from foldline.formats.items import Item

_STORED = TypeAdapter(State)


@dataclass(frozen=True)
class Memory:
    """The facts gathered from the folded items so far. It is never changed: `extended` returns a copy."""

    state: State = field(default_factory=State)

    @classmethod
    def load(cls, data: bytes) -> Self:
        """Raises ValueError for damaged data or another version's."""
        return cls(_STORED.validate_json(data))

    def dump(self) -> bytes:
        return _STORED.dump_json(self.state)

    def extended(self, items: Sequence[Item], redact: Redact) -> Self:
        copy = self.load(self.dump())
        for item in items:
            update.record(copy.state, item.referent or item, redact)
        return copy

    def render(self, baseline_tokens: int, index_tokens: int, visible: str) -> str:
        """Both parts as text. The index skips names in `visible`, and gets what the baseline leaves of its budget."""
        text = baseline.render(self.state, baseline_tokens, visible)
        if index_tokens > 0:
            text = index.appended(text, self.state, max(baseline_tokens, 0) + index_tokens, visible)
        return text.removesuffix("\n")
