"""Keep a conversation one across a new credential and the client's housekeeping.

A history that matches nothing is looked up by its outline, and given the digests and the account that it had. Within
an account the outline is enough. From another account it must also hold ids that the upstream issued there.
"""

import asyncio
from typing import NamedTuple

from cachetools import LRUCache

from foldline.context import outline
from foldline.context.history import History
from foldline.context.outline import Alignment
from foldline.formats import steps
from foldline.state.marks import MarkWriter, proof
from foldline.store import Store, continuity
from foldline.store.async_store import AsyncStore
from foldline.store.records import Conversation

_PROOF_LENGTH = 16  # random characters, over all the ids that a history shows
_MOST_PROOFS, _LOOK_BACK = 256, 2_000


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

    def __init__(self, store: AsyncStore, marks: MarkWriter, capacity: int) -> None:
        self._store, self._marks = store, marks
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
        await self._marks.wait()
        await self._store.commit()
        found = await self._store.read(_candidates, self._store.sync, history.account, states, list(proofs))
        return await asyncio.to_thread(_best, history, states, proofs, found) if found else None

    def clear(self) -> None:
        self._repairs.clear()


def _read(history: History, key: bytes) -> tuple[list[bytes], dict[bytes, tuple[int, str]]]:
    named = list(outline.random_ids(history.items))[-_MOST_PROOFS:]
    return outline.states(history.items, key), {proof(key, history.items[at], name): (at, name) for at, name in named}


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
