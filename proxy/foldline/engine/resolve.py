"""The first stage: find a request's raw history, its conversation, and the longest checkpoint that matches."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from foldline.context import body_cache
from foldline.context.body_cache import Body
from foldline.context.counting import Reading
from foldline.context.hidden_calls import Exchange
from foldline.context.history import History
from foldline.context.view import View, Window
from foldline.engine.services import Services
from foldline.errors import ApiError
from foldline.formats.items import total_tokens
from foldline.formats.responses import failures, request
from foldline.formats.responses.listings import reference_to
from foldline.formats.stored import decode_stored
from foldline.responses import background
from foldline.responses.chains import Chain, LinkNotes
from foldline.state import accounts, conversations, limits
from foldline.state.ports import Incoming
from foldline.state.request import Situation
from foldline.store import Store
from foldline.store.records import Checkpoint

_HEAVY_BYTES = 40_000  # more than this is parsed and counted in a thread


class UnreadableError(Exception):
    """The body is not a JSON object, which is for the upstream to judge."""


async def resolve(services: Services, incoming: Incoming) -> Situation:
    policy, (account, payer, _) = services.policies.current, services.identify(incoming.caller)
    losses = services.ledger.losses
    body, extends = await _read(services, incoming.data, account)
    envelope = body.envelope
    resolved = services.settings_for(incoming.caller, account, envelope.model)
    chain, history, blind = await _history(services, incoming, body, account)
    await services.chains.resolve_references(account, body.added)

    tenant = accounts.tenant_of(services.ledger.store.secret, account, envelope.end_user)
    trail = await services.trails.find(history, account, tenant, (chain and chain.conversation) or history.unsealed)
    if envelope.is_delta and trail.is_new and not trail.warm:
        # The store drops whatever belongs to an erased conversation, so going on under its id writes nothing back.
        ids = [name for name in (envelope.previous, envelope.conversation, chain and chain.made_in) if name]
        if erased := await services.ledger.read(services.ledger.store.erased_conversation, account, ids):
            trail.conversation = erased
    scope = f"{tenant}-shadow" if resolved.settings.shadow else tenant
    comp_hash = limits.comp_hash(policy, envelope.model)
    s = Situation(
        services, incoming, conversations.new_id(), policy, resolved, account, payer, scope, body, extends, chain, blind,
        trail, View(history), comp_hash, losses,
    )  # fmt: skip
    if not (trail.warm and _adopt(s, trail.window)):
        await look_up_checkpoint(s)
    elif sum(len(item.raw) for item in body.added) > _HEAVY_BYTES or (chain and chain.fresh):
        await asyncio.to_thread(s.measure)
    else:
        s.measure(roughly=True)
    _restore_reading(s)
    s.stated = await services.limits.stated(policy, incoming.caller, account, envelope.model, s.estimate)
    if trail.conversation.model not in ("", envelope.model):
        await _note_downshift(s, trail.conversation.model)
    return s


async def _note_downshift(s: Situation, earlier: str) -> None:
    stated = await s.services.limits.stated(s.policy, s.incoming.caller, s.account, earlier, s.estimate)
    earlier_limit = s.services.limits.for_input(stated, s.tenant, earlier, s.envelope.output_cap)
    if earlier_limit is None or earlier_limit > (s.limit or 0):
        s.larger_model = earlier


async def _read(services: Services, data: bytes, account: str) -> tuple[Body, Body | None]:
    match = services.bodies.match(data, account)
    try:
        if len(data) - (match.end if match else 0) > _HEAVY_BYTES * 4:
            body = await asyncio.to_thread(body_cache.read, data, account, services.seals.absorb, match)
        else:
            body = body_cache.read(data, account, services.seals.absorb, match)
    except ValueError:
        raise UnreadableError from None
    except MemoryError:
        raise ApiError(413, "request_too_large", "Reading this body would pass Foldline's memory limit.") from None
    except RecursionError:
        raise request.too_deep() from None
    return body, match.known if match else None


async def _history(
    services: Services, incoming: Incoming, body: Body, account: str
) -> tuple[Chain | None, History, bool]:
    """The chain that the request continues, its whole history, and whether part of that is out of reach."""
    envelope = body.envelope
    if not envelope.is_delta:
        return None, body.history, False
    added = [*incoming.queued, *(body.added[:-1] if body.asks_compaction else body.added)]
    if envelope.previous and not envelope.conversation:
        chain = await _chain(services, incoming, account, envelope.previous)
        return chain, services.seals.absorb(chain.history, added), chain.partial
    if unfinished := services.held.unfinished.get((account, envelope.conversation)):
        await background.finished_link(services, incoming.caller, account, unfinished[0])
    held = None if envelope.previous else await services.held.history(incoming.caller, account, envelope.conversation)
    before = History(account).extended([reference_to(envelope.conversation)]) if held is None else held
    return None, services.seals.absorb(before, added), held is None


async def _chain(services: Services, incoming: Incoming, account: str, previous: str) -> Chain:
    chains, lane = services.chains, incoming.lane
    cached = (each.chain for each in (lane.neighbours if lane else ()) if each.latest == previous)
    if chain := next(cached, None) or chains.remembered(account, previous):
        return await chains.completed(incoming.caller, account, chain)
    link = await background.finished_link(services, incoming.caller, account, previous)
    if link and not LinkNotes.of(link).pending and (chain := await chains.restore(link)):
        return await chains.completed(incoming.caller, account, chain)
    chain = await chains.read_back(incoming.caller, account, (link and link.upstream_id) or previous)
    if not link and chain.ends_in_recall:
        # The upstream has vouched for this caller's right to the id, so it may lead on to the response's last round.
        link = await services.ledger.read(services.ledger.store.link_of_any_account, previous)
        chain = await chains.read_back(incoming.caller, account, link.upstream_id) if link else chain
    if chain.partial and not incoming.line.passes_ids:
        raise failures.previous_not_found(previous)
    if link and (owed := decode_stored(link.owed)):
        return replace(chain, output=chain.output + owed, owed=owed)
    return chain


def _is_readable(checkpoint: Checkpoint, comp_hash: str) -> bool:
    return checkpoint.comp_hash in ("", comp_hash)


def _adopt(s: Situation, window: Window | None) -> bool:
    """Uses `window`, if it suits this request."""
    cursor: int | None = 0
    if window:
        readable = _is_readable(window.checkpoint, s.comp_hash)
        s.incompatible |= not readable
        cursor = window.cursor_in(s.history) if readable and window.checkpoint.tenant == s.tenant else None
    if cursor is not None:
        s.view = View(s.history, window, cursor, s.trail.exchanges)
    return cursor is not None


async def look_up_checkpoint(s: Situation) -> None:
    """Asks the store, which another process may have written to. Memory's checkpoint stands if it is newer."""
    ledger, trail = s.services.ledger, s.trail
    windows, exchanges = await ledger.read(_stored_windows, ledger.store, s.history, s.tenant, s.comp_hash) or ([], {})
    trail.exchanges = exchanges | trail.exchanges
    if trail.window:
        windows.append(trail.window)
    windows.sort(key=lambda window: (s.history.position(window.checkpoint.anchor) or 0, window.checkpoint.created_at))
    for window in [*reversed(windows), None]:
        if _adopt(s, window):
            break
    if s.view.window and trail.is_new and not trail.conversation.parent:
        made_in = s.view.window.checkpoint
        if made_in.conversation != trail.conversation.id:
            trail.conversation = replace(trail.conversation, root=made_in.root, parent=made_in.conversation)
    trail.warm = False
    await asyncio.to_thread(s.measure)


def _stored_windows(
    store: Store, history: History, tenant: str, comp_hash: str
) -> tuple[list[Window], dict[bytes, Exchange]]:
    """The latest checkpoint, and if this model can't read it, the latest that it can."""
    digests = history.newest_first()
    found = [store.find_checkpoint(tenant, digests, None)]
    if found[0] and not _is_readable(found[0], comp_hash):
        found.append(store.find_checkpoint(tenant, digests, comp_hash))
    checkpoints = [checkpoint for checkpoint in found if checkpoint]
    if not checkpoints:
        return [], {}
    splices = store.splices(tenant, history.newest_first(history.position(checkpoints[-1].fold) or 0))
    windows = []
    for checkpoint in checkpoints:
        with suppress(ValueError):  # another version's is made again from the raw history
            windows.append(Window.of(checkpoint, history))
    return windows, {splice.digest: Exchange.load(splice.exchange) for splice in splices}


def _restore_reading(s: Situation) -> None:
    """After a restart, or a step served elsewhere, the stored turn says what the upstream last counted."""
    turn = s.trail.stored_turn
    if turn and not turn.shadow and turn.checkpoint == s.view.window_id and (at := s.history.position(turn.digest)):
        then = s.estimate - total_tokens(s.view.between(max(at, s.view.cursor)))
        reading = Reading(turn.checkpoint, turn.model, then, turn.sent_tokens)
        if reading.credible:
            s.trail.reading = reading
            s.services.limits.accepted(s.tenant, turn.model, reading.reported, reading)
