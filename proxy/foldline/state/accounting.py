"""The records of conversations, usage and compactions, with their logs and metrics."""

import time
from dataclasses import replace

import structlog

from foldline import metrics
from foldline.context import claude_code, clients
from foldline.context.decision import Decision, phase
from foldline.formats.outcome import Usage
from foldline.state.conversations import new_id
from foldline.state.prompt import Prompt
from foldline.state.sessions import session_of
from foldline.store.records import Conversation, Event, Turn

log = structlog.get_logger()
_LOGGED = ("conversation", "status", "trigger", "reason", "implementation", "phase", "tokens_before", "tokens_after")


def conversation(prompt: Prompt) -> Conversation:
    """The conversation as of now. It goes with every record that refers to it."""
    request, now = prompt.request, time.time()
    state, seen = request.conversation, request.caller.seen
    is_own = request.account == request.history.account
    state.record = replace(
        state.record,
        account_name=request.resolved.account_name if is_own else state.record.account_name,
        realm=request.identity.realm,
        session=session_of(request.account, request.envelope.end_user, seen),
        label=request.redact(claude_code.label(seen, clients.label(seen)))[:200] or state.record.label,
        client=request.redact(seen.get("user-agent", ""))[:200],
        model=request.redact(request.model),
        format=request.format.name,
        head=state.head or state.record.head,
        checkpoint=(prompt.would_be or prompt).view.checkpoint_id,
        updated_at=now,
        expires_at=now + request.settings.retention_days * 86_400,
    )
    return state.record


def turn(prompt: Prompt, purpose: str, model: str, usage: Usage) -> Turn:
    for kind, tokens in (("input", usage.input), ("cached", usage.cached), ("output", usage.output)):
        if tokens:
            metrics.TOKENS.labels(purpose, kind).inc(tokens)
    return Turn(
        id=new_id(),
        **prompt.request.owner,
        payer=prompt.request.identity.payer,
        at=time.time(),
        purpose=purpose,
        model=prompt.request.redact(model),
        checkpoint=prompt.view.checkpoint_id,
        input_tokens=usage.input,
        cached_tokens=usage.cached,
        output_tokens=usage.output,
    )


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
    facts = {name: getattr(record, name) for name in _LOGGED}
    log.info("compaction", **facts, window=record.checkpoint, duration_ms=record.duration_ms, detail=detail)
    return record
