"""Refuse a request once its quota is spent."""

from datetime import UTC, datetime, timedelta

from cachetools import LRUCache

from foldline.errors import ApiError
from foldline.policy import Quota
from foldline.policy.values import Period
from foldline.state.accounts import Identity
from foldline.store.async_store import AsyncStore
from foldline.store.records import Spent


class Quotas:
    """Adds what the store has to what it couldn't take yet. While it can't be read, its last answer stands."""

    def __init__(self, store: AsyncStore) -> None:
        self._store = store
        self._last_read: LRUCache[object, int] = LRUCache(65_536)

    async def check(self, quota: Quota, identity: Identity, root: str | None) -> None:
        """Raises a 429. `root` names the conversation's lineage."""
        store, payer = self._store, identity.payer
        if root and quota.conversation is not None:
            used = (
                self._latest(root, await store.read(store.sync.lineage_tokens, root))
                + store.unwritten.get(root, Spent()).tokens
            )
            _refuse_past(used, quota.conversation, "This conversation, with its forks,")
        if quota.account is not None:
            since = _period_start(quota.period)
            used = self._latest(
                (payer, since), await store.read(store.sync.account_tokens, payer, identity.account, since)
            )
            _refuse_past(used + store.unwritten_since(payer, since).tokens, quota.account, "This account", quota.period)

    def _latest(self, key: object, stored: int | None) -> int:
        if stored is not None:
            self._last_read[key] = stored
        return self._last_read.get(key, 0)


def _refuse_past(used: int, quota: int, subject: str, period: str = "") -> None:
    if used >= quota:
        text = f"{subject} has used {used:,} tokens of the quota of {quota:,} in your organisation's Foldline policy."
        renewal = f" It renews at the start of each {period} (UTC)." if period else ""
        raise ApiError(429, "insufficient_quota", text + renewal)


def _period_start(period: Period) -> float:
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    day = hour.replace(hour=0)
    starts = {"hour": hour, "day": day, "week": day - timedelta(days=day.weekday()), "month": day.replace(day=1)}
    return starts[period].timestamp()
