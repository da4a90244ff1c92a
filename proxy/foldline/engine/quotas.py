"""Refuse a request that policy denies, or whose quota is spent."""

import re

from cachetools import LRUCache

from foldline.errors import ApiError
from foldline.policy import Quota, Resolved
from foldline.state.accounts import Identity
from foldline.store.async_store import AsyncStore
from foldline.store.records import DOLLAR, Spent
from foldline.upstream.caller import Caller

_POLICY = "your organisation's Foldline policy"
# These stop at a 402. opencode also retries any error whose text holds a status such as 500, so they get no figures.
_RETRY_EVERY_429 = ("opencode/", "qwencode/")
_FIGURES = re.compile(r"(?<!\S)[$\d]\S* (tokens )?of the quota of \S+")


def refuse_denied(resolved: Resolved, model: str) -> None:
    if deny := resolved.settings.deny:
        what = f"the model {model}" if model else "this request"
        text = f"Your organisation's Foldline policy denies {what} to this account"
        text += f" (rule {resolved.rule})." if resolved.rule else "."
        raise ApiError(403, "denied_by_policy", text if deny is True else f"{text} {deny}")


def unpriced(model: str) -> ApiError:
    """A model that costs an unknown amount would be a way around a quota in money."""
    text = f"The model {model} has no known price, and {_POLICY} sets a quota in money. Give it a price there."
    return ApiError(403, "unpriced_model", text)


class Quotas:
    """Adds what the store has to what it couldn't take yet. While it can't be read, its last answer stands."""

    def __init__(self, store: AsyncStore) -> None:
        self._store = store
        self._last_read: LRUCache[object, Spent] = LRUCache(65_536)

    async def check(
        self, quota: Quota, identity: Identity, root: str | None, caller: Caller, *, is_on_trial: bool = False
    ) -> None:
        """A credential on trial has only claimed the conversation, so it isn't told what its owner has spent."""
        if not (reason := await self.spent(quota, identity, root)):
            return
        if caller.seen.get("user-agent", "").lower().startswith(_RETRY_EVERY_429):
            raise ApiError(402, "insufficient_quota", _FIGURES.sub("the quota", reason))
        raise ApiError(429, "insufficient_quota", _FIGURES.sub("the quota", reason) if is_on_trial else reason)

    async def spent(self, quota: Quota, identity: Identity, root: str | None) -> str:
        """Says which quota is spent, if any is. `root` names the conversation's lineage."""
        store, payer = self._store, identity.payer
        if root and quota.limits_conversation:
            used = self._latest(root, await store.read(store.sync.lineage_spent, root))
            used = used.plus(store.unwritten.get(root, Spent()))
            if past := _past(used, quota.conversation, quota.conversation_usd):
                return f"This conversation, with its forks, has used {past} in {_POLICY}."
        if quota.limits_account:
            since = quota.period_start()
            stored = await store.read(store.sync.account_spent, payer, identity.account, since)
            used = self._latest((payer, since), stored).plus(store.unwritten_since(payer, since))
            if past := _past(used, quota.account, quota.account_usd):
                renewal = f"It renews at the start of each {quota.period} (UTC)."
                return f"This account has used {past} in {_POLICY}. {renewal}"
        return ""

    def _latest(self, key: object, stored: Spent | None) -> Spent:
        if stored is not None:
            self._last_read[key] = stored
        return self._last_read.get(key, Spent())


def _past(used: Spent, tokens: int | None, dollars: float | None) -> str:
    if tokens is not None and used.tokens >= tokens:
        return f"{used.tokens:,} tokens of the quota of {tokens:,}"
    if dollars is not None and used.cost >= round(dollars * DOLLAR):
        return f"${used.cost / DOLLAR:,.2f} of the quota of ${dollars:,.2f}"
    return ""
