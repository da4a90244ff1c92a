"""One request as the stages see it: its history, its view, and how full the window is."""

import functools
import time
from dataclasses import dataclass, field

from foldline.codec import tokens
from foldline.context import clients, counting, decision, recall, sizes
from foldline.context.body_cache import Body
from foldline.context.budgets import Space
from foldline.context.history import History
from foldline.context.redaction import Redactor
from foldline.context.sizes import Size
from foldline.context.view import View
from foldline.engine.services import Services
from foldline.formats.items import Item, Kind, image_surplus, most_tokens, total_tokens
from foldline.formats.responses import request, tool_secrets, tools
from foldline.formats.responses.request import Changes, Envelope
from foldline.policy import Policy, Resolved, Settings
from foldline.responses.chains import Chain
from foldline.state.conversations import Trail
from foldline.state.limits import Ceiling, Limit
from foldline.state.ports import Incoming
from foldline.store.records import Record

_RECALL_TOOL = tools.recall_tool(recall.DESCRIPTION)


@functools.cache
def _recall_tool_tokens() -> int:
    return tokens.count(_RECALL_TOOL.decode())


@dataclass(eq=False)
class Situation:
    services: Services
    incoming: Incoming
    id: str
    policy: Policy
    resolved: Resolved
    account: str
    payer: str
    tenant: str  # whose checkpoints it may use
    body: Body
    extends: Body | None  # the cached body that this one repeats
    chain: Chain | None
    blind: bool  # part of the history is upstream and out of reach, so it can't be compacted
    trail: Trail
    view: View
    comp_hash: str
    losses: int  # the ledger's, as it began
    incompatible: bool = False  # the latest checkpoint holds an item that this model can't read
    larger_model: str = ""  # the model of the step before, if its window is larger
    stated: list[Limit] = field(default_factory=list)
    extra: list[Item] = field(default_factory=list)  # earlier rounds of this response
    unsaved: list[Record] = field(default_factory=list)  # kept only if the upstream accepts the request
    lead: Item | None = None  # a compaction item that the client asked for
    ceiling: Ceiling = field(default_factory=Ceiling)
    overflowed: bool = False
    rejected: str = ""  # a checkpoint whose provider's item the upstream can no longer read
    started: float = field(default_factory=time.monotonic)
    overflowed_unseen: bool = False  # one of them may be the fault of a file or a reference
    # Set by `measure`.
    estimate: int = 0  # of all that is sent, by Foldline's own count
    is_rough: bool = False
    fixed: int = 0  # the part of it that no compaction can shrink
    offers_recall: bool = False

    @property
    def settings(self) -> Settings:
        return self.resolved.settings

    @property
    def envelope(self) -> Envelope:
        return self.body.envelope

    @property
    def history(self) -> History:
        return self.view.history

    @functools.cached_property
    def redact(self) -> Redactor:
        holders = filter(tool_secrets.may_hold_secrets, self.history.preamble + self.history.items)
        tools = [self.envelope.values.get("tools"), *(item.value.get("tools") for item in holders)]
        return self.services.redactor(self.incoming.caller, self.settings, tools)

    @property
    def sent_window(self) -> str:
        """The checkpoint that the upstream is sent. In shadow it gets none."""
        return "" if self.resolved.settings.shadow else self.view.window_id

    @property
    def records_are_intact(self) -> bool:
        """If the ledger has lost writes since it began, it may refer to lost records, so only its usage is kept."""
        return self.losses == self.services.ledger.losses

    @property
    def warms_up(self) -> bool:
        return self.envelope.warms_up and self.incoming.line.is_socket

    @property
    def is_answered_locally(self) -> bool:
        """So its success says nothing of the credential."""
        return self.warms_up and not self.incoming.line.passes_ids

    @property
    def can_compact(self) -> bool:
        return self.history.first_output is not None and not (self.blind or self.incoming.under_way)

    @property
    def can_recall(self) -> bool:
        if not self.settings.recall or self.envelope.background or self.incoming.compact_endpoint or self.lead:
            return False
        if names := self.envelope.tool_names:
            return tools.RECALL not in names
        return any(item.kind is Kind.SETUP for item in self.history.preamble + self.view.replacement)

    @property
    def serves_threshold(self) -> bool:
        """The client asked the upstream to compact at a threshold, and the upstream can't."""
        asked = self.envelope.compact_threshold is not None and not self.settings.shadow
        return asked and (self.account, request.CONTEXT_MANAGEMENT) in self.services.lacking

    def changes(self, *, recall: bool = True) -> Changes:
        """What policy changes in the envelope."""
        if self.settings.shadow:
            return {}
        removed = [name for name in request.OWN_FORGETTING if self.settings.locks(name)]
        if self.serves_threshold:
            removed.append(request.CONTEXT_MANAGEMENT)
        changes = request.without(self.envelope, removed)
        return {**changes, **self.envelope.with_tool(_RECALL_TOOL)} if recall and self.offers_recall else changes

    def sealed(self) -> Item:
        """The view as a compaction item for the client to hold."""
        items = self.view.replacement + self.view.between(self.view.cursor)
        state = (window.checkpoint.summary, window.checkpoint.memory) if (window := self.view.window) else (b"", b"")
        return self.services.seals.seal(items, self.history, self.trail.conversation.id, *state)

    def measure(self, *, roughly: bool = False) -> None:
        """Counts anew, after any change to what is sent.

        A rough measure is an upper bound. Most requests are so far below the limit that it settles the matter, and
        their new items are counted after the answer is on its way.
        """
        self.is_rough = roughly
        self.offers_recall = bool(self.view.window) and not self.settings.shadow and self.can_recall
        self.fixed = self.envelope.tokens + total_tokens(self.history.preamble)
        items = self.view.replacement + self.view.between(self.view.cursor) + self.extra
        size = most_tokens(items) if roughly else total_tokens(items)
        self.estimate = self.fixed + self.recall_tokens + size - image_surplus(items, self.envelope.model)

    def refine(self) -> None:
        if self.is_rough:
            self.measure()

    @property
    def recall_tokens(self) -> int:
        return _recall_tool_tokens() if self.offers_recall else 0

    @property
    def ratio(self) -> float:
        return self.services.limits.ratio(self.tenant, self.envelope.model)

    @property
    def tokens(self) -> int:
        return counting.corrected(
            self.estimate, self.ratio, self.trail.reading, self.view.window_id, self.envelope.model
        )

    @property
    def limit(self) -> int | None:
        limit = self.services.limits.for_input(self.stated, self.tenant, self.envelope.model, self.envelope.output_cap)
        seen, model, by_bytes = self.incoming.caller.seen, self.envelope.model, 0
        own = None if self.services.limits.is_given(self.policy, model) else clients.own_limit(seen, model)
        if most_bytes := self.size_limit.bytes:  # media is dealt with apart, so only text turns into tokens
            text_bytes = self.size.bytes - sum(item.media[1] for item in self.view.items() + self.extra)
            by_bytes = max(self.tokens * most_bytes // text_bytes, 1)
        return min(filter(None, (limit, own, self.ceiling.tokens, by_bytes)), default=None)

    @property
    def size(self) -> Size:
        return sizes.size_of(self.view.items() + self.extra, self.envelope.size + len(_RECALL_TOOL))

    @property
    def size_limit(self) -> Size:
        return self.services.limits.size_limit(self.tenant, self.envelope.model).lowered(self.ceiling.size)

    @property
    def fill(self) -> float:
        return self.size.share_of(limit) if any(limit := self.size_limit) else 0

    @property
    def pressure(self) -> decision.Pressure:
        window = self.view.window
        last_size = window.checkpoint.tokens_after if window else self.fixed
        serves = self.serves_threshold and not self.settings.locks(request.CONTEXT_MANAGEMENT)
        return decision.Pressure(
            self.tokens, self.limit, last_size, self.envelope.compact_threshold if serves else None, self.fill
        )

    @property
    def space(self) -> Space:
        fixed = self.fixed + total_tokens(self.extra) + (_recall_tool_tokens() if self.can_recall else 0)
        size = self.size_limit.less(sizes.size_of(self.history.preamble + self.extra, self.envelope.size))
        return decision.space(self.pressure, self.settings, fixed, max(self.ratio, 1), size)
