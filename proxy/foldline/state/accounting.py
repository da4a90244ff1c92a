"""The records of usage and of compactions, with their logs and metrics, and the quotas that they add up to."""

import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import structlog

from foldline import metrics
from foldline.context import clients, decision
from foldline.engine.services import Services
from foldline.errors import ApiError
from foldline.formats.responses.outcome import Usage
from foldline.policy import Quota
from foldline.policy.values import Period
from foldline.state.conversations import new_id
from foldline.state.request import Situation
from foldline.store.records import Conversation, Event, Turn, public_name

log = structlog.get_logger()

_LOGGED = (
    "conversation",
    "checkpoint",
    "status",
    "trigger",
    "reason",
    "implementation",
    "phase",
    "tokens_before",
    "tokens_after",
    "duration_ms",
    "detail",
)


@dataclass(frozen=True, slots=True)
class Cause:
    """Why a compaction is made."""

    trigger: str
    reason: str
    need: decision.Need = decision.Need.NOW
    producer: str = ""  # in place of the policy's
    model: str = ""  # the model to try first


def conversation(s: Situation) -> Conversation:
    """The conversation as of now. It goes with every record that refers to it."""
    now, old, seen = time.time(), s.trail.conversation, s.incoming.caller.seen
    s.trail.conversation = Conversation(
        old.id,
        old.account,
        old.root,
        old.parent,
        account_name=s.resolved.account_name,
        label=s.redact(clients.label(seen))[:200] or old.label,
        client=s.redact(seen.get("user-agent", ""))[:200],
        model=s.redact(s.envelope.model),
        head=s.trail.head or old.head,
        checkpoint=s.view.window_id,
        created_at=old.created_at,
        updated_at=now,
        expires_at=now + s.settings.retention_days * 86_400,
    )
    return s.trail.conversation


def turn(s: Situation, purpose: str, model: str, usage: Usage) -> Turn:
    for kind, tokens in (("input", usage.input), ("cached", usage.cached), ("output", usage.output)):
        if tokens:
            metrics.TOKENS.labels(purpose, kind).inc(tokens)
    owner = s.trail.conversation
    return Turn(
        id=new_id(),
        conversation=owner.id,
        root=owner.root,
        account=s.account,
        at=time.time(),
        payer=s.payer,
        purpose=purpose,
        model=s.redact(model),
        checkpoint=s.view.window_id,
        input_tokens=usage.input,
        cached_tokens=usage.cached,
        output_tokens=usage.output,
    )


async def own_call(s: Situation, purpose: str, model: str, usage: Usage) -> None:
    s.services.accepted[s.account] = True
    # The request may be long gone, and its view of the conversation with it.
    owner = s.trail.conversation if not s.trail.is_new else conversation(s)
    await s.services.ledger.commit(owner, turn(s, purpose, model, usage))


def event(
    s: Situation,
    status: str,
    cause: Cause,
    implementation: str,
    *,
    tokens_before: int,
    tokens_after: int,
    seconds: float = 0,
    detail: str = "",
) -> Event:
    owner = s.trail.conversation
    record = Event(
        id=new_id(),
        conversation=owner.id,
        root=owner.root,
        account=s.account,
        at=time.time(),
        status=status,
        trigger=cause.trigger,
        reason=cause.reason,
        implementation=implementation,
        phase=decision.phase(s.view),
        tokens_before=tokens_before,
        tokens_after=tokens_after,
        duration_ms=round(seconds * 1000),
        checkpoint=s.view.window_id,
        policy=s.resolved.label,
        detail=detail,
    )
    metrics.COMPACTIONS.labels(status, cause.reason, implementation).inc()
    metrics.COMPACTION_SECONDS.observe(seconds)
    log.info("compaction", **{public_name(name): getattr(record, name) for name in _LOGGED})
    return replace(record, id=f"{record.checkpoint}-{status}") if status in ("installed", "shadow") else record


def has_quota(quota: Quota) -> bool:
    return quota.account is not None or quota.conversation is not None


async def check_quota(services: Services, quota: Quota, account: str, payer: str, root: str | None) -> None:
    """Raises a 429 once a quota is spent. What the store can't take or tell is counted from memory."""
    ledger = services.ledger

    def latest(key: object, stored: int | None) -> int:
        if stored is not None:
            services.spent[key] = stored
        return services.spent.get(key, 0)

    if root and quota.conversation is not None:
        used = latest(root, await ledger.read(ledger.store.lineage_tokens, root)) + ledger.unwritten[root]
        _refuse_past(used, quota.conversation, "This conversation, with its forks,")
    if quota.account is not None:
        since = _period_start(quota.period)
        used = latest((payer, since), await ledger.read(ledger.store.account_tokens, payer, account, since))
        _refuse_past(used + ledger.unwritten_since(payer, since), quota.account, "This account", quota.period)


def _refuse_past(used: int | None, quota: int, subject: str, period: str = "") -> None:
    if used is not None and used >= quota:
        text = f"{subject} has used {used:,} tokens of the quota of {quota:,} in your organisation's Foldline policy."
        renewal = f" It renews at the start of each {period} (UTC)." if period else ""
        raise ApiError(429, "insufficient_quota", text + renewal)


def _period_start(period: Period) -> float:
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    day = hour.replace(hour=0)
    starts = {"hour": hour, "day": day, "week": day - timedelta(days=day.weekday()), "month": day.replace(day=1)}
    return starts[period].timestamp()
