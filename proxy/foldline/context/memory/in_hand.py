"""The files in hand: which lines of which files the agent is most likely to need next, as they were last seen.

Only the newest exchanges are replayed. Any such suffix gives a true picture, since it starts from knowing nothing.
"""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from foldline.codec import tokens
from foldline.context.memory.file_events import Event, Replaced, Seen, Unknown, events_of
from foldline.context.memory.known_file import KnownFile, Piece, is_telling, key
from foldline.context.memory.recent import Exchange, Message, Recent

_CHARACTERS_A_TOKEN = 60  # of files, replayed for each token of the budget
_MOST_EXCHANGES = 300
_LONGEST_LINE = 1_000
_BLOCK, _LONGEST_BLOCK = 6, 24  # lines
# A line's worth is its weight times its recency. The weights were fitted to the lines that recorded agents edited next.
_WRITTEN, _CREATED, _NEAR_EDIT = 6.0, 1.5, 1.5  # beside 1 for a line of a short read
_NEAR = 12  # lines
_FOCUSED = 60  # lines: a longer read says less about each of them
_AGE_POWER, _AGE_START = 0.6, 8
_SEEN_AGAIN = 0.25  # the share of its worth that a line keeps on top
_MENTIONED, _FILE_MENTIONED = 3.0, 1.5  # in the latest messages
_OUTLINE, _PROSE, _TESTS = 2.5, 3.0, 0.7
_TOP = 25  # lines: where the imports are
_MOST_MESSAGES, _LONGEST_MESSAGE = 6, 20_000
_DECLARATION = re.compile(r"(?:export |pub )?(?:type|interface|struct|class|enum|import|from \S{1,200} import)\b")
_FILE_NAME = re.compile(r"(?<![\w./@~-])[\w./@~-]{3,300}+")
_WORD = re.compile(r"\w{6,80}")
_PIECE_TOKENS = 6


@dataclass(frozen=True, slots=True)
class Block:
    """A few lines that are shown or left out together."""

    path: str
    piece: Piece
    first: int
    end: int
    worth: float  # for each line


class FilesInHand:
    """The files of the newest exchanges. The model still sees the exchanges from position `fold` on."""

    def __init__(self, recent: Recent, fold: int, budget: int) -> None:
        self._files: dict[str, KnownFile] = defaultdict(KnownFile)
        self._worth: dict[str, dict[str, float]] = defaultdict(dict)  # by path, and by a line's key
        self._visible: dict[str, set[str]] = defaultdict(set)
        self._written: dict[str, dict[str, float]] = defaultdict(dict)
        self._last_use: dict[str, float] = {}
        for age, position, events in reversed(list(_newest(recent, budget * _CHARACTERS_A_TOKEN))):
            for event in events:
                self._apply(event, (age + _AGE_START) ** -_AGE_POWER, is_visible=position >= fold)
        messages = (each.text for each in islice(recent, _MOST_EXCHANGES) if isinstance(each, Message))
        self._talk = "\n".join(text[:_LONGEST_MESSAGE] for text in islice(messages, _MOST_MESSAGES))
        self._mentioned = {word for word in _WORD.findall(self._talk) if "_" in word or not word[1:].islower()}
        self._blocks = sorted(self._all_blocks(), key=lambda block: -block.worth)

    def _apply(self, event: Event, recency: float, *, is_visible: bool) -> None:
        if isinstance(event, Unknown):
            named = [event.path] if event.path else [*map(posixpath.normpath, _FILE_NAME.findall(event.mentions))]
            for path in list(self._files):
                if any(_may_be_same(path, name) or path.startswith(f"{name}/") for name in named):
                    del self._files[path]
            return
        path = event.path
        if isinstance(event, Replaced) or event.written:
            for other in [other for other in self._files if other != path and _may_be_same(other, path)]:
                del self._files[other]
        if isinstance(event, Seen):
            self._files[path].see(event)
            lines = event.lines
            weight = _CREATED if event.written else min(_FOCUSED / max(len(lines), 1), 1) ** 0.5
        else:
            self._files[path].replace(event)
            lines, weight = self._files[path].lines_with(event.new), _WRITTEN
            self._written[path] |= dict.fromkeys(filter(is_telling, map(key, lines)), recency)
        worth, self._last_use[path] = self._worth[path], recency
        for line in set(map(key, lines)):
            worth[line] = max(worth.get(line, 0), weight * recency) + worth.get(line, 0) * _SEEN_AGAIN
            if is_visible:
                self._visible[path].add(line)

    def _all_blocks(self) -> Iterator[Block]:
        for path, file in self._files.items():
            worth, visible, written = self._worth[path], self._visible[path], self._written[path]
            factor = self._file_factor(path)
            for piece in file.pieces:
                keys = list(map(key, piece.lines))
                edits = [written.get(line, 0) for line in keys]
                for first, end in _spans(piece.lines):
                    near = _NEAR_EDIT * max(edits[max(first - _NEAR, 0) : end + _NEAR])
                    lines = [line for line in keys[first:end] if is_telling(line)] or keys[first:end]
                    if total := sum(max(worth.get(line, 0), near) for line in lines if line not in visible):
                        is_top = piece.start is not None and piece.start + first < _TOP
                        mean = total / len(lines)
                        yield Block(path, piece, first, end, mean * factor * self._block_factor(lines, is_top=is_top))

    def _file_factor(self, path: str) -> float:
        kind = _PROSE if path.endswith((".md", ".rst")) else _TESTS if "test" in posixpath.basename(path) else 1
        return (
            kind * math.sqrt(self._last_use[path]) * (_FILE_MENTIONED if posixpath.basename(path) in self._talk else 1)
        )

    def _block_factor(self, lines: list[str], *, is_top: bool) -> float:
        is_mentioned = not self._mentioned.isdisjoint(_WORD.findall(" ".join(lines)))
        return (_OUTLINE if is_top or any(map(_DECLARATION.match, lines)) else 1) * (_MENTIONED if is_mentioned else 1)

    def render(self, budget: int, spell: Callable[[str], str]) -> tuple[str, set[str]]:
        """The text, within `budget`, and the paths in it."""
        chosen: dict[str, dict[Piece, list[Block]]] = {}
        misses = 0
        for block in self._blocks:
            beside = chosen.get(block.path, {}).get(block.piece, [])
            touching = sum(other.end == block.first or other.first == block.end for other in beside)
            cost = tokens.count("\n".join(block.piece.lines[block.first : block.end]) + "\n")
            cost += _PIECE_TOKENS * (1 - touching)
            cost += 0 if block.path in chosen else tokens.count(f"=== {spell(block.path)}\n")
            if cost <= budget:
                budget -= cost
                chosen.setdefault(block.path, {}).setdefault(block.piece, []).append(block)
            elif (misses := misses + 1) > _BLOCK:
                break
        return "\n".join(line for path in chosen for line in _file(spell(path), chosen[path])), set(chosen)


def _newest(recent: Recent, characters: int) -> Iterator[tuple[int, int, list[Event]]]:
    """Each exchange's age, position and events, newest first. Only exchanges that show a file make others older."""
    age = 0
    for count, exchange in enumerate(each for each in recent if isinstance(each, Exchange)):
        events = events_of(exchange)
        if characters <= 0 or count > _MOST_EXCHANGES or Unknown() in events:
            return
        yield age, exchange.position, events
        age += any(not isinstance(event, Unknown) for event in events)
        characters -= sum(sum(map(len, event.lines)) for event in events if isinstance(event, Seen))


def _may_be_same(one: str, other: str) -> bool:
    """Until the working directory is known, a file may have both a relative path and an absolute one."""
    return one == other or one.endswith(f"/{other}") or other.endswith(f"/{one}")


def _spans(lines: list[str]) -> Iterator[tuple[int, int]]:
    """Blocks end at blank lines where they can. A very long line is in none."""
    first = 0
    for at, line in enumerate(lines):
        size = at + 1 - first
        if len(line) > _LONGEST_LINE:
            if at > first:
                yield first, at
            first = at + 1
        elif size >= _LONGEST_BLOCK or (size >= _BLOCK and not line.strip()) or at + 1 == len(lines):
            yield first, at + 1
            first = at + 1


def _file(name: str, chosen: dict[Piece, list[Block]]) -> Iterator[str]:
    yield f"=== {name}"
    for piece in sorted(chosen, key=lambda piece: piece.start or piece.near or float("inf")):
        end = None
        for block in sorted(chosen[piece], key=lambda block: block.first):
            if block.first != end:
                start = piece.start or piece.near
                yield f"@@ {'line' if piece.start else 'near line'} {start + block.first}" if start else "@@"
            yield from piece.lines[block.first : block.end]
            end = block.end
