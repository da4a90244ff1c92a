"""The first stage: read a request, and find its caller, its settings, its raw history and its conversation."""

import asyncio
from dataclasses import replace

from foldline import faults, policy
from foldline.codec.jsonio import MAX_DEPTH
from foldline.context import body_reader, claude_code, clients
from foldline.context.body_cache import BodyCache
from foldline.context.body_reader import Body
from foldline.context.history import History
from foldline.engine.finder import Finder
from foldline.engine.ports import HistorySource, Incoming
from foldline.errors import ApiError, UnreadableError
from foldline.policy import PolicySource, Resolved
from foldline.state.accounts import Accounts, Identity
from foldline.state.limits import Limits
from foldline.state.request import Request
from foldline.store.async_store import AsyncStore
from foldline.upstream import pricing
from foldline.upstream.caller import Caller
from foldline.upstream.windows import StatedWindows, compaction_family

_HEAVY_BYTES = 160_000  # more than this is parsed or counted in a thread


class Resolver:
    """Makes a `Request` out of what arrived."""

    def __init__(
        self,
        policies: PolicySource,
        accounts: Accounts,
        bodies: BodyCache,
        finder: Finder,
        windows: StatedWindows,
        limits: Limits,
        store: AsyncStore,
    ) -> None:
        self._policies, self._accounts, self._bodies, self._finder = policies, accounts, bodies, finder
        self._windows, self._limits, self._store = windows, limits, store

    def identify(self, caller: Caller) -> Identity:
        return self._accounts.identify(caller, self._policies.current)

    def settings_for(self, caller: Caller, account: str, model: str) -> Resolved:
        client = caller.seen.get("user-agent", "")
        return self._policies.current.resolve(policy.RequestFacts(model, account, client, caller.seen))

    def prices(self, caller: Caller, model: str, variant: pricing.Variant) -> pricing.PriceList | None:
        return pricing.price_list(self._policies.current, model, str(caller.upstream.base), variant)

    async def resolve(self, incoming: Incoming, request_id: str) -> tuple[Request, HistorySource]:
        """Raises UnreadableError if the request can only be passed on as it is, after a fault of Foldline's too."""
        try:
            return await self._resolve(incoming, request_id)
        except (ApiError, UnreadableError, MemoryError):
            raise
        except Exception as error:
            faults.report("resolve_failed", error)
            raise UnreadableError from error

    async def _resolve(self, incoming: Incoming, request_id: str) -> tuple[Request, HistorySource]:
        caller, in_force, generation = incoming.caller, self._policies.current, self._store.generation
        identity = self.identify(caller)
        account, seen = identity.account, caller.seen
        body, extends = await self._read(incoming, History(account, incoming.format))
        if not (extends and extends.envelope is body.envelope) and body.envelope.uncounted_bytes > _HEAVY_BYTES:
            await asyncio.to_thread(lambda: body.envelope.tokens)  # the count is kept, for all that asks on the loop
        model, cap = body.envelope.model, body.envelope.output_cap
        resolved = self.settings_for(caller, account, model)
        source = await incoming.open_source(body, account, resolved.settings)
        loaded = source.loaded
        size = len(body.data) + loaded.history.weight
        windows = await self._windows.of(in_force, caller, account, model, size)
        window = min([each.tokens for each in windows], default=None)
        history, state = await self._finder.find(caller, identity, body.envelope, loaded, window)

        tenant, earlier, larger_model = state.tenant, state.record.model, ""
        if earlier not in ("", model):
            state.record = replace(state.record, client_limit=0)  # where a client compacts depends on the model
            stated = await self._windows.of(in_force, caller, account, earlier, size)
            before = self._limits.for_input((tenant, earlier), stated, cap)
            if before is None or before > (self._limits.for_input((tenant, model), windows, cap) or 0):
                larger_model = earlier
        is_chosen = bool(self._windows.chosen(in_force, model))
        known_limit = None if is_chosen else clients.own_limit(seen, model) or claude_code.own_limit(seen, model)
        avoids_step = resolved.settings.avoid_price_step and not is_chosen
        request = Request(
            id=request_id,
            caller=caller,
            identity=identity,
            tenant=tenant,
            policy=in_force,
            resolved=resolved,
            body=body,
            extends=extends,
            history=history,
            conversation=state,
            windows=windows,
            client_limit=state.record.client_limit if state.record.client_limit > 0 else known_limit,
            larger_model=larger_model,
            price_step=pricing.price_step(in_force, model, str(caller.upstream.base)) if avoids_step else None,
            compaction_family=compaction_family(in_force, model),
            store_generation=generation,
            can_rewrite=loaded.can_rewrite,
            allows_recall=loaded.allows_recall,
            is_on_trial=history.account != account and account not in self._accounts.accepted,
        )
        return request, source

    async def _read(self, incoming: Incoming, empty: History) -> tuple[Body, Body | None]:
        """The body, and the cached one that it repeats."""
        data, match = incoming.data, self._bodies.match(incoming.data, empty)
        try:
            if len(data) - (match.end if match else 0) > _HEAVY_BYTES:
                body = await asyncio.to_thread(body_reader.read, data, empty, incoming.absorb, match)
            else:
                body = body_reader.read(data, empty, incoming.absorb, match)
        except ValueError:
            raise UnreadableError from None
        except RecursionError:
            raise ApiError(
                400, "too_deeply_nested", f"The body nests over {MAX_DEPTH} levels deep, Foldline's limit."
            ) from None
        return body, match.known if match else None
