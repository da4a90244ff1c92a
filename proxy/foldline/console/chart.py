"""The geometry of a conversation's chart. A long one comes in stretches.

Across, positions are percentages, so that it fits any screen with its labels at their own size. Down, they are pixels.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby, pairwise

from foldline.console.wording import amount
from foldline.store.queries import TurnSize
from foldline.store.records import Event

HEIGHT = 300
LEFT, RIGHT, TOP, BOTTOM = 0, 100, 26, 268

TURNS = 1_000

_MARK_SPACING = 1.2
_HEADROOM = 1.5  # the uncompacted line may run off the top, rather than flatten the others


@dataclass(slots=True)
class Chart:
    """What the template draws, as SVG paths and positions, for at most `TURNS` turns."""

    turns: range  # those shown, counted from 0
    total: int
    sent: str
    area: str
    raw: str
    limit: str
    last: tuple[float, float]
    marks: list[tuple[float, Event]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    most_sent: int
    most_raw: int
    limits: list[int]  # each that applied, in order; 0 where it was unknown


def chart(steps: list[TurnSize], events: list[Event], until: int) -> Chart:
    """The chart of the `TURNS` turns that end at `until`, moved if need be to lie within the conversation."""
    stop = min(max(until, TURNS), len(steps))
    turns = range(max(stop - TURNS, 0), stop)
    _, raw, sent, limits, _ = map(list, zip(*steps[turns.start : stop], strict=True))
    reach = 4 * max(*raw, *sent)  # a limit far above that is only in the legend
    highest = max(*sent, *(limit for limit in limits if limit <= reach), 1)
    ceiling = max(highest * 1.05, min(max(raw), highest * _HEADROOM))
    y_step = _round_step(ceiling / 6)
    scale = _Scale(turns, math.ceil(ceiling / y_step) * y_step)
    x_step, line = _round_step(len(turns) / 8), scale.line(sent)
    return Chart(
        turns=turns,
        total=len(steps),
        sent=line,
        area=f"{line}V{BOTTOM}H{scale.x(turns.start)}Z",
        raw=scale.line(raw) if raw != sent else "",
        limit=scale.levels(limits),
        last=(scale.x(stop - 1), scale.y(sent[-1])),
        marks=_marks(steps, events, scale),
        x_ticks=[(scale.x(index), f"{index + 1:,}") for index in turns if (index + 1) % x_step == 0],
        y_ticks=[(scale.y(tokens), amount(tokens)) for tokens in range(0, scale.tokens + 1, y_step)],
        most_sent=max(sent),
        most_raw=max(raw),
        limits=_changes(limits),
    )


@dataclass(slots=True)
class _Scale:
    """Maps a turn to x and a token count to y. `tokens` is the count at the top of the plot."""

    turns: range
    tokens: int

    def x(self, index: float) -> float:
        along = (index - self.turns.start) / (len(self.turns) - 1) if len(self.turns) > 1 else 0.5
        return round(LEFT + (RIGHT - LEFT) * along, 2)

    def y(self, tokens: int) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * tokens / self.tokens, 1)

    def line(self, values: list[int]) -> str:
        return "M" + "L".join(
            f"{self.x(index)} {self.y(value)}" for index, value in enumerate(values, self.turns.start)
        )

    def levels(self, limits: list[int]) -> str:
        """Level lines that change halfway between two turns, broken where the limit is unknown or off the scale."""
        starts = [at for at in range(len(limits)) if not at or limits[at] != limits[at - 1]]
        edges = [float(LEFT), *(self.x(self.turns.start + at - 0.5) for at in starts[1:]), RIGHT]
        spans = zip((limits[at] for at in starts), pairwise(edges), strict=True)
        return "".join(f"M{x} {self.y(limit)}H{end}" for limit, (x, end) in spans if 0 < limit <= self.tokens)


def _marks(steps: list[TurnSize], events: list[Event], scale: _Scale) -> list[tuple[float, Event]]:
    """Each compaction at the first turn that it shaped, leaving out those that would overlap."""
    first_use = {step.checkpoint: index for index, step in reversed(list(enumerate(steps))) if step.checkpoint}
    marks: list[tuple[float, Event]] = []
    for event in events:
        by_time = min(bisect_left(steps, event.at, key=lambda step: step.at), len(steps) - 1)
        index = first_use.get(event.checkpoint, by_time)
        clear = not marks or abs(scale.x(index) - marks[-1][0]) >= _MARK_SPACING
        if event.status != "stopped" and index in scale.turns and clear:
            marks.append((scale.x(index), event))
    return marks


def _changes(limits: list[int]) -> list[int]:
    """Leaves out those that would read the same as the one before."""
    return [next(run) for _, run in groupby(limits, amount)]


def _round_step(least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20 and so on that is at least `least`."""
    power: int = 10 ** max(0, math.floor(math.log10(least)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
