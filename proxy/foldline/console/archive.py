"""Raw histories, read back from the store.

A history may be hundreds of thousands of items, so they stay as bytes until someone looks at them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from foldline.codec import jsonio
from foldline.console.wording import moment
from foldline.context.history import History
from foldline.errors import ConfigError, StoreError
from foldline.formats import steps
from foldline.formats.items import Item
from foldline.formats.protocols import Format
from foldline.formats.registry import FORMATS
from foldline.formats.stored import decode_element, decode_stored
from foldline.store import Store, queries
from foldline.store.records import Checkpoint, Conversation

REDACTED = "Any text that the policy redacts was never archived."
_DAMAGED = "this conversation's records are damaged; `foldline verify` says how"
_NOTHING = (
    "Nothing of this conversation was archived. Unless the upstream stores its responses, no items are kept before the"
    " first checkpoint, and none at all if the policy sets `archive = false`. A response that its client deletes leaves"
    " the archive."
)


@dataclass(slots=True)
class ArchivedItems:
    """The items of a run of segments, without the leading instructions."""

    format: Format
    raw: list[bytes] = field(default_factory=list)  # as stored: only `items` makes them fit to show
    ends: dict[str, int] = field(default_factory=dict)  # where each segment stops
    digests: dict[str, bytes] = field(default_factory=dict)  # at the end of each segment
    digest: bytes = b""
    redacted: bool = False

    def items(self, start: int = 0, stop: int | None = None) -> Iterator[Item]:
        return (decode_element(raw, self.format) for raw in islice(self.raw, start, stop))

    def find(self, checkpoint: Checkpoint, digest: bytes) -> int | None:
        """How many items lead up to a digest at or past the checkpoint's fold.

        Store format 1 kept no fingerprints, so there a digest past a redacted item is not found.
        """
        start, walk = self.fold_of(checkpoint), resumed_at(checkpoint.fold, self.format)
        if digest == walk.seed:
            return start
        for position, item in enumerate(self.items(start, self.ends.get(checkpoint.segment)), start + 1):
            walk.seed = walk.head_after([item])
            if walk.seed == digest:
                return position
        return None

    def fold_of(self, checkpoint: Checkpoint) -> int:
        """Its own count is of the client's items, which is too low if the client has since dropped some reasoning."""
        counted, end = checkpoint.folded_items, self.ends.get(checkpoint.segment)
        if end is None:
            return counted
        if (
            resumed_at(checkpoint.fold, self.format).head_after(self.items(counted, end))
            == self.digests[checkpoint.segment]
        ):
            return counted
        found = History(checkpoint.account, self.format).extended(list(self.items(0, end))).position(checkpoint.fold)
        return counted if found is None else found


@dataclass(slots=True)
class Archive:
    """As much of a conversation as the store has. `notes` say where that is not all of it."""

    checkpoint: Checkpoint | None  # the one that its latest request used
    fields: dict[str, bytes]  # the model and, where known, instructions and tools
    preamble: list[Item]
    chain: ArchivedItems
    output: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_behind: bool = False  # the conversation has turns past its end

    def items(self) -> list[Item]:
        return [*self.preamble, *self.chain.items(), *self.output] if self.chain.raw or self.output else []


def format_of(conversation: Conversation) -> Format:
    if conversation.format not in FORMATS:
        raise ConfigError("this conversation is in a wire format that only a newer Foldline reads; upgrade")
    return FORMATS[conversation.format]


def resumed_at(digest: bytes, format: Format) -> History:
    """An empty history whose digests go on from `digest`."""
    history = History("", format)
    history.seed = digest
    return history


def cursor_position(store: Store, chain: ArchivedItems, checkpoint: Checkpoint) -> int:
    if (position := chain.find(checkpoint, checkpoint.cursor)) is not None:
        return position
    # A cursor that is past its fold lies where the last step ended, in the request that installed it.
    own = chain if checkpoint.segment in chain.ends else read_chain(store, checkpoint.segment, chain.format)
    start = own.fold_of(checkpoint)
    return start + steps.settled(list(own.items(start, own.ends.get(checkpoint.segment))))


def items_in(blob: bytes, format: Format) -> list[Item]:
    with _decoding():
        return decode_stored(blob or b"[]", format)


def read_chain(store: Store, segment_id: str, format: Format) -> ArchivedItems:
    segments = store.segments(segment_id)
    if segments is None:
        raise StoreError(_DAMAGED)
    chain = ArchivedItems(format)
    with _decoding():
        for segment in segments:
            text = segment.items.decode()
            chain.raw += [text[start:end].encode() for _, start, end in jsonio.elements(text, text.index("[") + 1)]
            chain.ends[segment.id], chain.digest = len(chain.raw), segment.digest
            chain.digests[segment.id] = segment.digest
            chain.redacted |= segment.redacted
    return chain


def read_archive(store: Store, conversation: Conversation) -> Archive:
    checkpoint, format = store.checkpoint(conversation.checkpoint), format_of(conversation)
    with _decoding():
        fields = jsonio.encoded_members(checkpoint.turn_context) if checkpoint and checkpoint.turn_context else {}
    fields["model"] = jsonio.dumps(conversation.model)
    archive = Archive(checkpoint, fields, items_in(fields.pop("preamble", b""), format), ArchivedItems(format))
    link = queries.latest_link(store.database, conversation.id)
    own = queries.latest_segment(store.database, conversation.id)
    if link and (not own or own.id == link.segment or own.created_at <= link.created_at):
        archive.chain, until = read_chain(store, link.segment, format), link.created_at
        archive.preamble, archive.output = items_in(link.preamble, format), items_in(link.output, format)
    elif own:
        archive.chain, until = read_chain(store, own.id, format), own.created_at
    elif checkpoint and checkpoint.segment:
        archive.chain, until = _inherited(store, checkpoint, conversation), checkpoint.created_at
    else:
        archive.notes.append(_NOTHING)
        archive.is_behind = True
        return archive
    if later := queries.turns_after(store.database, conversation.id, archive.chain.digest, until):
        archive.is_behind = True
        archive.notes.append(
            f"The archive stops at {moment(until)} UTC, without the last {later:,} of {conversation.turns:,} turns."
            " Unless the upstream stores its responses, items are archived only as far as the latest checkpoint."
        )
    if archive.chain.redacted:
        archive.notes.append(REDACTED)
    return archive


def _inherited(store: Store, checkpoint: Checkpoint, conversation: Conversation) -> ArchivedItems:
    chain = read_chain(store, checkpoint.segment, format_of(conversation))
    if checkpoint.conversation != conversation.id:  # a fork is known to share only what leads up to the anchor
        del chain.raw[chain.find(checkpoint, checkpoint.anchor) or cursor_position(store, chain, checkpoint) :]
        chain.digest = checkpoint.anchor
    return chain


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise StoreError(_DAMAGED) from None
