"""A conversation as a request body. Archived items are written as the bytes that the client sent."""

import os
import re
import sys
from pathlib import Path

from foldline.console.archive import Archive, cursor_position, items_in, read_archive, resumed_at, stored_item
from foldline.context import recall
from foldline.context.hidden_calls import HiddenCalls, spliced
from foldline.errors import ConfigError
from foldline.formats import steps
from foldline.formats.items import Item, Kind
from foldline.formats.responses.compaction_items import is_sealed
from foldline.formats.responses.format import RESPONSES
from foldline.store import Store
from foldline.store.records import Checkpoint, Conversation

_C1_CONTROL = re.compile(rb"\xc2([\x80-\x9f])")  # JSON allows these unescaped, and some terminals obey them


def request_body(store: Store, conversation: Conversation, *, compacted: bool) -> tuple[bytes, list[str]]:
    """The body, and notes on what it lacks."""
    archive = read_archive(store, conversation)
    archive.output = [item for item in archive.output if not is_sealed(item)]  # it stands for all that precedes it
    if compacted and any(item.kind is Kind.CALL for item in archive.output):
        archive.output = []
        archive.notes.append("The last response is left out, because its tool calls have no results yet.")
    if compacted and archive.checkpoint:
        items = _compacted(store, archive, archive.checkpoint)
    elif not (items := list(map(stored_item, archive.stored()))):
        raise ConfigError(archive.notes[0] if archive.notes else "This conversation holds no items.")
    elif not archive.checkpoint:
        archive.notes.append("It has no checkpoint, so nothing is folded, and its instructions and tools weren't kept.")
    return RESPONSES.envelope(archive.fields, {}, 0).body(items, {}), archive.notes


def write(body: bytes, path: Path | None) -> None:
    if path is None:
        shown = _C1_CONTROL.sub(lambda found: rb"\u%04x" % found[1][0], body) if sys.stdout.isatty() else body
        sys.stdout.buffer.write(shown + b"\n")
        return
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(body + b"\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _compacted(store: Store, archive: Archive, checkpoint: Checkpoint) -> list[Item]:
    head = [*archive.preamble, *items_in(checkpoint.replacement)]
    if recall.NAME.encode() in checkpoint.replacement:
        archive.notes.append(f"Its checkpoint mentions the tool {recall.NAME}, which only the proxy provides.")
    if not archive.chain.raw:
        archive.notes.append("This is its checkpoint alone, without what came after.")
        return head
    start = cursor_position(store, archive.chain, checkpoint)
    tail = _with_recalls(store, checkpoint, [*archive.chain.items(start), *archive.output])
    # Format 1 lost the digests of redacted items, by which recalls are found. Reasoning is refused without its call.
    has_digests = resumed_at(checkpoint.cursor).head_after(archive.chain.items(start)) == archive.chain.digest
    lacks_recalls = archive.chain.redacted and not has_digests
    return head + (steps.detached(tail) if lacks_recalls and steps.can_detach(tail) else tail)


def _with_recalls(store: Store, checkpoint: Checkpoint, items: list[Item]) -> list[Item]:
    """The items past the cursor, as the model had them."""
    history = resumed_at(checkpoint.cursor).extended(items)
    found = store.splices(checkpoint.tenant, history.digests)
    exchanges = {splice.digest: HiddenCalls.load(splice.exchange, RESPONSES) for splice in found}
    return history.preamble + spliced(history, 0, len(history), exchanges)
