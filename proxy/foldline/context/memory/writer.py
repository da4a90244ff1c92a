"""Write the memory for the model. Each part skips what the parts before it, and the rest of the request, show."""

from functools import cached_property, partial
from typing import NamedTuple

from foldline.codec import tokens
from foldline.context.memory import baseline, documents, folders, in_hand, index, records
from foldline.context.memory.reading import Reading
from foldline.context.memory.state import State


class MemoryBudgets(NamedTuple):
    """Tokens for each part of the memory."""

    plan: int = 0
    in_hand: int = 0
    baseline: int = 0
    names: int = 0


class MemoryText(NamedTuple):
    """The memory as the checkpoint message quotes it."""

    plan: str = ""
    files: str = ""
    records: str = ""
    state: str = ""


class _InHand(NamedTuple):
    """The files and records in hand, with the paths and the calls that they show."""

    files: str
    records: str
    paths: set[str]
    labels: set[str]


class MemoryWriter:
    """For a history's first `fold` items. The rest of what was read stays in view, and its edits count too."""

    def __init__(self, state: State, reading: Reading, fold: int) -> None:
        self._state, self._reading, self._fold = state, reading, fold
        self._rendered = {0: _InHand("", "", set(), set())}  # by budget

    @cached_property
    def _blocks(self) -> list[in_hand.Block]:
        return self._reading.files.ranked(self._reading.recent, self._fold)

    def in_hand_tokens(self, budget: int) -> int:
        """How much of `budget` the files and records can use."""
        whole = self._in_hand(budget)
        size = tokens.count(whole.files) + tokens.count(whole.records)
        self._rendered[size] = whole
        return size

    def _in_hand(self, budget: int) -> _InHand:
        if budget not in self._rendered:
            files, paths = in_hand.render(self._blocks, budget, partial(folders.spelled, self._state))
            results, labels = records.render(self._reading.recent, self._fold, budget - tokens.count(files))
            self._rendered[budget] = _InHand(files, results, paths, labels)
        return self._rendered[budget]

    def write(self, budgets: MemoryBudgets, visible: str) -> MemoryText:
        """The index gets what the baseline leaves of its budget, and records what files leave of theirs."""
        state = self._state
        plan, shown = documents.render(state, budgets.plan, visible) if budgets.plan else ("", set())
        files, results, paths, labels = self._in_hand(budgets.in_hand)
        shown |= paths | labels
        text = baseline.render(state, budgets.baseline, visible, shown)
        if budgets.names:
            paths = paths | {
                path for path in [*state.changed, *state.read] if f"- {folders.spelled(state, path)}" in text
            }
            room = budgets.baseline + budgets.names - tokens.count(text)
            text += index.render(self._reading.names, room, "\n".join([visible, plan, files, results, text]), paths)
        return MemoryText(plan, files, results, text.removesuffix("\n"))
