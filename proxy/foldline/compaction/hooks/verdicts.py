"""Run the policy's hooks around a compaction, and obey them."""

import aiohttp

from foldline import metrics
from foldline.compaction.hooks.run import run_hooks
from foldline.context.decision import Decision, phase
from foldline.errors import ApiError
from foldline.policy.values import HookEvent
from foldline.state import accounting
from foldline.state.accounts import Accounts
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore


class StoppedError(Exception):
    """A hook stopped the compaction. The turn goes on without it."""


class Hooks:
    """Asks the hooks, and records an attempt that one of them stops."""

    def __init__(self, store: AsyncStore, accounts: Accounts, limits: Limits) -> None:
        self._store, self._accounts, self._limits = store, accounts, limits
        self.session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())

    async def ask(
        self,
        prompt: Prompt,
        decision: Decision,
        implementation: str,
        tokens_after: int | None = None,
        checkpoint: str | None = None,
    ) -> list[str]:
        """Before a compaction or, given its size, after it. Returns the texts that the hooks want kept.

        Raises StoppedError, or ApiError to stop the turn.
        """
        request = prompt.request
        if not request.settings.hooks:
            return []
        tokens = self._limits.pressure(prompt).tokens
        facts = {
            "session_id": request.conversation.record.id,
            "turn_id": request.id,
            "model": request.model,
            "trigger": "auto" if decision.trigger == "auto" else "manual",
            "reason": decision.reason,
            "implementation": implementation,
            "phase": phase(prompt.view),
            "account": request.resolved.account_name,
            "tokens_before": tokens,
            "tokens_after": tokens_after,
            "window_id": checkpoint,
        }
        event: HookEvent = "pre_compact" if tokens_after is None else "post_compact"
        verdict = await run_hooks(request.settings.hooks, event, facts, self.session)
        metrics.FAULTS.labels("hook").inc(verdict.failures)
        if not verdict.stop:
            return list(map(request.redact, verdict.keep))
        stopped = accounting.event(
            prompt, "stopped", decision, implementation, (tokens, tokens), detail=f"{event} hook"
        )
        if request.account in self._accounts.accepted:
            self._store.note(accounting.conversation(prompt), stopped)
        if verdict.stop == "turn" or decision.reason == "client_requested":  # there the compaction is the whole turn
            text = f"A hook of your organisation's Foldline policy stopped this: {verdict.reason}"
            raise ApiError(400, "stopped_by_hook", text)
        raise StoppedError
