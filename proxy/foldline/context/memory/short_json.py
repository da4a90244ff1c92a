"""Put a JSON value on one short line. Ids and status come first, so that they outlast the cut."""

import re
from collections.abc import Iterator

from foldline.context.memory.state import one_line

ID_KEY = re.compile(
    r"(?:^|[_-])(?i:ids?|number|no|ref|reference|code|key|url|link|sku|uuid)$|[a-z](?:Id|ID|Url|Number)s?$|番号$|号$"
)
_STATUS_KEY = re.compile(r"status|state|error|message|total|amount", re.I)


def short_json(value: object, limit: int) -> str:
    text = ""
    for piece in _members(value) if isinstance(value, dict) else _pieces(value, limit):
        text += piece
        if len(text) > limit:
            break
    return one_line(text, limit)


def _members(fields: dict[str, object]) -> Iterator[str]:
    def order(key: str) -> tuple[bool, bool, bool]:
        return not ID_KEY.search(key), not _STATUS_KEY.fullmatch(key), isinstance(fields[key], dict | list)

    for position, key in enumerate(sorted((key for key, part in fields.items() if part is not None), key=order)):
        yield f"{', ' * bool(position)}{key[:40]}="
        yield from _pieces(fields[key], 200 if any(rule.search(key) for rule in (ID_KEY, _STATUS_KEY)) else 70)


def _pieces(value: object, limit: int) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        yield from _members(value)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for position, part in enumerate(value):
            yield ", " * bool(position)
            yield from _pieces(part, limit)
        yield "]"
    else:
        yield one_line(str(value), limit)
