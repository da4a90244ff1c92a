"""The stated window of a model: the operator's, else the one in the upstream's model list, else the catalogue's."""

import asyncio
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote

from cachetools import TTLCache

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_count, as_list, as_object
from foldline.errors import ApiError
from foldline.policy import Policy
from foldline.policy.catalogue import known_model
from foldline.policy.settings import ModelLimits
from foldline.upstream.caller import Caller

_LISTING_SECONDS, _LISTING_RETRY = 600, 5
_LISTING_PATIENCE, _LOADING_PATIENCE = 5, 120
_WORTH_ASKING = 2_400  # bytes: a smaller request fits any server's window
_UNLISTED_HOSTS = ("api.openai.com", "chatgpt.com")
# Those of vLLM, OpenRouter, Groq and Mistral.
_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
_OUTPUT_ROOM = 16_384


@dataclass(frozen=True, slots=True)
class Window:
    """How many tokens a model takes."""

    tokens: int
    shared: bool = False  # with the output
    truncates: bool = False  # the upstream drops old messages silently rather than refuse
    proven: bool = False  # by a refusal, so the upstream really does count the whole output cap

    def for_input(self, output_cap: int) -> int:
        reserved = (output_cap or min(self.tokens // 8, _OUTPUT_ROOM)) if self.shared else 0
        # Some servers take any cap, and simply stop at the window.
        return self.tokens - (
            reserved if self.proven and reserved < self.tokens else min(reserved, self.tokens * 3 // 4)
        )


@lru_cache(256)
def compaction_family(policy: Policy, model: str) -> str:
    """Models of one family read each other's compaction items. One that no table knows is a family of its own."""
    known = (policy.limits(model), known_model(model))
    return next((each.comp_hash for each in known if each and each.comp_hash), model)


def _window_of(limits: ModelLimits | None) -> Window | None:
    return Window(limits.window, limits.shared) if limits and limits.window else None


class StatedWindows:
    """Asks each upstream for a model's window at most once in ten minutes, for each account."""

    def __init__(self, window: int | None) -> None:
        self._given = Window(window) if window else None
        self._listed: TTLCache[tuple[str, str], asyncio.Task[Window | None]] = TTLCache(4_096, _LISTING_SECONDS)

    def chosen(self, policy: Policy, model: str) -> list[Window]:
        """Those that the operator has set."""
        return [window for window in (self._given, _window_of(policy.limits(model))) if window]

    async def of(self, policy: Policy, caller: Caller, account: str, model: str, request_bytes: int) -> list[Window]:
        if chosen := self.chosen(policy, model):
            return chosen
        listed = None
        if request_bytes >= _WORTH_ASKING and caller.upstream.base.host not in _UNLISTED_HOSTS:
            if not (asking := self._listed.get((account, model))):
                asking = self._listed[account, model] = asyncio.create_task(self._discover(caller, account, model))
            listed = await asyncio.shield(asking)
        return [window] if (window := listed or _window_of(known_model(model, str(caller.upstream.base)))) else []

    def close(self) -> None:
        for asking in self._listed.values():
            asking.cancel()

    async def _discover(self, caller: Caller, account: str, model: str) -> Window | None:
        try:
            async with asyncio.timeout(_LISTING_PATIENCE) as deadline:
                if "anthropic-version" in caller.headers and (window := await _ask_anthropic(caller, model)):
                    return window
                status, listing = await caller.fetch("models")
                if tokens := _listed_tokens(listing, model):
                    return Window(tokens, shared=True)
                if status == 200:
                    return await _ask_ollama(caller, model, deadline)
                if status < 500 and status not in (408, 425, 429):
                    return None
        except (ApiError, TimeoutError):
            pass
        # The upstream may be starting: ask again soon.
        asyncio.get_running_loop().call_later(_LISTING_RETRY, self._listed.pop, (account, model), None)
        return None


def _listed_tokens(listing: Json, model: str) -> int:
    """0 where the list doesn't say. A lone model answers to any name."""
    models = [as_object(entry) for entry in as_list(listing.get("data"))]
    entry = next((entry for entry in models if entry.get("id") == model or len(models) == 1), {})
    stated = [*map(entry.get, _WINDOW_FIELDS), as_object(entry.get("meta")).get("n_ctx")]  # the last is llama.cpp's
    return max(map(as_count, stated))


async def _ask_anthropic(caller: Caller, model: str) -> Window | None:
    """Its list comes in pages and lacks aliases, so the one model is asked for. The output cap isn't taken off."""
    _, described = await caller.fetch(f"models/{quote(jsonio.printable(model), safe='')}")
    return Window(tokens) if (tokens := as_count(described.get("max_input_tokens"))) else None


async def _ask_ollama(caller: Caller, model: str, deadline: asyncio.Timeout) -> Window | None:
    """It tells a window only for a loaded model, and the request is about to load it anyway."""
    _, running = await caller.fetch("/api/ps")
    if isinstance(running.get("models"), list) and not _running_tokens(running, model):
        deadline.reschedule(asyncio.get_running_loop().time() + _LOADING_PATIENCE)
        await caller.fetch("/api/generate", body=jsonio.dumps({"model": model, "stream": False}))  # only loads it
        _, running = await caller.fetch("/api/ps")
    return Window(tokens, shared=True, truncates=True) if (tokens := _running_tokens(running, model)) else None


def _running_tokens(running: Json, model: str) -> int:
    loaded = map(as_object, as_list(running.get("models")))
    return next(
        (as_count(each.get("context_length")) for each in loaded if each.get("name") in (model, f"{model}:latest")), 0
    )
