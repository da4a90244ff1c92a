"""Answer the model's calls to recall, and keep track of what the client must not see."""

import asyncio
from dataclasses import replace
from itertools import zip_longest

from foldline import metrics
from foldline.context import recall
from foldline.context.budgets import TokenBudget
from foldline.context.hidden_calls import HiddenCalls
from foldline.engine import reach
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.outcome import Outcome
from foldline.state import spans, traces
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore

_LARGEST_RESULT, _SMALLEST_RESULT = 4_000, 150
_SHARE = 0.08  # of the window, for one round's results
_ATTACHED_SHARE = 0.8  # of what is free, for the images and files that are asked for by their handles
_NO_ROOM = "No room for this result now. Ask again in a later step."
_NO_MORE = "No more searches in this step. Go on with what you have."


class RecallRounds:
    """The rounds of one answer in which the model called recall."""

    def __init__(self, most_rounds: int, store: AsyncStore) -> None:
        self.count, self._most, self._store = 0, most_rounds, store
        self.shown: list[Item] = []
        self.unsent: list[Item] = []  # results that the upstream has not been given
        self._hidden: list[tuple[int, Item]] = []

    @property
    def is_open(self) -> bool:
        return self.count < self._most

    @property
    def is_offered(self) -> bool:
        """Taking the tool away costs the whole cache, so that waits until the model calls it past its limit."""
        return self.count <= self._most

    @property
    def hidden_calls(self) -> HiddenCalls | None:
        return HiddenCalls.of(self.shown, self._hidden) if self._hidden else None

    def will_resume(self, outcome: Outcome) -> bool:
        """Whether the model is waiting for recall alone."""
        calls = [item for item in outcome.output if item.kind is Kind.CALL]
        return bool(calls) and all(map(recall.is_call, calls)) and outcome.completed and self.is_offered

    async def take(
        self, prompt: Prompt, outcome: Outcome, budget: TokenBudget, *, hide_reasoning: bool
    ) -> Prompt | None:
        """Notes a finished round. Returns the prompt for the next, if the model is to go on."""
        calls = [item for item in outcome.output if prompt.offers_recall and recall.is_call(item)]
        for item, following in zip_longest(outcome.output, outcome.output[1:]):
            if item in calls or (hide_reasoning and item.kind is Kind.REASONING and following in calls):
                self._hidden.append((len(self.shown), item))
            else:
                self.shown.append(item)
        self.unsent = [call.answered(_NO_MORE) for call in calls]
        if calls and self.is_open:
            with spans.within(f"execute_tool {recall.NAME}") as span:
                request, store = prompt.request, self._store
                if span:
                    traces.describe_tool(span, request, recall.NAME, len(calls))
                has_discarded = request.history.is_restated or request.conversation.record.archives
                found = await store.read(reach.discarded, store.sync, request) if has_discarded else None
                self.unsent = await asyncio.to_thread(
                    _search, prompt, *(found or ([], [])), calls, total_tokens(outcome.output), budget
                )
        self._hidden += [(len(self.shown), result) for result in self.unsent]
        if not self.will_resume(outcome):
            return None
        self.count += 1
        return replace(prompt, earlier_rounds=[*prompt.earlier_rounds, *outcome.output, *self.unsent])


def _search(
    prompt: Prompt, earlier: list[Item], archived: list[Item], calls: list[Item], written: int, budget: TokenBudget
) -> list[Item]:
    free = budget.fixed + budget.room - prompt.estimate - written
    room = int(min(free, max(budget.limit * _SHARE, 2 * _SMALLEST_RESULT)))
    answered = max(min(room // (_SMALLEST_RESULT + 40), len(calls)), 0)
    size = min(room // max(answered, 1) - 40, _LARGEST_RESULT)
    items, redact = [item.referent or item for item in prompt.request.history.items], prompt.request.redact
    items, folded = earlier + reach.with_originals(items, archived), len(earlier) + prompt.view.cursor
    metrics.RECALLS.inc(answered)
    results, spare = [], int((free - room) * _ATTACHED_SHARE)
    for call in calls[:answered]:
        results.append(recall.result_for(call, items, folded, size, spare, redact))
        spare -= max(results[-1].tokens - size, 0)
    return results + [call.answered(_NO_ROOM) for call in calls[answered:]]
