"""Answer the model's calls to recall, and keep track of what the client must not see."""

import asyncio
from itertools import zip_longest

from foldline import metrics
from foldline.context import recall
from foldline.context.budgets import Space
from foldline.context.hidden_calls import Exchange
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.responses import tools
from foldline.formats.responses.outcome import Outcome
from foldline.state.request import Situation

_LARGEST_RESULT, _SMALLEST_RESULT = 4_000, 150
_SHARE = 0.08  # of the window, for one round's results
_NO_ROOM = "No room for this result now. Ask again in a later step."
_NO_MORE = "No more searches in this step. Go on with what you have."


class Recalling:
    def __init__(self, s: Situation) -> None:
        self._s = s
        self.rounds = 0
        self.owed: list[Item] = []  # results that the upstream has not been sent
        self.shown: list[Item] = []
        self._hidden: list[tuple[int, Item]] = []

    @property
    def is_open(self) -> bool:
        return self.rounds < self._s.settings.recall_rounds

    @property
    def is_offered(self) -> bool:
        """Taking the tool away costs the whole cache, so that waits until the model calls it past its limit."""
        return self.rounds <= self._s.settings.recall_rounds

    @property
    def exchange(self) -> Exchange | None:
        return Exchange([item.id for item in self.shown], self._hidden) if self._hidden else None

    def will_resume(self, outcome: Outcome) -> bool:
        """Whether the model is waiting for recall alone."""
        calls = [item for item in outcome.output if item.kind is Kind.CALL]
        return bool(calls) and all(map(tools.is_recall, calls)) and outcome.completed and self.is_offered

    async def take(self, outcome: Outcome, *, outside: bool) -> bool:
        """Notes a finished round. True if the model is to be resumed."""
        s = self._s
        calls = [item for item in outcome.output if s.offers_recall and tools.is_recall(item)]
        for item, following in zip_longest(outcome.output, outcome.output[1:]):
            # A conversation's record must be valid by itself, so it can't have reasoning that leads to a hidden call.
            if item in calls or (outside and item.kind is Kind.REASONING and following in calls):
                self._hidden.append((len(self.shown), item))
            else:
                self.shown.append(item)
        self.owed = [tools.result_of(call, _NO_MORE) for call in calls]
        if calls and self.is_open:
            self.owed = await asyncio.to_thread(self._results, calls, total_tokens(outcome.output), s.space)
        self._hidden += [(len(self.shown), result) for result in self.owed]
        if not self.will_resume(outcome):
            return False
        self.rounds += 1
        s.extra = [*s.extra, *outcome.output, *self.owed]
        s.measure()
        return True

    def _results(self, calls: list[Item], written: int, space: Space) -> list[Item]:
        s = self._s
        room = min(space.fixed + space.room - s.estimate - written, max(space.limit * _SHARE, 2 * _SMALLEST_RESULT))
        answered = max(min(int(room) // (_SMALLEST_RESULT + 40), len(calls)), 0)
        budget = min(int(room) // max(answered, 1) - 40, _LARGEST_RESULT)
        items, redact = [item.referent or item for item in s.history.items], s.redact
        metrics.RECALLS.inc(answered)
        found = [
            recall.search(items, s.view.cursor, tools.recall_query(call), budget, redact) for call in calls[:answered]
        ]
        return list(map(tools.result_of, calls, found + [_NO_ROOM] * (len(calls) - answered)))
