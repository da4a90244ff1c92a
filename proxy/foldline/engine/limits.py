"""How many input tokens a model accepts, and how its count compares with Foldline's.

The limit is what the operator says, else what the upstream's model list says, else the table's. An overflow lowers it
for its own request. Once a smaller request has gone through, that becomes a lesson for the tenant and model, and only
for a while, so that one wrong lesson doesn't last.
"""

import asyncio
from dataclasses import dataclass
from functools import lru_cache

import structlog
from cachetools import LRUCache, TTLCache

from foldline.context.counting import Reading
from foldline.engine.ports import Caller
from foldline.engine.upstream import Upstream
from foldline.errors import ApiError
from foldline.policy import ModelLimits, Policy, known_model
from foldline.wire import listings
from foldline.wire.overflow import Overflow

log = structlog.get_logger()

_LESSON_SECONDS, _LISTING_SECONDS = 1_800, 600
_LISTING_PATIENCE, _LOADING_PATIENCE = 5, 120
_WORTH_ASKING = 800  # tokens: no window is smaller
_UNLISTED_HOSTS = ("api.openai.com", "chatgpt.com")
_AFTER_OVERFLOW = 0.75
_OUTPUT_ROOM = 16_384


@dataclass(frozen=True, slots=True)
class Limit:
    window: int = 0  # 0 where unknown
    shared: bool = False
    truncates: bool = False  # the upstream drops old messages silently rather than refuse

    def for_input(self, output_cap: int) -> int:
        if not self.shared:
            return self.window
        return self.window - min(output_cap or min(self.window // 8, _OUTPUT_ROOM), self.window * 3 // 4)


@lru_cache(256)
def comp_hash(policy: Policy, model: str) -> str:
    """A model that no table knows is trusted to read only its own compaction items."""
    return next(
        (each.comp_hash for each in (policy.limits(model), known_model(model)) if each and each.comp_hash), model
    )


def _limit_of(limits: ModelLimits | None) -> Limit | None:
    return Limit(limits.window, limits.shared) if limits and limits.window else None


class Limits:
    def __init__(self, upstream: Upstream, window: int | None) -> None:
        self._upstream, self._given = upstream, Limit(window) if window else None
        self._listed: TTLCache[tuple[str, str], asyncio.Task[Limit | None]] = TTLCache(4_096, _LISTING_SECONDS)
        self._lessons: TTLCache[tuple[str, str], Limit] = TTLCache(65_536, _LESSON_SECONDS)
        self._accepted: LRUCache[tuple[str, str], int] = LRUCache(65_536)
        self._ratios: LRUCache[tuple[str, str], float] = LRUCache(65_536)

    async def stated(self, policy: Policy, caller: Caller, account: str, model: str, tokens: int) -> list[Limit]:
        if given := [limit for limit in (self._given, _limit_of(policy.limits(model))) if limit]:
            return given
        listed = None
        if tokens >= _WORTH_ASKING and self._upstream.base.host not in _UNLISTED_HOSTS:
            if not (asking := self._listed.get((account, model))):
                asking = self._listed[account, model] = asyncio.create_task(self._discover(caller, account, model))
            listed = await asyncio.shield(asking)
        return [limit] if (limit := listed or _limit_of(known_model(model))) else []

    def for_input(self, stated: list[Limit], tenant: str, model: str, output_cap: int) -> int | None:
        lesson = self._lessons.get((tenant, model))
        return min((limit.for_input(output_cap) for limit in [*stated, lesson] if limit), default=None)

    def ratio(self, tenant: str, model: str) -> float:
        return self._ratios.get((tenant, model), 1.0)

    def accepted(self, tenant: str, model: str, tokens: int, reading: Reading | None) -> None:
        key = tenant, model
        if reading and (ratio := reading.ratio):
            self._ratios[key] = ratio
        if tokens > self._accepted.get(key, 0):
            self._accepted[key] = tokens
        if (lesson := self._lessons.get(key)) and tokens > lesson.window:
            self._lessons[key] = Limit(tokens)

    def overflowed(self, tenant: str, model: str, overflow: Overflow, tokens: int, estimate: int) -> int | None:
        """Learns what the error states. Where it states no window, returns a guess at the limit."""
        key = tenant, model
        if ratio := Reading("", model, estimate, overflow.input_tokens).ratio:
            self._ratios[key], tokens = ratio, overflow.input_tokens
        if overflow.window and overflow.window <= tokens:
            self.learn(tenant, model, Limit(overflow.window, overflow.shared))
            return None
        fitted = self._accepted.get(key, 0)
        return max(int(tokens * _AFTER_OVERFLOW), fitted if fitted < tokens * 0.97 else 0, 1)

    def learn(self, tenant: str, model: str, lesson: Limit) -> None:
        key = tenant, model
        self._lessons[key] = min(lesson, self._lessons.get(key, lesson), key=lambda limit: limit.window)
        log.warning("limit_learned", model=model, limit=self._lessons[key].window)

    def doubts(self, tenant: str, model: str, tokens: int) -> bool:
        """Whether a request as large has been accepted, so that an overflow at that size teaches nothing."""
        return tokens <= self._accepted.get((tenant, model), 0)

    async def _discover(self, caller: Caller, account: str, model: str) -> Limit | None:
        try:
            async with asyncio.timeout(_LISTING_PATIENCE) as deadline:
                status, listing = await self._upstream.fetch(caller, "models")
                if window := listings.listed_window(listing, model):
                    return Limit(window, shared=True)
                return await self._ask_ollama(caller, model, deadline) if status == 200 else None
        except (ApiError, TimeoutError):
            # The upstream may be starting: ask again soon.
            asyncio.get_running_loop().call_later(_LISTING_PATIENCE, self._listed.pop, (account, model), None)
            return None

    async def _ask_ollama(self, caller: Caller, model: str, deadline: asyncio.Timeout) -> Limit | None:
        """It tells a window only for a loaded model, and the request is about to load it anyway."""
        _, running = await self._upstream.fetch(caller, "/api/ps")
        if listings.is_ollama(running) and not listings.running_window(running, model):
            deadline.reschedule(asyncio.get_running_loop().time() + _LOADING_PATIENCE)
            await self._upstream.fetch(caller, "/api/generate", body=listings.load_request(model))
            _, running = await self._upstream.fetch(caller, "/api/ps")
        window = listings.running_window(running, model)
        return Limit(window, shared=True, truncates=True) if window else None

    def close(self) -> None:
        for asking in self._listed.values():
            asking.cancel()
