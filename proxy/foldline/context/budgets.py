"""How a window's tokens are shared out. Sizes here are Foldline's own estimates."""

from dataclasses import astuple, dataclass, replace

from foldline.context.sizes import NO_LIMIT, Size
from foldline.formats.edits import fair_share
from foldline.policy import Budgets

FULL = 0.97  # of the limit: the rest absorbs errors of counting
AIM = 0.40
_ROOMY = 128_000  # past this, budgets that policy leaves unset grow with the window
_MOST_GROWTH = 4
STAND_IN = 0.45  # of the window: the most for all that stands in for the folded steps
_LARGEST_SHARES = {
    "user_messages": 0.25,
    "answers": 0.10,
    "plan": 0.12,
    "in_hand": 0.16,
    "recent_steps": 0.15,
    "baseline": 0.06,
    "index": 0.11,
    "summary": 0.10,
}
_INJECTED_SHARE, _PINNED_SHARE, _ATTACHED_SHARE = 0.25, 0.10, 0.35
_WORD_PARTS = 5  # the first fields of `Allowances`
_LEAST_IN_HAND = 300  # tokens: less shows too little of a file to be worth its heading
_WITHOUT_RECALL = 1.5  # how much more a model gets of what it can't look up


@dataclass(frozen=True, slots=True)
class Needs:
    """The tokens that each part would take whole, and what kind of conversation it is."""

    typed: int
    answers: int = 0
    attached: int = 0  # the part of `typed` that is images and files
    injected: int = 0
    pinned: int = 0
    summary: int = 0
    plan: int = 0
    in_hand: int = 0
    acts: bool = True  # otherwise the dialogue is all there is
    has_tools: bool = True
    user_budget: int | None = None


@dataclass(frozen=True, slots=True)
class Allowances:
    """Tokens for each part that stands in for the folded steps."""

    user_messages: int
    injected: int
    pinned: int
    summary: int
    plan: int
    answers: int
    in_hand: int
    baseline: int
    index: int

    @property
    def words(self) -> int:
        """The parts that others wrote for the model, as opposed to what Foldline gathers."""
        return sum(astuple(self)[:_WORD_PARTS])

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def squeezed(self, room: int, reserved: int = 0) -> "Allowances":
        """Levelled into `room`: a small part stays whole. The words have first call on `reserved` tokens of it."""
        sizes = astuple(self)
        words, rest = sizes[:_WORD_PARTS], sizes[_WORD_PARTS:]
        cap = max(fair_share(sizes, room), fair_share(words, min(reserved, room)))
        words = tuple(min(size, cap) for size in words)
        cap = fair_share(rest, room - sum(words))
        return Allowances(*words, *(min(size, cap) for size in rest))


@dataclass(frozen=True, slots=True)
class TokenBudget:
    """The room that a replacement has, in Foldline's own estimate of tokens."""

    limit: int
    fixed: int  # instructions, tools and preamble
    budgets: Budgets
    working: int  # the part of the limit that policy lets a conversation use
    size: Size = NO_LIMIT  # what the items past the preamble may take, in bytes and images
    kept: int = 0  # what the user's messages now take, where only price asks for the compaction

    @property
    def usable(self) -> int:
        return max(self.working - self.fixed, (self.limit - self.fixed) // 8, 0)

    @property
    def room(self) -> int:
        """The most that the items past the preamble may take."""
        return int(self.limit * FULL) - self.fixed

    def budget(self, name: str) -> int:
        size = getattr(self.budgets, name)
        if self._is_unset(name):
            size *= min(max(self.working / _ROOMY, 1), _MOST_GROWTH)
        return int(min(size, self.usable * _LARGEST_SHARES[name]))

    def for_memory(self, name: str, *, has_tools: bool) -> int:
        size = int(self.budget(name) * (1 if has_tools or not self._is_unset(name) else _WITHOUT_RECALL))
        return 0 if name == "in_hand" and size < _LEAST_IN_HAND else size

    def for_files(self, reliance: float, *, has_tools: bool) -> int:
        """The most for what is in hand. Unless policy sets it, it follows how much the agent edits from memory."""
        size = self.for_memory("in_hand", has_tools=has_tools)
        return int(size * reliance) if self._is_unset("in_hand") else size

    def parts(self, needs: Needs) -> Allowances:
        """Nothing that the user typed or attached is cut for price's sake."""
        shares = self._shares(needs)
        typed, injected = min(needs.typed, self.kept), min(needs.injected, self.kept)
        return replace(shares, user_messages=max(shares.user_messages, typed), injected=max(shares.injected, injected))

    def _shares(self, needs: Needs) -> Allowances:
        """What each part gets of what it needs. Past the aim, the answers and the memory give up to half."""
        usable, most = self.usable, int(self.usable * STAND_IN)
        user_budget = min(needs.user_budget or self.budget("user_messages"), usable * _LARGEST_SHARES["user_messages"])
        if needs.attached and self._is_unset("user_messages"):
            user_budget = min(min(needs.typed - needs.attached, user_budget) + needs.attached, usable * _ATTACHED_SHARE)
        typed = min(needs.typed, int(user_budget))
        fixed = (
            min(needs.injected, int(usable * _INJECTED_SHARE)),
            min(needs.pinned, int(usable * _PINNED_SHARE)),
            min(needs.summary, self.budget("summary")),
            min(needs.plan, self.budget("plan")),
        )
        answers, in_hand, baseline, index = (
            self.for_memory(name, has_tools=needs.has_tools) for name in ("answers", "in_hand", "baseline", "index")
        )
        if not needs.acts and self._is_unset("answers"):
            room = max(most - sum(fixed) - index // 4, 0)
            wanted = needs.typed if self._is_unset("user_messages") else typed
            cap = max(fair_share([wanted, needs.answers], room), typed)
            typed = min(wanted, cap)
            return Allowances(typed, *fixed, min(needs.answers, max(room - typed, 0)), 0, 0, index // 4).squeezed(most)
        flexible = min(needs.answers, answers), min(needs.in_hand, in_hand), baseline, index
        scale = min(max((most - typed - sum(fixed)) / max(sum(flexible), 1), 0.5), 1)
        shares = Allowances(typed, *fixed, *(int(size * scale) for size in flexible)).squeezed(most)
        # What is in hand goes past its usual budget only into room that no other part wants.
        return replace(shares, in_hand=shares.in_hand + max(min(needs.in_hand - in_hand, most - shares.total), 0))

    def _is_unset(self, name: str) -> bool:
        return name not in self.budgets.model_fields_set
