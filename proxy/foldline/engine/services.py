"""What all requests share: the upstream, the store, policy and the caches."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cachetools import LRUCache, TTLCache

from foldline import policy
from foldline.context.body_cache import BodyCache
from foldline.context.redaction import Redactor
from foldline.engine.deferred import Afterwards
from foldline.formats.responses import tool_secrets
from foldline.policy import PolicySource, Resolved
from foldline.responses.chains import Chains
from foldline.responses.conversations import HeldConversations
from foldline.responses.sealed_items import Seals
from foldline.state import accounts
from foldline.state.conversations import Trails
from foldline.state.limits import Limits
from foldline.state.ports import Caller
from foldline.store.async_store import Ledger
from foldline.store.records import OperatorCommand
from foldline.upstream.client import Upstream


@dataclass(frozen=True)
class Services:
    upstream: Upstream
    ledger: Ledger
    policies: PolicySource
    limits: Limits
    seals: Seals
    bodies: BodyCache
    trails: Trails
    chains: Chains
    held: HeldConversations
    afterwards: Afterwards = field(default_factory=Afterwards)
    orders: dict[str, OperatorCommand] = field(default_factory=dict)  # by conversation
    # Accounts whose credential the upstream has accepted.
    accepted: TTLCache[str, bool] = field(default_factory=lambda: TTLCache(65_536, 3_600))
    # By account: the kinds of compaction that the upstream turned out not to have.
    lacking: TTLCache[tuple[str, str], bool] = field(default_factory=lambda: TTLCache(65_536, 3_600))
    # By account: background responses whose output is still to be counted.
    unsettled: TTLCache[str, list[str]] = field(default_factory=lambda: TTLCache(65_536, 86_400))
    # By lineage, or by payer and period: the tokens that the store last said were spent.
    spent: LRUCache[object, int] = field(default_factory=lambda: LRUCache(65_536))
    settling: set[str] = field(default_factory=set)  # those being counted now

    def identify(self, caller: Caller) -> accounts.Identity:
        return accounts.identify(self.ledger.store.secret, self.upstream.name, caller, self.policies.current)

    def redactor(self, caller: Caller, settings: policy.Settings, tool_lists: Iterable[object] = ()) -> Redactor:
        in_tools = accounts.secrets_among(named for tools in tool_lists for named in tool_secrets.named_secrets(tools))
        return Redactor(settings.redact, [*self.identify(caller).secrets, *in_tools])

    def settings_for(self, caller: Caller, account: str, model: str) -> Resolved:
        client = caller.seen.get("user-agent", "")
        return self.policies.current.resolve(policy.RequestFacts(model, account, client, caller.seen))
