"""Keep a conversation one across a new credential and the client's housekeeping.

A history that matches nothing is looked up by its outline, and given the digests and the account that it had. Within
an account the outline is enough. From another account it must also hold ids that the upstream issued there.
"""

import asyncio
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

from foldline.context import outline
from foldline.context.history import History, digest
from foldline.context.outline import Alignment, Traced, TracePoint
from foldline.formats import steps
from foldline.formats.items import Item, Kind
from foldline.state.conversations import ConversationState, new_id
from foldline.state.request import Request
from foldline.store import Store, continuity
from foldline.store.async_store import AsyncStore
from foldline.store.records import Conversation, HistoryHashes

_PROOF_LENGTH = 16  # random characters, over all the ids that a history shows
_MOST_PROOFS, _LOOK_BACK = 256, 2_000
_HEAVY_BYTES = 160_000  # more than this is traced in a thread


class _Repair(NamedTuple):
    """How one client's history is restated."""

    account: str
    digests: list[bytes]
    removed: dict[bytes, int]


class _Candidate(NamedTuple):
    """A conversation that a history may belong to."""

    record: Conversation
    marks: list[bytes]
    proofs: list[bytes]  # those of the history's ids that were issued in its lineage


class Continuity:
    """Repairs are cached by the client's own digests, so the steps that follow one read nothing from the store."""

    def __init__(self, store: AsyncStore, capacity: int) -> None:
        self._store = store
        self._repairs: LRUCache[bytes, _Repair] = LRUCache(capacity, _weight)
        self._accounts: LRUCache[str, bool] = LRUCache(65_536)  # those that have had a repair

    def as_before(self, given: History) -> History:
        """`given`, restated as the step before was."""
        if given.account in self._accounts:
            for position in range(len(given), max(len(given) - _LOOK_BACK, 0), -1):
                key = given.digests[position - 1]
                # Reasoning has no digest of its own, so a client that drops it moves the others.
                if (repair := self._repairs.get(key)) and given.position(key, len(repair.digests)) == len(
                    repair.digests
                ):
                    del self._repairs[key]
                    return self.remembered(given, given.restated(*repair))
        return given

    def remembered(self, given: History, restated: History) -> History:
        end = steps.settled(given.items) or len(given)
        removed = {each: position for each, position in restated.removed.items() if position <= end}
        if (
            end
            and _weight(repair := _Repair(restated.account, restated.digests[:end], removed)) <= self._repairs.maxsize
        ):
            self._repairs[given.digests[end - 1]], self._accounts[given.account] = repair, True
        return restated

    async def repaired(self, history: History, key: bytes) -> History | None:
        """None unless the history had other digests. `key` is from `Identity.outline_key`."""
        states, proofs = await asyncio.to_thread(_read, history, key)
        await self._store.commit()
        found = await self._store.read(_candidates, self._store.sync, history.account, states, list(proofs))
        return await asyncio.to_thread(_best, history, states, proofs, found) if found else None

    def clear(self) -> None:
        self._repairs.clear()


async def trace_ahead(request: Request, store: AsyncStore) -> None:
    """Most requests are traced once they have been answered. A large one would hold up the event loop then."""
    history, state = request.history, request.conversation
    new = history.items[state.place.position if state.place else 0 :]
    if not any(effort > _HEAVY_BYTES for effort in accumulate(map(outline.effort, new))):
        return
    if not state.place and (point := await asyncio.to_thread(_at_stored_turn, request)):
        is_marked = await store.read(continuity.reaches, store.sync.database, point.conversation, point.state[:8])
        state.place = point if is_marked else None
    state.traced = await asyncio.to_thread(_trace, request, state)


def _at_stored_turn(request: Request) -> TracePoint | None:
    """After a restart or a move, the marks up to the last stored turn need not be made and stored again."""
    history, state = request.history, request.conversation
    turn = state.stored_turn
    if not (turn and turn.conversation == state.record.id):
        return None
    if not (end := steps.settled(history.items[: history.position(turn.digest) or 0])):
        return None
    outlined = outline.states(history.items[:end], request.outline_key)[-1]
    return TracePoint(state.record.id, end, history.digest_at(end), outlined)


def history_hashes(request: Request, output: Sequence[Item]) -> HistoryHashes:
    """What an answered request leaves for a later one to be recognised by."""
    state, history = request.conversation, request.history
    traced = state.traced
    if not (traced and traced.settled.conversation == state.record.id):
        traced = _trace(request, state)
    marks, key = outline.with_answer(traced, history, output)
    state.place, state.traced = traced.settled, None
    # Clients drop the ids of messages, and never those of calls.
    at, name = max(outline.random_ids(output), key=lambda found: bool(output[found[0]].call_id), default=(0, ""))
    return HistoryHashes(
        new_id(),
        **request.owner,
        at=time.time(),
        outline=key,
        proof=_proof(request.outline_key, output[at], name) if name else b"",
        sender="" if request.account == history.account else request.account,
        has_call=any(item.kind is Kind.CALL for item in output),
        marks=marks,
    )


def _trace(request: Request, state: ConversationState) -> Traced:
    """A fork starts from the first item, so that each conversation's marks stand alone."""
    history, place, name = request.history, state.place, state.record.id
    if place and place.conversation == name and (position := history.position(place.digest, place.position)):
        return outline.trace(history, place._replace(position=position))
    return outline.trace(history, TracePoint(name, 0, history.seed, request.outline_key))


def _proof(key: bytes, item: Item, name: str) -> bytes:
    return digest(key, item.fingerprint, name.encode(errors="surrogatepass"))


def _read(history: History, key: bytes) -> tuple[list[bytes], dict[bytes, tuple[int, str]]]:
    named = list(outline.random_ids(history.items))[-_MOST_PROOFS:]
    return outline.states(history.items, key), {_proof(key, history.items[at], name): (at, name) for at, name in named}


def _candidates(store: Store, account: str, states: list[bytes], proofs: list[bytes]) -> list[_Candidate]:
    names = continuity.with_outline(store.database, account, [state[:8] for state in reversed(states)])
    issued = continuity.issuing(store.database, proofs)
    records = filter(None, map(store.conversation, dict.fromkeys(names + [each.conversation for each in issued[:1]])))
    return [
        _Candidate(
            record, continuity.marks(store.database, record.id), [t.proof for t in issued if t.root == record.root]
        )
        for record in records
    ]


def _best(
    history: History, states: list[bytes], proofs: dict[bytes, tuple[int, str]], candidates: list[_Candidate]
) -> History | None:
    options: list[tuple[Alignment, Conversation]] = []
    for record, marks, issued in candidates:
        alignment = outline.aligned(history.restated(record.account, [], {}), states, marks)
        shown = {name for at, name in map(proofs.__getitem__, issued) if at < len(alignment.digests)}
        if record.account == history.account or sum(map(outline.random_length, shown)) >= _PROOF_LENGTH:
            options.append((alignment, record))
    if not (reach := max((len(alignment.digests) for alignment, _ in options), default=0)):
        return None
    (best, record), *others = [option for option in options if len(option[0].digests) == reach]
    heads = {best.digests[-1], *(alignment.digests[-1] for alignment, _ in others)}
    is_ambiguous = len(heads) > 1 and any(other.root != record.root for _, other in others)
    is_unchanged = history.digests[reach - 1] in heads
    return None if is_ambiguous or is_unchanged else history.restated(record.account, *best)


def _weight(repair: _Repair) -> int:
    return 500 + 60 * len(repair.digests) + 120 * len(repair.removed)
