"""Build the history that replaces the folded steps.

    rules and tools in force · the dialogue · the checkpoint message · recent steps · unanswered input

Invariants: the result obeys the API's pairing rules; unanswered input is never touched; and it fits, if the
instructions, tools and unanswered input do. Room is found by folding older steps, then by squeezing what stands in
for them, then by cutting the newest step, and last by folding that too.
"""

from collections.abc import Hashable, Set
from dataclasses import dataclass
from itertools import takewhile

from foldline.context import checkpoint_message, sizes, trimming, user_messages
from foldline.context.budgets import AIM
from foldline.context.decision import phase
from foldline.context.folded_state import FoldedState
from foldline.context.stand_in import ReplacementInput, StandIn
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens

_AFTER_A_CUT = 0.6  # of the window: a step that has to be cut leaves room to go on


@dataclass(frozen=True, slots=True)
class Replacement:
    """What the model is sent in place of a history's first `cursor` items."""

    items: list[Item]
    cursor: int  # the raw items from here on follow `items` unchanged
    folded: FoldedState
    squeezed: bool  # this request's newest items cost it some memory, so it suits no other
    fits: bool


def build(given: ReplacementInput, folded: FoldedState) -> Replacement:
    return _Builder(given).build(folded)


class _Builder:
    """Tries each way of finding room in turn, and stops at the first that is enough."""

    def __init__(self, given: ReplacementInput) -> None:
        self.given, self.view, self.recall = given, given.view, given.recall
        items = given.view.history.items
        self.ended = steps.settled(items)
        self.room = given.space.room - total_tokens(items[self.ended :])

    def build(self, folded: FoldedState) -> Replacement:
        items = self.view.history.items
        stand_in, tail = StandIn(self.given, folded), self._tail(folded.position)
        if stand_in.size + total_tokens(tail) <= self.room:
            return self._assemble(stand_in, tail, squeezed=False)

        cuts = steps.cuts(items, folded.position)
        newest = max(steps.output_starts(items, folded.position), default=0)
        start = max((cut for cut in cuts if cut <= newest), default=folded.position)
        if total_tokens(items[folded.position : start]) > stand_in.overhead + checkpoint_message.OVERHEAD:
            stand_in, tail = self._folded_to(stand_in, start), self._tail(start)
        if stand_in.essential + total_tokens(tail) <= self.room:
            return self._assemble(stand_in, tail, squeezed=True)

        tail, most = (
            self.given.redacted(tail),
            self.room - stand_in.essential,
        )  # a cut could take a secret's telltale start
        comfortable = max(int(self.given.space.usable * _AFTER_A_CUT) - stand_in.size, most // 2)
        for room in (min(comfortable, most), most):
            if (cut := trimming.cut_to(tail, room, self.recall)) is not None:
                return self._assemble(stand_in, cut, squeezed=True)

        if cuts:
            stand_in, rest = self._folded_to(stand_in, cuts[-1]), self.given.redacted(self._tail(cuts[-1]))
            share = (self.room - stand_in.essential) // 2
            tail = rest or trimming.some_pairs(tail, share, self.recall)
        cut = trimming.cut_to(tail, self.room - stand_in.floor, self.recall)
        return self._assemble(stand_in, tail if cut is None else cut, squeezed=True)

    def _tail(self, position: int) -> list[Item]:
        before = self.view.history.items[:position]
        return trimming.from_cut(before + self.view.between(position, self.ended), position)

    def _folded_to(self, stand_in: StandIn, position: int) -> StandIn:
        given = self.given
        return StandIn(
            given, stand_in.folded.advanced(self.view.history, position, given.settings, given.redact).completed()
        )

    def _assemble(self, stand_in: StandIn, tail: list[Item], *, squeezed: bool) -> Replacement:
        history, fold = self.view.history, stand_in.folded.position
        items, injected = stand_in.lay_out(self.room - total_tokens(tail), tail)
        size = self.given.space.size.less(sizes.size_of(history.items[self.ended :]))
        laid_out = sizes.without_oldest_media(self._placed(injected, stand_in.messages.later, items, tail), size, AIM)
        laid_out = history.format.arranged(laid_out, history.items[self.ended :])
        fits = total_tokens(laid_out) <= self.room
        # A cursor follows something that the model wrote, so that only the holder of this history can match it.
        untouched = tail == self.view.between(fold, self.ended) and laid_out[len(laid_out) - len(tail) :] == tail
        if untouched and history.first_output is not None and fold > history.first_output:
            return Replacement(
                laid_out[: len(laid_out) - len(tail)], fold, stand_in.folded, squeezed=squeezed, fits=fits
            )
        return Replacement(self.given.redacted(laid_out), self.ended, stand_in.folded, squeezed=squeezed, fits=fits)

    def _placed(
        self, injected: dict[Hashable, Item], later: Set[Hashable], stand_in: list[Item], tail: list[Item]
    ) -> list[Item]:
        """Before a turn, injected context comes last. Mid-turn, it precedes the last real user message.

        The kinds in `later` came after that message, if it is folded, and so they stay after it.
        """
        items, patterns = stand_in + tail, self.given.settings.injected
        if not injected:
            return items
        at, history = len(items), self.view.history.items
        material = len(list(takewhile(lambda item: not _is_material(item), stand_in)))
        if phase(self.view) == "mid_turn" or user_messages.is_observation(history, self.ended):
            at = next((at for at in reversed(range(at)) if user_messages.is_typed(items, at, patterns)), material)
        newer = user_messages.sort_messages(items[len(stand_in) : at], patterns).injected
        after = [item for kind, item in injected.items() if kind in later and at < material]
        before = [item for kind, item in injected.items() if kind not in newer and item not in after]
        return [*items[:at], *before, *items[at:material], *after, *items[max(at, material) :]]


def _is_material(item: Item) -> bool:
    return item.kind is Kind.COMPACTION or user_messages.is_checkpoint(item)
