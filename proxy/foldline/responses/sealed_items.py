"""Foldline's own compaction item: a replacement, sealed so that the client can hold it.

The client discards its history for this item, so it depends on nothing but the store's secret: no row, no credential.
Whoever holds it may use it, as with a provider's.
"""

import base64
import hmac
import os
import zlib
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from foldline.codec import jsonio
from foldline.context.history import History, digest
from foldline.context.user_messages import is_checkpoint, without_superseded
from foldline.formats.items import Item, Kind, decode_items, encode_items, leads
from foldline.formats.responses import failures, tools

_PREFIX = "foldline1."
_NONCE = 12
_MESSAGES = (Kind.USER, Kind.INSTRUCTION)


class Unsealed(Item):
    """A checkpoint message out of a seal, with the data behind it for the next checkpoint to extend."""

    __slots__ = ("covered", "memory", "notes")
    covered: list[str]
    memory: bytes
    notes: bytes


class Seals:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def seal(self, items: Sequence[Item], history: History, conversation: str, notes: bytes, memory: bytes) -> Item:
        """An item that stands for `history`, and opens as `items`."""
        covered = {_mark(item) for item in history.items if item.kind in _MESSAGES}
        covered.update(mark for item in history.items if isinstance(item, Unsealed) for mark in item.covered)
        texts = [data.decode() for data in (encode_items(history.preamble), encode_items(items), notes, memory)]
        return tools.compaction_item(
            _PREFIX + self._encrypt(jsonio.dumps([sorted(covered), conversation, *texts]), b"item")
        )

    def absorb(self, history: History, items: list[Item]) -> History:
        """`history` with `items`. A sealed item among them takes the place of all that it stands for."""
        sealed = [at for at, item in enumerate(items) if item.kind is Kind.COMPACTION and is_sealed(item)]
        if not sealed:
            return history.extended(items)
        before = history.extended([item for item in items[: sealed[-1]] if not is_sealed(item)])
        preamble, contents, covered, conversation = self._open(items[sealed[-1]])
        known = covered | {_mark(item) for item in contents}
        # Clients keep some messages beside the item, and inject fresh context among them.
        fresh = [item for item in before.items if (leads(item) or item.kind is Kind.USER) and _mark(item) not in known]
        preamble = before.preamble or without_superseded(preamble, fresh)
        whole = [*preamble, *fresh, *without_superseded(contents, fresh), *items[sealed[-1] + 1 :]]
        expanded = history.emptied().extended(whole)
        expanded.unsealed = conversation
        return expanded

    def lock(self, data: bytes, folded: Sequence[Item]) -> bytes:
        """Material made ahead of a checkpoint, for the store: unreadable without the items that it covers."""
        return jsonio.dumps(self._encrypt(data, _key_of(folded)))

    def unlock(self, locked: bytes, folded: Sequence[Item]) -> bytes:
        return self._decrypt(jsonio.loads(locked), _key_of(folded))

    def _open(self, item: Item) -> tuple[list[Item], list[Item], set[str], str]:
        try:
            payload = self._decrypt(tools.encrypted_content(item).removeprefix(_PREFIX), b"item")
        except ValueError:
            raise failures.bad_compaction_item() from None
        covered, conversation, preamble, encoded, notes, memory = jsonio.loads(payload)
        items = decode_items(encoded.encode())
        if notes and (at := next((at for at, each in enumerate(items) if is_checkpoint(each)), None)) is not None:
            items[at] = message = Unsealed(items[at].raw)
            message.covered, message.notes, message.memory = covered, notes.encode(), memory.encode()
        return decode_items(preamble.encode()), items, set(covered), conversation

    def _cipher(self, purpose: bytes) -> AESGCM:
        return AESGCM(hmac.digest(self._secret, b"seal " + purpose, "sha256"))

    def _encrypt(self, data: bytes, purpose: bytes) -> str:
        nonce = os.urandom(_NONCE)
        return base64.urlsafe_b64encode(
            nonce + self._cipher(purpose).encrypt(nonce, zlib.compress(data), None)
        ).decode()

    def _decrypt(self, text: str, purpose: bytes) -> bytes:
        sealed = base64.b64decode(text, b"-_", validate=True)
        try:
            return zlib.decompress(self._cipher(purpose).decrypt(sealed[:_NONCE], sealed[_NONCE:], None))
        except InvalidTag:
            raise ValueError("not sealed with this key") from None


def _key_of(items: Sequence[Item]) -> bytes:
    return digest(*(item.fingerprint for item in items if item.kind is not Kind.REASONING))


def is_sealed(item: Item) -> bool:
    return tools.encrypted_content(item).startswith(_PREFIX)


def _mark(item: Item) -> str:
    return item.fingerprint[:6].hex()
