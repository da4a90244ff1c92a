"""One engine behind every way in: resolve, decide, compact, forward, record.

A fault in the store, a producer or a hook costs quality, not the request: it goes on with the prompt that it has.
"""

import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from multidict import CIMultiDict

from foldline import faults, logs
from foldline.compaction.compactor import Compactor
from foldline.compaction.fallback import Fallback, NativeProducers
from foldline.compaction.hooks.verdicts import Hooks
from foldline.compaction.install import Installer
from foldline.compaction.jobs import Jobs
from foldline.context.body_cache import BodyCache
from foldline.context.decision import Decision, Need
from foldline.engine import shadow
from foldline.engine.checkpoints import Checkpoints
from foldline.engine.deferred import Deferred
from foldline.engine.finder import Finder
from foldline.engine.forward import Forwarding, answer_headers
from foldline.engine.maintenance import Maintenance
from foldline.engine.orders import Orders
from foldline.engine.ports import HistorySource, Incoming, Sink
from foldline.engine.quotas import Quotas, refuse_denied, unpriced
from foldline.engine.record import Recorder
from foldline.engine.request_log import LogEntry
from foldline.engine.resolve import Resolver
from foldline.engine.retry import Retrier
from foldline.errors import ApiError, UnreadableError
from foldline.formats.protocols import Format
from foldline.policy import PolicySource
from foldline.state import spans
from foldline.state.accounts import Accounts
from foldline.state.continuity import Continuity
from foldline.state.conversations import Conversations
from foldline.state.limits import Limits
from foldline.state.marks import MarkWriter
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.state.sessions import IGNORES_USAGE, Sessions
from foldline.store import Store
from foldline.store.async_store import AsyncStore
from foldline.upstream.caller import Caller
from foldline.upstream.windows import StatedWindows

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


class Engine:
    """Builds the parts, gives each the others that it uses, and takes every request through them."""

    def __init__(
        self,
        store: Store,
        policies: PolicySource,
        native: NativeProducers,
        window: int | None,
        cache_bytes: int,
        tracer: "Tracer | None" = None,
    ) -> None:
        self._tracer = tracer
        self.store = records = AsyncStore(store)
        self.accounts = accounts = Accounts(store.secret)
        self.limits = limits = Limits()
        self._windows = windows = StatedWindows(window)
        self._deferred = deferred = Deferred()
        bodies, conversations = BodyCache(cache_bytes // 2), Conversations(records, cache_bytes // 8)
        self._marks = marks = MarkWriter(records)
        continuity = Continuity(records, marks, cache_bytes // 16)
        finder = Finder(accounts, conversations, continuity, Sessions(records), records)
        self.resolver = Resolver(policies, accounts, bodies, finder, windows, limits, records)
        self.checkpoints, self._quotas, self.orders = Checkpoints(records, limits), Quotas(records), Orders(records)

        self._hooks = hooks = Hooks(records, accounts, limits)
        fallback = Fallback(native, records, accounts, windows, limits)
        self._jobs = jobs = Jobs(fallback, hooks, records, cache_bytes // 4)
        self.compactor = Compactor(jobs, fallback, Installer(hooks, records, accounts, limits), hooks, records, limits)

        self.recorder = Recorder(records, accounts, bodies, conversations, marks, limits, deferred)
        self.forwarding = partial(Forwarding, Retrier(self.compactor, limits), self.recorder, limits, deferred, records)
        self.maintenance = Maintenance(records, policies, self.orders, conversations, deferred)
        self.maintenance.on_clear += [bodies.clear, continuity.clear, jobs.clear]

    async def respond(self, incoming: Incoming, sink: Sink) -> None:
        """Answers one request. Raises UnreadableError if it can only be passed on as it is."""
        self._deferred.run()
        entry, request_id = LogEntry(incoming.door), logs.begin_request()
        if self._tracer:
            spans.current.set(span := spans.Span.for_request(self._tracer, incoming.caller.seen))
            span.describe({"foldline.request_id": request_id, "foldline.door": incoming.door})
        try:
            request, source = await self.resolver.resolve(incoming, request_id)
            if request.settings.shadow:
                await self._answer_in_shadow(shadow.without_effects(request), source, sink, entry)
            else:
                await self._answer(request, source, sink, entry)
        except (ApiError, MemoryError) as raised:
            error = raised if isinstance(raised, ApiError) else out_of_memory()
            entry.status, entry.error = error.status, error.for_log
            await refuse(sink, incoming.format, error, answer_headers(entry.prompt) if entry.prompt else None)
        except UnreadableError:
            entry.status = 0  # whoever passes it on logs it
            raise
        except Exception as error:
            if not isinstance(error, ConnectionError):
                entry.status, entry.error = 500, "foldline_error"
            raise
        finally:
            if entry.status:
                self._deferred.add(partial(entry.write, time.monotonic()))
            if self._tracer:
                spans.current.set(None)  # this task may go on to other work

    async def _answer(self, request: Request, source: HistorySource, sink: Sink, entry: LogEntry) -> None:
        self._admit(request)
        threshold = source.client_threshold(request)
        prompt = entry.prompt = await self.checkpoints.prompt_for(
            request, threshold, is_counted=source.loaded.is_counted
        )
        quota, root = request.settings.quota, request.conversation.record.root
        await self._quotas.check(quota, request.spender, root, request.caller, is_on_trial=request.is_on_trial)
        if source.compact_for_client:
            entry.status = await source.compact_for_client(prompt.exact(), sink)
            return
        decision = await self._decide(prompt, source)
        prompt = await self.compactor.compact(prompt, None if _is_premature(request, decision) else decision)
        await self.forwarding(prompt, source, sink, entry).run()

    def _admit(self, request: Request) -> None:
        """A summary model that the client chose is held to the same rules as the request's own."""
        settings, models = request.settings, [request.model]
        refuse_denied(request.resolved, request.model)
        if chosen := settings.summary_model:
            models.append(chosen)
            if request.resolved.label.endswith("+header"):
                refuse_denied(self.resolver.settings_for(request.caller, request.account, chosen), chosen)
        for model in models if settings.quota.is_in_money else ():
            if not request.prices(model):
                raise unpriced(model)

    async def _answer_in_shadow(self, request: Request, source: HistorySource, sink: Sink, entry: LogEntry) -> None:
        quota, root = request.shadowed_quota, request.conversation.record.root
        if quota and await self._quotas.spent(quota, request.spender, root):
            request = replace(request, over_quota=True)
        prompt = await self.checkpoints.prompt_for(request, None, is_counted=source.loaded.is_counted)
        decision = await self._decide(prompt, source)
        prompt = await self.compactor.compact(prompt, decision)
        await self.forwarding(shadow.untouched(prompt), source, sink, entry).run()

    async def _decide(self, prompt: Prompt, source: HistorySource) -> Decision | None:
        """A side request, such as for a title, leaves manual compactions pending, and is compacted only to fit."""
        if not source.loaded.is_aside:
            order = await self.orders.take(prompt)
            return self.compactor.decide(prompt, order=order) if order or not prompt.is_rough else None
        decision = self.compactor.decide(prompt)
        return decision if decision and decision.need is Need.NOW else None

    async def admit_ungoverned(self, caller: Caller, what: str, model: str = "") -> None:
        """Raises ApiError if policy refuses a generation that Foldline can't compact."""
        identity = self.resolver.identify(caller)
        resolved = self.resolver.settings_for(caller, identity.account, model)
        settings = shadow.enforced(resolved.settings)
        refuse_denied(replace(resolved, settings=settings), model)
        if settings.refuse_ungoverned:
            text = f"Your organisation's Foldline policy refuses {what}, which it can't govern."
            raise ApiError(403, "ungoverned_endpoint", text)
        await self._quotas.check(settings.quota, identity, None, caller)

    async def flush(self) -> None:
        """Returns once every answered request is in the store."""
        self._deferred.run()
        await self._marks.wait()
        await self.store.commit()

    async def wait_for_summaries(self) -> None:
        """Returns once the compactions that answered requests began in the background are ready."""
        self._deferred.run()
        await self._jobs.wait()

    async def close(self) -> None:
        self._deferred.run()
        await self.maintenance.close()
        self._windows.close()
        await self._jobs.close()
        await self._marks.wait()
        await self.store.close()
        await self._hooks.session.close()


def _is_premature(request: Request, decision: Decision | None) -> bool:
    """No work is begun that would outlive an unproven credential, or that the client is likely to throw away."""
    if decision is None or decision.need is Need.NOW:
        return False
    is_wasted = decision.need is Need.PREPARE and request.conversation.record.client_limit == IGNORES_USAGE
    return request.is_on_trial or is_wasted


async def refuse(sink: Sink, format: Format, error: ApiError, headers: dict[str, str] | None = None) -> None:
    answer = CIMultiDict({"content-type": "application/json", **(headers or {})})
    if error.code == "insufficient_quota":
        answer["x-should-retry"] = "false"
    await sink.whole(error.status, answer, format.error_body(error))


def own_fault(error: Exception) -> ApiError:
    faults.report("request_failed", error)
    return ApiError(500, "foldline_error", f"Foldline failed: {logs.describe(error)}")


def out_of_memory() -> ApiError:
    return ApiError(413, "request_too_large", "Holding this body would pass Foldline's memory limit.")
