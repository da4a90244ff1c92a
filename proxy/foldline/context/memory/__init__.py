"""What a checkpoint remembers without a model's help.

    intents, outcomes, shell, text_actions   read a call and its result by their shape
    update, failures, folders, documents     keep the stored state up to date; `skim` does so for a very long run
    recent, reading                          read the newest items backwards, for what isn't stored
    file_events, known_file, focus, in_hand  piece together the files in hand; `records` does the like for other work
    names, short_json                        find paths, symbols and ids; shorten JSON
    baseline, index, writer                  write it all for the model, within budgets

Memory is made from raw items only, so it doesn't decay. The stored state depends on the items and their order and,
unless a batch is long enough to be skimmed, never on how they were batched. Its size is bounded whatever their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import TypeAdapter

from foldline.codec import jsonio
from foldline.context.memory import skim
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
        """Raises ValueError for damaged data or an unknown version's."""
        if (fields := jsonio.load_object(data)).get("version") == 1:  # it also stored the index's names
            data = jsonio.dumps({key: value for key, value in fields.items() if key not in ("version", "names")})
        return cls(_STORED.validate_json(data))

    def dump(self) -> bytes:
        return _STORED.dump_json(self.state)

    def extended(self, items: Sequence[Item], redact: Redact) -> Self:
        state = _STORED.validate_json(self.dump())
        skim.record_all(state, [item.referent or item for item in items], redact)
        return type(self)(state)
