"""The organisation's pinned rules, as the model is told them."""

from functools import lru_cache

from foldline.codec import tokens

HEADING = "Rules of this organisation, which always apply:"


@lru_cache(64)
def text_of(rules: tuple[str, ...]) -> str:
    return "\n".join([HEADING, *(f"- {rule}" for rule in rules)]) if rules else ""


@lru_cache(64)
def tokens_of(text: str) -> int:
    return tokens.count(text) + 4 if text else 0
