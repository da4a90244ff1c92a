"""Read the newest items for the files in hand and the names. It can be done ahead, and brought up to date later."""

from collections.abc import Sequence

from foldline.context.memory.in_hand import FilesInHand
from foldline.context.memory.names import Names
from foldline.context.memory.recent import Exchange, Recent
from foldline.formats.calls import Redact
from foldline.formats.items import Item

_CHARACTERS_A_TOKEN, _LEAST_CHARACTERS = 300, 200_000  # of history, read for each token of the index


class Reading:
    """It reads as far back as budgets of `in_hand` and `names` tokens can show. One thread at a time may use it."""

    def __init__(self, items: Sequence[Item], folder: str, redact: Redact, *, in_hand: int, names: int) -> None:
        self.recent = Recent(items, folder, redact)
        self.files = FilesInHand(self.recent, in_hand)
        self.names = Names(self.recent, max(names * _CHARACTERS_A_TOKEN, _LEAST_CHARACTERS) if names else 0)

    def set_aside(self) -> None:
        """Lets go of all that `catch_up` can do without."""
        self.recent.set_aside()
        self.names.forget_words()

    def catch_up(self, items: Sequence[Item], redact: Redact) -> None:
        """`items` begin with those that it has read."""
        for entry in self.recent.extend(items, redact):
            self.names.add(entry)
            if isinstance(entry, Exchange):
                self.files.add(entry)
