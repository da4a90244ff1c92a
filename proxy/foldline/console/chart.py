"""The geometry of a conversation's chart. A long one comes in stretches.

Across, positions are percentages, so that it fits any screen with its labels at their own size. Down, they are pixels.
"""

import math
from bisect import bisect_left
from itertools import groupby, pairwise

from foldline.console.wording import amount
from foldline.store.queries import TurnSize
from foldline.store.records import Event

HEIGHT = 300
LEFT, RIGHT, TOP, BOTTOM = 0, 100, 26, 268

TURNS = 1_000

_MARK_SPACING = 1.2
_HEADROOM = 1.5  # the uncompacted line may run off the top, rather than flatten the others


class Chart:
    """What the template draws, as SVG paths and positions.

    It shows the `TURNS` turns that end at `until`, moved if need be to lie within the conversation.
    """

    def __init__(self, steps: list[TurnSize], events: list[Event], until: int) -> None:
        self.total = len(steps)
        stop = min(max(until, TURNS), self.total)
        self.turns = turns = range(max(stop - TURNS, 0), stop)  # counted from 0
        _, raw, sent, limits, _ = map(list, zip(*steps[turns.start : stop], strict=True))
        self.most_raw, self.most_sent = max(raw), max(sent)
        # Each that applied, in order, unless it would read the same as the one before; 0 where it was unknown.
        self.limits = [next(run) for _, run in groupby(limits, amount)]

        reach = 4 * max(*raw, *sent)  # a limit far above that is only in the legend
        highest = max(*sent, *(limit for limit in limits if limit <= reach), 1)
        ceiling = max(highest * 1.05, min(max(raw), highest * _HEADROOM))
        x_step, y_step = _round_step(len(turns) / 8), _round_step(ceiling / 6)
        self._top: int = math.ceil(ceiling / y_step) * y_step  # in tokens
        self.x_ticks = [(self._x(index), f"{index + 1:,}") for index in turns if (index + 1) % x_step == 0]
        self.y_ticks = [(self._y(tokens), amount(tokens)) for tokens in range(0, self._top + 1, y_step)]

        self.sent = self._line(sent)
        self.area = f"{self.sent}V{BOTTOM}H{self._x(turns.start)}Z"
        self.raw = self._line(raw) if raw != sent else ""
        self.limit = self._levels(limits)
        self.last = self._x(stop - 1), self._y(sent[-1])
        self.marks = self._marks(steps, events)

    def _x(self, index: float) -> float:
        along = (index - self.turns.start) / (len(self.turns) - 1) if len(self.turns) > 1 else 0.5
        return round(LEFT + (RIGHT - LEFT) * along, 2)

    def _y(self, tokens: int) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * tokens / self._top, 1)

    def _line(self, values: list[int]) -> str:
        points = zip(self.turns, values, strict=True)
        return "M" + "L".join(f"{self._x(index)} {self._y(value)}" for index, value in points)

    def _levels(self, limits: list[int]) -> str:
        """Level lines that change halfway between two turns, broken where the limit is unknown or off the scale."""
        starts = [at for at in range(len(limits)) if not at or limits[at] != limits[at - 1]]
        edges = [float(LEFT), *(self._x(self.turns.start + at - 0.5) for at in starts[1:]), RIGHT]
        spans = zip((limits[at] for at in starts), pairwise(edges), strict=True)
        return "".join(f"M{x} {self._y(limit)}H{end}" for limit, (x, end) in spans if 0 < limit <= self._top)

    def _marks(self, steps: list[TurnSize], events: list[Event]) -> list[tuple[float, Event]]:
        """Each compaction at the first turn that it shaped, leaving out those that would overlap."""
        first_use = {step.checkpoint: index for index, step in reversed(list(enumerate(steps))) if step.checkpoint}
        marks: list[tuple[float, Event]] = []
        for event in events:
            by_time = min(bisect_left(steps, event.at, key=lambda step: step.at), len(steps) - 1)
            index = first_use.get(event.checkpoint, by_time)
            clear = not marks or abs(self._x(index) - marks[-1][0]) >= _MARK_SPACING
            if event.status != "stopped" and index in self.turns and clear:
                marks.append((self._x(index), event))
        return marks


def _round_step(least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20 and so on that is at least `least`."""
    power: int = 10 ** max(0, math.floor(math.log10(least)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
