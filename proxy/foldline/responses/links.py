"""Keep a response so that a later request can name it as its previous one: a chain in memory, a link in the store."""

import time
from dataclasses import replace

from foldline.codec import jsonio
from foldline.compaction import archive
from foldline.context.history import History
from foldline.context.redaction import Redactor
from foldline.formats import edits
from foldline.formats.items import Item
from foldline.formats.responses.outcome import Outcome
from foldline.formats.responses.rounds import Disguise
from foldline.responses.chains import Chain, LinkNotes
from foldline.responses.sealed_items import is_sealed
from foldline.state.request import Situation
from foldline.store.records import Link, OutputItem, Record

_MOST_UNSETTLED = 64


async def keep(
    s: Situation, outcome: Outcome, disguise: Disguise, output: list[Item], owed: list[Item], *, outside: bool
) -> list[Record]:
    """Returns the records to commit before the client sees the response end."""
    stored, is_socket = s.envelope.stored and not s.is_answered_locally, s.incoming.line.is_socket
    if not (stored or is_socket):
        return []
    shown_id, is_own = disguise.id or outcome.id, any(map(is_sealed, output)) or not outcome.status
    chain = Chain(
        s.services.seals,
        before=_without_uploads(s.history, len(s.body.added)) if is_socket else s.history,
        output=output,
        upstream_id="" if is_own else outcome.id,
        window=s.sent_window,
        owed=owed,
        stored=stored,
        partial=s.blind,
        may_return=bool(s.chain and s.chain.may_return),
        made_in=s.trail.conversation.id,
        fresh=False,
    )
    _remember(s, shown_id, chain, outcome.pending)
    if not stored:
        return []
    notes = LinkNotes(s.redact(s.envelope.model), s.settings.archive, outcome.pending, _saved(disguise, s.redact))
    notes = replace(notes, partial=chain.partial, may_return=chain.may_return)
    if outside and outcome.pending:
        s.services.held.unfinished[s.account, s.envelope.conversation] = shown_id, s.body.added
        deferred = s.redact.stored(s.body.added).decode()
        notes = replace(notes, conversation=s.envelope.conversation, deferred=deferred)
    return await _records(s, shown_id, chain, notes)


def _without_uploads(history: History, added: int) -> History:
    start = max(len(history) - added, 0)
    kept = list(map(edits.without_uploads, history.items[start:]))
    if kept == history.items[start:]:
        return history
    return history.emptied().extended(history.preamble + history.items[:start] + kept)


def _remember(s: Situation, shown_id: str, chain: Chain, pending: bool) -> None:
    chains, unsettled = s.services.chains, s.services.unsettled
    if lane := s.incoming.lane:
        lane.latest, lane.chain = shown_id, chain
    if chain.stored and s.settings.archive:  # the store can bring it back
        chains.drop(s.account, s.trail.link)
    if pending:
        unsettled[s.account] = [*unsettled.get(s.account, [])[-_MOST_UNSETTLED:], shown_id]
    elif chain.stored:
        s.trail.link = shown_id
        chains.remember(s.account, shown_id, chain)


def _saved(disguise: Disguise, redact: Redactor) -> jsonio.Json | None:
    if not (disguise.hidden_tool or disguise.echoes or disguise.earlier):
        return None
    return disguise.dump([redact.for_store(Item.of(value)).value for value in disguise.earlier])


async def _records(s: Situation, shown_id: str, chain: Chain, notes: LinkNotes) -> list[Record]:
    owner = s.trail.conversation
    segment, segments = await archive.archive(s) if notes.archived else ("", [])
    preamble, output = (s.history.preamble, chain.output) if notes.archived else ([], [])
    link = Link(
        id=shown_id,
        account=s.account,
        conversation=owner.id,
        root=owner.root,
        created_at=time.time(),
        upstream_id=chain.upstream_id,
        checkpoint=chain.window,
        segment=segment,
        preamble=s.redact.stored(preamble),
        output=s.redact.stored(output),
        owed=s.redact.stored(chain.owed),
        notes=notes.dump(),
    )
    held = [OutputItem(item.id, s.account, owner.id, owner.root, shown_id) for item in output if item.id]
    return [*segments, link, *held]
