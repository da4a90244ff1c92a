"""A request, once Foldline knows whose it is and which conversation it belongs to."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypedDict

from foldline.context import recall
from foldline.context.body_reader import Body
from foldline.context.history import History
from foldline.context.redaction import Redactor
from foldline.formats.envelope import Envelope
from foldline.formats.protocols import Format
from foldline.policy import Policy, Quota, Resolved, Settings
from foldline.state.accounts import Identity, secrets_among
from foldline.state.conversations import ConversationState
from foldline.upstream import pricing
from foldline.upstream.caller import Caller
from foldline.upstream.windows import Window


class Owner(TypedDict):
    """The fields by which a record says whose it is."""

    account: str
    conversation: str
    root: str


@dataclass(frozen=True, eq=False)
class Request:
    """What the client asked for. It never changes; what is learned on the way goes into `conversation`."""

    id: str
    caller: Caller
    identity: Identity
    tenant: str  # whose checkpoints it may use
    policy: Policy
    resolved: Resolved
    body: Body
    extends: Body | None  # the cached body that this one repeats
    history: History  # whole, even where the body holds only its end
    conversation: ConversationState
    windows: list[Window]  # as stated for its model
    client_limit: int | None  # the size at which the client would compact by itself
    larger_model: str  # the model of the step before, if its window is larger
    compaction_family: str
    store_generation: int
    can_rewrite: bool  # false where part of the history is out of reach, or the upstream has already begun
    allows_recall: bool
    is_on_trial: bool = False  # it carries on another account's conversation, with a credential not yet accepted
    shadowed_producer: str = ""  # in shadow mode, the producer that policy would have used
    shadowed_quota: Quota | None = None  # and the quota that it would have enforced
    over_quota: bool = False  # that quota would have refused it
    price_step: int | None = None  # the size to stay under, because a larger request costs more for every token
    started: float = field(default_factory=time.monotonic)

    @property
    def account(self) -> str:
        """The caller's own. Its conversation's is `history.account`."""
        return self.identity.account

    @property
    def settings(self) -> Settings:
        return self.resolved.settings

    @property
    def envelope(self) -> Envelope:
        return self.body.envelope

    @property
    def model(self) -> str:
        return self.body.envelope.model

    @property
    def format(self) -> Format:
        return self.history.format

    @property
    def owner(self) -> Owner:
        record = self.conversation.record
        return {"account": self.history.account, "conversation": record.id, "root": record.root}

    @property
    def spender(self) -> Identity:
        """For quotas. What a conversation spends under a new credential counts for its first account too."""
        return self.identity._replace(account=self.history.account)

    @property
    def outline_key(self) -> bytes:
        return self.identity.outline_key(self.envelope.end_user, self.format)

    @property
    def can_compact(self) -> bool:
        return self.can_rewrite and self.history.first_output is not None

    @property
    def may_get_recall(self) -> bool:
        is_wanted = self.allows_recall and self.settings.recall
        return is_wanted and self.envelope.takes_hidden_tool and recall.NAME not in self.envelope.tool_names

    def prices(self, model: str) -> pricing.PriceList | None:
        """For a call in this request's name, to its own model or another."""
        variant = pricing.variant_of(self.envelope.values)
        return pricing.price_list(self.policy, model, str(self.caller.upstream.base), variant)

    @cached_property
    def redact(self) -> Redactor:
        in_items = [named for item in self.history.preamble for named in item.tool_secrets]
        in_items += [named for _, named in self.history.tool_secrets]
        in_tools = secrets_among(self.envelope.tool_secrets + in_items)
        return Redactor(self.settings.redact, [*self.identity.secrets, *in_tools])
