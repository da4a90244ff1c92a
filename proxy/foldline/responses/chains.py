"""The history behind a `previous_response_id`: from memory, else the store, else read back from the upstream."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import quote

from cachetools import LRUCache

from foldline.codec import versions
from foldline.codec.jsonio import Json
from foldline.context.history import History
from foldline.errors import ApiError
from foldline.formats import steps
from foldline.formats.items import Item, Kind, decode_items
from foldline.formats.responses import endpoints, failures, listings, tools
from foldline.formats.responses.outcome import Outcome
from foldline.formats.stored import decode_stored
from foldline.responses.sealed_items import Seals
from foldline.state.ports import Caller
from foldline.store import Store
from foldline.store.async_store import Ledger
from foldline.store.records import Link
from foldline.upstream.client import Upstream

_LONGEST_READ_BACK = 1_000  # responses
_LINK_NOTES = {"model": str, "archived": bool, "pending": bool, "conversation": str, "deferred": str}


@dataclass(eq=False)
class Chain:
    """A response that can be continued."""

    seals: Seals
    before: History
    output: list[Item]
    upstream_id: str  # empty if no response upstream holds this context
    window: str = ""  # the checkpoint that the upstream's chain starts from
    owed: list[Item] = field(default_factory=list)
    stored: bool = True
    partial: bool = False  # its start is out of reach
    may_return: bool = False  # but only for now, so the next request asks again
    conversation: str = ""
    made_in: str = ""  # its conversation, where it comes from memory
    fresh: bool = True  # just loaded, so none of it is counted yet

    @property
    def missing(self) -> str:
        """The response that stands in for its start, if that is out of reach."""
        first = self.history.items[0] if self.partial and self.history.items else None
        return first.id if first and first.kind is Kind.REFERENCE else ""

    @property
    def ends_in_recall(self) -> bool:
        items = self.before.items
        return any(map(tools.is_recall, items[max(steps.output_starts(items), default=0) :]))

    @cached_property
    def history(self) -> History:
        return self.seals.absorb(self.before, self.output)


@dataclass(frozen=True, slots=True)
class LinkNotes:
    model: str = ""
    archived: bool = True
    pending: bool = False  # a background response whose output hasn't been seen
    disguise: Json | None = None
    conversation: str = ""  # held upstream; it gets `deferred` and the output when the response is done
    deferred: str = "[]"

    partial: bool = False
    may_return: bool = False

    @staticmethod
    def of(link: Link) -> "LinkNotes":
        """With another version's notes, the response is read back from the upstream."""
        try:
            saved = versions.load(link.notes, _LINK_NOTES)
        except ValueError:
            return LinkNotes(archived=False)
        return LinkNotes(
            saved["model"],
            saved["archived"],
            saved["pending"],
            saved.get("disguise"),
            saved["conversation"],
            saved["deferred"],
            saved.get("partial", False),
            saved.get("may_return", False),
        )

    def dump(self) -> bytes:
        state = {
            "archived": self.archived,
            "pending": self.pending,
            "partial": self.partial,
            "may_return": self.may_return,
        }
        later = {"conversation": self.conversation, "deferred": self.deferred}
        return versions.dump({"model": self.model, "disguise": self.disguise} | state | later)


def response_path(response_id: str) -> str:
    return f"{endpoints.RESPONSES}/{path_segment(response_id)}"


def path_segment(name: str) -> str:
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def is_passing(error: ApiError) -> bool:
    return error.status in (408, 429, 500, 502, 503, 504)


async def list_items(upstream: Upstream, caller: Caller, path: str, after: str = "") -> list[Item]:
    """Raises ApiError with the upstream's status if any page is refused."""
    items: list[Item] = []
    while True:
        status, page = await upstream.fetch(caller, path, listings.page_query(after))
        if listings.is_locked(failures.error_in(page)):
            raise ApiError(503, "listing_failed", "The conversation is locked.")
        if status != 200 or not listings.is_page(page):
            raise ApiError(max(status, 400), "listing_failed", "The upstream would not list the items.")
        found, more = listings.read_page(page)
        if found and found[-1].id == after and after:
            raise ApiError(400, "listing_failed", "The upstream doesn't page its items.")
        items += found
        if not more:
            return items
        after = found[-1].id


class Chains:
    def __init__(self, upstream: Upstream, ledger: Ledger, seals: Seals, capacity: int) -> None:
        self._upstream, self._ledger, self._seals = upstream, ledger, seals
        self._recent: LRUCache[tuple[str, str], Chain] = LRUCache(capacity, _weight)

    def remembered(self, account: str, response_id: str) -> Chain | None:
        return self._recent.get((account, response_id))

    def remember(self, account: str, response_id: str, chain: Chain) -> None:
        if _weight(chain) <= self._recent.maxsize:
            self._recent[account, response_id] = chain

    def drop(self, account: str, response_id: str) -> None:
        self._recent.pop((account, response_id), None)

    def drop_conversations(self, conversations: set[str]) -> None:
        for key in [key for key, chain in self._recent.items() if chain.made_in in conversations]:
            del self._recent[key]

    def clear(self) -> None:
        self._recent.clear()

    async def restore(self, link: Link) -> Chain | None:
        """None where the store lacks any of its history."""
        notes = LinkNotes.of(link)
        before = await self._ledger.read(_archived, self._ledger.store, link) if notes.archived else None
        if before is None:
            return None
        output, owed = decode_stored(link.output), decode_items(link.owed)
        chain = Chain(
            self._seals, before, output, link.upstream_id, link.checkpoint, owed, conversation=link.conversation
        )
        return replace(chain, partial=notes.partial, may_return=notes.may_return)

    async def completed(self, caller: Caller, account: str, chain: Chain) -> Chain:
        """A partial chain with its start put back, if the store or the upstream now has that."""
        tried = {""}
        while (missing := chain.missing) not in tried:
            tried.add(missing)
            link = await self._ledger.read(self._ledger.store.link, account, missing)
            start = self.remembered(account, missing) or (await self.restore(link) if link else None)
            if not start and chain.may_return:
                start = await self.read_back(caller, account, link.upstream_id if link else missing)
            if start:
                whole = self._seals.absorb(start.history, chain.history.items[1:])
                chain = replace(chain, before=whole, output=[], partial=start.partial, may_return=start.may_return)
                chain.window, chain.conversation, chain.fresh = start.window, start.conversation, True
        return chain

    async def read_back(self, caller: Caller, account: str, response_id: str) -> Chain:
        """Where the upstream won't tell, a partial chain, which passes through."""
        try:
            items = await self._items_until(caller, response_id)
        except ApiError as error:
            stand_in = listings.reference_to(response_id)
            return Chain(
                self._seals, History(account), [stand_in], response_id, partial=True, may_return=is_passing(error)
            )
        return Chain(self._seals, await asyncio.to_thread(History(account).extended, items), [], response_id)

    async def _items_until(self, caller: Caller, response_id: str) -> list[Item]:
        """Upstreams differ in whether a response's input items include its ancestors', so both are handled."""
        runs: list[list[Item]] = []
        seen: set[str] = set()
        for _ in range(_LONGEST_READ_BACK):
            status, body = await self._upstream.fetch(caller, response_path(response_id))
            outcome = Outcome.of_body(status, body)
            if not (outcome.succeeded and outcome.id) or outcome.pending:
                break
            if not any(item.id in seen for item in outcome.output):
                given = await list_items(
                    self._upstream, caller, f"{response_path(response_id)}/{endpoints.INPUT_ITEMS}"
                )
                runs.append([item for item in given + outcome.output if item.id not in seen])
                seen.update(item.id for item in runs[-1] if item.id)
                if response_id := outcome.previous:
                    continue
            return [item for run in reversed(runs) for item in run]
        raise ApiError(max(status, 400), "read_back_failed", "The upstream would not give the chain back.")

    async def resolve_references(self, account: str, items: list[Item]) -> None:
        """Lets the memory, recall and the count see what a reference stands for, where Foldline saw it made."""
        if wanted := {item.id: item for item in items if item.kind is Kind.REFERENCE and not item.referent}:
            for link in await self._ledger.read(self._ledger.store.links_holding, account, list(wanted)) or ():
                for item in decode_stored(link.output):
                    if item.id in wanted:
                        wanted[item.id].referent = item


def _weight(chain: Chain) -> int:
    return chain.before.weight + sum(len(item.raw) for item in chain.output) + 1_000


def _archived(store: Store, link: Link) -> History | None:
    segments = store.segments(link.segment) if link.segment else []
    if segments is None:
        return None
    items = [item for segment in segments for item in decode_stored(segment.items)]
    return History(link.account).extended(decode_stored(link.preamble) + items)
