"""Keep secrets out of what is stored: the policy's `redact` patterns, and the request's own credentials."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from foldline.formats import edits, stored
from foldline.formats.items import Item
from foldline.policy.patterns import Pattern, replaced

_REDACTED = "[redacted]"
_ESCAPED_SPACE = re.compile(r"\\{1,8}(?:[nrtbf]|u[0-9a-fA-F]{4})")
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_-]+")


class Redactor:
    """Replaces each secret in a text or an item. What holds none is returned as it is."""

    def __init__(self, patterns: Sequence[Pattern] = (), secrets: Iterable[str] = ()) -> None:
        self.patterns, self._secrets = patterns, sorted(set(secrets), key=len, reverse=True)
        # A piece that JSON writes as it is, so that most items are cleared without being parsed.
        self._probes = [max(_NEVER_ESCAPED.findall(each), key=len, default="").encode() for each in self._secrets]

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _REDACTED)
        for pattern in self.patterns:
            text = pattern.sub(_REDACTED, text)
            if "\\" in text:
                text = _redacted_past_escapes(text, pattern)
        return text

    def may_change(self, data: bytes) -> bool:
        return bool(self.patterns) or any(probe in data for probe in self._probes)

    def item(self, item: Item) -> Item:
        """A tool definition keeps its credentials, because the upstream needs them."""
        return item.redacted(self) if self.may_change(item.raw) and not item.tool_secrets else item

    def items(self, items: Iterable[Item]) -> list[Item]:
        return list(map(self.item, items))

    def for_store(self, item: Item) -> Item:
        safe = item.without_tool_secrets()
        return safe.redacted(self) if self.may_change(safe.raw) else safe

    def value(self, value: object) -> Any:
        return edits.map_strings(value, lambda text: edits.redacted_text(text, self))

    def stored(self, items: Iterable[Item]) -> bytes:
        return stored.encode_stored(items, self.for_store)


def _redacted_past_escapes(text: str, pattern: Pattern) -> str:
    """In JSON a secret may follow `\\n`, which ends in a letter. So such escapes are also read as line ends."""
    plain = _ESCAPED_SPACE.sub(lambda escape: "\n" * len(escape[0]), text)
    return text if plain == text else replaced(text, pattern.spans(plain), _REDACTED)
