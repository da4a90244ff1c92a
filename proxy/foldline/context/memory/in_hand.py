"""The files in hand: which lines of which files the agent is most likely to need next, as they were last seen.

Only the newest exchanges are replayed. Any such suffix gives a true picture, since it starts from knowing nothing.
Time is counted in characters of calls and results.
"""

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from foldline.codec import tokens
from foldline.context.memory.file_events import Event, Replaced, Seen, Unknown, events_of
from foldline.context.memory.focus import Focus
from foldline.context.memory.known_file import KnownFile, Piece, is_telling, key
from foldline.context.memory.recent import Exchange, Recent

_CHARACTERS_A_TOKEN = 60  # of files, replayed for each token of the budget
_MOST_EXCHANGES = 300
_LONGEST_LINE = 1_000
_PIECE_TOKENS = 6
_MOST_MISSES = 6  # blocks that don't fit, before the budget counts as spent

# A small budget goes to single spots. A larger one goes to passages: longer blocks, judged with their neighbours.
_ROOMY = 6_000  # tokens
_SPOT, _PASSAGE = 6, 10  # lines, at least
_NEIGHBOURS = 2  # on each side

# What makes a block likelier to be edited next. The sizes were fitted to recorded agents' edits, and rounded.
_OWN = 2.0  # the agent wrote some of it
_PENDING = 2.0  # it was read after the latest edit, so the edit that it was read for is still to come
_OUTLINE = 1.7  # it holds imports or declarations
_MENTIONED = 1.5  # the latest messages name its file
_SCRATCH = 0.3  # it is in /tmp, so it was probably written to be run once
_EDITS_POWER = 0.3  # its file is edited often
_AGE_POWER, _AGE_START = -0.75, 20_000
_READS_POWER = -0.7  # what the agent keeps reading, it will read again
_LENGTH_POWER = -0.6  # a short block holds an edit's anchor for fewer tokens
_TOP = 25  # lines: where the imports are

_LONG_AGO = 35_000  # an edit that quotes a line seen before this is made from memory
_QUOTABLE = 20  # characters: a shorter line occurs in too many places to tell when it was seen
_USUAL_GAP = 32_000  # of exchanges about files, for each edit from memory
_PRIOR_EDITS = 2  # how much evidence the usual gap counts as
_LEAST_RELIANCE, _MOST_RELIANCE = 0.4, 1.5

_DECLARATION = re.compile(r"(?:export |pub )?(?:type|interface|struct|class|enum|import|from \S{1,200} import)\b")
_FILE_NAME = re.compile(r"(?<![\w./@~-])[\w./@~-]{3,300}+")


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """A few lines that are shown or left out together."""

    path: str
    piece: Piece
    first: int
    end: int
    text: str


@dataclass(slots=True)
class _Use:
    """What the agent has done with a file's lines, by their keys."""

    seen_at: dict[str, int] = field(default_factory=dict)
    reads: Counter[str] = field(default_factory=Counter)
    written: set[str] = field(default_factory=set)
    edits: int = 0


class FilesInHand:
    """The files of the newest exchanges, as they stand after the last that was added."""

    def __init__(self, recent: Recent, budget: int) -> None:
        self._files: dict[str, KnownFile] = defaultdict(KnownFile)
        self._uses: dict[str, _Use] = defaultdict(_Use)
        self._times: dict[int, int] = {}  # the clock after the exchanges at each position
        self._with_files: set[int] = set()
        self._clock = self._last_edit = self._on_files = self._from_memory = 0
        self._block_lines, self._reach = (_PASSAGE, _NEIGHBOURS) if budget >= _ROOMY else (_SPOT, 0)
        for exchange, events in reversed(list(_newest(recent, budget * _CHARACTERS_A_TOKEN))):
            self._replay(exchange, events)

    def add(self, exchange: Exchange) -> None:
        if Unknown() in (events := events_of(exchange)):
            self._files.clear()
            self._uses.clear()
        else:
            self._replay(exchange, events)

    @property
    def reliance(self) -> float:
        """How much the agent edits from memory, where 1 is usual. One that reads just before each edit needs less."""
        ratio = (self._from_memory + _PRIOR_EDITS) / (self._on_files / _USUAL_GAP + _PRIOR_EDITS)
        return min(max(math.sqrt(ratio), _LEAST_RELIANCE), _MOST_RELIANCE)

    def _replay(self, exchange: Exchange, events: list[Event]) -> None:
        size = len(exchange.call.text) + len(exchange.outcome.text) + 1
        self._clock += size
        self._times[exchange.position] = self._clock
        if events:
            self._on_files += size
            self._with_files.add(exchange.position)
        self._from_memory += any(self._is_from_memory(event) for event in events if isinstance(event, Replaced))
        for event in events:
            if isinstance(event, Unknown):
                self._forget(event)
            else:
                self._apply(event)

    def _is_from_memory(self, edit: Replaced) -> bool:
        seen_at = self._uses[edit.path].seen_at
        quoted = (line for line in map(key, edit.old.split("\n")) if len(line) >= _QUOTABLE)
        return any(self._clock - seen_at.get(line, self._clock) > _LONG_AGO for line in quoted)

    def _forget(self, change: Unknown) -> None:
        named = [change.path] if change.path else [*map(posixpath.normpath, _FILE_NAME.findall(change.mentions))]
        for path in list(self._files):
            if any(_may_be_same(path, name) or path.startswith(f"{name}/") for name in named):
                del self._files[path]

    def _apply(self, event: Seen | Replaced) -> None:
        file, use = self._files[event.path], self._uses[event.path]
        if isinstance(event, Seen):
            keys = set(file.see(event))
        else:
            file.replace(event)
            keys, self._last_edit = set(map(key, file.lines_with(event.new))), self._clock
        use.seen_at.update(dict.fromkeys(keys, self._clock))
        if isinstance(event, Seen) and not event.written:
            use.reads.update(keys)
            return
        use.written |= keys
        use.edits += 1
        for other in [other for other in self._files if other != event.path and _may_be_same(other, event.path)]:
            del self._files[other]

    def ranked(self, recent: Recent, fold: int) -> list[Block]:
        """Best first. The model still sees the exchanges from position `fold` on."""
        focus = Focus(recent, self._with_files)
        fold_time = max((time for position, time in self._times.items() if position < fold), default=0)
        found = [each for path in self._files for each in self._blocks_of(path, focus, fold_time)]
        factors = focus.factors([block.text for block, _ in found])
        pieces: dict[Piece, list[tuple[Block, float]]] = defaultdict(list)
        for (block, worth), factor in zip(found, factors, strict=True):
            pieces[block.piece].append((block, math.log(worth * factor)))
        scores = {}
        for scored in pieces.values():
            for at, (block, score) in enumerate(scored):
                around = scored[max(at - self._reach, 0) : at + self._reach + 1]
                scores[block] = score + sum(other for _, other in around) / len(around)
        return sorted(scores, key=scores.__getitem__, reverse=True)

    def _blocks_of(self, path: str, focus: Focus, fold_time: int) -> Iterator[tuple[Block, float]]:
        """Those that the recent steps don't show, each with its worth for a token."""
        use = self._uses[path]
        of_file = (1 + use.edits) ** _EDITS_POWER * (_MENTIONED if posixpath.basename(path) in focus.talk else 1)
        of_file *= _SCRATCH if posixpath.dirname(path) == "/tmp" else 1
        for piece in self._files[path].pieces:
            for first, end in _spans(piece.lines, self._block_lines):
                keys = list(filter(is_telling, piece.keys[first:end])) or piece.keys[first:end]
                if worth := self._worth(use, keys, fold_time):
                    block = Block(path, piece, first, end, "\n".join(piece.lines[first:end]))
                    is_top = piece.start is not None and piece.start + first < _TOP
                    worth *= _OUTLINE if is_top or any(map(_DECLARATION.match, keys)) else 1
                    yield block, of_file * worth * (len(block.text) + 4 * _PIECE_TOKENS) ** _LENGTH_POWER

    def _worth(self, use: _Use, keys: list[str], fold_time: int) -> float:
        """Of the lines with these keys, by how the agent has used them."""
        times = [use.seen_at.get(line, 0) for line in keys]
        if not (folded := sum(time <= fold_time for time in times)):
            return 0
        seen_at, reads = sum(times) / len(keys), sum(use.reads.get(line, 0) for line in keys) / len(keys)
        return (
            math.sqrt(folded / len(keys))
            * math.pow(self._clock - seen_at + _AGE_START, _AGE_POWER)
            * math.pow(1 + reads, _READS_POWER)
            * (1 if use.written.isdisjoint(keys) else _OWN)
            * (_PENDING if times[0] > self._last_edit else 1)
        )


def render(ranked: list[Block], budget: int, spell: Callable[[str], str]) -> tuple[str, set[str]]:
    """The text, within `budget`, and the paths in it."""
    chosen: dict[str, dict[Piece, list[Block]]] = {}
    misses = 0
    for block in ranked:
        beside = chosen.get(block.path, {}).get(block.piece, [])
        touching = sum(other.end == block.first or other.first == block.end for other in beside)
        cost = tokens.count(f"{block.text}\n")
        cost += _PIECE_TOKENS * (1 - touching)
        cost += 0 if block.path in chosen else tokens.count(f"=== {spell(block.path)}\n")
        if cost <= budget:
            budget -= cost
            chosen.setdefault(block.path, {}).setdefault(block.piece, []).append(block)
        elif (misses := misses + 1) > _MOST_MISSES:
            break
    return "\n".join(line for path in chosen for line in _file(spell(path), chosen[path])), set(chosen)


def _newest(recent: Recent, characters: int) -> Iterator[tuple[Exchange, list[Event]]]:
    """Each exchange with its events, newest first."""
    for count, exchange in enumerate(each for each in recent if isinstance(each, Exchange)):
        events = events_of(exchange)
        if characters <= 0 or count > _MOST_EXCHANGES or Unknown() in events:
            return
        yield exchange, events
        characters -= sum(sum(map(len, event.lines)) for event in events if isinstance(event, Seen))


def _may_be_same(one: str, other: str) -> bool:
    """Until the working directory is known, a file may have both a relative path and an absolute one."""
    return one == other or one.endswith(f"/{other}") or other.endswith(f"/{one}")


def _spans(lines: list[str], least: int) -> Iterator[tuple[int, int]]:
    """Blocks end at blank lines where they can. A very long line is in none."""
    first = 0
    for at, line in enumerate(lines):
        size = at + 1 - first
        if len(line) > _LONGEST_LINE:
            if at > first:
                yield first, at
            first = at + 1
        elif size >= 3 * least or (size >= least and not line.strip()) or at + 1 == len(lines):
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
