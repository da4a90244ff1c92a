"""The producers that call no model, and so never fail."""

from foldline.compaction.producers.base import Producer, ProducerInput
from foldline.context.notes import ProducerOutput


async def _baseline(given: ProducerInput) -> ProducerOutput:
    """The memory and the user's messages stand for the steps. Any earlier summary stays."""
    return ProducerOutput("baseline")


async def _reset(given: ProducerInput) -> ProducerOutput:
    return ProducerOutput("reset", starts_afresh=True)


BASELINE = Producer("baseline", _baseline, calls_model=False)
RESET = Producer("reset", _reset, calls_model=False, keeps_recent_steps=False)
