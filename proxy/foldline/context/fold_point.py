"""Choose where a history is folded: between whole steps, and never before the last checkpoint's cursor."""

from dataclasses import dataclass

from foldline.context import sampling, sizes, user_messages
from foldline.context.budgets import AIM, Needs, TokenBudget
from foldline.context.decision import Decision, Need, phase
from foldline.context.view import View
from foldline.formats import steps
from foldline.formats.items import Kind, guessed_tokens, total_tokens

_WORTHWHILE = 0.9  # a compaction that leaves more than this isn't worth a cold cache
_SLIVER = 0.03  # of the window: too little to summarise
_OVERSHOOT = 1.5  # the step that crosses a threshold tends to be a large one, and goes well past it
_LONGEST_TAIL = 0.5  # of the window: a draft that leaves more unfolded is out of date


@dataclass(frozen=True, slots=True)
class FoldPoints:
    """Positions in a history up to which it can be folded."""

    best: int  # the view's own fold, where nothing more can be folded
    usable: list[int]  # where material made earlier would still do, newest first


def choose(
    view: View, space: TokenBudget, decision: Decision, size: int, growth: int, *, keeps_recent: bool
) -> tuple[FoldPoints, bool]:
    """Where to fold a request of `size` tokens, and whether that is worth a cold cache."""
    if decision.trigger != "auto":
        return on_request(view, space, size, reset=not keeps_recent), True
    found = under_pressure(view, space, growth, urgent=decision.need is Need.NOW, reset=not keeps_recent)
    return found, is_worthwhile(view, found.best, space, size, growth)


def under_pressure(view: View, space: TokenBudget, growth: int, *, urgent: bool, reset: bool) -> FoldPoints:
    """`growth` is the tokens still to come before the result is installed. They will be recent steps too."""
    if reset or not space.budgets.recent_steps:
        return _only(_keeping(view, space, 0, newest=reset and phase(view) == "mid_turn"))
    recent = space.budget("recent_steps")
    found = _keeping(view, space, max(recent - int(growth * _OVERSHOOT), 0), newest=not growth)
    folded = view.history.items[view.fold : found.best]
    if urgent and max(sampling.likely_tokens(folded) / max(space.usable, 1), sizes.fill(folded, space.size)) < _SLIVER:
        return FoldPoints(view.fold, [])  # the trouble is in the newest step
    return found


def on_request(view: View, space: TokenBudget, size: int, *, reset: bool) -> FoldPoints:
    """Someone asked, so even a short history is folded."""
    mid_turn = phase(view) == "mid_turn"
    recent = 0 if reset else min(space.budget("recent_steps"), size // 5)
    found = _keeping(view, space, recent, newest=mid_turn if reset else space.budgets.recent_steps > 0)
    if not mid_turn and not steps.output_starts(view.history.items[: found.best], view.fold):
        found = _keeping(view, space, 0, newest=False)
    return _only(found)


def _only(found: FoldPoints) -> FoldPoints:
    return FoldPoints(found.best, [found.best])


def _keeping(view: View, space: TokenBudget, recent: int, *, newest: bool) -> FoldPoints:
    """Keeps whole steps up to `recent` tokens and, if `newest`, the newest step whatever its size."""
    items, old = view.history.items, view.fold
    cuts = [cut for cut in steps.cuts(items, old) if cut >= view.cursor]
    newest_start = max(steps.output_starts(items, old), default=0)
    latest = max((cut for cut in cuts if cut <= newest_start or not newest), default=old)
    if latest in cuts[1:] and user_messages.is_observation(items, latest):  # an action stays with its observation
        latest = cuts[cuts.index(latest) - 1]
    best, usable, size, counted = latest, [], 0, steps.settled(items)
    for cut in reversed(cuts):
        count = total_tokens if size <= recent else guessed_tokens  # past that, it only limits which drafts will do
        size, counted = size + count(items[cut:counted]), cut
        filled = sizes.fill(items[cut:], space.size)
        if cut < latest and (size > space.usable * _LONGEST_TAIL or filled > _LONGEST_TAIL):
            break
        if cut == latest or (cut < latest and not user_messages.is_observation(items, cut)):
            usable.append(cut)
            best = cut if size <= recent and filled <= AIM / 2 else best
    return FoldPoints(best, usable)


def is_worthwhile(view: View, fold: int, space: TokenBudget, size: int, growth: int) -> bool:
    """Whether folding there will free a tenth of a request of `size`, once it has grown by `growth`."""
    items = view.history.items
    if sizes.fill(items[view.fold : fold], space.size) > 1 - _WORTHWHILE:
        return True
    typed = total_tokens(item for item in items[:fold] if item.kind in (Kind.USER, Kind.INSTRUCTION))
    answers = total_tokens(item for item in items[:fold] if item.kind is Kind.ASSISTANT)
    acts = view.history.first_call is not None
    stand_in = space.parts(Needs(typed, answers, in_hand=space.budget("in_hand") * acts, acts=acts)).total
    after = space.fixed + stand_in + total_tokens(items[fold:])
    return fold > view.fold and after + growth <= (size + growth) * _WORTHWHILE
