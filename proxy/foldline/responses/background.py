"""Background responses, whose output Foldline sees only when someone fetches or continues them."""

import asyncio
import time
from dataclasses import replace

from cachetools import TTLCache

from foldline.context.redaction import Redactor
from foldline.engine.resolve import Resolver
from foldline.formats.outcome import Usage
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.outcome import ResponsesOutcome
from foldline.formats.stored import decode_stored
from foldline.policy import Quota
from foldline.responses.access import may_use
from foldline.responses.conversations import UpstreamConversations, append
from foldline.responses.link_notes import LinkNotes
from foldline.responses.listing import response_path
from foldline.state import accounting
from foldline.store import continuity
from foldline.store.async_store import AsyncStore
from foldline.store.records import Link, Turn
from foldline.upstream import pricing
from foldline.upstream.caller import Caller

_MOST_UNSETTLED = 64


class Background:
    """To *settle* one is to do, once, what was due at its end: keep its output, count it, and append it."""

    def __init__(self, store: AsyncStore, resolver: Resolver, conversations: UpstreamConversations) -> None:
        self._store, self._resolver, self._conversations = store, resolver, conversations
        self._unsettled: TTLCache[str, list[str]] = TTLCache(65_536, 86_400)  # by account
        self._settling: set[str] = set()

    def expect(self, account: str, response_id: str) -> None:
        self._unsettled[account] = [*self._unsettled.get(account, [])[-_MOST_UNSETTLED:], response_id]

    async def find(self, caller: Caller, account: str, response_id: str) -> Link | None:
        """A response's link. Another account's counts only if the upstream lets this caller use that response."""
        store = self._store
        if link := await store.read(store.sync.link, account, response_id):
            return link
        realm = self._resolver.identify(caller).realm
        if not (link := await store.read(continuity.link_in_realm, store.sync.database, response_id, realm)):
            return None
        return link if await may_use(caller, link.id, LinkNotes.of(link).model) else None

    async def link(self, caller: Caller, account: str, response_id: str) -> Link | None:
        """A response's link, settled first if it has finished since."""
        link = await self.find(caller, account, response_id)
        if not (link and LinkNotes.of(link).is_pending):
            return link
        return await self.settle(
            caller, link, ResponsesOutcome.of_body(*await caller.fetch(response_path(link.upstream_id)))
        )

    async def settle_finished(self, caller: Caller, account: str) -> None:
        """So that a quota counts output that nobody has fetched."""
        waiting = self._unsettled.pop(account, [])
        links = await asyncio.gather(*(self.link(caller, account, each) for each in waiting), return_exceptions=True)
        for response_id, link in zip(waiting, links, strict=True):
            if not isinstance(link, Link) or LinkNotes.of(link).is_pending:
                self.expect(account, response_id)

    async def settle(self, caller: Caller, link: Link, outcome: ResponsesOutcome) -> Link:
        notes = LinkNotes.of(link)
        if not notes.is_pending or not outcome.id or outcome.pending or link.id in self._settling:
            return link
        self._settling.add(link.id)
        try:
            unfinished, key = self._conversations.unfinished, (link.account, notes.conversation)
            if notes.conversation and outcome.succeeded:
                # The stored copy of its input is redacted, so it is for after a restart only.
                waiting, given = unfinished.get(key, ("", []))
                given = given if waiting == link.id else decode_stored(notes.unappended.encode(), RESPONSES)
                await append(caller, notes.conversation, given + outcome.output)
            unfinished.pop(key, None)
            identity = self._resolver.identify(caller)
            settings = self._resolver.settings_for(caller, link.account, notes.model).settings
            output = Redactor(settings.redact, identity.secrets).stored(outcome.output if notes.is_archived else [])
            link = replace(link, output=output, notes=replace(notes, is_pending=False, unappended="[]").dump())
            prices = self._resolver.prices(caller, notes.model, pricing.variant_of(outcome.response))
            turn = output_usage(link, identity.payer, notes.model, outcome.usage, prices, settings.quota)
            await self._store.commit(link, turn)
        finally:
            self._settling.discard(link.id)
        return link


def output_usage(
    link: Link, payer: str, model: str, usage: Usage, prices: pricing.PriceList | None, quota: Quota
) -> Turn:
    """The input was counted when the response was queued, but its size still decides the output's rate."""
    owner = link.conversation, link.root, link.account
    turn = Turn(link.id, *owner, time.time(), "background", model, payer=payer, quota=quota.as_json)
    cost = pricing.Cost(0, 0, 0, prices.cost(usage).output) if prices else None
    return accounting.billed(turn, Usage(output=usage.output), cost)
