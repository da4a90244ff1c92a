"""Foldline's own compaction item: a replacement, sealed so that the client can hold it.

The client discards its history for this item, so it depends on nothing but the store's secret: no row, no credential.
Whoever holds it may use it, as with a provider's.
"""

from collections.abc import Sequence

from foldline.codec import encryption, jsonio
from foldline.context.history import History
from foldline.context.user_messages import is_checkpoint, without_superseded
from foldline.formats.items import CheckpointState, Item, Kind, encode_items
from foldline.formats.responses import failures
from foldline.formats.responses.compaction_items import SEALED_PREFIX, compaction_item, encrypted_content, is_sealed
from foldline.formats.responses.format import RESPONSES
from foldline.formats.stored import decode_stored


class Seals:
    """Makes sealed items, and opens those that come back."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def seal(self, items: Sequence[Item], history: History, conversation: str, notes: bytes, memory: bytes) -> Item:
        """An item that stands for `history`, and opens as `items`."""
        covered = {_mark(item) for item in history.items if item.kind in (Kind.USER, Kind.INSTRUCTION)}
        covered.update(
            mark for item in history.items if item.checkpoint_state for mark in item.checkpoint_state.covered
        )
        texts = [data.decode() for data in (encode_items(history.preamble), encode_items(items), notes, memory)]
        payload = jsonio.dumps([sorted(covered), conversation, *texts])
        return compaction_item(SEALED_PREFIX + encryption.encrypt(payload, self._secret, b"item"))

    def absorb(self, history: History, items: list[Item]) -> History:
        """`history` with `items`. A sealed item among them takes the place of all that it stands for."""
        sealed = [at for at, item in enumerate(items) if item.kind is Kind.COMPACTION and is_sealed(item)]
        if not sealed:
            return history.extended(items)
        before = history.extended([item for item in items[: sealed[-1]] if not is_sealed(item)])
        preamble, contents, covered, conversation = self._open(items[sealed[-1]])
        known = {*covered, *map(_mark, contents)}
        # Clients keep some messages beside the item, and inject fresh context among them.
        fresh = [item for item in before.items if (item.leads or item.kind is Kind.USER) and _mark(item) not in known]
        preamble = before.preamble or without_superseded(preamble, fresh)
        whole = [*preamble, *fresh, *without_superseded(contents, fresh), *items[sealed[-1] + 1 :]]
        expanded = history.emptied().extended(whole)
        expanded.expanded_from = conversation
        return expanded

    def _open(self, item: Item) -> tuple[list[Item], list[Item], list[str], str]:
        try:
            payload = encryption.decrypt(encrypted_content(item).removeprefix(SEALED_PREFIX), self._secret, b"item")
        except ValueError:
            raise failures.bad_compaction_item() from None
        covered, conversation, preamble, encoded, notes, memory = jsonio.loads(payload)
        items = decode_stored(encoded.encode(), RESPONSES)
        if notes and (message := next(filter(is_checkpoint, items), None)):
            message.checkpoint_state = CheckpointState(notes.encode(), memory.encode(), covered)
        return decode_stored(preamble.encode(), RESPONSES), items, covered, conversation


def _mark(item: Item) -> str:
    return item.fingerprint[:6].hex()
