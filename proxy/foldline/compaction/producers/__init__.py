"""Producers make a checkpoint's material: a summary, a provider's compaction item, or nothing. They install none."""

from collections.abc import Awaitable, Callable

from foldline.compaction.producers import summary
from foldline.compaction.producers.fitting import Brief
from foldline.context.notes import Material
from foldline.responses import remote_producers

Producer = Callable[[Brief], Awaitable[Material]]

MODEL_FREE = ("baseline", "reset")
PRODUCERS: dict[str, Producer] = {
    "summary": summary.produce,
    "remote_v1": remote_producers.v1,
    "remote_v2": remote_producers.v2,
}
