"""What follows from the name of a Claude model."""

import re
from functools import lru_cache

_VERSION = re.compile(r"claude-(?:[a-z]{1,20}-)?(\d)(?:[-.](\d{1,2}))?(?!\d)", re.IGNORECASE)
_NEW_TOKENIZER = (4, 7)


@lru_cache(256)
def claude_version(model: str) -> tuple[int, int]:
    """Also under a cloud's or a gateway's prefix. (0, 0) for any other model."""
    match = _VERSION.search(model)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)


def token_ratio(model: str) -> float:
    """The model's tokens for each of o200k's, until its upstream reports a count."""
    version = claude_version(model)
    return 1.5 if version >= _NEW_TOKENIZER else 1.1 if any(version) else 1.0
