"""The store as the engine uses it: off the event loop, and never the reason that a request fails.

A failed read finds nothing. A failed write is kept and tried again, for a while. After a failure, requests stop
waiting for the store until it has had time to recover.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import reduce
from typing import TypeVar, TypeVarTuple

import structlog

from foldline import logs, metrics
from foldline.errors import StoreError
from foldline.store import Store
from foldline.store.records import Conversation, Record, Spent, Turn
from foldline.store.writes import HOUR, hour_of

log = structlog.get_logger()
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_PATIENCE = 8  # seconds that a request waits for the store
_REST = 2  # seconds that it is left alone after a failure
_BACKLOG_BATCHES, _BACKLOG_SECONDS = 4_000, 600


class _Threads:
    """Threads for one kind of work, so that blocked writes don't hold up reads."""

    def __init__(self, name: str, threads: int) -> None:
        self.name, self.pool = name, ThreadPoolExecutor(threads, f"store-{name}")
        self.resting_until = 0.0

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if time.monotonic() < self.resting_until:
            raise StoreError("resting after a failure")
        try:
            async with asyncio.timeout(_PATIENCE):
                return await asyncio.wrap_future(self.pool.submit(work, *arguments))
        except Exception as error:
            cause = str(error) if isinstance(error, StoreError) else logs.describe(error)
            self.resting_until = time.monotonic() + _REST
            metrics.FAULTS.labels("store").inc()
            log.error("store_failed", during=self.name, cause=cause)
            raise StoreError(cause) from None


class AsyncStore:
    """Writes records in the order given. Nothing here raises for a fault of the store."""

    def __init__(self, store: Store) -> None:
        self.sync = store  # its methods block, so they are only passed to `read` and `change`
        self._reads, self._writes = _Threads("read", 4), _Threads("write", 1)
        self._conversations: dict[str, Conversation] = {}
        self._records: list[Record] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._writer: asyncio.Task[None] | None = None
        self._backlog: deque[tuple[float, list[Record]]] = deque()
        # The spending of the turns that the store doesn't have, by lineage and by payer and hour. Quotas add them.
        self.unwritten: dict[str | tuple[str, int], Spent] = {}
        self.is_failing = False
        # Rises when unwritten records are given up. A request that began before then may refer to them.
        self.generation = 0
        self.on_loss: Callable[[], None] = self.drop_unwritten

    async def read(self, query: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        return await self._attempt(self._reads, query, *arguments)

    async def change(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        """Tries a write once, since it would be of no use later."""
        return await self._attempt(self._writes, work, *arguments)

    @staticmethod
    async def _attempt(threads: _Threads, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T | None:
        try:
            return await threads.run(work, *arguments)
        except StoreError:
            return None

    def note(self, *records: Record) -> None:
        """Written with the next batch."""
        for record in records:
            if isinstance(record, Conversation):
                self._conversations[record.id] = record
            else:
                self._records.append(record)
        self._count(records, 1)

    def _count(self, records: Iterable[Record], sign: int) -> None:
        for turn in records:
            if isinstance(turn, Turn):
                spent = Spent(turn.input_tokens + turn.output_tokens, turn.cost)
                for key in (turn.root, (turn.payer or turn.account, hour_of(turn.at))):
                    if any(total := self.unwritten.pop(key, Spent()).plus(spent, sign)):
                        self.unwritten[key] = total

    async def commit(self, *records: Record) -> None:
        """Returns once these and all earlier records are durable, or the store has failed. Callers share a write."""
        self.note(*records)
        if not (self._records or self._conversations or self._backlog):
            return
        self._waiters.append(written := asyncio.get_running_loop().create_future())
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write(), context=Context())  # its logs are no one request's
        await written

    async def _write(self) -> None:
        while self._waiters:
            batch, waiters = [*self._conversations.values(), *self._records], self._waiters
            self._conversations, self._records, self._waiters = {}, [], []
            try:
                if batch:
                    self._backlog.append((time.monotonic(), batch))
                await self._write_backlog()
            finally:
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(None)

    async def _write_backlog(self) -> None:
        """In order, since later records refer to earlier ones. For the same reason, all are given up together."""
        try:
            while self._backlog:
                oldest = self._backlog[0]
                await self._writes.run(self.sync.commit, oldest[1])
                if self._backlog and self._backlog[0] is oldest:
                    self._count(self._backlog.popleft()[1], -1)
            self.is_failing = False
        except StoreError:
            self.is_failing = True
            waited = time.monotonic() - self._backlog[0][0] if self._backlog else 0
            if waited > _BACKLOG_SECONDS or len(self._backlog) > _BACKLOG_BATCHES:
                log.error("store_writes_lost", batches=len(self._backlog))
                self.on_loss()

    def unwritten_since(self, payer: str, since: float) -> Spent:
        hours = range(hour_of(since), hour_of(time.time()) + 1, HOUR) if self.unwritten else ()
        return reduce(Spent.plus, filter(None, (self.unwritten.get((payer, hour)) for hour in hours)), Spent())

    async def is_ready(self) -> bool:
        try:
            await self._reads.run(self.sync.ping)
        except StoreError:
            return False
        return not (self.is_failing and self._backlog)

    def drop_unwritten(self) -> None:
        self.generation += 1
        self._backlog.clear()
        self._conversations, self._records = {}, []

    async def close(self) -> None:
        self._writes.resting_until = 0
        await self.commit()
        for threads in (self._reads, self._writes):
            await asyncio.to_thread(threads.pool.shutdown, cancel_futures=True)
