"""A conversation's raw items, with the chain of digests that identifies it.

    digests[i] = H(digests[i - 1], fingerprint of item i), starting from H(account, format)

Reasoning and the leading instructions stay out of the chain: clients drop the first and put clocks in the second.
A history that the client has tidied, or sends under a new credential, is *restated* with the digests that it had.
A history never changes once made, so requests and threads share it freely.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from types import MappingProxyType

from foldline.formats.items import Item, Kind
from foldline.formats.protocols import Format

_ITEM_WEIGHT = 400  # bytes of Python objects around an item's own


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


class History:
    """The items that a client holds, in one format. Its leading instructions are its *preamble*."""

    is_restated = False
    removed: Mapping[bytes, int] = MappingProxyType({})  # the digests of items that have gone, and where they stood

    def __init__(self, account: str, format: Format) -> None:
        self.account = account  # the one that its conversation began under
        self.format, self.seed = format, digest(account.encode(), format.digest_salt)
        self.preamble: list[Item] = []
        self.items: list[Item] = []
        self.digests: list[bytes] = []
        self.weight = 0  # in memory, in bytes
        self.first_output: int | None = None  # where the model first wrote
        self.first_call: int | None = None
        self.has_compaction = False
        self.tool_secrets: tuple[tuple[int, tuple[str, str]], ...] = ()  # of its items, each with its item's position
        self.expanded_from = ""  # if a compaction item of Foldline's was opened for it: that item's conversation

    def __len__(self) -> int:
        return len(self.items)

    @property
    def head(self) -> bytes:
        return self.digest_at(len(self.items))

    @property
    def lasting(self) -> int:
        """How many items the next request will repeat: some clients end each with an instruction that moves on."""
        end = len(self.items)
        while end and self.items[end - 1].kind is Kind.INSTRUCTION:
            end -= 1
        return end

    @property
    def lasting_head(self) -> bytes:
        return self.digest_at(self.lasting)

    def digest_at(self, position: int) -> bytes:
        return self.digests[position - 1] if position else self.seed

    def position(self, wanted: bytes, hint: int = 0) -> int | None:
        """How many items lead up to a digest, if this history holds it. A right `hint` saves the search."""
        if wanted == self.seed:
            return 0
        if 0 < hint <= len(self.digests) and self.digests[hint - 1] == wanted != self.digest_at(hint - 1):
            return hint
        try:
            return self.digests.index(wanted) + 1
        except ValueError:
            return self.removed.get(wanted)

    def newest_first(self, after: int = 0) -> list[bytes]:
        if not self.removed:
            return self.digests[after:][::-1]
        placed = [*zip(self.removed.values(), self.removed, strict=True), *enumerate(self.digests, 1)]
        return [each for position, each in sorted(placed, reverse=True) if position > after]

    def head_after(self, items: Iterable[Item]) -> bytes:
        """The head that `items` would give it."""
        head = self.head
        for item in items:
            head = _advanced(head, item)
        return head

    def extended(self, items: Sequence[Item]) -> "History":
        if not items:
            return self
        longer, head = self._copy(), self.head
        longer.items, longer.digests = self.items.copy(), self.digests.copy()
        leading = [] if self.items else list(takewhile(lambda item: item.leads, items))
        longer.preamble = self.preamble + leading
        longer.weight += sum([item.size + _ITEM_WEIGHT for item in items])
        for at, item in enumerate(rest := items[len(leading) :], len(self.items)):
            longer._note(item, at)
            longer.digests.append(head := _advanced(head, item))
        longer.items += rest
        return longer

    def truncated(self, length: int) -> "History":
        """Its first `length` items. Those that go must hold no compaction item."""
        if length == len(self.items):
            return self
        shorter = self._copy()
        shorter.items, shorter.digests = self.items[:length], self.digests[:length]
        shorter.weight -= sum([item.size + _ITEM_WEIGHT for item in self.items[length:]])
        shorter.first_output = self.first_output if (self.first_output or 0) < length else None
        shorter.first_call = self.first_call if (self.first_call or 0) < length else None
        shorter.tool_secrets = tuple(found for found in self.tool_secrets if found[0] < length)
        return shorter

    def emptied(self) -> "History":
        """A history of the same account with no items."""
        return History(self.account, self.format)

    def restated(self, account: str, digests: list[bytes], removed: Mapping[bytes, int]) -> "History":
        """The same items under `account`, with these digests for the first of them."""
        other = self._copy()
        other.account, other.seed = account, History(account, self.format).seed
        other.digests, other.removed, other.is_restated = digests.copy(), removed, True
        head = other.digest_at(len(digests))
        other.digests += [head := _advanced(head, item) for item in self.items[len(digests) :]]
        return other

    def with_preamble(self, preamble: list[Item]) -> "History":
        other = self._copy()
        other.preamble = preamble
        return other

    def _copy(self) -> "History":
        other = History.__new__(History)  # several times quicker than copy.copy, and done at every step
        other.__dict__.update(self.__dict__)
        return other

    def _note(self, item: Item, at: int) -> None:
        if self.first_output is None and item.from_model and item.kind is not Kind.REASONING:
            self.first_output = at
        if self.first_call is None and item.call_id:
            self.first_call = at
        self.has_compaction |= item.kind is Kind.COMPACTION
        if secrets := item.tool_secrets:
            self.tool_secrets += tuple((at, named) for named in secrets)


def _advanced(head: bytes, item: Item) -> bytes:
    return head if item.kind is Kind.REASONING else digest(head, item.fingerprint)
