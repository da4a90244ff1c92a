"""Turn a job's product into a checkpoint, and make it the request's view."""

import asyncio
import time
from dataclasses import replace

from foldline.compaction.archive import archive
from foldline.compaction.hooks import verdicts
from foldline.compaction.jobs import Product
from foldline.context import decision, replacement, sizes
from foldline.context.folded_state import Folded
from foldline.context.history import digest
from foldline.context.replacement import Replacement
from foldline.context.stand_in import Terms
from foldline.context.view import View, Window
from foldline.formats.items import Item, total_tokens
from foldline.state import accounting
from foldline.state.accounting import Cause
from foldline.state.request import Situation
from foldline.store.records import Checkpoint, Record


async def install(s: Situation, product: Product, cause: Cause, *, archived: bool) -> bool:
    """False if the result is no smaller, and nobody asked for it."""
    started, before, old_estimate = time.monotonic(), s.tokens, s.estimate
    implementation = product.material.implementation
    # A client that takes the result away with it leaves nothing to recall from.
    recall = s.can_recall and cause.trigger != "client"
    terms = Terms(s.view, s.space, s.settings, s.redact, recall=recall, index=implementation != "reset")
    built = await asyncio.to_thread(_build, terms, product)
    sent = built.items + s.view.between(built.cursor)
    size = terms.space.fixed + total_tokens(sent)
    old_fill = sizes.fill(s.view.replacement + s.view.between(s.view.cursor), terms.space.size)
    helps = size < old_estimate or sizes.fill(sent, terms.space.size) < old_fill or s.rejected
    if cause.trigger == "auto" and not (helps and sent):
        return False
    checkpoint = await asyncio.to_thread(_checkpoint, s, built, cause, implementation)
    if keep := await verdicts.after(s, cause, implementation, round(size * s.ratio), checkpoint.id):
        product = replace(product, folded=replace(product.folded, notes=product.folded.notes.pinning(keep)))
        built = await asyncio.to_thread(_build, terms, product)
        checkpoint = replace(_checkpoint(s, built, cause, implementation), id=checkpoint.id)

    live = set(s.history.digests[built.folded.position :])
    s.trail.exchanges = {key: exchange for key, exchange in s.trail.exchanges.items() if key in live}
    s.view = View(s.history, Window(checkpoint, built.items, built.folded.notes), built.cursor, s.trail.exchanges)
    s.measure()
    checkpoint.tokens_before, checkpoint.tokens_after = before, s.tokens
    status, named = ("shadow", s.settings.producer) if s.settings.shadow else ("installed", implementation)
    seconds = product.seconds + time.monotonic() - started
    event = accounting.event(
        s,
        status,
        cause,
        named,
        tokens_before=before,
        tokens_after=s.tokens,
        seconds=seconds,
        detail=product.material.detail,
    )
    # An order to compact is used up, so its result is kept even if this request then fails.
    at_once = built.fits and cause.trigger != "auto" and not (built.squeezed or s.overflowed)
    await _save(s, checkpoint, event, archived=archived, at_once=at_once)
    return True


def _build(terms: Terms, product: Product) -> Replacement:
    view = terms.view
    if (position := view.history.position(product.fold, product.folded.position)) is None:  # a sibling's
        folded = Folded.of(view).advanced(view.history, view.cursor, terms.settings, terms.redact).completed()
    else:
        folded = replace(product.folded, position=position)
    return replacement.build(terms, folded)


def _checkpoint(s: Situation, built: Replacement, cause: Cause, implementation: str) -> Checkpoint:
    history, view, owner = s.history, s.view, s.trail.conversation
    # What was squeezed for this request, or asked for by it, is not for a branch from before it.
    needed = len(history) if built.squeezed or cause.trigger != "auto" or s.rejected else built.cursor
    inherited = history.position(view.window.checkpoint.anchor) if view.window else 0
    anchor = history.digest_at(max(needed, inherited or 0))
    encoded, notes = s.redact.stored(built.items), built.folded.notes
    earlier = view.window.checkpoint.replaced_tokens if view.window else 0
    return Checkpoint(
        id=digest(s.tenant.encode(), view.window_id.encode(), anchor, encoded)[:8].hex(),
        previous=view.window_id,
        tenant=s.tenant,
        account=s.account,
        conversation=owner.id,
        root=owner.root,
        created_at=time.time(),
        anchor=anchor,
        cursor=history.digest_at(built.cursor),
        fold=history.digest_at(built.folded.position),
        folded_items=built.folded.position,
        replaced_tokens=earlier + total_tokens(history.items[view.cursor : built.cursor]),
        replacement=encoded,
        summary=notes.dump(),
        memory=built.folded.memory.dump(),
        turn_context=_turn_context(s),
        comp_hash=notes.comp_hash,
        segment="",
        usage_tokens=0,
        policy=s.resolved.label,
        trigger=cause.trigger,
        reason=cause.reason,
        implementation=implementation,
        phase=decision.phase(view),
        tokens_before=0,
        tokens_after=0,
    )


def _turn_context(s: Situation) -> bytes:
    return s.redact.for_store(Item(s.envelope.turn_context(s.history.preamble))).raw


async def _save(s: Situation, checkpoint: Checkpoint, event: Record, *, archived: bool, at_once: bool) -> None:
    ledger = s.services.ledger
    checkpoint.usage_tokens = await ledger.read(ledger.store.lineage_tokens, checkpoint.root) or 0
    if archived and s.settings.archive:
        checkpoint.segment, segments = await archive(s)
        s.unsaved += segments
    s.unsaved += [checkpoint, event]
    if at_once and s.account in s.services.accepted and s.records_are_intact:
        records, s.unsaved = s.unsaved, []
        await ledger.commit(accounting.conversation(s), *records)
