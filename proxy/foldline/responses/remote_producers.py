"""The provider's own compaction: by its compact endpoint (v1), or by a trigger in an ordinary request (v2)."""

import asyncio

from foldline.compaction.producers.fitting import Answered, Brief, ask_fitting
from foldline.context.notes import Material
from foldline.errors import ProducerError
from foldline.formats import steps
from foldline.formats.responses import endpoints, tools

_RETRY_PAUSES = (0.1, 0.4)  # compaction is slow, so a broken stream gets two more tries at most


async def v1(brief: Brief) -> Material:
    answered = await ask_fitting(brief, endpoints.COMPACT, "compact", brief.envelope.compact_call(brief.model), [])
    if not answered.outcome.compactions:
        raise ProducerError("no compaction item")
    opaque = steps.detached([item for item in answered.outcome.output if tools.survives_remote_compaction(item)])
    return Material("remote_v1", opaque=opaque, comp_hash=brief.comp_hash, unseen_steps=answered.unseen_steps)


async def v2(brief: Brief) -> Material:
    answered = await _triggered(brief)
    opaque = answered.outcome.compactions
    if len(opaque) != 1:
        raise ProducerError(f"{len(opaque)} compaction items", unsupported=not opaque)
    return Material("remote_v2", opaque=opaque, comp_hash=brief.comp_hash, unseen_steps=answered.unseen_steps)


async def _triggered(brief: Brief, pauses: tuple[float, ...] = _RETRY_PAUSES) -> Answered:
    try:
        changes = {**brief.envelope.without_format(), **brief.envelope.own_call(brief.model)}
        return await ask_fitting(brief, endpoints.CREATE, "compact", changes, [tools.TRIGGER])
    except ProducerError as error:
        if not (error.retryable and pauses):
            raise
    await asyncio.sleep(pauses[0])
    return await _triggered(brief, pauses[1:])
