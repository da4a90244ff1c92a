"""Send a request upstream, and give the client one clean response.

A round is one upstream call. There is another after an overflow that the client has seen nothing of, and after a call
to recall. A round whose output the client has begun to see is never sent again.
"""

import asyncio

from multidict import CIMultiDict

from foldline.codec import sse
from foldline.compaction.compactor import Lifecycle
from foldline.context import clients
from foldline.engine.recall import Recalling
from foldline.engine.record import Observer
from foldline.engine.retry import Mending
from foldline.engine.route import Route
from foldline.errors import ApiError
from foldline.formats.responses import failures
from foldline.formats.responses.outcome import Outcome
from foldline.formats.responses.reply import Reply
from foldline.state.ports import Answer, Headers, Sink
from foldline.state.request import Situation


def answer_headers(s: Situation) -> dict[str, str]:
    window = s.sent_window
    headers = {"x-foldline-conversation": s.trail.conversation.id, "x-foldline-window": window or "0"}
    return headers | clients.REASONING_COUNTED if window and clients.is_codex(s.incoming.caller.seen) else headers


class Forwarding:
    def __init__(self, s: Situation, lifecycle: Lifecycle, sink: Sink) -> None:
        self._s, self._sink = s, sink
        self.observer, self._recalling, self._route = Observer(s), Recalling(s), Route(s)
        self._mending = Mending(s, lifecycle, self._route)
        self._reply = Reply(hold=self._mending.can_heal and not s.envelope.background)
        self._answer: Answer | None = None
        self._unsent = b""  # frames that came with the final event, and go out with it
        self._begun = self._uncounted = self._queued = False

    @property
    def outcome(self) -> Outcome:
        return self._reply.outcome

    async def run(self) -> None:
        try:
            await self._rounds()
        except ApiError as error:
            self._count()
            await self.observer.commit_if_urgent()
            if not (self._begun or self._unsent):
                raise
            await self._show(self._reply.failure(failures.error_object(error)), last=True)
            self.outcome.status = error.status
        finally:
            self._s.services.afterwards.add(self._count)
            if self._answer:
                await self._answer.close()

    async def _rounds(self) -> None:
        while True:
            answer = await self._round()
            outcome = self.outcome
            if self._is_refused:
                self._uncounted = bool(outcome.usage.input)
                if await self._mending.mend(outcome):
                    continue
            if self._is_accepted:
                await self.observer.accept()
                if await self._resumes():
                    continue
            return await self._finish(answer)

    @property
    def _is_refused(self) -> bool:
        outcome = self.outcome
        return not self._reply.has_output and bool(outcome.error or outcome.status >= 400 or outcome.could_be_overflow)

    @property
    def _is_accepted(self) -> bool:
        outcome = self.outcome
        return outcome.status < 300 and not (outcome.overflow or (outcome.error and not self._reply.has_output))

    async def _round(self) -> Answer:
        s, reply = self._s, self._reply
        await self._show(b"")
        if self._answer:
            await self._answer.close()
        if any(limit.truncates and s.tokens > limit.window for limit in s.stated) and not s.settings.shadow:
            raise failures.overflow_error()
        if s.lead and not reply.disguise.earlier:
            reply.disguise.earlier = [s.lead.value]
        body = self._route.body(reply.disguise, recall=self._recalling.is_offered, closed=not self._recalling.is_open)
        try:
            return await self._exchange(body)
        except (asyncio.CancelledError, ApiError) as error:
            gave_up = not isinstance(error, ApiError) or error.status == 504
            if gave_up and not (self._uncounted and (self.observer.accepted or self.outcome.id)):
                self._uncounted = False
                self.observer.count(Outcome(0))  # the upstream bills what it was still working on
            raise

    async def _exchange(self, body: bytes | None) -> Answer:
        reply = self._reply
        answer = self._answer = await self._s.incoming.line.send(body)
        if answer.streamed:
            reply.begin(answer.status)
            self._uncounted = True
            await self._relay(answer)
        else:
            reply.take_body(answer.status, await answer.read())
            self._uncounted = answer.status < 300
        return answer

    async def _relay(self, answer: Answer) -> None:
        reply, framer = self._reply, sse.Framer()
        while not reply.over and (chunk := await answer.chunk()):
            self._unsent = reply.feed(framer.feed(chunk))
            if not reply.over:
                await self._show(b"")
        self._unsent += reply.feed(framer.rest(raw=reply.over))

    async def _resumes(self) -> bool:
        """Does what must be done before the client sees the end. True if the model goes on, after recall."""
        outcome, disguise = self.outcome, self._reply.disguise
        recalls = any(map(disguise.hides, outcome.output_values))
        recalling = self._recalling if recalls or self._recalling.rounds else None
        if not (recalling or self._route.outside or self.observer.has_duties):
            return False
        if recalling or self.observer.counts_at_once:
            self._count("recall" if recalls and self._recalling.will_resume(outcome) else "turn")
        if recalling and outcome.succeeded and await recalling.take(outcome, outside=self._route.outside):
            disguise.next_round(outcome.response, outcome.output_values)
            return True
        if outcome.ended:
            if self._queued:
                self.observer.count_output(outcome)
            await self.observer.conclude(outcome, disguise, recalling, outside=self._route.outside)
        await self.observer.commit_if_urgent()
        return False

    def _count(self, purpose: str = "turn") -> None:
        """A response that had begun is billed, whoever broke it off."""
        if self._uncounted and (self.observer.accepted or (self.outcome.id and not self.outcome.error)):
            self._uncounted = False
            self.observer.count(self.outcome, purpose)

    async def _show(self, frames: bytes, *, last: bool = False) -> None:
        frames, self._unsent = self._unsent + frames, b""
        if frames and not self._begun:
            if self._is_accepted:
                await self.observer.accept()
            if self._s.envelope.background and self.outcome.pending:  # the client may leave now, and come back by id
                self._queued = True
                self._count()
                await self.observer.conclude(self.outcome, self._reply.disguise, None, outside=self._route.outside)
            self._begun = True
            await self._sink.begin(200, self._headers())
        if frames:
            await self._sink.send(frames, last=last)

    async def _finish(self, answer: Answer) -> None:
        reply, outcome = self._reply, self.outcome
        if not answer.streamed and not self._begun:
            await self._sink.whole(answer.status, self._headers(), reply.body())
        elif not answer.streamed:
            await self._show(reply.failure(outcome.error or failures.error_object(_broken())), last=True)
        elif not (outcome.ended or outcome.error) and (outcome.id or not reply.started):
            raise _broken()
        else:
            await self._show(reply.finish(), last=answer.is_exhausted)
            while self._begun and (chunk := await answer.trailing()):
                await self._sink.send(chunk)

    def _headers(self) -> Headers:
        headers = CIMultiDict(self._answer.headers if self._answer else {})
        headers.update(answer_headers(self._s))
        return headers


def _broken() -> ApiError:
    return ApiError(502, "upstream_disconnected", "The upstream's stream ended before its response did.")
