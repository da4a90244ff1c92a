"""Conversations that the upstream holds (the `conversation` field).

The upstream's record is the truth, so each request asks for what is new in it. From the first checkpoint on, the
model generates outside the conversation, and the new items are appended to it, so the client's record stays whole.
"""

import asyncio
from collections.abc import Sequence

from cachetools import TTLCache

from foldline.context.history import History
from foldline.errors import ApiError
from foldline.formats import errors
from foldline.formats.items import Item
from foldline.formats.responses import listings
from foldline.formats.responses.format import RESPONSES
from foldline.responses.listing import conversation_path, is_temporary, list_items
from foldline.store.records import Conversation
from foldline.upstream.caller import Caller

_TRUSTED_SECONDS = 300  # an item deleted behind this proxy's back is noticed within this
_RETRY_PAUSES = (0.2, 1, 3, 0)


class UpstreamConversations:
    """A cache of their items, by account and conversation."""

    def __init__(self, capacity: int) -> None:
        self.known: TTLCache[tuple[str, str], tuple[History, float]] = TTLCache(
            capacity, _TRUSTED_SECONDS, getsizeof=_weight
        )
        # A background response, and its input, to append when it is done.
        self.unfinished: TTLCache[tuple[str, str], tuple[str, list[Item]]] = TTLCache(1_024, 86_400)

    async def history(self, caller: Caller, account: str, conversation: str) -> History | None:
        """None where the upstream won't list it."""
        key, now, empty = (account, conversation), asyncio.get_running_loop().time(), History(account, RESPONSES)
        known, read_at = self.known.pop(key, (empty, now))
        if now - read_at > _TRUSTED_SECONDS:
            known, read_at = empty, now
        after = (known.items or known.preamble)[-1].id if known.weight else ""
        try:
            history = known.extended(await list_items(caller, conversation_path(conversation), after))
        except ApiError as error:
            if is_temporary(error):
                text = f"The upstream would not list the conversation ({error.status}). Try again."
                raise ApiError(503, "conversation_unavailable", text) from None
            return await self.history(caller, account, conversation) if after else None
        if _weight((history, read_at)) <= self.known.maxsize:
            self.known[key] = history, read_at
        return history

    def drop(self, conversations: list[Conversation]) -> None:
        accounts = {conversation.account for conversation in conversations}
        for key in [key for key in self.known if key[0] in accounts]:
            self.known.pop(key, None)


async def append(caller: Caller, conversation: str, items: Sequence[Item]) -> None:
    """Raises ApiError, so that the client never believes in a record that lacks its turn."""
    for body in listings.additions(items):
        for pause in _RETRY_PAUSES:
            status, answer = await caller.fetch(conversation_path(conversation), body=body)
            # After these, surely nothing was added.
            if status not in (429, 503) and not listings.is_locked(errors.error_in(answer)):
                break
            await asyncio.sleep(pause)
        if status >= 300:
            cause = errors.cause_of(status, errors.error_in(answer))
            raise ApiError(502, "conversation_not_saved", f"The turn could not be added to the conversation ({cause}).")


def _weight(entry: tuple[History, float]) -> int:
    return entry[0].weight + 1_000
