"""Choose the prices at which a transcript is billed."""

from typing import Literal, NamedTuple

from foldline.codec.jsonio import Json
from foldline.policy import Policy
from foldline.policy.settings import Rates
from foldline.upstream.pricing import PriceList, price_list

EXAMPLE_RATES = {"input": 1.25, "cached": 0.125, "output": 10.0}


class ChosenPrices(NamedTuple):
    """One list for all of a transcript's runs, so that they can be compared."""

    source: Literal["options", "model", "example"]
    prices: PriceList

    def as_json(self) -> Json:
        return {"source": self.source, **self.prices.tiers[0][1].model_dump(exclude_none=True)}

    def __str__(self) -> str:
        rates = self.prices.tiers[0][1]
        named = {"input": rates.input, "cached": rates.cached, "cache write": rates.cache_write, "output": rates.output}
        listed = ", ".join(f"${rate:g} {name}" for name, rate in named.items() if rate is not None)
        step = f", and more past {self.prices.step:,} tokens" if self.prices.step else ""
        lead = {
            "options": "At",
            "model": "At the model's prices:",
            "example": "The model's price is unknown, so costs are only for comparison, at",
        }
        return f"{lead[self.source]} {listed} a million tokens{step}."


def choose_prices(given: dict[str, float], model: str, policies: list[Policy]) -> ChosenPrices:
    """The options; else the first price that a policy sets, or the list price; else an example."""
    policy = next((policy for policy in policies if policy.price(model)), policies[0])
    if not given and (known := price_list(policy, model)):
        return ChosenPrices("model", known)
    return ChosenPrices("options" if given else "example", PriceList(((0, Rates(**EXAMPLE_RATES | given)),)))
