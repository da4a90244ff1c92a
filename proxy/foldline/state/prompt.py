"""What is sent upstream for a request."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from foldline.context import recall, rules, sampling, sizes
from foldline.context.sizes import NO_LIMIT, Size
from foldline.context.view import View
from foldline.formats.envelope import Changes
from foldline.formats.items import Item, Kind, image_surplus, most_tokens, total_tokens, uncounted_bytes
from foldline.state.request import Request
from foldline.store.records import Record

_FAR_PAST = 2  # times the window
_QUICKLY_COUNTED = 16_000  # bytes


class Ceiling(NamedTuple):
    """The limits that one request's own refusals suggest. They are learned only if a resend is accepted."""

    tokens: int = 0
    size: Size = NO_LIMIT
    is_certain: bool = True  # the refusal was recognised as an overflow
    is_blamed_on_unseen: bool = False  # a file or a reference of unknown size may be the cause


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """A view of the request's history, always with its size. A compaction or a retry makes a new prompt."""

    request: Request
    view: View
    # Most requests are so far below the limit that an upper bound settles it. They are counted after the answer.
    is_rough: bool = False
    client_threshold: int | None = None  # set where Foldline serves the client's own threshold for compaction
    other_family: bool = False  # the latest checkpoint was passed over, because this model can't read it
    earlier_rounds: Sequence[Item] = ()  # of this answer, with their calls to recall
    installed_by: str = ""  # the trigger of a checkpoint that was made for this request
    unsaved: Sequence[Record] = ()  # that checkpoint's records, kept only if the upstream accepts the prompt
    ceiling: Ceiling | None = None  # set once the upstream has refused the request for its size
    rejected_checkpoint: str = ""  # one whose opaque item the upstream can no longer read
    would_be: "Prompt | None" = None  # in shadow mode, what policy would have sent

    offers_recall: bool = field(init=False)
    fixed: int = field(init=False)  # tokens that no compaction can shrink
    estimate: int = field(init=False)  # of all that is sent, by Foldline's own count
    is_sampled: bool = field(init=False)  # far too large to send, so `estimate` may be some percent out

    def __post_init__(self) -> None:
        envelope, items = self.request.envelope, [*self.view.past_preamble(), *self.earlier_rounds]
        # A client that takes the checkpoint away with it leaves nothing to recall from.
        is_handed_over = self.installed_by == "client" and not envelope.is_delta
        has_folded = bool(self.view.checkpoint or self.request.conversation.record.archives)
        object.__setattr__(self, "offers_recall", has_folded and self.can_recall and not is_handed_over)
        object.__setattr__(
            self, "fixed", envelope.tokens + total_tokens(self.view.history.preamble) + rules.tokens_of(self.rules)
        )
        if self.is_rough:
            sampled, size = 0, most_tokens(items)
        else:
            sampled = self._sampled(items)
            size = sampled or self._count(items)
        object.__setattr__(self, "is_sampled", bool(sampled))
        object.__setattr__(self, "estimate", self.fixed + self.recall_tokens + size)

    def _count(self, items: Sequence[Item]) -> int:
        return total_tokens(items) - (image_surplus(items) if self.request.envelope.scales_images else 0)

    def _sampled(self, items: list[Item]) -> int:
        """Their likely size, where that is so far past the window that no error could matter. Otherwise 0."""
        far = _FAR_PAST * min((window.tokens for window in self.request.windows), default=0)
        if (
            far
            and self.view.history.weight > sampling.COUNTED_BYTES
            and self.request.can_compact
            and uncounted_bytes(items) > _QUICKLY_COUNTED
            and (likely := sampling.likely_tokens(items, self._count)) > far
        ):
            return likely
        return 0

    @property
    def can_recall(self) -> bool:
        """Only a model that has tools is given one more."""
        request, view = self.request, self.view
        has_tools = request.envelope.values.get("tools") or any(
            item.kind is Kind.SETUP for item in view.history.preamble + view.replacement
        )
        return bool(has_tools) and request.may_get_recall

    @property
    def rules(self) -> str:
        """The organisation's. They follow the client's own instructions in every request, so the cache keeps them."""
        return "" if self.would_be else rules.text_of(self.request.settings.pinned_rules)

    @property
    def preamble(self) -> list[Item]:
        own = self.view.history.preamble
        return self.request.envelope.with_rules(self.rules, own)[0] if self.rules else own

    @property
    def with_rules(self) -> Changes:
        """For a format that keeps its instructions outside the history."""
        return self.request.envelope.with_rules(self.rules, self.view.history.preamble)[1] if self.rules else {}

    @property
    def recall_tokens(self) -> int:
        return recall.tool_tokens(self.request.format) if self.offers_recall else 0

    @property
    def with_recall(self) -> Changes:
        return self.request.envelope.with_tool(recall.tool(self.request.format)) if self.offers_recall else {}

    @property
    def size(self) -> Size:
        return sizes.size_of(self.items(), self.request.envelope.size + len(recall.tool(self.request.format)))

    def items(self) -> list[Item]:
        return [*self.preamble, *self.view.past_preamble(), *self.earlier_rounds]

    def exact(self) -> Self:
        return replace(self, is_rough=False) if self.is_rough else self

    async def with_view(self, view: View) -> Self:
        """A new view may hold much that was never counted, so that is done off the event loop."""
        return await asyncio.to_thread(replace, self, view=view, is_rough=False)
