"""What a producer is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from foldline.context.notes import ProducerOutput
from foldline.context.sizes import Size
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome
from foldline.formats.protocols import Format


class OwnCall(NamedTuple):
    """A call that a producer makes to a model."""

    purpose: str  # "summary" or "compact"
    changes: Changes  # to the conversation's own request
    close: Callable[[list[Item]], list[Item]]  # adds what it asks for to the history
    path: str = ""  # where it isn't the format's own
    headers: Mapping[str, str] = {}


@dataclass(frozen=True, slots=True)
class ProducerInput:
    """The steps to fold, the room there is to send them, and a way to ask the upstream."""

    send: Callable[[OwnCall, list[Item]], Awaitable[Outcome]]
    format: Format
    envelope: Envelope
    model: str
    compaction_family: str
    limit: int  # tokens, for the items
    size_limit: Size
    preamble: list[Item]
    kept: list[Item]  # the preamble and the previous checkpoint, which are never dropped
    steps: list[Item]
    prompt: str | None  # the policy's own request for a summary
    what_stays: str  # of the user's messages, in words for the summariser
    summary_tokens: int
    most_calls: int  # that are answered, for steps that don't fit one


class Producer(NamedTuple):
    """A way to make a checkpoint's material. `produce` raises ProducerError if it can't."""

    name: str
    produce: Callable[[ProducerInput], Awaitable[ProducerOutput]]
    calls_model: bool = True
    is_opaque: bool = False  # only the provider can read what it makes
    keeps_recent_steps: bool = True
