"""The history behind a `previous_response_id`: from memory, else the store, else read back from the upstream."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cached_property

from cachetools import LRUCache

from foldline.context import recall
from foldline.context.history import History
from foldline.errors import ApiError
from foldline.formats import steps
from foldline.formats.items import Item, Kind
from foldline.formats.responses import endpoints, listings, tool_secrets
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.outcome import ResponsesOutcome
from foldline.formats.stored import decode_stored
from foldline.responses.link_notes import LinkNotes
from foldline.responses.listing import is_temporary, list_items, response_path
from foldline.responses.sealed_items import Seals
from foldline.store import Store
from foldline.store.async_store import AsyncStore
from foldline.store.records import Conversation, Link
from foldline.upstream.caller import Caller

_LONGEST_READ_BACK = 1_000  # responses


@dataclass(eq=False)
class Chain:
    """A response that can be continued, with all that came before it."""

    seals: Seals
    before: History
    output: list[Item]
    upstream_id: str  # empty if no response upstream holds this context
    checkpoint: str = ""  # the one that the upstream's chain starts from
    unsent: list[Item] = field(default_factory=list)  # results of recall that the upstream still lacks
    is_stored: bool = True
    is_partial: bool = False  # its start is out of reach, and a reference stands in for it
    may_return: bool = False  # but only for now, so the next request asks again
    conversation: str = ""
    rules: str = ""  # a hash of the organisation's rules that the upstream's chain holds
    is_cached: bool = False  # this process made it, so its items are counted and its conversation is in memory

    @cached_property
    def history(self) -> History:
        return self.seals.absorb(self.before, self.output)

    @property
    def missing(self) -> str:
        """The response that stands in for its start, if that is out of reach."""
        first = self.history.items[0] if self.is_partial and self.history.items else None
        return first.id if first and first.kind is Kind.REFERENCE else ""


class Chains:
    """Finds chains. One whose start can't be found is partial, and passes through uncompacted until it can."""

    def __init__(self, store: AsyncStore, seals: Seals, capacity: int) -> None:
        self._store, self._seals = store, seals
        self.recent: LRUCache[tuple[str, str], Chain] = LRUCache(capacity, _weight)  # by account and response

    def remember(self, account: str, response_id: str, chain: Chain) -> None:
        if _weight(chain) <= self.recent.maxsize:
            self.recent[account, response_id] = chain

    def drop(self, conversations: list[Conversation]) -> None:
        ids = {conversation.id for conversation in conversations}
        for key in [key for key, chain in self.recent.items() if chain.conversation in ids]:
            del self.recent[key]

    async def load(self, caller: Caller, account: str, response_id: str, link: Link | None) -> Chain:
        """For a response that isn't in memory."""
        if link and not LinkNotes.of(link).is_pending and (chain := await self._restore(caller, link)):
            return await self.completed(caller, account, chain)
        chain = await self._read_back(caller, account, (link and link.upstream_id) or response_id)
        items = chain.before.items
        if not link and any(map(recall.is_call, items[max(steps.output_starts(items), default=0) :])):
            # The upstream has vouched for this caller's right to the id, so it may lead on to the answer's last round.
            link = await self._store.read(self._store.sync.link_of_any_account, response_id)
            chain = await self._read_back(caller, account, link.upstream_id) if link else chain
        unsent = decode_stored(link.owed, RESPONSES) if link else []
        return replace(chain, output=chain.output + unsent, unsent=unsent)

    async def completed(self, caller: Caller, account: str, chain: Chain) -> Chain:
        """A partial chain with its start put back, if the store or the upstream now has that."""
        tried = {""}
        while (missing := chain.missing) not in tried:
            tried.add(missing)
            link = await self._store.read(self._store.sync.link, account, missing)
            start = self.recent.get((account, missing)) or (await self._restore(caller, link) if link else None)
            if not start and chain.may_return:
                start = await self._read_back(caller, account, link.upstream_id if link else missing)
            if start:
                whole = self._seals.absorb(start.history, chain.history.items[1:])
                start = replace(start, upstream_id=chain.upstream_id, unsent=chain.unsent, is_stored=chain.is_stored)
                chain = replace(start, before=whole, output=[], is_cached=False)
        return chain

    async def resolve_references(self, account: str, items: list[Item]) -> None:
        """Lets the memory, recall and the count see what a reference stands for, where Foldline saw it made."""
        if wanted := {item.id: item for item in items if item.kind is Kind.REFERENCE and not item.referent}:
            for link in await self._store.read(self._store.sync.links_holding, account, list(wanted)) or ():
                for item in decode_stored(link.output, RESPONSES):
                    if item.id in wanted:
                        wanted[item.id].referent = item

    async def _restore(self, caller: Caller, link: Link) -> Chain | None:
        """None where the store lacks any of its history, or the upstream won't give its tools' credentials back."""
        notes = LinkNotes.of(link)
        before = await self._store.read(_archived, self._store.sync, link) if notes.is_archived else None
        if before is None:
            return None
        output, unsent = decode_stored(link.output, RESPONSES), decode_stored(link.owed, RESPONSES)
        items = before.preamble + before.items
        if link.upstream_id and any(map(tool_secrets.lacks_secrets, items + output)):
            try:
                held = await _items_until(caller, link.upstream_id)
            except ApiError:
                return None
            before = before.emptied().extended(tool_secrets.with_secrets(items, held))
            output = tool_secrets.with_secrets(output, held)
        chain = Chain(self._seals, before, output, link.upstream_id, link.checkpoint, unsent)
        chain.rules = notes.rules
        return replace(chain, is_partial=notes.is_partial, may_return=notes.may_return, conversation=link.conversation)

    async def _read_back(self, caller: Caller, account: str, response_id: str) -> Chain:
        empty = History(account, RESPONSES)
        try:
            items = await _items_until(caller, response_id)
        except ApiError as error:
            stand_in = [listings.reference_to(response_id)]
            return Chain(self._seals, empty, stand_in, response_id, is_partial=True, may_return=is_temporary(error))
        return Chain(self._seals, await asyncio.to_thread(empty.extended, items), [], response_id)


async def _items_until(caller: Caller, response_id: str) -> list[Item]:
    """Upstreams differ in whether a response's input items include its ancestors', so both are handled."""
    runs: list[list[Item]] = []
    seen: set[str] = set()
    for _ in range(_LONGEST_READ_BACK):
        outcome = ResponsesOutcome.of_body(*await caller.fetch(response_path(response_id)))
        if not (outcome.succeeded and outcome.id) or outcome.pending:
            break
        if not any(item.id in seen for item in outcome.output):
            given = await list_items(caller, f"{response_path(response_id)}/{endpoints.INPUT_ITEMS}")
            runs.append([item for item in given + outcome.output if item.id not in seen])
            seen.update(item.id for item in runs[-1] if item.id)
            if response_id := outcome.previous:
                continue
        return [item for run in reversed(runs) for item in run]
    raise ApiError(max(outcome.status, 400), "read_back_failed", "The upstream would not give the chain back.")


def _weight(chain: Chain) -> int:
    return chain.before.weight + sum(item.size for item in chain.output) + 1_000


def _archived(store: Store, link: Link) -> History | None:
    segments = store.segments(link.segment) if link.segment else []
    if segments is None:
        return None
    arrays = [link.preamble, *(segment.items for segment in segments)]
    return History(link.account, RESPONSES).extended(
        [item for array in arrays for item in decode_stored(array, RESPONSES)]
    )
