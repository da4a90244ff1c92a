"""Responses that are fetched later: background ones, and those whose id the client knows in disguise."""

import asyncio
import time
from dataclasses import replace

from foldline.codec.jsonio import Json
from foldline.engine.services import Services
from foldline.formats.responses.outcome import Outcome
from foldline.formats.responses.rounds import Disguise
from foldline.formats.stored import decode_stored
from foldline.responses.chains import LinkNotes, response_path
from foldline.state.ports import Caller
from foldline.store.records import Link, Turn


async def stored_link(services: Services, account: str, response_id: str) -> Link | None:
    return await services.ledger.read(services.ledger.store.link, account, response_id)


async def finished_link(services: Services, caller: Caller, account: str, response_id: str) -> Link | None:
    """The link, with its output if it was a background response that has finished since."""
    link = await stored_link(services, account, response_id)
    if link and LinkNotes.of(link).pending:
        status, body = await services.upstream.fetch(caller, response_path(link.upstream_id))
        return await settle(services, caller, link, Outcome.of_body(status, body))
    return link


async def settle_finished(services: Services, caller: Caller, account: str) -> None:
    """Counts the output of background responses that nobody has fetched."""
    if waiting := services.unsettled.pop(account, None):
        links = await asyncio.gather(
            *(finished_link(services, caller, account, each) for each in waiting), return_exceptions=True
        )
        still = [
            each
            for each, link in zip(waiting, links, strict=True)
            if not isinstance(link, Link) or LinkNotes.of(link).pending
        ]
        services.unsettled[account] = still + services.unsettled.get(account, [])


async def settle(services: Services, caller: Caller, link: Link, outcome: Outcome) -> Link:
    """Does for a finished background response what was due at its end."""
    notes = LinkNotes.of(link)
    if not notes.pending or not outcome.id or outcome.pending or link.id in services.settling:
        return link
    services.settling.add(link.id)
    try:
        if notes.conversation and outcome.succeeded:
            # The stored copy of its input is redacted, so it is for after a restart only.
            waiting, given = services.held.unfinished.get((link.account, notes.conversation), ("", []))
            given = given if waiting == link.id else decode_stored(notes.deferred.encode())
            await services.held.append(caller, notes.conversation, given + outcome.output)
        services.held.unfinished.pop((link.account, notes.conversation), None)
        settings = services.settings_for(caller, link.account, notes.model).settings
        output = services.redactor(caller, settings).stored(outcome.output if notes.archived else [])
        link = replace(link, output=output, notes=replace(notes, pending=False, deferred="[]").dump())
        # The input was counted when the response was queued.
        usage = Turn(
            id=link.id,
            conversation=link.conversation,
            root=link.root,
            account=link.account,
            payer=services.identify(caller).payer,
            at=time.time(),
            purpose="background",
            model=notes.model,
            output_tokens=outcome.usage.output,
        )
        await services.ledger.commit(link, usage)
    finally:
        services.settling.discard(link.id)
    return link


def round_ids(link: Link) -> list[str]:
    """The upstream's responses that the client saw as this one, in order."""
    saved = LinkNotes.of(link).disguise
    return [*(Disguise.load(saved).earlier_ids if saved else []), link.upstream_id or link.id]


async def delete(services: Services, caller: Caller, link: Link) -> None:
    """The client has deleted a response, so its other rounds go too."""

    for other in set(round_ids(link)) - {link.id}:
        url = services.upstream.url(response_path(other), caller.query)
        await (await services.upstream.call("DELETE", url, caller.headers, None, streams=False)).close()


def as_shown(link: Link, outcome: Outcome) -> Json:
    """A fetched response as the client first saw it."""
    if not (outcome.response and (saved := LinkNotes.of(link).disguise)):
        return outcome.response
    return Disguise.load(saved).response(outcome.response, outcome.output_values)
