"""Which conversation a history belongs to, and what is known of it.

Content decides. A request that extends a conversation's latest one continues it. One that branches after a shared
call, checkpoint or dialogue is a fork. A common opening alone makes a new conversation. Memory is only a cache: the
store is asked whenever another process may have served a step.
"""

import asyncio
import secrets
import time
from dataclasses import dataclass, field

from cachetools import LRUCache

from foldline.context.counting import ReportedUsage
from foldline.context.hidden_calls import HiddenCalls
from foldline.context.history import History
from foldline.context.outline import TracePoint
from foldline.context.view import LoadedCheckpoint
from foldline.formats import steps
from foldline.formats.items import BULKY_BYTES, Item, Kind
from foldline.store import Store
from foldline.store.async_store import AsyncStore
from foldline.store.records import Conversation, Turn

_LOOK_BACK = 2_000  # items searched in memory; the store finds anything older
_STOCK_ANSWER = 80  # characters: unrelated conversations do get the same greeting
_DIGEST = 16  # a conversation's head is its latest digest, then its tenant


@dataclass(eq=False)
class ConversationState:
    """A conversation as of one request. Each request has its own, which the next one starts from if it is accepted."""

    record: Conversation
    tenant: str
    is_current: bool = False  # this process served the step before, so the store has nothing newer
    before: "ConversationState | None" = None
    head: bytes = b""  # set once the upstream accepts the request
    length: int = 0
    last_message: Item | None = None  # set if the request ended in a short one of the user's
    keys: list[bytes] = field(default_factory=list)  # the digests that it is cached under
    successor: bytes | None = None  # the head of the request that went on from here
    stored_turn: Turn | None = None  # the step before, where only the store knew it
    # These carry over from step to step.
    checkpoint: LoadedCheckpoint | None = None
    hidden_calls: dict[bytes, HiddenCalls] = field(default_factory=dict)
    reported: ReportedUsage | None = None
    last_turn: Turn | None = None  # says what the upstream's cache would hold with no compaction
    prepared: tuple[str, bytes] | None = None  # the key of the job that is producing ahead of need
    archived: tuple[str, bytes] | None = None  # the last segment and the digest at its end
    place: TracePoint | None = None  # how far its marks reach
    marking: "asyncio.Task[TracePoint | None] | None" = None  # is making more of them, and will give the new `place`
    refused_fields: frozenset[str] = frozenset()  # optional ones of Foldline's that the upstream doesn't take
    stale_reasoning: tuple[bytes, int] | None = None  # the digest and position up to which the upstream refuses it
    answer_id: str = ""  # of the latest answer that the upstream stored

    @property
    def is_new(self) -> bool:
        return not self.record.updated_at

    def following(self, *, is_current: bool) -> "ConversationState":
        """The state that the next request starts with."""
        state = ConversationState.__new__(ConversationState)  # `replace` takes ten times as long, at every step
        vars(state).update(vars(self), is_current=is_current, before=self, head=b"", keys=[])
        state.successor = state.stored_turn = None
        return state


def new_id() -> str:
    return secrets.token_hex(8)


def tenant_of(record: Conversation) -> str:
    return record.head[_DIGEST:].decode()


def _weight(state: ConversationState) -> int:
    made = state.checkpoint.record if state.checkpoint else None
    size = 2 * len(made.replacement) + len(made.memory) + len(made.turn_context) if made else 0
    size += state.last_message.size if state.last_message else 0
    return 2_000 + (size + 20_000 * len(state.hidden_calls)) // len(state.keys)


class Conversations:
    """The live conversations, by the digests at which their next requests will branch off."""

    def __init__(self, store: AsyncStore, capacity: int) -> None:
        self._store = store
        self._by_digest: LRUCache[bytes, ConversationState] = LRUCache(capacity, _weight)

    async def find(self, history: History, tenant: str, origin: str) -> ConversationState:
        """`origin` is the conversation that the history came out of, where its digests may not tell."""
        account = history.account
        if history.first_output is None and not origin:
            return ConversationState(_started(account), tenant, is_current=True)
        known, shared = self._remembered(history)
        if known and known.tenant == tenant and _follows(history, known, shared):
            state = known.following(is_current=len(steps.output_starts(history.items, shared)) <= 1)
            if state.is_current:
                return state
        elif known:
            is_kin = known.tenant != tenant or bool(known.checkpoint)
            state = ConversationState(_branched(known.record, history, shared, is_kin), tenant)
            if known.tenant != tenant:
                state.record.archives = ""
            # Only a stored turn shows that shared dialogue was really answered there, and is no made-up example.
            shared = shared if state.record.parent else 0
        else:
            state = ConversationState(_started(account), tenant)
        await self._store.commit()
        found = await self._store.read(_stored, self._store.sync, history, account, shared, origin)
        return _with_stored(state, history, *found) if found else state

    @staticmethod
    def claim(state: ConversationState, history: History) -> None:
        """The upstream accepted this request, so it is the conversation's latest, unless a sibling came first."""
        if before := state.before:
            if before.successor and history.position(before.successor) is None:
                is_kin = bool(before.checkpoint) or _shares_dialogue(history, before.length)
                state.record = _branched(state.record, history, before.length, is_kin)
            before.successor = before.successor or history.lasting_head
        state.head = history.lasting_head + state.tenant.encode()

    def remember(self, state: ConversationState, history: History) -> None:
        for key in state.before.keys if state.before else ():
            if self._by_digest.get(key) is state.before:
                del self._by_digest[key]
        state.before, state.length = None, history.lasting
        ending = (item for item in history.items[-1:] if item.kind is Kind.USER and item.size < BULKY_BYTES)
        state.last_message = next(ending, None)
        # Some clients end each request with a note that the next one lacks.
        for position in {history.lasting, steps.settled(history.items)} - {0}:
            self.mark(state, history.digest_at(position))

    def mark(self, state: ConversationState, digest: bytes) -> None:
        state.keys.append(digest)
        if _weight(state) <= self._by_digest.maxsize:
            self._by_digest[digest] = state

    def drop_lineages(self, roots: set[str]) -> list[Conversation]:
        keys = [key for key, state in self._by_digest.items() if state.record.root in roots]
        return [self._by_digest.pop(key).record for key in keys]

    def clear(self) -> None:
        self._by_digest.clear()

    def _remembered(self, history: History) -> tuple[ConversationState | None, int]:
        for position in range(len(history), max(len(history) - _LOOK_BACK, 0), -1):
            if state := self._by_digest.get(history.digests[position - 1]):
                return state, position
        return None, 0


def _started(account: str) -> Conversation:
    return Conversation(name := new_id(), account, name, created_at=time.time())


def forked(parent: Conversation) -> Conversation:
    fork = Conversation(new_id(), parent.account, parent.root, parent.id, parent.account_name, model=parent.model)
    fork.archives, fork.compacted_at, fork.client_limit = parent.archives, parent.compacted_at, parent.client_limit
    fork.created_at = time.time()
    return fork


def _follows(history: History, known: ConversationState, shared: int) -> bool:
    if history.position(known.head[:_DIGEST], known.length) is not None:
        return True
    return (shared < len(history) and history.items[shared].from_model) or _lost_its_reminder(history, known, shared)


def _lost_its_reminder(history: History, known: ConversationState, shared: int) -> bool:
    """Some clients add a reminder to their last message, and take it off once that message has been answered."""
    match history.items[shared : shared + 2]:
        case [message, answer] if known.last_message and known.length == shared + 1 and answer.from_model:
            return message.kind is Kind.USER and known.last_message.text.startswith(f"{message.text}\n")
    return False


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
    name = turn.conversation if turn else "" if after else origin
    record = store.conversation(name) if name else None
    return (turn, record) if record and record.account == account else None


def _with_stored(
    state: ConversationState, history: History, turn: Turn | None, record: Conversation
) -> ConversationState:
    if not turn:
        return ConversationState(forked(record), state.tenant)
    other_tenant = record.head[_DIGEST:] not in (state.tenant.encode(), b"")
    if other_tenant:
        record.archives = ""
    if other_tenant or history.position(record.head[:_DIGEST]) is None:
        shared = history.position(turn.digest) or 0
        record = _branched(record, history, shared, other_tenant or _shares_dialogue(history, shared))
    if record.id != state.record.id:
        state = ConversationState(record, state.tenant)
    state.record, state.stored_turn = record, turn
    return state
