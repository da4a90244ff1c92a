"""Write the memory for the model. Each part skips what the parts before it, and the rest of the request, show."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from foldline.codec import tokens
from foldline.context.memory import baseline, documents, folders, index, records
from foldline.context.memory.in_hand import FilesInHand
from foldline.context.memory.names import Names
from foldline.context.memory.recent import Recent
from foldline.context.memory.state import State
from foldline.formats.calls import Redact
from foldline.formats.items import Item

_CHARACTERS_A_TOKEN, _LEAST_CHARACTERS = 300, 200_000  # of history, read for each token of the index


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
    """For a history's first `fold` items. The rest of `items` stay in view, and their edits count too."""

    def __init__(self, state: State, items: Sequence[Item], fold: int, redact: Redact, most: MemoryBudgets) -> None:
        self._state, self._fold, self._most = state, fold, most
        self._recent = Recent(items, state.folder, redact)
        self._rendered = {0: _InHand("", "", set(), set())}  # by budget

    @cached_property
    def _files(self) -> FilesInHand:
        return FilesInHand(self._recent, self._fold, self._most.in_hand)

    @cached_property
    def _names(self) -> Names:
        return Names(self._recent, max(self._most.names * _CHARACTERS_A_TOKEN, _LEAST_CHARACTERS))

    @property
    def reliance(self) -> float:
        """How much this agent needs its files in hand, where 1 is usual."""
        return self._files.reliance if self._most.in_hand else 1

    def in_hand_tokens(self, budget: int) -> int:
        """How much of `budget` the files and records can use."""
        whole = self._in_hand(budget)
        size = tokens.count(whole.files) + tokens.count(whole.records)
        self._rendered[size] = whole
        return size

    def _in_hand(self, budget: int) -> _InHand:
        if budget not in self._rendered:
            files, paths = self._files.render(budget, partial(folders.spelled, self._state))
            results, labels = records.render(self._recent, self._fold, budget - tokens.count(files))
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
            text += index.render(self._names, room, "\n".join([visible, plan, files, results, text]), paths)
        return MemoryText(plan, files, results, text.removesuffix("\n"))
