"""Decide, from counts and policy alone, whether a request is compacted."""

from enum import Enum, auto
from typing import NamedTuple

from foldline.context.budgets import FULL, Space
from foldline.context.sizes import Size
from foldline.context.view import View
from foldline.formats import steps
from foldline.formats.items import Kind
from foldline.policy import Settings

_USUAL_THRESHOLD = 0.85
_PREPARE_AT = 0.75 / _USUAL_THRESHOLD  # of the threshold
_UNKNOWN_LIMIT = 128_000  # sizes the budgets where the model's limit is unknown


class Need(Enum):
    NONE = auto()
    PREPARE = auto()  # make the material now, for later
    COMPACT = auto()  # install as soon as the material is ready
    NOW = auto()  # wait for it


class Pressure(NamedTuple):
    tokens: int
    limit: int | None
    last_size: int  # tokens after the last checkpoint, or before the first item
    client_threshold: int | None = None
    fill: float = 0  # its share of a limit in bytes or images


def threshold(pressure: Pressure, settings: Settings) -> tuple[float, str]:
    """The size at which to compact, and the reason to record."""
    options = [(float("inf"), "")]
    if pressure.limit:
        options.append((pressure.limit * settings.compact_at, "context_limit"))
    if pressure.fill:
        options.append((pressure.tokens / pressure.fill * settings.compact_at, "context_limit"))
    if settings.compact_after:
        options.append((pressure.last_size + settings.compact_after, "growth"))
    if pressure.client_threshold:
        options.append((pressure.client_threshold, "client_threshold"))
    return min(options)


def need(pressure: Pressure, settings: Settings, *, prepares: bool) -> Need:
    if pressure.fill > 1 or (pressure.limit and pressure.tokens > pressure.limit * FULL):
        return Need.NOW
    compact_at, reason = threshold(pressure, settings)
    if pressure.tokens >= compact_at:
        return Need.COMPACT
    start = pressure.last_size if reason == "growth" else 0
    return Need.PREPARE if prepares and pressure.tokens >= start + (compact_at - start) * _PREPARE_AT else Need.NONE


def space(pressure: Pressure, settings: Settings, fixed: int, ratio: float, size: Size) -> Space:
    """In Foldline's own estimates, which the upstream counts `ratio` times as large."""
    limit = pressure.limit or max(_UNKNOWN_LIMIT, 2 * pressure.tokens)
    compact_at = min(limit * settings.compact_at, pressure.client_threshold or limit)
    working = min(limit, compact_at / _USUAL_THRESHOLD)
    return Space(int(limit / ratio), fixed, settings.budgets, int(working / ratio), size)


def phase(view: View) -> str:
    items = view.history.items
    return "pre_turn" if any(item.kind is Kind.USER for item in items[steps.last_output(items) :]) else "mid_turn"
