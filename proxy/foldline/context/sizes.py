"""Limits that an upstream sets in bytes or in images, rather than in tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from foldline.formats.items import Item


class Size(NamedTuple):
    """How large a request is, or may be. In a limit, 0 means that there is none."""

    bytes: int = 0
    images: int = 0

    def lowered(self, other: "Size") -> "Size":
        """The stricter of two limits, in each measure."""
        return Size(*(min(filter(None, pair), default=0) for pair in zip(self, other, strict=True)))

    def less(self, used: "Size") -> "Size":
        """What is left of a limit. It stays a limit, however little that is."""
        return Size(*(limit and max(limit - spent, 1) for limit, spent in zip(self, used, strict=True)))

    def share_of(self, limit: "Size") -> float:
        """By the measure that is nearest to its limit."""
        return max(size / most if most else 0 for size, most in zip(self, limit, strict=True))


NO_LIMIT = Size()


def size_of(items: Sequence[Item], other_bytes: int = 0) -> Size:
    return Size(other_bytes + sum(item.size + 1 for item in items), sum(item.media[0] for item in items))


def fill(items: Sequence[Item], limit: Size) -> float:
    return size_of(items).share_of(limit) if any(limit) else 0


def without_oldest_media(items: list[Item], limit: Size, aim: float) -> list[Item]:
    """Drops images and files, oldest first, down to the share `aim` of `limit`. The newest go only if they must."""
    if fill(items, limit) <= aim:
        return items
    kept, size = list(items), size_of(items)
    holders = [at for at, item in enumerate(items) if any(item.media)]
    for at in holders:
        goal = 1 if at == holders[-1] else aim
        while size.share_of(limit) > goal and (fewer := kept[at].without_first_media()) is not kept[at]:
            before, after = size_of([kept[at]]), size_of([fewer])
            size = Size(size.bytes - before.bytes + after.bytes, size.images - before.images + after.images)
            kept[at] = fewer
    return kept
