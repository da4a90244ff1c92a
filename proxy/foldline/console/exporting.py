"""A conversation as a request body in its own format. Items are written as the bytes that the client sent."""

import json
import os
import re
import sys
from pathlib import Path

from foldline.console.archive import Archive, cursor_position, format_of, items_in, read_archive, resumed_at
from foldline.context import outline, recall
from foldline.context.hidden_calls import HiddenCalls, spliced
from foldline.context.history import History
from foldline.context.view import LoadedCheckpoint, View
from foldline.errors import ApiError, ConfigError
from foldline.formats import steps
from foldline.formats.body import read_request
from foldline.formats.envelope import Envelope
from foldline.formats.items import Item, Kind
from foldline.formats.protocols import Format
from foldline.formats.responses.compaction_items import is_sealed
from foldline.responses.sealed_items import Seals
from foldline.state.accounts import Identity
from foldline.store import Store, continuity
from foldline.store.records import Checkpoint, Conversation

_C1_CONTROL = re.compile(rb"\xc2([\x80-\x9f])")  # JSON allows these unescaped, and some terminals obey them
_WITHOUT_THINKING = "Thinking is left out, because the API accepts it only after the very request that led to it."
_MENTIONS_RECALL = f"Its checkpoint mentions the tool {recall.NAME}, which only the proxy provides."


def request_body(store: Store, conversation: Conversation, *, compacted: bool) -> tuple[bytes, list[str]]:
    """From the store alone: the body, and notes on what it lacks."""
    archive, format = read_archive(store, conversation), format_of(conversation)
    archive.output = [item for item in archive.output if not is_sealed(item)]  # it stands for all that precedes it
    if compacted and any(item.kind is Kind.CALL for item in archive.output):
        archive.output = []
        archive.notes.append("The last response is left out, because its tool calls have no results yet.")
    if compacted and archive.checkpoint:
        if archive.is_behind:
            archive.notes.append("For the newest steps too, give the client's last request with --request FILE.")
        items = _compacted(store, archive, archive.checkpoint)
    elif not (items := archive.items()):
        raise ConfigError(archive.notes[0] if archive.notes else "This conversation holds no items.")
    elif not archive.checkpoint:
        archive.notes.append("It has no checkpoint, so nothing is folded, and its instructions and tools weren't kept.")
    return _body(format.envelope(archive.fields, {}, 0), items, format, archive.notes)


def compacted_request(store: Store, conversation: Conversation, path: Path) -> tuple[bytes, list[str]]:
    """The client's request in the file at `path`, with the latest checkpoint that matches it."""
    format = format_of(conversation)
    envelope, history = _read_request(store, conversation, path)
    checkpoint = store.checkpoint(conversation.checkpoint)
    if not checkpoint:
        return envelope.body(history.preamble + history.items, {}), ["It has no checkpoint, so nothing is folded."]
    histories = history, _untidied(store, conversation, envelope, history)
    while checkpoint:
        loaded = LoadedCheckpoint.of(checkpoint, history)
        for each in histories:
            if (cursor := loaded.cursor_in(each)) is not None:
                view = View(each, loaded, cursor, _hidden_calls(store, checkpoint, each))
                notes = [_MENTIONS_RECALL] * (recall.NAME.encode() in checkpoint.replacement)
                return _body(envelope, view.items(), format, notes)
        checkpoint = store.checkpoint(checkpoint.previous)
    raise ConfigError(
        f"no checkpoint of {conversation.id} matches {path}: its older messages were changed, or are another's"
    )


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


def _read_request(store: Store, conversation: Conversation, path: Path) -> tuple[Envelope, History]:
    format = format_of(conversation)
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        envelope, spans = read_request(data.decode(json.detect_encoding(data)).encode(), format)
        history = Seals(store.secret).absorb(History(conversation.account, format), [span.item for span in spans])
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, ApiError) as error:
        raise ConfigError(f"{path} is not a request body in JSON, with nothing around it: {error}") from None
    if envelope.is_delta:
        raise ConfigError(f"{path} continues a history that the upstream stores; export it without --request")
    if not spans:
        raise ConfigError(f'{path} has no list of "{format.history_key}", as requests of this conversation do')
    return envelope, history


def _untidied(store: Store, conversation: Conversation, envelope: Envelope, history: History) -> History:
    """With the digests that it had before its client cleared old outputs, as the proxy would give it."""
    key = Identity(conversation.account, "", (), conversation.realm).outline_key(envelope.end_user, history.format)
    marks = continuity.marks(store.database, conversation.id)
    return history.restated(conversation.account, *outline.aligned(history, outline.states(history.items, key), marks))


def _body(envelope: Envelope, items: list[Item], format: Format, notes: list[str]) -> tuple[bytes, list[str]]:
    """Without the proxy, the history and tools aren't those that bound reasoning was made after."""
    portable = [item for item in items if not (format.binds_reasoning and item.kind is Kind.REASONING)]
    return envelope.body(portable, {}), notes + [_WITHOUT_THINKING] * (len(portable) < len(items))


def _compacted(store: Store, archive: Archive, checkpoint: Checkpoint) -> list[Item]:
    chain = archive.chain
    head = [*archive.preamble, *items_in(checkpoint.replacement, chain.format)]
    if recall.NAME.encode() in checkpoint.replacement:
        archive.notes.append(_MENTIONS_RECALL)
    if not chain.raw:
        archive.notes.append("This is its checkpoint alone, without what came after.")
        return head
    items = list(chain.items(cursor_position(store, chain, checkpoint)))
    cursor = resumed_at(checkpoint.cursor, chain.format)
    history = cursor.extended(items + archive.output)
    tail = history.preamble + spliced(history, 0, len(history), _hidden_calls(store, checkpoint, history))
    # Format 1 lost the digests of redacted items, by which recalls are found. Reasoning is refused without its call.
    lacks_recalls = chain.redacted and cursor.head_after(items) != chain.digest
    return head + (steps.detached(tail) if lacks_recalls and steps.can_detach(tail) else tail)


def _hidden_calls(store: Store, checkpoint: Checkpoint, history: History) -> dict[bytes, HiddenCalls]:
    found = store.splices(checkpoint.tenant, history.newest_first())
    return {splice.digest: HiddenCalls.load(splice.exchange, history.format) for splice in found}
