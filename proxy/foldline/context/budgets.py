"""How a window's tokens are shared out. Sizes here are Foldline's own estimates."""

from dataclasses import astuple, dataclass

from foldline.context.sizes import NO_LIMIT, Size
from foldline.formats.edits import fair_share
from foldline.policy import Budgets

FULL = 0.97  # of the limit: the rest absorbs errors of counting
AIM = 0.40
_ROOMY = 128_000  # past this, budgets that policy leaves unset grow with the window
_MOST_GROWTH = 4
_LARGEST_SHARES = {"user_messages": 0.25, "recent_steps": 0.15, "baseline": 0.06, "index": 0.11, "summary": 0.10}
_INJECTED_SHARE, _PINNED_SHARE = 0.25, 0.10


@dataclass(frozen=True, slots=True)
class Allowances:
    """Tokens for each part that stands in for the folded steps."""

    user_messages: int
    injected: int
    pinned: int
    summary: int
    baseline: int
    index: int

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def squeezed(self, room: int) -> "Allowances":
        """Levelled into `room`: a small part stays whole."""
        cap = fair_share(astuple(self), room)
        return Allowances(*(min(size, cap) for size in astuple(self)))


@dataclass(frozen=True, slots=True)
class TokenBudget:
    """The room that a replacement has, in Foldline's own estimate of tokens."""

    limit: int
    fixed: int  # instructions, tools and preamble
    budgets: Budgets
    working: int  # the part of the limit that policy lets a conversation use
    size: Size = NO_LIMIT  # what the items past the preamble may take, in bytes and images

    @property
    def usable(self) -> int:
        return max(self.working - self.fixed, (self.limit - self.fixed) // 8, 0)

    @property
    def room(self) -> int:
        """The most that the items past the preamble may take."""
        return int(self.limit * FULL) - self.fixed

    def budget(self, name: str) -> int:
        size = getattr(self.budgets, name)
        if name != "user_messages" and name not in self.budgets.model_fields_set:
            size *= min(max(self.working / _ROOMY, 1), _MOST_GROWTH)
        return int(min(size, self.usable * _LARGEST_SHARES[name]))

    def parts(
        self, *, typed: int, injected: int, pinned: int, summary: int, user_budget: int | None = None
    ) -> Allowances:
        """What each part gets of what it needs. Past the aim, the memory gives up to half, and the rest nothing."""
        if user_budget is None:
            user_budget = self.budget("user_messages")
        needs = (
            min(typed, user_budget, int(self.usable * _LARGEST_SHARES["user_messages"])),
            min(injected, int(self.usable * _INJECTED_SHARE)),
            min(pinned, int(self.usable * _PINNED_SHARE)),
            min(summary, self.budget("summary")),
        )
        baseline, index = self.budget("baseline"), self.budget("index")
        spare = self.usable * AIM - sum(needs) - self.budget("recent_steps")
        scale = min(max(spare / max(baseline + index, 1), 0.5), 1)
        return Allowances(*needs, int(baseline * scale), int(index * scale)).squeezed(int(self.usable * AIM))
