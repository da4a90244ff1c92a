"""Conversations that the upstream holds (the `conversation` field).

The upstream's record is the truth, so each request asks for what is new in it. From the first checkpoint on, the
model generates outside the conversation, and the new items are appended to it, so the client's record stays whole.
"""

import asyncio
from collections.abc import Sequence

from cachetools import TTLCache

from foldline.context.history import History
from foldline.errors import ApiError
from foldline.formats.items import Item
from foldline.formats.responses import endpoints, failures, listings
from foldline.responses.chains import is_passing, list_items, path_segment
from foldline.state.ports import Caller
from foldline.upstream.client import Upstream

_TRUSTED_SECONDS = 300  # an item deleted behind this proxy's back is noticed within this
_RETRY_PAUSES = (0.2, 1, 3, 0)


class HeldConversations:
    def __init__(self, upstream: Upstream, capacity: int) -> None:
        self._upstream = upstream
        self._known: TTLCache[tuple[str, str], tuple[History, float]] = TTLCache(
            capacity, _TRUSTED_SECONDS, getsizeof=_weight
        )
        # By account and conversation: a background response, and its input, to append when it is done.
        self.unfinished: TTLCache[tuple[str, str], tuple[str, list[Item]]] = TTLCache(1_024, 86_400)

    async def history(self, caller: Caller, account: str, conversation: str) -> History | None:
        """None where the upstream won't list it."""
        key, now = (account, conversation), asyncio.get_running_loop().time()
        known, read_at = self._known.pop(key, (History(account), now))
        if now - read_at > _TRUSTED_SECONDS:
            known, read_at = History(account), now
        after = (known.items or known.preamble)[-1].id if known.weight else ""
        try:
            history = known.extended(await list_items(self._upstream, caller, _items_path(conversation), after))
        except ApiError as error:
            if is_passing(error):
                raise ApiError(
                    503,
                    "conversation_unavailable",
                    f"The upstream would not list the conversation ({error.status}). Try again.",
                ) from None
            return await self.history(caller, account, conversation) if after else None
        if _weight((history, read_at)) <= self._known.maxsize:
            self._known[key] = history, read_at
        return history

    async def append(self, caller: Caller, conversation: str, items: Sequence[Item]) -> None:
        """Raises ApiError, so that the client never believes in a record that lacks its turn."""
        for body in listings.additions(items):
            for pause in _RETRY_PAUSES:
                status, answer = await self._upstream.fetch(caller, _items_path(conversation), body=body)
                # After these, surely nothing was added.
                if status not in (429, 503) and not listings.is_locked(failures.error_in(answer)):
                    break
                await asyncio.sleep(pause)
            if status >= 300:
                cause = failures.cause_of(status, failures.error_in(answer))
                raise ApiError(
                    502, "conversation_not_saved", f"The turn could not be added to the conversation ({cause})."
                )

    def drop(self, account: str, conversation: str) -> None:
        self._known.pop((account, conversation), None)

    def drop_accounts(self, accounts: set[str]) -> None:
        for key in [key for key in self._known if key[0] in accounts]:
            self._known.pop(key, None)

    def clear(self) -> None:
        self._known.clear()


def _items_path(conversation: str) -> str:
    return f"{endpoints.CONVERSATIONS}/{path_segment(conversation)}/items"


def _weight(entry: tuple[History, float]) -> int:
    return entry[0].weight + 1_000
