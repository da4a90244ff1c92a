"""The periodic work: write batched counts, follow policy and operators' commands, and expire old records."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from foldline import faults
from foldline.engine.deferred import Deferred
from foldline.engine.orders import Orders
from foldline.errors import StoreError
from foldline.policy import PolicySource
from foldline.state.conversations import Conversations
from foldline.store.async_store import AsyncStore
from foldline.store.records import Conversation

_TICK_SECONDS = 0.2  # how soon counts are written, and commands and policy changes are seen
_EXPIRY_SECONDS = 600


class Maintenance:
    """A pass that fails is logged, and the next one runs. It also keeps the caches from outliving what is erased."""

    def __init__(
        self,
        store: AsyncStore,
        policies: PolicySource,
        orders: Orders,
        conversations: Conversations,
        deferred: Deferred,
    ) -> None:
        self._store, self._policies, self._orders = store, policies, orders
        self._conversations, self._deferred = conversations, deferred
        self.on_clear: list[Callable[[], None]] = [conversations.clear]
        self.on_drop: list[Callable[[list[Conversation]], None]] = []
        self._seen_notices: set[str] = set()
        store.on_loss = self._give_up_writes
        chores = [(self._follow_policy, _TICK_SECONDS), (self._keep_up, _TICK_SECONDS), (self._expire, _EXPIRY_SECONDS)]
        self._tasks = [asyncio.create_task(_repeat(*chore)) for chore in chores]

    def drop_lineages(self, roots: set[str]) -> None:
        """Some of their content was deleted, and the caches may refer to it."""
        self._deferred.run()  # or what is waiting would put it back
        dropped = self._conversations.drop_lineages(roots)
        for drop in self.on_drop:
            drop(dropped)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow_policy(self) -> None:
        self._policies.refresh()

    async def _keep_up(self) -> None:
        await self._store.commit()
        if (commands := await self._store.read(self._store.sync.orders)) is None:
            return
        notices = [each for each in commands if each.action in ("forget", "drop")]  # these are for every process
        fresh = [each for each in notices if each.id not in self._seen_notices]
        self._seen_notices = {each.id for each in notices}
        if any(each.action == "forget" for each in fresh):
            self._clear_caches()
        elif fresh:
            self.drop_lineages({each.conversation for each in fresh})
        self._orders.waiting = {each.conversation: each for each in commands if each.id not in self._seen_notices}

    async def _expire(self) -> None:
        with suppress(StoreError):  # the other chores report a store that is down
            await asyncio.to_thread(self._store.sync.expire, time.time())

    def _clear_caches(self) -> None:
        self._deferred.run()
        for clear in self.on_clear:
            clear()

    def _give_up_writes(self) -> None:
        self._clear_caches()
        self._store.drop_unwritten()


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except Exception as error:
            faults.report("housekeeping_failed", error)
        await asyncio.sleep(seconds)
