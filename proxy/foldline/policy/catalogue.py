"""A model's window by its name: the one that `genai-prices` lists, and corrections to it.

A guess that is too high is put right by the first overflow, and one that is too low never is. So a family covers its
variants, but a version of OpenAI's that isn't listed is unknown.
"""

import re
from functools import lru_cache

from foldline.codec.claude import claude_version
from foldline.policy.listings import listed_model
from foldline.policy.settings import ModelLimits

# From gpt-5, the listed window includes 128,000 tokens that are never open to the input.
_FAMILIES = {
    "gpt-4.1": ModelLimits(window=1_047_576, shared=True),
    **dict.fromkeys(
        ("gpt-5", "gpt-5.1", "gpt-5.2", "gpt-5.3", "gpt-5.4-mini", "gpt-5.4-nano"), ModelLimits(window=272_000)
    ),
    "gpt-5.4": ModelLimits(window=922_000),
    "gpt-5.5": ModelLimits(window=922_000, comp_hash="2911"),
    **dict.fromkeys(
        ("gpt-5.6", "gpt-6", "gpt-6.1", "gpt-6.2", "gpt-6.3"), ModelLimits(window=922_000, comp_hash="3000")
    ),
}
# By the first version that has each, newest first. The list lacks gateways' names, and whether output counts.
_CLAUDE = {
    (4, 6): ModelLimits(window=1_000_000),
    (4, 5): ModelLimits(window=200_000),
    (0, 0): ModelLimits(window=200_000, shared=True),
}
# These borrow a family's name, and have windows of their own.
_OTHER_PRODUCTS = {"chat", "audio", "realtime", "transcribe", "tts", "spark"}
_NAME = re.compile(
    rf"(?:openai/)?({'|'.join(map(re.escape, sorted(_FAMILIES, key=len, reverse=True)))})(?:-([\w.-]{{1,64}}))?"
)


@lru_cache(1_024)
def known_model(model: str, url: str = "") -> ModelLimits | None:
    """By its name, a variant's or a dated snapshot's, with or without `openai/` in front."""
    if any(version := claude_version(model)):
        return next(limits for since, limits in _CLAUDE.items() if version >= since)
    match = _NAME.fullmatch(model.lower())
    if match:
        return None if _OTHER_PRODUCTS.intersection((match[2] or "").split("-")) else _FAMILIES[match[1]]
    listed = listed_model(model, url)
    return ModelLimits(window=listed.context_window, shared=True) if listed and listed.context_window else None
