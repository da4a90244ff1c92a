"""Write the hashes by which `continuity` will know a conversation again: a mark for each new item, and a proof."""

import asyncio
import time
from collections.abc import Sequence
from itertools import accumulate

from foldline import faults
from foldline.context import outline
from foldline.context.history import digest
from foldline.context.outline import TracePoint
from foldline.formats import steps
from foldline.formats.items import Item, Kind
from foldline.state.conversations import new_id
from foldline.state.request import Request
from foldline.store import continuity
from foldline.store.async_store import AsyncStore
from foldline.store.records import HistoryHashes

_HEAVY_BYTES = 160_000  # more than this would hold up the event loop
_ANSWER_SECONDS = 0.01  # for the answer to end before a thread competes with it


class MarkWriter:
    """A few marks are made at once. Many are made in a thread after the answer; only a look-up waits for them."""

    def __init__(self, store: AsyncStore) -> None:
        self._store = store
        self._running: set[asyncio.Task[TracePoint | None]] = set()

    def note(self, request: Request, output: Sequence[Item]) -> None:
        state = request.conversation
        if state.marking and state.marking.done():
            state.place, state.marking = state.marking.result(), None
        if not state.marking and _is_quick(request, start := _start(request, state.place)):
            hashes, state.place = _hashes(request, start, output)
            self._store.note(hashes)
        else:
            state.marking = asyncio.create_task(self._write(request, output, state.marking))
            state.marking.add_done_callback(self._running.discard)
            self._running.add(state.marking)

    async def wait(self) -> None:
        """Returns once the marks of every answered request have been given to the store."""
        if self._running:
            await asyncio.wait(self._running)

    async def _write(
        self, request: Request, output: Sequence[Item], earlier: "asyncio.Task[TracePoint | None] | None"
    ) -> TracePoint | None:
        await asyncio.sleep(_ANSWER_SECONDS)
        place = await earlier if earlier else request.conversation.place
        try:
            start = _start(request, place or await self._stored_place(request))
            hashes, place = await asyncio.to_thread(_hashes, request, start, output)
        except Exception as error:
            faults.report("request_failed", error)
            return place
        if request.store_generation == self._store.generation:  # or its conversation may have been lost
            self._store.note(hashes)
            if not earlier:  # with a write for each, the queue would grow for as long as the store is slow
                await self._store.commit()
        return place

    async def _stored_place(self, request: Request) -> TracePoint | None:
        """After a restart or a move, the marks up to the last stored turn need not be made and stored again."""
        if not (point := await asyncio.to_thread(_at_stored_turn, request)):
            return None
        database = self._store.sync.database
        is_marked = await self._store.read(continuity.reaches, database, point.conversation, point.state[:8])
        return point if is_marked else None


def proof(key: bytes, item: Item, name: str) -> bytes:
    """Shows that the upstream issued the id `name` for this item."""
    return digest(key, item.fingerprint, name.encode(errors="surrogatepass"))


def _start(request: Request, place: TracePoint | None) -> TracePoint:
    """A fork starts from the first item, so that each conversation's marks stand alone."""
    history, name = request.history, request.conversation.record.id
    if place and place.conversation == name and (position := history.position(place.digest, place.position)):
        return place._replace(position=position)
    return TracePoint(name, 0, history.seed, request.outline_key)


def _is_quick(request: Request, start: TracePoint) -> bool:
    efforts = map(outline.effort, request.history.items[start.position :])
    return not any(effort > _HEAVY_BYTES for effort in accumulate(efforts))


def _at_stored_turn(request: Request) -> TracePoint | None:
    history, state = request.history, request.conversation
    turn = state.stored_turn
    if not (turn and turn.conversation == state.record.id):
        return None
    if not (end := steps.settled(history.items[: history.position(turn.digest) or 0])):
        return None
    outlined = outline.states(history.items[:end], request.outline_key)[-1]
    return TracePoint(state.record.id, end, history.digest_at(end), outlined)


def _hashes(request: Request, start: TracePoint, output: Sequence[Item]) -> tuple[HistoryHashes, TracePoint]:
    """The record, and where the next request's marks will start."""
    history = request.history
    traced = outline.trace(history, start)
    marks, key = outline.with_answer(traced, history, output)
    # Clients drop the ids of messages, and never those of calls.
    at, name = max(outline.random_ids(output), key=lambda found: bool(output[found[0]].call_id), default=(0, ""))
    hashes = HistoryHashes(
        new_id(),
        **request.owner,
        at=time.time(),
        outline=key,
        proof=proof(request.outline_key, output[at], name) if name else b"",
        sender="" if request.account == history.account else request.account,
        has_call=any(item.kind is Kind.CALL for item in output),
        marks=marks,
    )
    return hashes, traced.settled
