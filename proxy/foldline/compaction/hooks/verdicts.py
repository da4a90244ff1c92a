"""Run the policy's hooks around a compaction, and obey them."""

from foldline import metrics
from foldline.compaction.hooks.run import HookFacts, run_hooks
from foldline.context import decision
from foldline.errors import ApiError
from foldline.policy.values import HookEvent
from foldline.state import accounting
from foldline.state.accounting import Cause
from foldline.state.request import Situation


class StoppedError(Exception):
    """A hook stopped the compaction. The turn goes on without it."""


async def before(s: Situation, cause: Cause, implementation: str) -> list[str]:
    """The texts to keep. Raises StoppedError, or ApiError to stop the turn."""
    return await _ask(s, "pre_compact", cause, implementation, tokens_after=None, window=None)


async def after(s: Situation, cause: Cause, implementation: str, tokens_after: int, window: str | None) -> list[str]:
    return await _ask(s, "post_compact", cause, implementation, tokens_after, window)


async def _ask(
    s: Situation, event: HookEvent, cause: Cause, implementation: str, tokens_after: int | None, window: str | None
) -> list[str]:
    if not s.settings.hooks or s.settings.shadow:
        return []
    facts = HookFacts(
        session_id=s.trail.conversation.id,
        turn_id=s.id,
        model=s.envelope.model,
        trigger="auto" if cause.trigger == "auto" else "manual",
        reason=cause.reason,
        implementation=implementation,
        phase=decision.phase(s.view),
        account=s.resolved.account_name,
        tokens_before=s.tokens,
        tokens_after=tokens_after,
        window_id=window,
    )
    verdict = await run_hooks(s.settings.hooks, event, facts, s.services.upstream.session)
    metrics.FAULTS.labels("hook").inc(verdict.failures)
    if not verdict.stop:
        return list(map(s.redact, verdict.keep))
    stopped = accounting.event(
        s, "stopped", cause, implementation, tokens_before=s.tokens, tokens_after=s.tokens, detail=f"{event} hook"
    )
    if s.account in s.services.accepted:
        s.services.ledger.note(accounting.conversation(s), stopped)
    if verdict.stop == "turn":
        raise refusal(verdict.reason)
    raise StoppedError(verdict.reason)


def refusal(reason: str) -> ApiError:
    return ApiError(400, "stopped_by_hook", f"A hook of your organisation's Foldline policy stopped this: {reason}")
