"""Decide, from counts and policy alone, whether a request is compacted, and why."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from foldline.context.budgets import FULL, TokenBudget
from foldline.context.sizes import Size
from foldline.context.user_messages import is_checkpoint
from foldline.context.view import View
from foldline.formats import steps
from foldline.formats.items import Kind
from foldline.policy import Settings

_USUAL_THRESHOLD = 0.85
_PREPARE_AT = 0.77 / _USUAL_THRESHOLD  # of the threshold
_MOST_KEPT = 0.7  # of the threshold for a price step: with more that must stay, compacting gains too little
_UNKNOWN_LIMIT = 128_000  # sizes the budgets where the model's limit is unknown


class Need(Enum):
    """How soon a compaction is needed."""

    PREPARE = auto()  # start the producer now, for a later request
    WHEN_READY = auto()  # use the summary once ready; wait only with no background work, or a client's threshold
    NOW = auto()  # the request waits for the producer


class Pressure(NamedTuple):
    """How full the window is, in the upstream's tokens."""

    tokens: int
    limit: int | None  # None where it is unknown
    last_size: int = 0  # tokens after the last checkpoint, or before the first item
    client_threshold: int | None = None  # the size at which the client asked to be compacted
    fill: float = 0  # the request's share of a limit in bytes or images
    ratio: float = 1  # the upstream's count, over Foldline's estimate
    price_step: int | None = None  # the size past which every token costs more, if compaction can stay under it
    kept_for_price: int = 0  # the user's messages, in Foldline's estimate, once that step is near


class Signals(NamedTuple):
    """All that bears on the decision besides the request's size."""

    order: str = ""  # "now" or "reset", from a header or an operator
    client_asked: bool = False
    overflowed: bool = False  # the upstream has refused the request for its size
    unreadable: bool = False  # the upstream has refused the checkpoint's opaque item
    other_family: bool = False  # the latest checkpoint holds an item that this model can't read
    larger_model: str = ""  # the model of the step before, if its window is larger


class Decision(NamedTuple):
    """That a request is compacted. Its trigger and reason are recorded, and hooks are told them."""

    trigger: Literal["auto", "manual", "client"]
    reason: str
    need: Need = Need.NOW
    producer: str = ""  # in place of the policy's
    model: str = ""  # the model to try first


def decide(pressure: Pressure, settings: Settings, signals: Signals) -> Decision | None:
    if signals.client_asked:
        # The client's item outlives any model, so it must hold nothing opaque.
        is_portable = settings.producer in ("baseline", "reset")
        return Decision("client", "client_requested", producer="" if is_portable else "summary")
    if signals.order:
        return Decision("manual", "user_requested", producer="reset" if signals.order == "reset" else "")
    if signals.unreadable:
        return Decision("auto", "comp_hash_changed")
    if signals.overflowed:
        return Decision("auto", "model_downshift" if signals.larger_model else "overflow", model=signals.larger_model)
    if (need := _need(pressure, settings)) is None:
        return None
    reason = threshold(pressure, settings)[1]
    if reason == "client_threshold":
        return None if need is Need.PREPARE else Decision("client", reason, need)
    if signals.other_family and need is not Need.PREPARE:
        return Decision("auto", "comp_hash_changed")
    if signals.larger_model and reason != "growth":
        return Decision("auto", "model_downshift", need, model=signals.larger_model)
    return Decision("auto", reason, need)


def with_price_step(pressure: Pressure, settings: Settings, step: int, fixed: int, view: View | None) -> Pressure:
    """The user's messages are never cut for price's sake, so the step is ignored where they leave too little room.

    `view` is None while the sizes are only upper bounds.
    """
    compact_at = step * settings.compact_at
    if (pressure.limit and step >= pressure.limit) or threshold(pressure, settings)[0] <= compact_at:
        return pressure
    kept = 0
    if view and pressure.tokens >= compact_at * _PREPARE_AT:
        kept = sum(item.tokens for item in view.past_preamble() if item.kind is Kind.USER and not is_checkpoint(item))
        if (fixed + kept) * pressure.ratio > compact_at * _MOST_KEPT:
            return pressure
    return pressure._replace(price_step=step, kept_for_price=kept)


def threshold(pressure: Pressure, settings: Settings) -> tuple[float, str]:
    """The size at which to compact, and the reason to record."""
    options = [(float("inf"), "")]
    if pressure.limit:
        options.append((pressure.limit * settings.compact_at, "context_limit"))
    if pressure.price_step:
        options.append((pressure.price_step * settings.compact_at, "price_step"))
    if pressure.fill:
        options.append((pressure.tokens / pressure.fill * settings.compact_at, "context_limit"))
    if settings.compact_after:
        options.append((pressure.last_size + settings.compact_after, "growth"))
    if pressure.client_threshold:
        options.append((pressure.client_threshold, "client_threshold"))
    return min(options)


def _need(pressure: Pressure, settings: Settings) -> Need | None:
    most = pressure.price_step or pressure.limit
    if pressure.fill > 1 or (most and pressure.tokens > most * FULL):
        return Need.NOW
    compact_at, reason = threshold(pressure, settings)
    if pressure.tokens >= compact_at:
        return Need.WHEN_READY
    start = pressure.last_size if reason == "growth" else 0
    is_near = pressure.tokens >= start + (compact_at - start) * _PREPARE_AT
    return Need.PREPARE if is_near and settings.prepares and settings.producer not in ("baseline", "reset") else None


def budget(pressure: Pressure, settings: Settings, fixed: int, size: Size) -> TokenBudget:
    """The room for a replacement. `fixed` is the tokens that no compaction can shrink."""
    limit, ratio = pressure.limit or max(_UNKNOWN_LIMIT, 2 * pressure.tokens), max(pressure.ratio, 1)
    compact_at = min((pressure.price_step or limit) * settings.compact_at, pressure.client_threshold or limit)
    working = min(limit, compact_at / _USUAL_THRESHOLD)
    return TokenBudget(
        int(limit / ratio), fixed, settings.budgets, int(working / ratio), size, kept=pressure.kept_for_price
    )


def phase(view: View) -> str:
    """Whether the user has just spoken, or the model is in the middle of its turn."""
    items = view.history.items
    return "pre_turn" if any(item.kind is Kind.USER for item in items[steps.last_output(items) :]) else "mid_turn"
