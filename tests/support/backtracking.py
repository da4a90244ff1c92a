"""Count the steps that a backtracking engine takes over a pattern, on texts made to be hard for it.

`re` has no counter, so this is a model of it that walks `re`'s own parse of the pattern.
"""

import functools
import re
from re import _compiler, _parser

ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
COMMON = "a1A _.-/\n\t=:\"'\\<>#!あ"


class OutOfStepsError(Exception):
    pass


@functools.cache
def _alone(kind, value, flags):
    return _compiler.compile(_parser.SubPattern(_parser.State(), [(kind, value)]), flags)


def alone(kind, value, flags):
    """One character or anchor of a pattern, compiled by itself."""
    return _alone(kind, tuple(value) if isinstance(value, list) else value, flags)


class Model:
    """With `slack`, a bounded repeat takes at most that many more than its least, so that short texts outgrow it."""

    def __init__(self, pattern, slack=None):
        self.tree, self.slack = _parser.parse(pattern.pattern, pattern.flags), slack

        self.start = self._sequence(self.tree, pattern.flags, lambda at: at if at >= self.must_reach else None)

    def run(self, method, text, most_steps=200_000):
        """The spans that `match`, `fullmatch` or `finditer` finds. Sets `steps`."""
        self.text = text
        self.steps, self.most_steps, self.groups = 0, most_steps, {}
        self.must_reach = len(text) * (method == "fullmatch")
        spans, at = [], 0
        while at <= (len(text) if method == "finditer" else 0):
            if (end := self.start(at)) is not None:
                spans.append((at, end))
            at = max(at + 1, end or 0)
        return spans

    def _sequence(self, tree, flags, then):
        for kind, value in reversed(list(tree)):
            then = self._node(kind, value, flags, then)
        return then

    def _node(self, kind, value, flags, then):
        if kind.name in (*ONE_CHARACTER, "AT"):
            return self._test(alone(kind, value, flags).match, then)
        if kind.name == "BRANCH":
            choices = [self._sequence(branch, flags, then) for branch in value[1]]
            return lambda at: _first(choices, at)
        if kind.name == "SUBPATTERN":
            return self._group(value[0], value[3], _compiler._combine_flags(flags, *value[1:3]), then)
        if kind.name == "GROUPREF":
            return self._test(lambda text, at: re.compile(re.escape(self.groups[value])).match(text, at), then)
        if kind.name in ("MAX_REPEAT", "MIN_REPEAT"):
            return self._repeat(*value, flags, then, lazy=kind.name == "MIN_REPEAT")
        if kind.name in ("POSSESSIVE_REPEAT", "ATOMIC_GROUP"):
            inner = self._sequence(value if kind.name == "ATOMIC_GROUP" else [(_parser.MAX_REPEAT, value)], flags, int)
            return lambda at: None if (end := inner(at)) is None else then(end)
        assert kind.name in ("ASSERT", "ASSERT_NOT"), f"the model lacks {kind}"
        inner, back = self._sequence(value[1], flags, int), value[1].getwidth()[0] * (value[0] < 0)
        wanted = kind.name == "ASSERT"
        return lambda at: then(at) if (at >= back and inner(at - back) is not None) == wanted else None

    def _test(self, match, then):
        def test(at):
            self.steps += 1
            if self.steps > self.most_steps:
                raise OutOfStepsError
            return then(found.end()) if (found := match(self.text, at)) else None

        return test

    def _group(self, number, body, flags, then):
        def opened(at):
            self.groups["start", number] = at
            return inner(at)

        def closed(at):
            self.groups[number] = self.text[self.groups["start", number] : at]
            return then(at)

        inner = self._sequence(body, flags, closed)
        return opened

    def _repeat(self, least, most, body, flags, then, lazy):
        if self.slack is not None and most != _parser.MAXREPEAT:
            most = min(most, least + self.slack)
        rounds = []  # for each that is open: how many came before it, and where it started

        def choose(at, count=0, last=-1):
            if lazy and count >= least and (end := then(at)) is not None:
                return end
            if count < least or (count < most and at != last):
                rounds.append((count, at))
                end = inner(at)
                rounds.pop()
                if end is not None:
                    return end
            return then(at) if count >= least and not lazy else None

        def again(at):
            count, last = rounds.pop()
            end = choose(at, count + 1, last)
            rounds.append((count, last))
            return end

        inner = self._sequence(body, flags, again)
        return choose


def _first(choices, at):
    for choice in choices:
        if (end := choice(at)) is not None:
            return end
    return None


def _samples(tree, flags, before, loops, letters):
    """A few short texts that `tree` matches. Adds to `loops` each endless repeat: a way to it, and what it takes."""
    texts = [""]
    for kind, value in tree:
        way, options = before + texts[0], [""]
        if kind.name in ONE_CHARACTER:
            part = alone(kind, value, flags)
            own = [chr(code) for code in map(int, re.findall(r"\d+", repr(value)))]
            options = [each for each in dict.fromkeys([*letters, *own]) if part.match(each)] or [""]
        elif kind.name == "BRANCH":
            options = [text for branch in value[1] for text in _samples(branch, flags, way, loops, letters)]
        elif kind.name == "SUBPATTERN":
            options = _samples(value[3], _compiler._combine_flags(flags, *value[1:3]), way, loops, letters)
        elif kind.name == "ATOMIC_GROUP":
            options = _samples(value, flags, way, loops, letters)
        elif kind.name in ("ASSERT", "ASSERT_NOT"):
            _samples(value[1], flags, way, loops, letters)
        elif kind.name in REPEATS:
            bodies = _samples(value[2], flags, way, loops, letters)
            if value[1] == _parser.MAXREPEAT:
                loops.append((way, bodies))
            options = [""] * (not value[0]) + [body * max(value[0], 1) for body in bodies]
        texts = [text + options[0] for text in texts] + [texts[0] + option for option in options[1:]]
    return texts


def _parts(tree, flags):
    for node in tree:
        if isinstance(node, tuple) and getattr(node[0], "name", "") in ONE_CHARACTER:
            yield alone(*node, flags)
        elif isinstance(node, tuple | list | _parser.SubPattern) and len(node):
            yield from _parts(node, flags)


def hard_texts(pattern):
    """Pairs of a start and a piece to repeat, which keep each endless repeat busy or enter it again and again."""
    tree, flags = _parser.parse(pattern.pattern, pattern.flags), pattern.flags
    parts = list(_parts(tree, flags))
    letters = {tuple(bool(part.match(each)) for part in parts): each for each in reversed(COMMON)}
    loops = []
    _samples(tree, flags, "", loops, sorted(letters.values(), key=COMMON.index))
    for way, bodies in loops:
        for body in bodies:
            yield from ((way, body), (way, bodies[0] + body), ("", way + body))
        yield from ((way, way[-size:] + bodies[0]) for size in (1, 2, 3))


def worst_text(pattern, method):
    """A start, a piece and an end such that each further repeat of the piece costs more than the last, or None."""
    if isinstance(pattern.pattern, bytes):
        pattern = re.compile(pattern.pattern.decode("latin-1"), pattern.flags | re.ASCII)
    model = Model(pattern, slack=2)
    for start, piece in dict.fromkeys(hard_texts(pattern)):
        for end in ("\0", "\n\0"):
            try:
                work = []
                for times in (6, 12, 18):
                    model.run(method, start + piece * times + end)
                    work.append(model.steps)
                if work[2] - work[1] <= work[1] - work[0]:
                    continue
                for times in (24, 48, 72):  # the short ones may not have outgrown a bounded repeat
                    model.run(method, start + piece * times + end)
                    work.append(model.steps)
            except OutOfStepsError:
                return start, piece, end
            if work[5] - work[4] > 1.1 * (work[4] - work[3]):
                return start, piece, end
    return None
