"""Build the history that replaces the folded steps.

    rules and tools in force · the user's messages · the checkpoint message · recent steps · unanswered input

Invariants: the result obeys the API's pairing rules; unanswered input is never touched; and it fits, if the
instructions, tools and unanswered input do. Room is found by folding older steps, then by squeezing what stands in
for them, then by cutting the newest step, and last by folding that too.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import takewhile

from foldline.context import checkpoint_message, sizes, trimming, user_messages
from foldline.context.budgets import AIM
from foldline.context.decision import phase
from foldline.context.folded_state import Folded
from foldline.context.stand_in import Head, Terms
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens

_AFTER_A_CUT = 0.6  # of the window: a step that has to be cut leaves room to go on


@dataclass(frozen=True, slots=True)
class Replacement:
    items: list[Item]
    cursor: int  # the raw items from here on follow `items` unchanged
    folded: Folded
    squeezed: bool  # this request's newest items cost it some memory, so it suits no other
    fits: bool


def build(terms: Terms, folded: Folded) -> Replacement:
    return _Builder(terms).build(folded)


class _Builder:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.view, self.recall = terms, terms.view, terms.recall
        items = terms.view.history.items
        self.ended = steps.settled(items)
        self.room = terms.space.room - total_tokens(items[self.ended :])

    def build(self, folded: Folded) -> Replacement:
        items = self.view.history.items
        head, tail = Head(self.terms, folded), self._tail(folded.position)
        if head.size + total_tokens(tail) <= self.room:
            return self._assemble(head, tail, squeezed=False)

        cuts = steps.cuts(items, folded.position)
        newest = max(steps.output_starts(items, folded.position), default=0)
        start = max((cut for cut in cuts if cut <= newest), default=folded.position)
        if total_tokens(items[folded.position : start]) > head.overhead + checkpoint_message.OVERHEAD:
            head, tail = self._folded_to(head, start), self._tail(start)
        if head.essential + total_tokens(tail) <= self.room:
            return self._assemble(head, tail, squeezed=True)

        tail, most = self.terms.redacted(tail), self.room - head.essential  # a cut could take a secret's telltale start
        comfortable = max(int(self.terms.space.usable * _AFTER_A_CUT) - head.size, most // 2)
        for room in (min(comfortable, most), most):
            if (cut := trimming.cut_to(tail, room, self.recall)) is not None:
                return self._assemble(head, cut, squeezed=True)

        if cuts:
            head, rest = self._folded_to(head, cuts[-1]), self.terms.redacted(self._tail(cuts[-1]))
            share = (self.room - head.essential) // 2
            tail = rest or trimming.some_pairs(tail, share, self.recall)
        cut = trimming.cut_to(tail, self.room - head.floor, self.recall)
        return self._assemble(head, tail if cut is None else cut, squeezed=True)

    def _tail(self, position: int) -> list[Item]:
        before = self.view.history.items[:position]
        return trimming.from_cut(before + self.view.between(position, self.ended), position)

    def _folded_to(self, head: Head, position: int) -> Head:
        terms = self.terms
        return Head(terms, head.folded.advanced(self.view.history, position, terms.settings, terms.redact).completed())

    def _assemble(self, head: Head, tail: list[Item], *, squeezed: bool) -> Replacement:
        history, fold = self.view.history, head.folded.position
        items, injected = head.lay_out(self.room - total_tokens(tail), tail)
        size = self.terms.space.size.less(sizes.size_of(history.items[self.ended :]))
        laid_out = sizes.without_oldest_media(self._placed(injected, items, tail), size, AIM)
        fits = total_tokens(laid_out) <= self.room
        # A cursor follows something that the model wrote, so that only the holder of this history can match it.
        untouched = tail == self.view.between(fold, self.ended) and laid_out[len(laid_out) - len(tail) :] == tail
        if untouched and history.first_output is not None and fold > history.first_output:
            return Replacement(laid_out[: len(laid_out) - len(tail)], fold, head.folded, squeezed=squeezed, fits=fits)
        return Replacement(self.terms.redacted(laid_out), self.ended, head.folded, squeezed=squeezed, fits=fits)

    def _placed(self, injected: dict[Hashable, Item], head: list[Item], tail: list[Item]) -> list[Item]:
        """Before a turn, injected context comes last. Mid-turn, it precedes the last real user message."""
        items, patterns = head + tail, self.terms.settings.injected
        if not injected:
            return items
        at = len(items)
        if phase(self.view) == "mid_turn":
            typed = (at for at in reversed(range(len(items))) if user_messages.is_typed(items[at], patterns))
            at = next(typed, len(list(takewhile(lambda item: not _is_material(item), head))))
        newer = user_messages.sort_messages(items[len(head) : at], patterns).injected
        return [*items[:at], *(item for kind, item in injected.items() if kind not in newer), *items[at:]]


def _is_material(item: Item) -> bool:
    return item.kind is Kind.COMPACTION or user_messages.is_checkpoint(item)
