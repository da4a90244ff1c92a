"""Get output from the best producer that works, and make its calls.

The policy's producer is tried with its own model and then with the request's. The last resort is `baseline`. A
producer that keeps failing is left alone for longer and longer.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import structlog
from cachetools import TTLCache

from foldline import metrics
from foldline.codec.tokens import cut_middle
from foldline.compaction.producers.base import OwnCall, Producer, ProducerInput
from foldline.compaction.producers.model_free import BASELINE, RESET
from foldline.compaction.producers.summary import SUMMARY
from foldline.context.notes import ProducerOutput
from foldline.context.sizes import Size
from foldline.context.stand_in import ReplacementInput, what_stays
from foldline.context.user_messages import CHECKPOINT_PREFIX, is_checkpoint
from foldline.errors import ApiError, NoRoomError, ProducerError
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.outcome import Outcome, Usage
from foldline.state import accounting, spans, traces
from foldline.state.accounts import Accounts
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore
from foldline.upstream.caller import PURPOSE_HEADER, read_outcome
from foldline.upstream.windows import StatedWindows, compaction_family

log = structlog.get_logger()
NativeProducers = Mapping[str, Sequence[Producer]]  # by format: the providers' own kinds of compaction, best first

_FOR_EVERY_FORMAT = (SUMMARY, BASELINE, RESET)
# In seconds, for one call and for all that one request causes. SDKs give up on the waiting request at 600.
_LONGEST_CALL, LONGEST_WAIT = 240, 360
_FIRST_REST, _LONGEST_REST = 5, 300
_MOST_OVERSIZE, _OVERSIZE_SECONDS = 4, 600


class Candidate(NamedTuple):
    """A producer, with the model that it would call."""

    producer: Producer
    model: str


class Fallback:
    """Chooses producers, runs them in order, and remembers which ones fail for each account."""

    def __init__(
        self, native: NativeProducers, store: AsyncStore, accounts: Accounts, windows: StatedWindows, limits: Limits
    ) -> None:
        self._native, self._store, self._accounts = native, store, accounts
        self._windows, self._limits = windows, limits
        self._oversize: TTLCache[str, list[float]] = TTLCache(65_536, _OVERSIZE_SECONDS)  # when each account sent one
        # How often each has failed in a row, and until when it rests.
        self._failures: TTLCache[tuple[str, Candidate], tuple[int, float]] = TTLCache(65_536, 2 * _LONGEST_REST)

    def named(self, prompt: Prompt, name: str) -> list[Producer]:
        """`auto`, or a kind of compaction that this format lacks, means the provider's own and then a summary."""
        native = self._native.get(prompt.request.format.name, ())
        return [each for each in (*native, *_FOR_EVERY_FORMAT) if each.name == name] or [*native, SUMMARY]

    def candidates(self, prompt: Prompt, producers: list[Producer], first_model: str) -> list[Candidate]:
        """Those worth trying now."""
        request = prompt.request
        holds_opaque = request.history.has_compaction or any(
            item.kind is Kind.COMPACTION for item in prompt.view.replacement
        )
        found = []
        for producer in producers:
            preferred = request.settings.summary_model if producer is SUMMARY else None
            for model in dict.fromkeys([first_model or preferred or request.model, request.model]):
                is_foreign = compaction_family(request.policy, model) != request.compaction_family
                _, resting_until = self._failures.get((request.account, Candidate(producer, model)), (0, 0))
                is_out = (
                    time.monotonic() < resting_until or (request.account, producer.name) in self._accounts.unsupported
                )
                if not (is_out or (is_foreign and (holds_opaque or producer.is_opaque))):
                    found.append(Candidate(producer, model))
        return found

    async def produce(self, prompt: Prompt, fold: int, candidates: list[Candidate]) -> ProducerOutput:
        request, failed = prompt.request, list[str]()
        for candidate in candidates:
            producer, model = candidate
            if producer.calls_model and time.monotonic() > request.started + LONGEST_WAIT:
                failed.append(f"{producer.name} with {model}: no time left")
                continue
            try:
                output = await producer.produce(await self._input(prompt, fold, candidate))
                if total_tokens(output.opaque) > self._limits.budget(prompt).usable // 2:
                    raise ProducerError("its item would crowd the window")
            except ProducerError as error:
                failed.append(f"{producer.name} with {model}: {error}")
                self._failed(prompt, candidate, error)
                continue
            self._failures.pop((request.account, candidate), None)
            return replace(output, summary=request.redact(output.summary), detail="; ".join(failed))
        return ProducerOutput(BASELINE.name, detail="; ".join(failed) or "every producer is resting")

    def _failed(self, prompt: Prompt, candidate: Candidate, error: ProducerError) -> None:
        request, name = prompt.request, candidate.producer.name
        metrics.FAULTS.labels("producer").inc()
        conversation = request.conversation.record.id
        log.warning(
            "producer_failed", conversation=conversation, producer=name, model=candidate.model, cause=str(error)
        )
        if isinstance(error, NoRoomError):
            return
        if error.unsupported:
            self._accounts.unsupported[request.account, name] = True
        count, _ = self._failures.get((request.account, candidate), (0, 0))
        rest = max(_FIRST_REST * 2 ** min(count - 1, 10) if count else 0, error.retry_after)
        self._failures[request.account, candidate] = count + 1, time.monotonic() + min(rest, _LONGEST_REST)

    async def _input(self, prompt: Prompt, fold: int, candidate: Candidate) -> ProducerInput:
        request, view, model = prompt.request, prompt.view, candidate.model
        key, summary_tokens = (request.tenant, model), self._limits.budget(prompt).budget("summary")
        stated = await self._windows.of(request.policy, request.caller, request.account, model, request.history.weight)
        limit = self._limits.for_input(key, stated, 0) or 2 * self._limits.pressure(prompt).tokens + 10_000
        if prompt.ceiling and prompt.ceiling.tokens and model == request.model:  # this call has no large output cap
            limit = min(limit, prompt.ceiling.tokens + request.envelope.output_cap)
        steps = view.between(view.cursor, fold)
        if candidate.producer.is_opaque:  # what it makes can't be redacted afterwards
            steps = await asyncio.to_thread(request.redact.items, steps)
        # A long history that is seen for the first time has only been sampled.
        size = await asyncio.to_thread(total_tokens, steps) if candidate.producer.calls_model else 0
        layout = ReplacementInput(
            view, self._limits.budget(prompt), request.settings, request.redact, prompt.can_recall, index=True
        )
        stays = await asyncio.to_thread(what_stays, layout, fold) if candidate.producer is SUMMARY else ""
        return ProducerInput(
            send=partial(self._send, prompt, model, bool(stated)),
            format=request.format,
            envelope=request.envelope,
            model=model,
            compaction_family=request.compaction_family,
            limit=int(limit / max(self._limits.ratio(key), 1)) - request.envelope.tokens - prompt.recall_tokens,
            size_limit=self._limits.size_limit(prompt).less(Size(request.envelope.size + 1_000)),
            preamble=prompt.preamble,
            kept=prompt.preamble + view.replacement + _crowded_out(prompt, summary_tokens),
            steps=steps,
            prompt=request.settings.summary_prompt,
            what_stays=stays,
            summary_tokens=summary_tokens,
            most_calls=self._most_calls(prompt, size > limit) if candidate.producer is SUMMARY else 1,
        )

    def _most_calls(self, prompt: Prompt, is_oversize: bool) -> int:
        """An account that keeps sending histories past the window gets one call for each, as for any other."""
        account, now = prompt.request.account, time.monotonic()
        recent = [at for at in self._oversize.get(account, ()) if now - at < _OVERSIZE_SECONDS]
        if len(recent) >= _MOST_OVERSIZE:
            return 1
        self._oversize[account] = recent + [now] * is_oversize
        return prompt.request.settings.summary_calls

    async def _send(self, prompt: Prompt, model: str, is_stated: bool, call: OwnCall, items: list[Item]) -> Outcome:
        with spans.within("chat", "CLIENT") as span:
            if span:
                traces.describe_call(span, prompt.request, model)
                span.describe({"foldline.purpose": call.purpose})
            outcome = await self._call(prompt, model, is_stated, call, items)
            if span:
                traces.describe_outcome(span, outcome)
            return outcome

    async def _call(self, prompt: Prompt, model: str, is_stated: bool, call: OwnCall, items: list[Item]) -> Outcome:
        request = prompt.request
        caller, envelope = request.caller, request.envelope
        body = envelope.body(items, {**prompt.with_rules, **prompt.with_recall, **call.changes})  # as the cache has it
        headers = {**envelope.own_call_headers(caller.seen, model), **call.headers, PURPOSE_HEADER: call.purpose}
        headers.update(envelope.headers_for(items, call.changes, caller.seen))
        estimate = total_tokens(items) + envelope.tokens
        guessed = round(estimate * self._limits.ratio((request.tenant, model)))
        patience = min(caller.upstream.timeout, _LONGEST_CALL, request.started + LONGEST_WAIT - time.monotonic())
        try:
            async with asyncio.timeout(patience):
                answer = await caller.post(
                    call.path or caller.endpoint or request.format.path, body, headers, streams=not call.path
                )
                outcome = await read_outcome(answer, request.format.reply(hold=True))
        except (ApiError, TimeoutError) as error:
            if isinstance(error, ApiError) and error.status != 504:
                raise ProducerError(error.code, retryable=error.status == 502) from None
            if request.account in self._accounts.accepted:  # the upstream bills what it was still working on
                await self._bill(prompt, call.purpose, model, Usage(guessed))
            raise ProducerError("timeout") from None
        self._limits.learn_from_own_call((request.tenant, model), items, estimate, outcome, is_stated=is_stated)
        if outcome.overflow:
            metrics.OVERFLOWS.inc()
        if outcome.status < 300 and (outcome.succeeded or not outcome.overflow):
            usage = outcome.usage if outcome.usage.input else Usage(guessed, 0, total_tokens(outcome.output))
            await self._bill(prompt, call.purpose, model, usage)
        return outcome

    async def _bill(self, prompt: Prompt, purpose: str, model: str, usage: Usage) -> None:
        state = prompt.request.conversation
        self._accounts.accepted[prompt.request.account] = True
        # The request may be long gone, so it must not describe a conversation that has moved on.
        record = accounting.conversation(prompt) if state.is_new else state.record
        await self._store.commit(record, accounting.turn(prompt, purpose, model, usage))


def _crowded_out(prompt: Prompt, summary_tokens: int) -> list[Item]:
    """The last checkpoint's summary or opaque item, if a large input left no room to show it."""
    if not prompt.view.checkpoint:
        return []
    notes, shown = prompt.view.checkpoint.notes, prompt.view.replacement
    summary = cut_middle(notes.summary, summary_tokens)
    opaque = [item for item in notes.opaque if all(item.raw != each.raw for each in shown)]
    if not summary or any(is_checkpoint(item) and summary in item.text for item in shown):
        return opaque
    return [*opaque, prompt.request.format.message(f"{CHECKPOINT_PREFIX} The summary so far:\n{summary}")]
