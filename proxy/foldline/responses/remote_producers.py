"""The provider's own compaction: by its compact endpoint (v1), or by a trigger in an ordinary request (v2)."""

import asyncio

from foldline.compaction.producers.base import OwnCall, Producer, ProducerInput
from foldline.compaction.producers.fitting import ask_fitting, failure
from foldline.context.notes import ProducerOutput
from foldline.errors import ProducerError
from foldline.formats import steps
from foldline.formats.outcome import Outcome
from foldline.formats.responses import endpoints, failures
from foldline.formats.responses.compaction_items import TRIGGER, survives_remote_compaction
from foldline.formats.responses.envelope import of_responses

_RETRY_PAUSES = (0.1, 0.4)  # compaction is slow, so a broken stream gets two more tries at most


async def _by_endpoint(given: ProducerInput) -> ProducerOutput:
    changes = of_responses(given.envelope).compact_call(given.model)
    outcome, unseen = await _ask(given, OwnCall("compact", changes, list, endpoints.COMPACT), ())
    if not outcome.compactions:
        raise ProducerError("no compaction item")
    opaque = steps.detached(list(filter(survives_remote_compaction, outcome.output)))
    return ProducerOutput("remote_v1", "", opaque, given.compaction_family, unseen)


async def _by_trigger(given: ProducerInput) -> ProducerOutput:
    envelope = of_responses(given.envelope)
    changes = {**envelope.without_format(), **envelope.own_call(given.model)}
    outcome, unseen = await _ask(given, OwnCall("compact", changes, lambda items: [*items, TRIGGER]), _RETRY_PAUSES)
    if len(opaque := outcome.compactions) != 1:
        raise ProducerError(f"{len(opaque)} compaction items", unsupported=not opaque)
    return ProducerOutput("remote_v2", "", opaque, given.compaction_family, unseen)


async def _ask(given: ProducerInput, call: OwnCall, pauses: tuple[float, ...]) -> tuple[Outcome, int]:
    try:
        outcome, unseen = await ask_fitting(given, call)
        if not outcome.completed:
            raise failure(outcome, unsupported=failures.lacks_compaction(outcome.status, outcome.error))
    except ProducerError as error:
        if not (error.retryable and pauses):
            raise
        await asyncio.sleep(pauses[0])
        return await _ask(given, call, pauses[1:])
    return outcome, unseen


PRODUCERS = (Producer("remote_v2", _by_trigger, is_opaque=True), Producer("remote_v1", _by_endpoint, is_opaque=True))
