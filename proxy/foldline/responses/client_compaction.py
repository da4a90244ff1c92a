"""The client's own compaction: passed to the upstream where it has one, and served by Foldline where it hasn't."""

from dataclasses import dataclass, field, replace

from multidict import CIMultiDict

from foldline.codec import jsonio
from foldline.context import clients
from foldline.context.decision import Need
from foldline.engine.engine import Engine
from foldline.engine.forward import answer_headers
from foldline.engine.ports import HistorySource, Sink
from foldline.engine.request_log import LogEntry
from foldline.formats.items import Item, Kind
from foldline.formats.outcome import Outcome
from foldline.formats.responses import failures, reply
from foldline.formats.responses.envelope import CONTEXT_MANAGEMENT, of_responses
from foldline.responses.sealed_items import Seals
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.upstream.headers import Headers


@dataclass
class _BufferedSink:
    """Keeps an answer back until it is known to hold a compaction."""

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

    async def release(self, sink: Sink) -> int:
        if self.body is not None:
            await sink.whole(self.status, self.headers, self.body)
        else:
            await sink.begin(self.status, self.headers)
            await sink.send(b"".join(self.frames))
        return self.status


class ClientCompaction:
    """Serves `/responses/compact`, a `compaction_trigger` and `context_management`, through the engine's compactor."""

    def __init__(self, engine: Engine, seals: Seals) -> None:
        self._compactor, self._recorder, self._forwarding = engine.compactor, engine.recorder, engine.forwarding
        self._accounts, self._limits, self._seals = engine.accounts, engine.limits, seals

    async def answer(
        self, source: HistorySource, prompt: Prompt, sink: Sink, *, at_endpoint: bool, streams: bool
    ) -> int:
        """For a request that asks for a compaction and nothing else. Returns the status that the client got."""
        request, feature = prompt.request, "remote_v1" if at_endpoint else "remote_v2"
        if at_endpoint and not request.model:
            raise failures.missing_model()
        can_serve = request.can_rewrite and bool(request.history.items)
        # Under a lock, what is forgotten is for policy to decide, not for the provider.
        must_serve = (
            request.settings.locks(CONTEXT_MANAGEMENT) or (request.account, feature) in self._accounts.unsupported
        )
        if not (can_serve and must_serve):
            if (decision := self._compactor.decide(prompt)) and decision.need is Need.NOW:
                prompt = await self._compactor.compact(prompt, decision)
            forwarding = self._forwarding(prompt, source, buffered := _BufferedSink(), LogEntry(""))
            outcome = await self._compactor.delegate(prompt, feature, forwarding.run)
            if not (can_serve and _shows_lack(outcome)):
                return await buffered.release(sink)
            self._accounts.unsupported[request.account, feature], prompt = True, forwarding.prompt
        await self._serve(source, prompt, sink, at_endpoint=at_endpoint, streams=streams)
        return 200

    def sealed(self, prompt: Prompt) -> Item:
        """The prompt as a compaction item for the client to hold."""
        view, conversation = prompt.view, prompt.request.conversation.record.id
        state = (view.checkpoint.record.summary, view.checkpoint.record.memory) if view.checkpoint else (b"", b"")
        return self._seals.seal(view.past_preamble(), view.history, conversation, *state)

    def threshold(self, request: Request) -> int | None:
        """The client's `compact_threshold`, if the upstream can't act on it and policy doesn't take it away."""
        asked = of_responses(request.envelope).compact_threshold
        is_ours = asked is not None and (request.account, CONTEXT_MANAGEMENT) in self._accounts.unsupported
        return asked if is_ours and not request.settings.locks(CONTEXT_MANAGEMENT) else None

    def after_refusal(self, prompt: Prompt, outcome: Outcome) -> Prompt | None:
        """If the upstream refused `context_management`, the prompt with which Foldline serves it."""
        request = prompt.request
        if (
            prompt.client_threshold is not None
            or prompt.would_be
            or not failures.refuses_threshold(outcome.status, outcome.error)
        ):
            return None
        self._accounts.unsupported[request.account, CONTEXT_MANAGEMENT] = True
        threshold = self.threshold(request)
        return None if threshold is None else replace(prompt, client_threshold=threshold)

    def notice(self, prompt: Prompt, outcome: Outcome, *, was_asked: bool) -> None:
        """Records a compaction that passed through unsupervised, or learns that the upstream ignores a threshold."""
        request, threshold = prompt.request, of_responses(prompt.request.envelope).compact_threshold
        if not outcome.succeeded or outcome.pending:
            return
        if was_asked:
            if prompt.would_be and outcome.compactions:
                self._compactor.observe(
                    prompt.would_be, "remote_v2" if request.body.asks_compaction else "remote_v1", outcome
                )
        elif threshold is not None and outcome.compactions:
            self._compactor.observe(prompt.would_be or prompt, CONTEXT_MANAGEMENT, outcome)
        elif (
            threshold and outcome.measures_input and outcome.usage.input > threshold and prompt.client_threshold is None
        ):
            self._accounts.unsupported[request.account, CONTEXT_MANAGEMENT] = True
        elif clients.asks_own_summary(request.caller.seen):
            self._compactor.observe(prompt.would_be or prompt, "client_summary", outcome)

    def may_have_recalled(self, prompt: Prompt) -> bool:
        """Only a conversation that has had a checkpoint was ever offered recall."""
        tokens, limit, *_ = self._limits.pressure(prompt.exact())
        return prompt.request.can_compact and (bool(prompt.view.checkpoint) or tokens > (limit or tokens) // 2)

    async def _serve(
        self, source: HistorySource, prompt: Prompt, sink: Sink, *, at_endpoint: bool, streams: bool
    ) -> None:
        request, before = prompt.request, self._limits.pressure(prompt).tokens
        prompt = await self._compactor.compact(prompt, self._compactor.decide(prompt, client_asked=True))
        unanswered = [item for item in request.history.items[-1:] if item.kind is Kind.USER and at_endpoint]
        output = [item.value for item in [*unanswered, self.sealed(prompt)]]
        response = reply.own_response(request.model, output, before, self._limits.pressure(prompt).tokens)
        body = jsonio.dumps(reply.as_compacted(response) if at_endpoint else response)
        if request.account in self._accounts.accepted:
            source.begin(hold=False)
            source.reply.take_body(0, body)  # a status of 0 says that no upstream made it
            self._recorder.accept(prompt, source.loaded)
            await self._recorder.conclude(await self._recorder.keep_checkpoint(prompt), source, None)
        headers = CIMultiDict(
            answer_headers(prompt), **{"content-type": "text/event-stream" if streams else "application/json"}
        )
        if not streams:
            return await sink.whole(200, headers, body)
        await sink.begin(200, headers)
        return await sink.send(reply.as_stream(response))


def _shows_lack(outcome: Outcome) -> bool:
    """Whether the upstream refused to compact, or answered as if it hadn't been asked."""
    if outcome.error or outcome.status >= 300:
        return failures.lacks_compaction(outcome.status, outcome.error)
    return outcome.completed and not outcome.compactions
