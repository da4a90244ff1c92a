"""A model's entry, with its prices and window, in the lists that come with `genai-prices`. Nothing is fetched."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# Only its maker serves one of these, so the name is enough behind a gateway. An open model's price and window depend
# on who runs it.
_MAKERS = {
    "openai": re.compile(r"gpt-\d|o\d"),
    "anthropic": re.compile("claude-"),
    "google": re.compile("gemini-"),
    "x-ai": re.compile("grok-"),
}


@lru_cache(1_024)
def listed_model(model: str, url: str = "") -> "ModelInfo | None":
    """The entry of the provider at `url` or, where that is a gateway, of the model's maker."""
    from genai_prices.data import providers  # 5 MB, which most commands never need

    if host := next((each for each in providers if re.match(each.api_pattern, url)), None):
        return host.find_model(model, all_providers=providers)
    name = model.lower().rpartition("/")[2]
    makers = (each for each in providers if each.id in _MAKERS and _MAKERS[each.id].match(name))
    return next((maker.find_model(name) for maker in makers), None)
