"""One engine behind every door: resolve, decide, produce, install, forward, observe.

A fault in any stage ahead of the upstream costs quality, not the request: it goes on with the view that it has.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from multidict import CIMultiDict

from foldline import faults, logs
from foldline.compaction.compactor import Lifecycle
from foldline.context.body_cache import BodyCache
from foldline.engine.forward import Forwarding, answer_headers
from foldline.engine.request_log import LogEntry, cause_of
from foldline.engine.resolve import UnreadableError, resolve
from foldline.engine.services import Services
from foldline.errors import ApiError, StoreError
from foldline.formats.responses import failures, request
from foldline.policy import PolicySource
from foldline.responses import background, client_compaction
from foldline.responses.chains import Chains
from foldline.responses.conversations import HeldConversations
from foldline.responses.sealed_items import Seals
from foldline.state import accounting
from foldline.state.conversations import Trails
from foldline.state.limits import Limits
from foldline.state.ports import Caller, Incoming, Sink
from foldline.state.request import Situation
from foldline.store import Store
from foldline.store.async_store import Ledger
from foldline.upstream.client import Upstream

_TICK_SECONDS = 0.2  # how soon counts are written, and orders and policy changes are seen
_EXPIRY_SECONDS = 600


async def refuse(sink: Sink, error: ApiError, headers: dict[str, str] | None = None) -> None:
    answer = CIMultiDict({"content-type": "application/json", **(headers or {})})
    if error.code == "insufficient_quota":
        answer["x-should-retry"] = "false"
    await sink.whole(error.status, answer, failures.error_body(error))


def own_fault(error: Exception) -> ApiError:
    faults.report("request_failed", error)
    return ApiError(500, "foldline_error", f"Foldline failed: {logs.describe(error)}")


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except Exception as error:
            faults.report("housekeeping_failed", error)
        await asyncio.sleep(seconds)


class Engine:
    def __init__(
        self, upstream: Upstream, store: Store, policies: PolicySource, window: int | None, cache_bytes: int
    ) -> None:
        ledger, seals = Ledger(store), Seals(store.secret)
        self.services = Services(
            upstream=upstream,
            ledger=ledger,
            policies=policies,
            limits=Limits(upstream, window),
            seals=seals,
            bodies=BodyCache(cache_bytes // 2),
            trails=Trails(ledger, cache_bytes // 8),
            chains=Chains(upstream, ledger, seals, cache_bytes // 4),
            held=HeldConversations(upstream, cache_bytes // 8),
        )
        self._lifecycle = Lifecycle(cache_bytes // 4)
        ledger.on_loss = self._give_up_writes
        self._noticed: set[str] = set()
        chores = [(self._follow_policy, _TICK_SECONDS), (self._keep_up, _TICK_SECONDS), (self._expire, _EXPIRY_SECONDS)]
        self._chores = [asyncio.create_task(_repeat(*chore)) for chore in chores]

    async def respond(self, incoming: Incoming, sink: Sink) -> None:
        """Answers a request for a response. Raises UnreadableError if it can only be passed on as it is."""
        self.services.afterwards.settle()
        entry = LogEntry(incoming.door)
        try:
            entry.situation = await self._resolved(incoming)
            await self._answer(entry.situation, sink, entry)
        except ApiError as error:
            entry.status, entry.error = error.status, cause_of(error)
            await refuse(sink, error, answer_headers(entry.situation) if entry.situation else None)
        except UnreadableError:
            entry.status = 0  # whoever passes it on logs it
            raise
        except ConnectionError:
            raise
        except Exception:
            entry.status, entry.error = 500, "foldline_error"
            raise
        finally:
            if entry.status:
                self.services.afterwards.add(partial(entry.write, time.monotonic()))

    async def _answer(self, s: Situation, sink: Sink, entry: LogEntry) -> None:
        if accounting.has_quota(s.settings.quota) and not s.settings.shadow:
            await background.settle_finished(self.services, s.incoming.caller, s.account)
            await accounting.check_quota(self.services, s.settings.quota, s.account, s.payer, s.trail.conversation.root)
        if s.incoming.compact_endpoint and not s.envelope.model and not s.settings.shadow:
            raise request.missing_model()
        if s.incoming.compact_endpoint or s.body.asks_compaction:
            entry.status = await client_compaction.compact_for_client(s, self._lifecycle, sink)
            return
        await self._lifecycle.govern(s)
        forwarding = Forwarding(s, self._lifecycle, sink)
        entry.observer = forwarding.observer
        try:
            await forwarding.run()
        finally:
            if forwarding.outcome.ended or forwarding.outcome.error:  # many clients hang up at the final event
                entry.status = forwarding.outcome.status
                self.services.afterwards.add(partial(client_compaction.notice, s, forwarding.outcome, entry.started))
        entry.status = forwarding.outcome.status

    async def _resolved(self, incoming: Incoming) -> Situation:
        try:
            return await resolve(self.services, incoming)
        except (ApiError, UnreadableError):
            raise
        except Exception as error:
            faults.report("resolve_failed", error)
            raise UnreadableError from error

    async def admit_ungoverned(self, caller: Caller, what: str, model: str = "") -> None:
        """Raises ApiError if policy refuses a generation that Foldline can't compact."""
        account, payer, _ = self.services.identify(caller)
        settings = self.services.settings_for(caller, account, model).settings
        if settings.shadow:
            return
        if settings.refuse_ungoverned:
            text = f"Your organisation's Foldline policy refuses {what}, which it can't govern. Use the Responses API."
            raise ApiError(403, "ungoverned_endpoint", text)
        await accounting.check_quota(self.services, settings.quota, account, payer, None)

    async def _follow_policy(self) -> None:
        self.services.policies.refresh()

    async def _keep_up(self) -> None:
        services = self.services
        await services.ledger.commit()
        if (orders := await services.ledger.read(services.ledger.store.orders)) is None:
            return
        notices = [order for order in orders if order.action in ("forget", "drop")]
        fresh = [order for order in notices if order.id not in self._noticed]
        self._noticed = {order.id for order in notices}
        if any(order.action == "forget" for order in fresh):
            self._clear_caches()
        elif fresh:
            self.drop_lineages({order.conversation for order in fresh})
        services.orders.clear()
        services.orders.update({order.conversation: order for order in orders if order.id not in self._noticed})

    def drop_lineages(self, roots: set[str]) -> None:
        """Some of their content was deleted, and the caches may refer to it."""
        self.services.afterwards.settle()
        dropped = self.services.trails.drop_lineages(roots)
        self.services.chains.drop_conversations({conversation.id for conversation in dropped})
        self.services.held.drop_accounts({conversation.account for conversation in dropped})

    def _clear_caches(self) -> None:
        """The store no longer has what the caches may refer to."""
        services = self.services
        services.afterwards.settle()  # or what is waiting would put it back
        for cache in (services.bodies, services.trails, services.chains, services.held, self._lifecycle.jobs):
            cache.clear()

    def _give_up_writes(self) -> None:
        self._clear_caches()
        self.services.ledger.drop_unwritten()

    async def _expire(self) -> None:
        with suppress(StoreError):  # the ledger reports a store that is down
            await asyncio.to_thread(self.services.ledger.store.expire, time.time())

    async def flush(self) -> None:
        """Returns once every answered request is in the store."""
        self.services.afterwards.settle()
        await self.services.ledger.commit()

    async def close(self) -> None:
        self.services.afterwards.settle()
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        self.services.limits.close()
        await self._lifecycle.jobs.close()
        await self.services.ledger.close()
        await self.services.upstream.close()
