"""What a call costs, and what it would have cost with or without compaction.

Prices are the policy's, or else the list prices that come with `genai-prices`. Nothing is fetched. Amounts are in
billionths of a US dollar, and an unknown price is None, never zero.
"""

import time
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from genai_prices.types import ModelPrice, TieredPrices

from foldline.codec.jsonio import Json, as_text
from foldline.formats.outcome import Usage
from foldline.policy import Policy
from foldline.policy.listings import listed_model
from foldline.policy.settings import Rates

Variant = tuple[tuple[str, str], ...]

_LISTED_RATES = {
    "input": "input_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "output": "output_mtok",
}
_MOST = 10**15  # a million dollars, so that no upstream's absurd count overflows the store's sums


class Cost(NamedTuple):
    """One call's cost by kind of token. The parts don't overlap, so `sum(cost)` is the whole."""

    input: int
    cached: int
    cache_write: int
    output: int


class PriceList(NamedTuple):
    """A model's rates. A request with more input than a tier's start is billed whole at that tier's rates."""

    tiers: tuple[tuple[int, Rates], ...]  # ascending, from 0

    @property
    def step(self) -> int | None:
        """The most input tokens that a request can have at the lowest rates."""
        return self.tiers[1][0] if len(self.tiers) > 1 else None

    def cost(self, usage: Usage) -> Cost:
        rates = next((rates for start, rates in reversed(self.tiers) if usage.input > start), self.tiers[0][1])
        read_rate = rates.input if rates.cached is None else rates.cached
        write_rate = rates.input if rates.cache_write is None else rates.cache_write
        hour_rate = write_rate if rates.cache_write_1h is None else rates.cache_write_1h
        cached = min(usage.cached, usage.input)
        written = min(usage.cache_write, usage.input - cached)
        for_an_hour = min(usage.cache_write_1h, written)
        millionths = (
            (usage.input - cached - written) * rates.input,
            cached * read_rate,
            (written - for_an_hour) * write_rate + for_an_hour * hour_rate,
            usage.output * rates.output,
        )
        return Cost(*[min(round(1_000 * part), _MOST) for part in millionths])


def variant_of(fields: Json) -> Variant:
    """Those of a request's or an answer's fields that choose other rates, such as `service_tier: "flex"`."""
    return tuple((name, as_text(fields[name])[:20]) for name in ("service_tier", "speed") if name in fields)


def price_list(policy: Policy, model: str, url: str = "", variant: Variant = ()) -> PriceList | None:
    """Today's prices for `model` at the upstream `url`. With no URL, those of the model's maker."""
    if given := policy.price(model):
        steps = [(given.step.tokens, given.step)] if given.step else []
        return PriceList(((0, given), *steps))
    return _listed(model, url, variant, int(time.time()) // 60)


def price_step(policy: Policy, model: str, url: str = "") -> int | None:
    """A policy's price that says nothing of a step leaves the listed one in place."""
    given = policy.price(model)
    if given and given.step:
        return given.step.tokens
    listed = _listed(model, url, (), int(time.time()) // 60)
    return listed.step if listed else None


@lru_cache(1_024)
def _listed(model: str, url: str, variant: Variant, minute: int) -> PriceList | None:
    """Listed prices change on set dates, and some with the time of day."""
    if not (found := listed_model(model, url)):
        return None
    prices: ModelPrice = found.get_prices(datetime.fromtimestamp(minute * 60, UTC), dict(variant))
    listed = {name: getattr(prices, key) for name, key in _LISTED_RATES.items()}
    if listed["input"] is None or listed["output"] is None:
        return None
    starts = {0, *(tier.start for rate in listed.values() if isinstance(rate, TieredPrices) for tier in rate.tiers)}
    return PriceList(
        tuple(
            (start, Rates(**{name: _rate_past(rate, start) for name, rate in listed.items() if rate is not None}))
            for start in sorted(starts)
        )
    )


def _rate_past(rate: Decimal | TieredPrices, tokens: int) -> float:
    if not isinstance(rate, TieredPrices):
        return float(rate)
    return float(next((tier.price for tier in reversed(rate.tiers) if tier.start <= tokens), rate.base))


def uncompacted(usage: Usage, spared: int, warm_tokens: int | None = None) -> Usage:
    """How a compacted call would have been billed with its `spared` tokens put back.

    For the first call after a checkpoint, `warm_tokens` is how much of the raw history the cache would have held.
    On any other, the spared tokens are old ones, so they would have been read wherever the cache served this call.
    """
    size = usage.input + spared
    if warm_tokens is not None:
        cached = min(max(warm_tokens, usage.cached), size)
        return _billed(usage, size, cached, size - cached)
    if usage.cached:
        return replace(usage, input=size, cached=usage.cached + spared)
    return _billed(usage, size, 0, usage.cache_write + spared)


def compacted(usage: Usage, spared: int, *, is_first: bool) -> Usage:
    """How a call in shadow mode would have been billed. The first after a checkpoint finds nothing in the cache."""
    size = max(usage.input - spared, 0)
    cached = 0 if is_first else max(usage.cached - spared, 0)
    uncacheable = usage.input - usage.cached - usage.cache_write
    return _billed(usage, size, cached, max(size - cached - uncacheable, 0))


def _billed(like: Usage, size: int, cached: int, written: int) -> Usage:
    """Tokens are written to the cache only if the real call wrote some, and for as long."""
    if not like.cache_write:
        return Usage(size, cached, like.output)
    return Usage(size, cached, like.output, written, written * like.cache_write_1h // like.cache_write)
