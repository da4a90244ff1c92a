"""Find a request's conversation: by its digests, else by its outline, else by the session that it was compacted in."""

from typing import NamedTuple

from foldline.context import claude_code
from foldline.context.history import History
from foldline.engine.ports import LoadedHistory
from foldline.formats.envelope import Envelope
from foldline.formats.items import total_tokens
from foldline.state.accounts import Accounts, Identity
from foldline.state.continuity import Continuity
from foldline.state.conversations import Conversations, ConversationState, forked
from foldline.state.sessions import Sessions, session_of
from foldline.store.async_store import AsyncStore
from foldline.upstream.caller import Caller


class Found(NamedTuple):
    """A conversation, and the request's history as that conversation knows it."""

    history: History
    state: ConversationState


class Finder:
    """A step that continues a known conversation stops at the first of these ways."""

    def __init__(
        self,
        accounts: Accounts,
        conversations: Conversations,
        continuity: Continuity,
        sessions: Sessions,
        store: AsyncStore,
    ) -> None:
        self._accounts, self._conversations, self._continuity = accounts, conversations, continuity
        self._sessions, self._store = sessions, store

    async def find(
        self, caller: Caller, identity: Identity, envelope: Envelope, loaded: LoadedHistory, window: int | None
    ) -> Found:
        history, state = found = await self._by_digests(self._continuity.as_before(loaded.history), envelope, loaded)
        if history.first_output is not None and (state.is_new or not (state.is_current or state.stored_turn)):
            key = identity.outline_key(envelope.end_user, history.format)
            if repaired := await self._continuity.repaired(history, key):
                found = await self._by_digests(self._continuity.remembered(loaded.history, repaired), envelope, loaded)
        if found.state.is_new and found.state.record.parent in ("", history.expanded_from):
            found = await self._by_session(found, caller, identity, envelope, loaded, window)
        history, state = found
        if claude_code.subagent(caller.seen) and not (state.is_new or claude_code.SUBAGENT in state.record.label):
            # It has inherited its parent's history, and the parent will go on from there too.
            state.record, state.before, state.prepared, state.archived = forked(state.record), None, None, None
        if loaded.known_by and state.is_new and not state.is_current:
            # The store drops whatever belongs to an erased conversation, so going on under its id writes nothing back.
            erased = await self._store.read(self._store.sync.erased_conversation, history.account, loaded.known_by)
            state.record = erased or state.record
        if loaded.look_up and history.account != identity.account:
            await loaded.look_up(history.account)
        return found

    async def _by_digests(self, history: History, envelope: Envelope, loaded: LoadedHistory) -> Found:
        tenant = self._accounts.tenant(history.account, envelope.end_user)
        return Found(history, await self._conversations.find(history, tenant, loaded.origin))

    async def _by_session(
        self,
        found: Found,
        caller: Caller,
        identity: Identity,
        envelope: Envelope,
        loaded: LoadedHistory,
        window: int | None,
    ) -> Found:
        sessions, session = self._sessions, session_of(identity.account, envelope.end_user, caller.seen)
        client = identity.account, envelope.end_user.decode(), caller.seen.get("user-agent", ""), envelope.model
        if not (parent := await sessions.parent(found.history, session, identity.realm)):
            found.state.record.client_limit = sessions.limit_of(client) if session else 0
            return found
        if parent.account != found.history.account:
            restated = self._continuity.remembered(loaded.history, found.history.restated(parent.account, [], {}))
            found = await self._by_digests(restated, envelope, loaded)
        history, state = found
        if state.is_new and state.record.parent in ("", history.expanded_from):
            state.record = forked(parent)
            if parent.head.endswith(state.tenant.encode()):
                state.record = await sessions.with_archives(state.record, parent)
            else:
                state.record.archives = ""  # they are another end user's
            if session:
                fixed = envelope.tokens + total_tokens(history.preamble)
                state.record = await sessions.with_learned_client_limit(state.record, parent, client, window, fixed)
        return found
