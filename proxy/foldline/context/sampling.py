"""Size a very long run of items without counting them all.

Counting is most of the work on a history that is seen for the first time, and nearly all of such a history is about
to be folded. A sampled size is only for reports, and for telling that a prompt is far too large. Whatever has to fit
is counted.
"""

from collections.abc import Callable, Sequence

from foldline.formats.items import Item, Kind, total_tokens

COUNTED_BYTES = 1 << 20  # up to this, everything is counted
_SAMPLES = 64  # at least; at most twice as many
_SAMPLED_KINDS = (Kind.CALL, Kind.RESULT)  # a compaction counts the messages anyway


def likely_tokens(items: Sequence[Item], count: Callable[[Sequence[Item]], int] = total_tokens) -> int:
    """Counts the item at every so many bytes, and takes it to stand for those bytes."""
    sampled = [item for item in items if item.kind in _SAMPLED_KINDS and not item.referent]
    if (size := sum([item.size for item in sampled])) <= COUNTED_BYTES:
        return count(items)
    stride = 1 << (size // _SAMPLES).bit_length() - 1  # a power of two, so a growing history keeps its samples
    counted = [item for item in items if item.kind not in _SAMPLED_KINDS or item.referent]
    at, densities, small_bytes = stride // 2, [], 0
    for item in sampled:
        if (length := item.size) >= stride:
            counted.append(item)
            continue
        small_bytes, at = small_bytes + length, at + length
        if at >= stride:
            at -= stride
            densities.append(count([item]) / length)
    if not densities:
        return count(items)
    return count(counted) + round(small_bytes * sum(densities) / len(densities))
