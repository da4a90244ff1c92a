"""Find the lines that the policy's `pins` keep word for word."""

from collections.abc import Iterator, Sequence

from foldline.formats import edits
from foldline.formats.items import Item
from foldline.policy.patterns import Pattern

_LONGEST_PIN = 2_000


def pinned_lines(items: Sequence[Item], pins: Sequence[Pattern], redact: edits.Rewrite) -> list[str]:
    if not pins:
        return []
    lines: list[str] = []
    for item in items:
        text = item.redacted(redact).text
        spans = {span for pin in pins for span in _pinned_spans(text, pin)}
        lines += [text[start:end].strip() for start, end in sorted(spans)]
    return lines


def _pinned_spans(text: str, pin: Pattern) -> Iterator[tuple[int, int]]:
    """A match inside the last span adds none, or a long line would be copied once for each match in it."""
    covered = 0
    for first, end in pin.spans(text):
        if end > max(first, covered):
            start, covered = _lines_around(text, first, end)
            yield start, covered


def _lines_around(text: str, start: int, end: int) -> tuple[int, int]:
    lowest, highest = max(start - _LONGEST_PIN // 2, 0), end + _LONGEST_PIN // 2
    line_end = text.find("\n", end - 1, highest)
    return text.rfind("\n", lowest, start) + 1 or lowest, line_end if line_end >= 0 else highest
