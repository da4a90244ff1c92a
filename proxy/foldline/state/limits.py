"""How many input tokens a model accepts, and how its count compares with Foldline's.

The limit is what the operator says, else what the upstream's model list says, else the table's. An overflow lowers it
for its own request. Once a smaller request has gone through, that becomes a lesson for the tenant and model, and only
for a while, so that one wrong lesson doesn't last.
"""

import asyncio
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import structlog
from cachetools import LRUCache, TTLCache

from foldline.context.counting import Reading
from foldline.context.sizes import NO_LIMIT, Size
from foldline.errors import ApiError
from foldline.formats.overflow import Overflow
from foldline.formats.responses import listings
from foldline.policy import ModelLimits, Policy, known_model
from foldline.state.ports import Caller
from foldline.upstream.client import Upstream

log = structlog.get_logger()

_LESSON_SECONDS, _LISTING_SECONDS = 1_800, 600
_LISTING_PATIENCE, _LOADING_PATIENCE, _LISTING_RETRY = 5, 120, 5
_LEAST_SUSPECT = 2_000  # tokens: an unexplained refusal of less is not taken for an overflow
_WORTH_ASKING = 800  # tokens: no window is smaller
_UNLISTED_HOSTS = ("api.openai.com", "chatgpt.com")
_AFTER_OVERFLOW = 0.75
_OUTPUT_ROOM = 16_384


@dataclass(frozen=True, slots=True)
class Limit:
    window: int = 0  # 0 where unknown
    shared: bool = False
    truncates: bool = False  # the upstream drops old messages silently rather than refuse

    proven: bool = False  # by a refusal, so the upstream really does count the whole output cap

    def for_input(self, output_cap: int) -> int:
        if not self.shared:
            return self.window
        reserved = output_cap or min(self.window // 8, _OUTPUT_ROOM)
        # Some servers take any cap, and simply stop at the window.
        return self.window - (
            reserved if self.proven and reserved < self.window else min(reserved, self.window * 3 // 4)
        )


class Ceiling(NamedTuple):
    """The limits that one request's own refusals suggest. They become lessons only if a resend is accepted."""

    tokens: int = 0
    size: Size = NO_LIMIT
    certain: bool = True  # the refusal was recognised as an overflow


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

        self._sizes: TTLCache[tuple[str, str], Size] = TTLCache(65_536, _LESSON_SECONDS)
        self._suspected: TTLCache[tuple[str, str], bool] = TTLCache(65_536, 86_400)

    def is_given(self, policy: Policy, model: str) -> bool:
        """Whether the operator has chosen the window."""
        return bool(self._given or _limit_of(policy.limits(model)))

    def size_limit(self, tenant: str, model: str) -> Size:
        return self._sizes.get((tenant, model), NO_LIMIT) if self._sizes else NO_LIMIT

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

    def overflowed(
        self, tenant: str, model: str, overflow: Overflow, tokens: int, estimate: int, output_cap: int, size: Size
    ) -> Ceiling:
        """Learns what the error states. Where it states no limit, returns a guess at it."""
        key = tenant, model
        if overflow.measure != "tokens":
            sent = getattr(size, overflow.measure)
            most = overflow.window if 0 < overflow.window < sent else max(int(sent * _AFTER_OVERFLOW), 1)
            return Ceiling(size=Size(**{overflow.measure: most}))
        if ratio := Reading("", model, estimate, overflow.input_tokens).ratio:
            self._ratios[key], tokens = ratio, overflow.input_tokens
        if overflow.window and overflow.window <= tokens + output_cap * overflow.shared:
            self._learn(key, Limit(overflow.window, overflow.shared, proven=True))
            return Ceiling()
        fitted = self._accepted.get(key, 0)
        guess = max(int(tokens * _AFTER_OVERFLOW), fitted if fitted < tokens * 0.97 else 0, 1)
        return Ceiling(guess, certain=overflow.certain)

    def confirm(self, tenant: str, model: str, ceiling: Ceiling, output_cap: int) -> None:
        """A request within `ceiling` was accepted, so the overflow was real."""
        key = tenant, model
        if not (ceiling.certain or key in self._suspected):
            self._suspected[key] = True  # a passing fault would look the same, so it has to happen twice
            return
        if any(ceiling.size):
            self._sizes[key] = self.size_limit(*key).lowered(ceiling.size)
            log.warning("limit_learned", model=model, **self._sizes[key]._asdict())
        if ceiling.tokens:  # the cap may have been what overflowed, and it is this request's alone
            self._learn(key, Limit(ceiling.tokens + output_cap, shared=bool(output_cap), proven=True))

    def _learn(self, key: tuple[str, str], lesson: Limit) -> None:
        self._lessons[key] = min(lesson, self._lessons.get(key, lesson), key=lambda limit: limit.window)
        log.warning("limit_learned", model=key[1], limit=self._lessons[key].window)

    def doubts(self, tenant: str, model: str, tokens: int) -> bool:
        """Whether a request as large has been accepted, so that an overflow at that size teaches nothing."""
        return tokens <= self._accepted.get((tenant, model), 0)

    def suspects(self, tenant: str, model: str, tokens: int) -> bool:
        """Whether a request's size could explain a refusal that names no cause."""
        return tokens >= _LEAST_SUSPECT and not self.doubts(tenant, model, tokens)

    async def _discover(self, caller: Caller, account: str, model: str) -> Limit | None:
        try:
            async with asyncio.timeout(_LISTING_PATIENCE) as deadline:
                status, listing = await self._upstream.fetch(caller, "models")
                if window := listings.listed_window(listing, model):
                    return Limit(window, shared=True)
                if status == 200:
                    return await self._ask_ollama(caller, model, deadline)
                if status < 500 and status not in (408, 425, 429):
                    return None
        except (ApiError, TimeoutError):
            pass
        # The upstream may be starting: ask again soon.
        asyncio.get_running_loop().call_later(_LISTING_RETRY, self._listed.pop, (account, model), None)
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
