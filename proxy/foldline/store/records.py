"""What the store holds: one dataclass a table, one field a column.

Digests are 16 bytes. Item lists are JSON arrays, as bytes, so that every value stays as the client wrote it.
Times are seconds since the epoch. A *lineage* is a conversation with all its forks, named by its `root`.
Money is in billionths of a US dollar, so that sums are exact.
"""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple

DOLLAR = 10**9
TURN_COST = "input_cost + cached_cost + cache_write_cost + output_cost"  # `Turn.cost` in SQL
LOST_SEGMENT = "lost"  # the segment of a link whose history had gone by the time that it was written


def public_name(field: str) -> str:
    """A field's name as a column and in JSON output, where a checkpoint's id is called `window`."""
    return "window" if field == "checkpoint" else field


def field_names(record: Any) -> list[str]:
    """Of a record or its class: its own fields, and then any `Totals`."""
    return [field.name for field in sorted(fields(record), key=lambda field: field.kw_only is True)]


class Spent(NamedTuple):
    """What counts against a quota."""

    tokens: int = 0
    cost: int = 0

    def plus(self, other: "Spent", sign: int = 1) -> "Spent":
        return Spent(self.tokens + sign * other.tokens, self.cost + sign * other.cost)


@dataclass(slots=True, kw_only=True)
class Totals:
    """What was billed and saved. The store adds it up from the turns, for each conversation and each hour of usage."""

    turns: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    own_tokens: int = 0  # input and output of Foldline's own calls
    saved_tokens: int = 0  # raw minus sent tokens, before subtracting `own_tokens`; none in shadow or oversize turns
    shadow_tokens: int = 0  # what the turns in shadow mode would have saved
    cache_write_tokens: int = 0
    input_cost: int = 0  # of the input that was neither read from the cache nor written to it
    cached_cost: int = 0
    cache_write_cost: int = 0
    output_cost: int = 0
    own_cost: int = 0
    saved_cost: int = 0  # before subtracting `own_cost`
    shadow_cost: int = 0  # what the turns in shadow mode would have saved
    unpriced_calls: int = 0  # these add nothing to any cost
    oversize_turns: int = 0
    over_quota_turns: int = 0


@dataclass(slots=True)
class Conversation(Totals):
    """One agent's run of requests, with its totals. A fork names its `parent`, and shares that one's `root`."""

    id: str
    account: str
    root: str
    parent: str = ""
    account_name: str = ""  # what policy calls the account
    label: str = ""  # an id that the client sent in a header
    client: str = ""
    model: str = ""
    head: bytes = b""  # digest of its latest request
    checkpoint: str = ""  # id of the checkpoint that its latest request used
    created_at: float = 0
    updated_at: float = 0
    expires_at: float = 0
    compactions: int = 0  # the store counts these from the events that it is given
    format: str = "responses"  # the wire format of every item in its lineage
    realm: str = ""  # a hash of what a new credential leaves the same: upstream, organisation and project
    session: str = ""  # a hash of its latest caller, and of the ids that the client gave its session and thread
    # What is known from the client's own compactions of its ancestors.
    archives: str = ""  # the segments at which their histories end, parted by spaces
    compacted_at: int = 0  # the size of the last one
    client_limit: int = 0  # the size at which the client compacts; 0 where unknown, -1 if it counts for itself

    def copy(self) -> "Conversation":
        """Without its totals, which only the store adds up. Every step makes one, and `replace` is slow."""
        return Conversation(*_own_fields(self))


_own_fields = attrgetter(*(field.name for field in fields(Conversation) if not field.kw_only))


@dataclass(slots=True)
class HistoryHashes:
    """What an answered request leaves for its history to be recognised by. It holds hashes, never content."""

    id: str
    conversation: str
    root: str
    account: str
    at: float
    outline: bytes  # of the history, without what clients tidy away
    proof: bytes  # of a random id in the answer, if it had one
    sender: str  # the caller's own account, if it carried on another's conversation
    has_call: bool
    marks: bytes  # one for each new item


@dataclass(slots=True)
class Turn:
    """One call to the upstream and what it cost. It holds counts, never content."""

    id: str
    conversation: str
    root: str
    account: str
    at: float
    # "turn" is the client's request, and "background" the output of one that finished later.
    purpose: str  # Foldline's own are "summary", "compact" and "recall"
    model: str
    digest: bytes = b""  # of its history, so that the next request finds this conversation; empty for own calls
    checkpoint: str = ""
    limit_tokens: int = 0  # 0 where unknown
    raw_tokens: int = 0  # the input as it would be with no compaction
    sent_tokens: int = 0  # the input as policy made it; in shadow mode, as it would have
    input_tokens: int = 0  # as billed
    cached_tokens: int = 0
    output_tokens: int = 0
    shadow: bool = False
    payer: str = ""  # a hash of the credential alone, without project headers; empty means the account
    cache_write_tokens: int = 0
    priced: bool = False  # if not, the model's price was unknown, and every cost is 0
    input_cost: int = 0  # of the input that was neither read from the cache nor written to it
    cached_cost: int = 0
    cache_write_cost: int = 0
    output_cost: int = 0
    saved_cost: int = 0  # negative where a checkpoint's cache write cost more than it spared
    oversize: bool = False  # the raw history was past the limit, so there is no request to have saved against
    over_quota: bool = False  # in shadow mode, a quota would have refused it
    quota: str = ""  # JSON: the policy's quota table, if it set one

    @property
    def cost(self) -> int:
        return self.input_cost + self.cached_cost + self.cache_write_cost + self.output_cost


@dataclass(slots=True)
class CheckpointInfo:
    """How and why a checkpoint was made, without its content."""

    id: str  # also called the window id in headers and JSON
    previous: str
    conversation: str
    created_at: float
    folded_items: int  # how many items lie before the fold, leading instructions aside
    policy: str
    trigger: str
    reason: str
    implementation: str
    phase: str
    tokens_before: int
    tokens_after: int


@dataclass(slots=True)
class Checkpoint(CheckpointInfo):
    """A compaction's result: a short `replacement` for the older part of a history.

    It applies to any request whose history contains the digest `anchor`. That request is sent as its leading
    instructions, then `replacement`, then its items past `cursor`.
    """

    tenant: str
    account: str
    root: str
    anchor: bytes
    cursor: bytes
    fold: bytes  # the summary and memory cover the history up to here; steps from here to `cursor` are in `replacement`
    replaced_tokens: int  # the size of the items before `cursor`
    replacement: bytes
    summary: bytes  # JSON: the producer's whole output, for the next checkpoint
    memory: bytes  # JSON: the baseline and the name index
    turn_context: bytes  # JSON object: model, instructions and tools
    comp_hash: str  # set if `replacement` holds an opaque item that only such models read
    segment: str  # where the archived raw history ends; empty if it wasn't archived
    usage_tokens: int  # the lineage's usage so far


@dataclass(slots=True)
class Event:
    """One attempt at compaction, by Foldline or by the client."""

    id: str
    conversation: str
    root: str
    account: str
    at: float
    status: str  # "installed", "shadow", "stopped" (by a hook) or "client" (the client's own)
    trigger: str  # "auto", "manual" or "client"
    reason: str
    implementation: str
    phase: str  # "pre_turn" or "mid_turn"
    tokens_before: int
    tokens_after: int
    duration_ms: int
    checkpoint: str = ""
    policy: str = ""
    detail: str = ""  # which producers failed, and why; never content


@dataclass(slots=True)
class Segment:
    """A run of raw items. Following `parent` to the start gives a history, without its leading instructions."""

    id: str
    parent: str
    conversation: str
    root: str
    account: str
    digest: bytes  # of the history at its end
    created_at: float
    items: bytes
    redacted: bool = False


@dataclass(slots=True)
class Link:
    """A response that a later request may name as its previous one. Its history: preamble, segments, output."""

    id: str  # as the client saw it
    account: str
    conversation: str
    root: str
    created_at: float
    upstream_id: str  # the response that really holds this context
    checkpoint: str  # the checkpoint that the upstream's chain starts from
    segment: str
    preamble: bytes
    output: bytes
    owed: bytes  # results of recall that the upstream has not been sent yet
    notes: bytes  # JSON: how the response was edited, and what remains to do for a background one


@dataclass(slots=True)
class OutputItem:
    """Says which link's output holds an item, so that a reference to the item can be resolved.

    With an empty `link`, `id` is instead a conversation stored at the upstream, tied here to one of Foldline's.
    """

    id: str
    account: str
    conversation: str
    root: str
    link: str


@dataclass(slots=True)
class Splice:
    """The model's calls to the recall tool, with their results.

    The client never sees them, so Foldline puts them back into later requests.
    """

    digest: bytes  # of the history up to the first item that the client saw of that response
    tenant: str
    account: str
    conversation: str
    root: str
    exchange: bytes  # JSON


@dataclass(slots=True)
class Draft:
    """A producer's output, made before it is needed.

    While `material` is empty, the row is a lease: `owner` is making it, and other processes wait.
    """

    recipe: str  # hash of the tenant, the checkpoint that it builds on and the producer's settings
    fold: bytes
    account: str
    conversation: str
    root: str
    owner: str
    expires_at: float
    material: bytes = b""


@dataclass(slots=True)
class OperatorCommand:
    """A message to the running proxies, passed through the store: compact a conversation, or drop cached data."""

    id: str
    action: str  # "now" and "reset" are for one proxy to take; "forget" and "drop" are for all to see
    conversation: str  # empty for "forget"; for "drop", the root of the lineage to drop from caches
    created_at: float


Record = (
    Conversation
    | Turn
    | HistoryHashes
    | Checkpoint
    | Event
    | Segment
    | Link
    | OutputItem
    | Splice
    | Draft
    | OperatorCommand
)
