"""Put right a refusal that the client has seen nothing of, so that the request can be sent again."""

from dataclasses import replace

from foldline import metrics
from foldline.compaction.compactor import Compactor
from foldline.engine.ports import HistorySource
from foldline.formats import steps
from foldline.formats.items import Kind
from foldline.formats.outcome import Outcome
from foldline.formats.overflow import Overflow
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt


class Retrier:
    """Knows the cure for each refusal that has one."""

    def __init__(self, compactor: Compactor, limits: Limits) -> None:
        self._compactor, self._limits = compactor, limits

    async def cured(self, prompt: Prompt, source: HistorySource, *, sent_recall: bool) -> Prompt | None:
        """The prompt to send next, or None if the client should get the refusal."""
        outcome = source.reply.outcome
        if overflow := outcome.overflow:
            metrics.OVERFLOWS.inc()
            return (
                await self._smaller(prompt.exact(), overflow, sent_recall=sent_recall)
                if prompt.request.can_compact
                else None
            )
        if repaired := source.repair(prompt):
            return await self._compactor.compact(repaired, self._compactor.decide(repaired.exact()))
        if not prompt.request.can_compact:
            return None
        if outcome.rejects_reasoning:
            return await without_stale_reasoning(prompt)
        prompt = prompt.exact()
        if _rejects_checkpoint(prompt, outcome):
            bare = await prompt.with_view(prompt.view._replace(checkpoint=None, cursor=0))
            bare = replace(bare, rejected_checkpoint=prompt.view.checkpoint_id)
            return await self._compactor.compact(bare, self._compactor.decide(bare, unreadable=True))
        # A refusal in unknown words gets one smaller resend, if nothing but the request's size explains it.
        if outcome.could_be_overflow and not prompt.ceiling and self._limits.suspects(prompt):
            return await self._smaller(prompt, Overflow(certain=False), sent_recall=False)
        return None

    async def _smaller(self, prompt: Prompt, overflow: Overflow, *, sent_recall: bool) -> Prompt | None:
        if 0 < overflow.window < min(overflow.input_tokens, prompt.request.envelope.output_cap):
            overflow = replace(overflow, shared=False)  # it blames the input alone, so it may trim a cap this large
        prompt = replace(prompt, ceiling=self._limits.learn_from_overflow(prompt, overflow))
        if overflow.shared and 0 < overflow.window <= prompt.request.envelope.output_cap + prompt.fixed:
            return None  # the output cap alone is too much, and no compaction cures that
        smaller = await self._compactor.compact(prompt, self._compactor.decide(prompt, overflowed=True))
        pressure = self._limits.pressure(prompt)
        can_drop_recall = sent_recall and pressure.tokens > (pressure.limit or 0)
        return smaller if smaller is not prompt or can_drop_recall else None


async def without_stale_reasoning(prompt: Prompt) -> Prompt | None:
    """With no reasoning from before now, here and in later requests. None if Foldline can't have been the cause.

    A refusal names only the first bad block, and no gap may open among the rest, so all of them go.
    """
    view, state = prompt.view, prompt.request.conversation
    was_changed = (
        view.checkpoint or view.hidden_calls or view.stale_reasoning or prompt.rules or state.record.checkpoint
    )
    if prompt.would_be or not (was_changed and any(item.kind is Kind.REASONING for item in prompt.items())):
        return None
    state.stale_reasoning = view.history.head, len(view.history)
    bare = replace(prompt, earlier_rounds=steps.detached(prompt.earlier_rounds))
    return await bare.with_view(view._replace(stale_reasoning=len(view.history)))


def _rejects_checkpoint(prompt: Prompt, outcome: Outcome) -> bool:
    """Whether the provider can no longer decrypt the item that it made for the prompt's checkpoint."""
    own = {item.id for item in prompt.view.checkpoint.notes.opaque} if prompt.view.checkpoint else set()
    if prompt.rejected_checkpoint or not (own and outcome.rejects_compaction_item):
        return False
    return not any(item.id and item.id not in own and item.id in str(outcome.error) for item in prompt.view.items())
