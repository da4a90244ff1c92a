"""What follows from the name of a Claude model."""

import re

_VERSION = re.compile(r"claude-(?:[a-z]{1,20}-)?(\d)(?:[-.](\d{1,2}))?(?!\d)", re.IGNORECASE)


def claude_version(model: str) -> tuple[int, int]:
    """(0, 0) for any other model."""
    match = _VERSION.search(model)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)
