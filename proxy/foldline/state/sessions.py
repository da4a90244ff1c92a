"""A client that compacts itself starts a new history. This links it to the old one, and learns where that happens.

A session's id names a parent, for quotas, recall and erasure. It never selects a checkpoint.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from cachetools import TTLCache

from foldline.context import clients
from foldline.context.history import History, digest
from foldline.formats.items import Kind, part_text
from foldline.store import continuity
from foldline.store.async_store import AsyncStore
from foldline.store.records import Conversation

IGNORES_USAGE = -1  # as a `client_limit`: the client counts its own history, so compacting earlier doesn't stop it

_HEADERS = (
    "x-foldline-conversation",
    "session-id",
    "session_id",
    "x-session-id",
    "x-session-affinity",
    "thread-id",
    "x-claude-code-session-id",
    "x-claude-code-agent-id",
)
# These follow `clients.CLIENT_SUMMARY`, but aren't summaries themselves: opencode's is the answer to its question.
_OPENS_SUMMARY = re.compile(r"What did we do so far\?$|<state_snapshot>")
_MOST_ARCHIVES = 16
_ALIKE = 0.75  # two sizes within this ratio have one cause


def session_of(account: str, end_user: bytes, headers: Mapping[str, str]) -> str:
    """Empty if the client names none."""
    named = "".join([f"\n{name}: {headers[name]}" for name in _HEADERS if headers.get(name)])
    return digest(account.encode(), end_user, named.encode(errors="replace")).hex() if named else ""


def opens_with_summary(history: History) -> bool:
    opening = [item for item in history.items[: history.first_output] if item.kind is Kind.USER]
    texts = (part_text(part).strip() for item in opening for part in item.parts())
    return history.has_compaction or any(clients.CLIENT_SUMMARY.match(t) or _OPENS_SUMMARY.match(t) for t in texts)


class Sessions:
    """What is learned stays with the lineage. This process also applies it to that client's new conversations."""

    def __init__(self, store: AsyncStore) -> None:
        self._store = store
        self._limits: TTLCache[tuple[str, ...], int] = TTLCache(65_536, 86_400)

    async def parent(self, history: History, session: str, realm: str) -> Conversation | None:
        """The conversation that the client compacted into this history."""
        store, database = self._store, self._store.sync.database
        if not (history.expanded_from or (session and opens_with_summary(history))):
            return None
        await store.commit()
        if not history.expanded_from:
            return await store.read(continuity.of_session, database, session)
        sealed = await store.read(store.sync.conversation, history.expanded_from)
        return sealed if sealed and (sealed.account == history.account or sealed.realm == realm) else None

    async def with_archives(self, record: Conversation, parent: Conversation) -> Conversation:
        own = await self._store.read(continuity.archive_of, self._store.sync.database, parent) or []
        return replace(record, archives=" ".join([*parent.archives.split(), *own][-_MOST_ARCHIVES:]))

    async def with_learned_client_limit(
        self, record: Conversation, parent: Conversation, client: tuple[str, ...], window: int | None, fixed: int
    ) -> Conversation:
        """Estimates the size at which the client compacts. One small compaction between turns may be manual."""
        sizes, mid_turn = await self._store.read(continuity.ending, self._store.sync.database, parent.id) or ([], False)
        size = max(sizes[-1], int(sizes[0] * _ALIKE)) if sizes else 0  # the largest was already past the client's limit
        is_repeat = min(size, parent.compacted_at) > max(size, parent.compacted_at) * _ALIKE
        limit = parent.client_limit
        if limit > 0 and mid_turn and size <= limit and parent.checkpoint:
            limit = IGNORES_USAGE
        elif limit != IGNORES_USAGE and size > 2 * fixed and (mid_turn or is_repeat or (window and size > window / 2)):
            limit = size
        if limit:
            self._limits[client] = limit
        return replace(record, compacted_at=size, client_limit=limit)

    def limit_of(self, client: tuple[str, ...]) -> int:
        return self._limits.get(client, 0)
