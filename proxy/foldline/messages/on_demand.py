"""Anthropic's on-demand compaction: the conversation's own request with one more field, for one signed block."""

from foldline.compaction.producers.base import OwnCall, Producer, ProducerInput
from foldline.compaction.producers.fitting import ask_fitting, failure
from foldline.context.notes import ProducerOutput
from foldline.errors import ProducerError
from foldline.formats.messages import compaction
from foldline.formats.messages.envelope import of_messages
from foldline.formats.messages.summary import MessagesSummaryPlan

_NAME = "on_demand"


async def _produce(given: ProducerInput) -> ProducerOutput:
    plan = MessagesSummaryPlan.first(of_messages(given.envelope), given.model, given.summary_tokens)
    outcome, unseen = await ask_fitting(given, OwnCall("compact", plan.on_demand(given.prompt), plan.sent))
    if not outcome.completed:
        raise failure(outcome, unsupported=compaction.is_lacking(outcome.status, outcome.error))
    if len(blocks := outcome.compactions) != 1:
        raise ProducerError(f"{len(blocks)} compaction blocks", unsupported=not blocks)
    if not blocks[0].text.strip():
        raise ProducerError("empty or refused")
    return ProducerOutput(_NAME, "", blocks, given.compaction_family, unseen)


PRODUCERS = (Producer(_NAME, _produce, is_opaque=True),)
