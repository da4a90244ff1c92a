"""Send a prompt upstream, and give the client one clean answer.

A *round* is one upstream call. There is another after a refusal that has a cure, and after a call to recall. A round
whose output the client has begun to see is never sent again.
"""

import asyncio
from collections.abc import Set
from functools import partial

from multidict import CIMultiDict

from foldline.codec import sse
from foldline.context import clients, recall
from foldline.engine.deferred import Deferred
from foldline.engine.ports import Answer, HistorySource, Sink
from foldline.engine.recall import RecallRounds
from foldline.engine.record import Recorder
from foldline.engine.request_log import LogEntry
from foldline.engine.retry import Retrier
from foldline.errors import ApiError
from foldline.formats.errors import error_object
from foldline.formats.items import Kind
from foldline.formats.outcome import Outcome
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore
from foldline.upstream.headers import Headers

_MOST_RESENDS = 8


def answer_headers(prompt: Prompt) -> dict[str, str]:
    request, checkpoint = prompt.request, prompt.view.checkpoint_id
    if request.is_on_trial and not request.conversation.head:
        return {}
    headers = {"x-foldline-conversation": request.conversation.record.id, "x-foldline-window": checkpoint or "0"}
    return headers | clients.REASONING_COUNTED if checkpoint and clients.is_codex(request.caller.seen) else headers


class Forwarding:
    """One request's rounds. `prompt` is replaced whenever a round calls for another."""

    def __init__(
        self,
        retrier: Retrier,
        recorder: Recorder,
        limits: Limits,
        deferred: Deferred,
        store: AsyncStore,
        prompt: Prompt,
        source: HistorySource,
        sink: Sink,
        entry: LogEntry,
    ) -> None:
        self._retrier, self._recorder, self._limits, self._deferred = retrier, recorder, limits, deferred
        self.prompt, self._source, self._sink, self._entry = prompt, source, sink, entry
        source.begin(hold=prompt.request.can_compact and not source.loaded.may_detach)
        self._reply, self._recalls = source.reply, RecallRounds(prompt.request.settings.recall_rounds, store)
        self._answer: Answer | None = None
        self._unsent = b""  # frames that came with the final event, and go out with it
        self._resends = 0
        self._sent_recall = False
        self._optional_fields: Set[str] = set()  # those of the last body that it could have gone without
        self._is_accepted = self._has_begun = self._is_uncounted = False
        # Another replica may get a new conversation's next step, and a quota must see this one.
        self._counts_at_once = prompt.request.conversation.is_new or prompt.request.settings.quota.is_set

    async def run(self) -> Outcome:
        try:
            await self._rounds()
        except ApiError as error:
            await self._count_now()
            if not (self._has_begun or self._unsent):
                raise
            await self._show(self._reply.failure(error_object(error)), last=True)
            self._reply.outcome.status = error.status
        finally:
            outcome, self._entry.prompt = self._reply.outcome, self.prompt
            self._entry.outcome = outcome
            self._deferred.add(self._count)
            if outcome.ended or outcome.error:  # many clients hang up at the final event
                self._entry.status = outcome.status
                self._deferred.add(partial(self._source.finished, self.prompt, outcome))
            if self._answer:
                await self._answer.aclose()
        self._entry.status = outcome.status
        return outcome

    async def _rounds(self) -> None:
        while True:
            answer, outcome = await self._round(), self._reply.outcome
            if not self._reply.has_output and (outcome.error or outcome.status >= 400 or outcome.could_be_overflow):
                self._is_uncounted = bool(outcome.usage.input)
                if await self._retries(outcome):
                    continue
            if not (await self._commit_if_accepted() and await self._resumes(outcome)):
                return await self._finish(answer, outcome)

    async def _round(self) -> Answer:
        await self._show(b"")
        if self._answer:
            await self._answer.aclose()
        body, reply = self._body(), self._reply
        try:
            answer = self._answer = await self._source.transport.send(body)
            if answer.streamed:
                reply.begin(answer.status)
                self._is_uncounted = True
                await self._relay(answer)
            else:
                reply.take_body(answer.status, await answer.read())
                self._is_uncounted = answer.status < 300
        except (asyncio.CancelledError, ApiError) as error:
            gave_up = not isinstance(error, ApiError) or error.status == 504
            if gave_up and not (self._is_uncounted and (self._is_accepted or reply.outcome.id)):
                self._is_uncounted = False  # the upstream bills what it was still working on
                self._entry.usage = self._recorder.count(self.prompt, None)
            raise
        return answer

    def _body(self) -> bytes | None:
        """None where the client's own bytes will do."""
        prompt, request = self.prompt, self.prompt.request
        changes = {**request.envelope.without_forgetting(request.settings.locks), **prompt.with_rules}
        silent_limit = min((window.tokens for window in request.windows if window.truncates), default=0)
        # Until a checkpoint or a quota needs the upstream's count, the client's bytes matter more.
        needs_usage = prompt.view.checkpoint or request.settings.quota.is_set
        optional = dict(request.envelope.with_usage() if needs_usage else {})
        self._sent_recall = prompt.offers_recall and self._recalls.is_offered
        if not prompt.is_rough and (prompt.offers_recall or (silent_limit and request.can_rewrite)):
            tokens, limit, *_ = self._limits.pressure(prompt)
            if silent_limit and tokens > silent_limit:
                raise request.format.overflow_error()
            # At the very edge of the window, the tool's own definition must not be what overflows.
            self._sent_recall &= tokens <= (limit or tokens)
        if self._sent_recall:
            changes |= prompt.with_recall
            if not self._recalls.is_open and all(item.kind is not Kind.SETUP for item in prompt.view.items()):
                optional |= request.envelope.own_tools_only()
        self._optional_fields = optional.keys() - request.conversation.refused_fields
        changes |= {name: optional[name] for name in self._optional_fields}
        if not (outgoing := self._source.outgoing(prompt, changes)):
            return None
        self._reply.expect(request.envelope, outgoing[1], recall.NAME if prompt.offers_recall else "")
        return request.envelope.body(*outgoing, request.body.joined)

    async def _relay(self, answer: Answer) -> None:
        reply, framer = self._reply, sse.Framer()
        while not reply.over and (chunk := await answer.chunk()):
            self._unsent = reply.feed(framer.feed(chunk))
            if not reply.over:
                await self._show(b"")
        if rest := framer.rest(raw=reply.over):
            self._unsent += reply.feed(rest)

    async def _retries(self, outcome: Outcome) -> bool:
        self._resends += 1
        if self._resends > _MOST_RESENDS:
            return False
        refused = {name for name in self._optional_fields if name == "tool_choice" or name in str(outcome.error)}
        if refused and outcome.status in (400, 422) and not outcome.overflow:
            self.prompt.request.conversation.refused_fields |= refused
            return True
        cured = await self._retrier.cured(self.prompt, self._source, sent_recall=self._sent_recall)
        self.prompt = cured or self.prompt
        return cured is not None

    async def _commit_if_accepted(self) -> bool:
        """Whether the upstream accepted the prompt. If so, its checkpoint is committed."""
        outcome = self._reply.outcome
        if outcome.status >= 300 or (outcome.error and (outcome.overflow or not self._reply.has_output)):
            return False
        if not self._is_accepted:
            self._is_accepted = True
            self._recorder.accept(self.prompt, self._source.loaded)
        self.prompt = await self._recorder.keep_checkpoint(self.prompt)
        return True

    async def _resumes(self, outcome: Outcome) -> bool:
        """Does what must be done before the client sees the end. True if the model goes on, after recall."""
        recalls = self._recalls if self._recalls.count or self._reply.called_hidden_tool else None
        if recalls and outcome.succeeded:
            self._count("recall" if recalls.will_resume(outcome) else "turn")
            prompt, alone = self.prompt.exact(), self._source.shown_items_stand_alone
            if resumed := await recalls.take(prompt, outcome, self._limits.budget(prompt), hide_reasoning=alone):
                self.prompt = resumed
                self._reply.next_round()
                return True
        if self._counts_at_once:
            self._count()
        if outcome.succeeded and (recalls or self._source.loaded.keeps_answer):
            await self._recorder.conclude(self.prompt, self._source, recalls)
        await self._count_now()
        return False

    def _count(self, purpose: str = "turn") -> None:
        """An answer that had begun is billed, whoever broke it off."""
        outcome = self._reply.outcome
        if self._is_uncounted and (self._is_accepted or (outcome.id and (outcome.usage.input or not outcome.error))):
            self._is_uncounted = False
            if self._source.loaded.generates or outcome.output:
                self._entry.usage = self._recorder.count(self.prompt, outcome, purpose)

    async def _count_now(self) -> None:
        if self._counts_at_once:
            self._count()
            await self._recorder.flush()

    async def _show(self, frames: bytes, *, last: bool = False) -> None:
        frames, self._unsent = self._unsent + frames, b""
        if frames and not self._has_begun:
            if await self._commit_if_accepted() and self._source.loaded.may_detach and self._reply.outcome.pending:
                self._count()
                await self._recorder.conclude(self.prompt, self._source, None)
            self._has_begun = True
            await self._sink.begin(200, self._headers())
        if frames:
            await self._sink.send(frames, last=last)

    async def _finish(self, answer: Answer, outcome: Outcome) -> None:
        reply = self._reply
        if not answer.streamed and not self._has_begun:
            await self._sink.whole(answer.status, self._headers(), reply.body())
        elif not answer.streamed:
            await self._show(reply.failure(outcome.error or error_object(_broken())), last=True)
        elif not (outcome.ended or outcome.error) and (outcome.id or not reply.started):
            raise _broken()
        else:
            await self._show(reply.finish(), last=answer.is_exhausted)
            while self._has_begun and (chunk := await answer.trailing()):
                await self._sink.send(chunk)

    def _headers(self) -> Headers:
        headers = CIMultiDict(self._answer.headers if self._answer else {})
        headers.update(answer_headers(self.prompt))
        return headers


def _broken() -> ApiError:
    return ApiError(502, "upstream_disconnected", "The upstream's stream ended before its response did.")
