"""Piece together the content of one file from its reads and edits.

Invariant: no line stays that an edit is known to have replaced, or that a later read contradicts. Where an edit can't
be placed, the lines that it quotes go, and so do the line numbers.
"""

from collections import Counter
from dataclasses import dataclass, field

from foldline.context.memory.file_events import Replaced, Seen

_TELLING = 8  # characters: a shorter line, such as a closing brace, could be anywhere


@dataclass(eq=False)
class Piece:
    """Consecutive lines of a file. `start` counts from 1, where it is known."""

    lines: list[str]
    start: int | None = None
    near: int | None = None  # where it started before edits that couldn't be placed
    keys: list[str] = field(default_factory=list)  # of the lines

    def __post_init__(self) -> None:
        self.keys = self.keys or list(map(key, self.lines))

    def rewrite(self, lines: list[str]) -> None:
        known = dict(zip(self.lines, self.keys, strict=True))
        self.lines, self.keys = lines, [known.get(line) or key(line) for line in lines]

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def replaced(self, edit: Replaced) -> list[str]:
        return self.text.replace(edit.old, edit.new).removesuffix("\n").split("\n")

    def forget_start(self) -> None:
        if self.start != 1:
            self.start, self.near = None, self.start or self.near


@dataclass
class KnownFile:
    """The pieces of a file that have been seen, as they are after the edits since."""

    pieces: list[Piece] = field(default_factory=list)

    def see(self, seen: Seen) -> list[str]:
        """Returns the keys of its lines."""
        if not seen.lines:
            return []
        new = Piece(list(seen.lines), seen.start)
        keys, others = new.keys, []
        for old in [] if seen.whole else self.pieces:
            if (offset := _offset(old, new)) is None:
                others.append(old)
            elif _agrees(old, new, offset):
                before, after = slice(max(-offset, 0)), slice(len(new.lines) - offset, None)
                new = Piece(
                    old.lines[before] + new.lines + old.lines[after],
                    None if new.start is None else new.start + min(offset, 0),
                    keys=old.keys[before] + new.keys + old.keys[after],
                )
        self.pieces = [*others, new]
        return keys

    def replace(self, edit: Replaced) -> None:
        places = [] if edit.by_lines or not edit.old else self._holding(edit.old)
        if edit.everywhere and edit.old and (places or "\n" not in edit.old):
            for piece in self.pieces:
                piece.rewrite(piece.replaced(edit))
            if "\n" in edit.old + edit.new:
                self._forget_numbers()
        elif len(places) == 1:
            self._rewrite(places[0], places[0].replaced(edit))
        else:
            if edit.old.endswith("\n") and not edit.by_lines:
                edit = edit._replace(old=edit.old[:-1], new=edit.new.removesuffix("\n"))
            if not self._replace_lines(edit):
                self._replace_somewhere(edit)

    def lines_with(self, text: str) -> list[str]:
        """The whole lines of the first place where `text` occurs, which may start and end in the middle of one."""
        for whole in (piece.text for piece in self.pieces if text.strip()):
            if (at := whole.find(text)) >= 0:
                return whole[whole.rfind("\n", 0, at) + 1 : whole.find("\n", at + len(text) - 1)].split("\n")
        return text.split("\n")

    def _holding(self, text: str) -> list[Piece]:
        """A piece for each place where `text` occurs."""
        return [piece for piece in self.pieces for _ in range(piece.text.count(text))]

    def _replace_lines(self, edit: Replaced) -> bool:
        """White space is ignored, since a formatter may have changed it."""
        old = list(map(key, edit.old.split("\n")))
        found = []
        for piece in self.pieces if any(old) else []:
            keys = piece.keys
            found += [(piece, at) for at, line in enumerate(keys) if line == old[0] and keys[at : at + len(old)] == old]
        if len(found) == 1:
            [(piece, at)] = found
            self._rewrite(piece, [*piece.lines[:at], *edit.new.split("\n"), *piece.lines[at + len(old) :]])
        return len(found) == 1

    def _rewrite(self, piece: Piece, lines: list[str]) -> None:
        growth = len(lines) - len(piece.lines)
        piece.rewrite(lines)
        for other in self.pieces:
            if growth and other is not piece and other.start is not None:
                if piece.start is None:
                    other.forget_start()
                elif other.start > piece.start:
                    other.start += growth

    def _replace_somewhere(self, edit: Replaced) -> None:
        old, new = edit.old.split("\n"), edit.new.split("\n")
        quoted = {key(line) for line in old} - {""}
        removed = quoted - set(map(key, new))
        # An edit's first and last lines may be parts of lines.
        ends = [key(line) for line in (old[0], old[-1]) if not edit.by_lines and key(line) in removed]
        # A read tool may have put something of its own before each line.
        telling = tuple(filter(is_telling, quoted))

        def is_gone(line: str) -> bool:
            return line.endswith(telling) or any(end in line for end in ends if is_telling(end))

        pieces = []
        for piece in self.pieces:
            keys = piece.keys
            gone = [at for at, line in enumerate(keys) if is_gone(line)]
            for after, before in zip([-1, *gone], [*gone, len(keys)], strict=True):
                first, end = after + 1, before
                while first < end and (keys[first] in removed or not keys[first]):
                    first += 1
                while first < end and (keys[end - 1] in removed or not keys[end - 1]):
                    end -= 1
                if any(map(is_telling, keys[first:end])):
                    start, near = (at and at + first for at in (piece.start, piece.near))
                    pieces.append(Piece(piece.lines[first:end], start, near, keys[first:end]))
        self.pieces = [*pieces, Piece(new)] if edit.new.strip() else pieces
        if len(old) != len(new):
            self._forget_numbers()

    def _forget_numbers(self) -> None:
        for piece in self.pieces:
            piece.forget_start()


def key(line: str) -> str:
    return " ".join(line.split())


def is_telling(line_key: str) -> bool:
    return len(line_key) >= _TELLING


def _offset(old: Piece, new: Piece) -> int | None:
    """Where `old` starts, counted from the start of `new`, if the two overlap or touch."""
    by_number = None
    if old.start is not None and new.start is not None:
        by_number = old.start - new.start
        if not -len(old.lines) <= by_number <= len(new.lines):
            by_number = None
        elif -len(old.lines) < by_number < len(new.lines) and _agrees(old, new, by_number):
            return by_number
    common = set(filter(is_telling, set(old.keys).intersection(new.keys)))
    if not common:
        return by_number
    places = {line: at for at, line in enumerate(new.keys) if line in common}
    telling = [(at, line) for at, line in enumerate(old.keys) if is_telling(line)]
    votes = Counter(places[line] - at for at, line in telling if line in places)
    for offset, count in votes.most_common(1):
        overlap = sum(0 <= at + offset < len(new.lines) for at, _ in telling)
        if count * 2 > overlap and (count > 2 or None in (old.start, new.start)):
            return offset
    return by_number


def _agrees(old: Piece, new: Piece, offset: int) -> bool:
    pairs = zip(old.keys[max(-offset, 0) :], new.keys[max(offset, 0) :], strict=False)
    return all(one == other for one, other in pairs)
