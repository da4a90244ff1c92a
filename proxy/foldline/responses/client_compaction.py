"""The client's own compaction: passed to the upstream where it has one, and served by Foldline where it hasn't."""

import time
from dataclasses import dataclass, field, replace

from multidict import CIMultiDict

from foldline.codec import jsonio
from foldline.compaction.compactor import Lifecycle
from foldline.compaction.hooks import verdicts
from foldline.compaction.hooks.verdicts import StoppedError
from foldline.compaction.producers import MODEL_FREE
from foldline.context import clients
from foldline.engine.forward import Forwarding, answer_headers
from foldline.engine.record import Observer
from foldline.formats.items import Kind, total_tokens
from foldline.formats.responses import failures, reply, request
from foldline.formats.responses.outcome import Outcome
from foldline.formats.responses.rounds import Disguise
from foldline.state import accounting
from foldline.state.accounting import Cause
from foldline.state.ports import Headers, Sink
from foldline.state.request import Situation

_ASKED = Cause("client", "client_requested")


@dataclass
class _Held:
    """An answer kept back until it is known to hold a compaction."""

    status: int = 0
    headers: Headers = field(default_factory=CIMultiDict)
    body: bytes | None = None
    frames: list[bytes] = field(default_factory=list)

    async def whole(self, status: int, headers: Headers, body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body

    async def begin(self, status: int, headers: Headers) -> None:
        self.status, self.headers = status, headers

    async def send(self, frames: bytes, *, last: bool = False) -> None:
        self.frames.append(frames)

    async def release(self, sink: Sink) -> None:
        if self.body is not None:
            return await sink.whole(self.status, self.headers, self.body)
        await sink.begin(self.status, self.headers)
        return await sink.send(b"".join(self.frames))


async def compact_for_client(s: Situation, lifecycle: Lifecycle, sink: Sink) -> int:
    """Returns the status that the client got."""
    s.refine()
    feature = "remote_v1" if s.incoming.compact_endpoint else "remote_v2"
    can_serve = not (s.blind or s.settings.shadow) and bool(s.history.items)
    # Only Foldline's own replacement is sure to hold the organisation's rules.
    must_serve = s.settings.locks(request.CONTEXT_MANAGEMENT) or (s.account, feature) in s.services.lacking
    try:
        if not (can_serve and must_serve):
            held, outcome = await _ask_upstream(s, lifecycle, feature)
            if not (can_serve and _shows_lack(outcome)):
                await held.release(sink)
                return held.status
            s.services.lacking[s.account, feature] = True
        await _serve(s, lifecycle, sink)
    except StoppedError as stopped:
        raise verdicts.refusal(str(stopped)) from None
    return 200


def _shows_lack(outcome: Outcome) -> bool:
    """Whether the upstream refused to compact, or answered as if it hadn't been asked."""
    if outcome.error or outcome.status >= 300:
        return failures.lacks_compaction(outcome.status, outcome.error)
    return outcome.completed and not outcome.compactions


async def _ask_upstream(s: Situation, lifecycle: Lifecycle, feature: str) -> tuple[_Held, Outcome]:
    started, held = time.monotonic(), _Held()
    await lifecycle.govern(s, only_to_fit=True)
    await verdicts.before(s, _ASKED, feature)
    forwarding = Forwarding(s, lifecycle, held)
    await forwarding.run()
    if forwarding.outcome.compactions:
        await verdicts.after(s, _ASKED, feature, total_tokens(forwarding.outcome.output), window=None)
        _record(s, forwarding.outcome, feature, started)
    return held, forwarding.outcome


def notice(s: Situation, outcome: Outcome, started: float) -> None:
    """Records a compaction that happened inside an ordinary response, or learns that none ever will."""
    threshold = s.envelope.compact_threshold
    if not outcome.succeeded or outcome.pending:
        return
    if threshold is not None and outcome.compactions:
        _record(s, outcome, request.CONTEXT_MANAGEMENT, started)
    elif threshold and outcome.measures_input and outcome.usage.input > threshold and not s.serves_threshold:
        s.services.lacking[s.account, request.CONTEXT_MANAGEMENT] = True
    elif clients.asks_own_summary(s.incoming.caller.seen):
        _record(s, outcome, "client_summary", started)


def _record(s: Situation, outcome: Outcome, implementation: str, started: float) -> None:
    size, seconds = total_tokens(outcome.output), time.monotonic() - started
    event = accounting.event(
        s, "client", _ASKED, implementation, tokens_before=s.tokens, tokens_after=size, seconds=seconds
    )
    s.services.ledger.note(accounting.conversation(s), event)


async def _serve(s: Situation, lifecycle: Lifecycle, sink: Sink) -> None:
    before = s.tokens
    # The item outlives any model, so it holds nothing opaque.
    producer = s.settings.producer if s.settings.producer in MODEL_FREE else "summary"
    await lifecycle.compact(s, replace(_ASKED, producer=producer))
    sealed = s.sealed()
    kept = [item for item in s.history.items[-1:] if item.kind is Kind.USER] if s.incoming.compact_endpoint else []
    response = reply.own_response(s.envelope.model, [item.value for item in [*kept, sealed]], before, s.tokens)
    if s.account in s.services.accepted:
        observer = Observer(s)
        await observer.accept()
        await observer.conclude(
            Outcome(0, response, ended=True), Disguise(), None, outside=bool(s.envelope.conversation)
        )
    headers = CIMultiDict(answer_headers(s))
    if not s.incoming.compact_endpoint and (s.envelope.streams or s.incoming.line.is_socket):
        await sink.begin(200, CIMultiDict(headers, **{"content-type": "text/event-stream"}))
        return await sink.send(reply.as_stream(response))
    headers["content-type"] = "application/json"
    body = reply.as_compacted(response) if s.incoming.compact_endpoint else response
    return await sink.whole(200, headers, jsonio.dumps(body))
