"""Join items into a request's messages, doing work only for the items that the step before didn't have."""

from collections.abc import Callable, Sequence

from foldline.formats.items import Item, Kind

Join = Callable[[Sequence[Item]], list[bytes]]


class JoinCache:
    """The messages of a conversation's last request, up to the model's latest output.

    No format joins or reorders messages across the place where the model begins to answer, so the two sides of that
    can be joined apart.
    """

    __slots__ = ("_items", "_join", "_messages")

    def __init__(self) -> None:
        self._join: Join | None = None
        self._items: list[Item] = []
        self._messages: list[bytes] = []

    def joined(self, items: list[Item], join: Join, keep_together: int = 0) -> list[bytes]:
        """The same as `join(items)`. The first `keep_together` items are never joined apart."""
        done, messages = len(self._items), self._messages
        if not (join is self._join and done >= keep_together and items[:done] == self._items and _answers(items, done)):
            messages, done = [], 0
        end = next((at for at in range(len(items) - 1, max(done, keep_together - 1), -1) if _answers(items, at)), done)
        # All at once, so that a join that fails leaves the cache whole.
        self._join, self._items, self._messages = join, items[:end], messages + join(items[done:end])
        return self._messages + join(items[end:])


def _answers(items: list[Item], at: int) -> bool:
    return 0 < at < len(items) and items[at].from_model and items[at - 1].kind in (Kind.USER, Kind.RESULT)
