"""The records of conversations, usage and compactions, with their logs and metrics."""

import time

import structlog

from foldline import metrics
from foldline.context import claude_code, clients
from foldline.context.decision import Decision, phase
from foldline.formats.outcome import Usage
from foldline.state import spans, traces
from foldline.state.conversations import new_id
from foldline.state.prompt import Prompt
from foldline.state.sessions import session_of
from foldline.store.records import DOLLAR, Conversation, Event, Turn
from foldline.upstream import pricing
from foldline.upstream.pricing import Cost

log = structlog.get_logger()
_LOGGED = ("conversation", "status", "trigger", "reason", "implementation", "phase", "tokens_before", "tokens_after")


def conversation(prompt: Prompt) -> Conversation:
    """The conversation as of now. It goes with every record that refers to it."""
    request, now = prompt.request, time.time()
    state, seen = request.conversation, request.caller.seen
    is_own = request.account == request.history.account
    record = state.record = state.record.copy()  # the store may be writing the old one
    record.account_name = request.resolved.account_name if is_own else record.account_name
    record.realm = request.identity.realm
    record.session = session_of(request.account, request.envelope.end_user, seen)
    record.label = request.redact(claude_code.label(seen, clients.label(seen)))[:200] or record.label
    record.client = request.redact(seen.get("user-agent", ""))[:200]
    record.model, record.format = request.redact(request.model), request.format.name
    record.head = state.head or record.head
    record.checkpoint = (prompt.would_be or prompt).view.checkpoint_id
    record.updated_at, record.expires_at = now, now + request.settings.retention_days * 86_400
    return record


def turn(prompt: Prompt, purpose: str, model: str, usage: Usage) -> Turn:
    request = prompt.request
    quota = request.shadowed_quota or request.settings.quota
    record = Turn(
        id=new_id(),
        **request.owner,
        payer=request.identity.payer,
        at=time.time(),
        purpose=purpose,
        model=request.redact(model),
        checkpoint=prompt.view.checkpoint_id,
        quota=quota.as_json,
    )
    if span := spans.current.get():
        traces.add_usage(span, usage)
    prices = request.prices(model)
    return billed(record, usage, prices.cost(usage) if prices else None)


def billed(record: Turn, usage: Usage, cost: Cost | None) -> Turn:
    """Fills in a call's tokens and cost, and counts them in the metrics."""
    tokens = usage.input, usage.cached, usage.cache_write, usage.output
    record.input_tokens, record.cached_tokens, record.cache_write_tokens, record.output_tokens = tokens
    if cost:
        record.priced = True
        record.input_cost, record.cached_cost, record.cache_write_cost, record.output_cost = cost
    else:
        metrics.UNPRICED.inc()
    for at, kind in enumerate(Cost._fields):
        if tokens[at]:
            metrics.TOKENS.labels(record.purpose, kind).inc(tokens[at])
        if cost and cost[at]:
            metrics.COST.labels(record.purpose, kind).inc(cost[at] / DOLLAR)
    return record


def add_saving(record: Turn, prompt: Prompt, usage: Usage) -> None:
    """What compaction spared a client's turn, whose sizes are filled in. `prompt` is the one that policy made."""
    request, spared = prompt.request, record.raw_tokens - record.sent_tokens
    before, request.conversation.last_turn = request.conversation.last_turn or request.conversation.stored_turn, record
    record.over_quota = request.over_quota
    if record.over_quota:
        metrics.SHADOW_OVER_QUOTA.inc()
    if not record.checkpoint:
        return
    record.oversize = not record.shadow and 0 < record.limit_tokens < record.raw_tokens  # a shadow's was really sent
    if record.oversize:
        metrics.OVERSIZE.inc()
        return
    if prices := request.prices(request.model):
        is_first = bool(prompt.installed_by)
        if record.shadow:
            record.saved_cost = record.cost - sum(prices.cost(pricing.compacted(usage, spared, is_first=is_first)))
        else:
            warm = _warm_tokens(record, before) if is_first else None
            record.saved_cost = sum(prices.cost(pricing.uncompacted(usage, spared, warm))) - record.cost
    if not record.shadow:
        metrics.SAVED.inc(spared)
        metrics.SAVED_COST.inc(record.saved_cost / DOLLAR)


def _warm_tokens(record: Turn, before: Turn | None) -> int:
    """The step before, unless nothing shows a cache in use. In doubt it is taken as warm, so less is claimed."""
    if not before:
        return record.raw_tokens
    is_cached = any(each.cached_tokens or each.cache_write_tokens for each in (record, before))
    return before.raw_tokens if is_cached else 0


def event(
    prompt: Prompt,
    status: str,
    decision: Decision,
    implementation: str,
    tokens: tuple[int, int],
    seconds: float = 0,
    detail: str = "",
) -> Event:
    """`tokens` is the size before and after."""
    record = Event(
        id=f"{prompt.view.checkpoint_id}-{status}" if status in ("installed", "shadow") else new_id(),
        **prompt.request.owner,
        at=time.time(),
        status=status,
        trigger=decision.trigger,
        reason=decision.reason,
        implementation=implementation,
        phase=phase(prompt.view),
        tokens_before=tokens[0],
        tokens_after=tokens[1],
        duration_ms=round(seconds * 1000),
        checkpoint=prompt.view.checkpoint_id,
        policy=prompt.request.resolved.label,
        detail=detail,
    )
    metrics.COMPACTIONS.labels(status, decision.reason, implementation).inc()
    metrics.COMPACTION_SECONDS.observe(seconds)
    if span := spans.current.get():
        traces.add_compaction(span, record)
    facts = {name: getattr(record, name) for name in _LOGGED}
    log.info("compaction", **facts, window=record.checkpoint, duration_ms=record.duration_ms, detail=detail)
    return record
