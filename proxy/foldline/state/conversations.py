"""Which conversation a history belongs to, and what is known of it.

Content decides. A request that extends a conversation's head continues it. One that branches after a shared call or
checkpoint is a fork. A common opening alone makes a new conversation. Memory is a cache: the store is asked whenever
another process may have served a step.
"""

import secrets
import time
from dataclasses import dataclass, field

from cachetools import LRUCache

from foldline.context.counting import Reading
from foldline.context.hidden_calls import Exchange
from foldline.context.history import History
from foldline.context.view import Window
from foldline.formats import steps
from foldline.formats.items import Kind
from foldline.store import Store
from foldline.store.async_store import Ledger
from foldline.store.records import Conversation, Turn

_LOOK_BACK = 2_000  # items searched in memory; the store finds anything older
_STOCK_ANSWER = 80  # characters: unrelated conversations do get the same greeting
_HEAD = 16  # a conversation's head is its latest digest, then its tenant


@dataclass(slots=True, eq=False)
class Trail:
    """A conversation as of one request."""

    conversation: Conversation
    tenant: str
    warm: bool = False  # this process served the step before, so the rest is up to date
    before: "Trail | None" = None
    head: bytes = b""  # set once the upstream accepts the request
    length: int = 0
    keys: list[bytes] = field(default_factory=list)
    successor: bytes | None = None  # the head of the request that went on from here
    window: Window | None = None
    exchanges: dict[bytes, Exchange] = field(default_factory=dict)
    reading: Reading | None = None
    stored_turn: Turn | None = None  # the step before, where only the store knew it
    prepared: tuple[str, bytes] | None = None  # the recipe and fold of the material that is being made ahead
    archived: tuple[str, bytes] | None = None  # the last segment and the digest at its end
    link: str = ""

    @property
    def is_new(self) -> bool:
        return not self.conversation.updated_at


def new_id() -> str:
    return secrets.token_hex(8)


def forked(parent: Conversation) -> Conversation:
    return Conversation(new_id(), parent.account, parent.root, parent.id, model=parent.model, created_at=time.time())


def _weight(trail: Trail) -> int:
    checkpoint = trail.window.checkpoint if trail.window else None
    held = 2 * len(checkpoint.replacement) + len(checkpoint.memory) + len(checkpoint.turn_context) if checkpoint else 0
    return 1_500 + (held + 20_000 * len(trail.exchanges)) // len(trail.keys)


class Trails:
    def __init__(self, ledger: Ledger, capacity: int) -> None:
        self._ledger = ledger
        self._by_digest: LRUCache[bytes, Trail] = LRUCache(capacity, _weight)

    async def find(self, history: History, account: str, tenant: str, origin: str) -> Trail:
        """`origin` is the conversation that the history came out of, where its digests may not tell."""
        if history.first_output is None and not origin:
            return Trail(_started(account), tenant, warm=True)
        known, shared = self._remembered(history)
        if known and known.tenant == tenant and _follows(history, known, shared):
            trail = _next(known)
            trail.warm = len(steps.output_starts(history.items, shared)) <= 1
        elif known:
            is_kin = known.tenant != tenant or bool(known.window)
            trail = Trail(_branched(known.conversation, history, shared, is_kin), tenant)
        else:
            trail = Trail(_started(account), tenant)
        if trail.warm:
            return trail
        await self._ledger.commit()
        # Only a stored turn shows that shared dialogue was really answered there, and is no made-up example.
        after = 0 if known and trail.is_new and not trail.conversation.parent else shared
        found = await self._ledger.read(_stored, self._ledger.store, history, account, after, origin)
        return _with_stored(trail, history, *found) if found else trail

    @staticmethod
    def claim(trail: Trail, history: History) -> None:
        """The upstream accepted this request, so it is the conversation's head, unless a sibling came first."""
        if before := trail.before:
            if before.successor and history.position(before.successor) is None:
                is_kin = bool(before.window) or _shares_dialogue(history, before.length)
                trail.conversation = _branched(trail.conversation, history, before.length, is_kin)
            before.successor = before.successor or history.head
        trail.head = history.head + trail.tenant.encode()

    def remember(self, trail: Trail, history: History) -> None:
        for key in trail.before.keys if trail.before else ():
            if self._by_digest.get(key) is trail.before:
                del self._by_digest[key]
        trail.before, trail.length = None, len(history)
        # Some clients end each request with a note that the next one lacks.
        for position in {len(history), steps.settled(history.items)} - {0}:
            self.mark(trail, history.digest_at(position))

    def mark(self, trail: Trail, digest: bytes) -> None:
        trail.keys.append(digest)
        if _weight(trail) <= self._by_digest.maxsize:
            self._by_digest[digest] = trail

    def drop_lineages(self, roots: set[str]) -> list[Conversation]:
        doomed = {key: trail.conversation for key, trail in self._by_digest.items() if trail.conversation.root in roots}
        for key in doomed:
            del self._by_digest[key]
        return list(doomed.values())

    def clear(self) -> None:
        self._by_digest.clear()

    def _remembered(self, history: History) -> tuple[Trail | None, int]:
        for position in range(len(history), max(len(history) - _LOOK_BACK, 0), -1):
            if trail := self._by_digest.get(history.digests[position - 1]):
                return trail, position
        return None, 0


def _started(account: str) -> Conversation:
    return Conversation(name := new_id(), account, name, created_at=time.time())


def _next(known: Trail) -> Trail:
    return Trail(
        known.conversation,
        known.tenant,
        before=known,
        length=known.length,
        window=known.window,
        exchanges=known.exchanges,
        reading=known.reading,
        prepared=known.prepared,
        archived=known.archived,
        link=known.link,
    )


def _follows(history: History, known: Trail, shared: int) -> bool:
    if history.position(known.head[:_HEAD], known.length) is not None:
        return True
    return shared < len(history) and history.items[shared].from_model


def _shares_dialogue(history: History, request_end: int) -> bool:
    """Whether the answers up to a known request's own are too many or too long to be the same by chance."""
    items, end = history.items, request_end
    while end < len(items) and items[end].from_model:
        end += 1
    answers = [item for item in items[:end] if item.kind is Kind.ASSISTANT]
    return len(answers) > 1 or any(len(item.text) > _STOCK_ANSWER for item in answers)


def _branched(parent: Conversation, history: History, shared: int, is_kin: bool) -> Conversation:
    shares_call = history.first_call is not None and history.first_call < shared
    return forked(parent) if shares_call or is_kin else _started(parent.account)


def _stored(
    store: Store, history: History, account: str, after: int, origin: str
) -> tuple[Turn | None, Conversation] | None:
    turn = store.find_turn(account, history.newest_first(after))
    if not turn and after:
        return None
    name = turn.conversation if turn else origin
    conversation = store.conversation(name) if name else None
    return (turn, conversation) if conversation and conversation.account == account else None


def _with_stored(trail: Trail, history: History, turn: Turn | None, conversation: Conversation) -> Trail:
    if not turn:
        return Trail(forked(conversation), trail.tenant)
    other_tenant = conversation.head[_HEAD:] not in (trail.tenant.encode(), b"")
    if other_tenant or history.position(conversation.head[:_HEAD]) is None:
        shared = history.position(turn.digest) or 0
        conversation = _branched(conversation, history, shared, other_tenant or _shares_dialogue(history, shared))
    if conversation.id != trail.conversation.id:
        trail = Trail(conversation, trail.tenant)
    trail.conversation, trail.stored_turn = conversation, turn
    return trail
