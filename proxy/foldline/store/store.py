"""All that the proxy asks of the store.

Methods block, are safe in any thread, and fail only with StoreError. `digests` are ordered newest first, and the
match on the earliest of them wins.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from platformdirs import user_data_path

from foldline.errors import ConfigError, StoreError
from foldline.store import deletion, erasure, keys, schema, stale_writes, writes
from foldline.store.database import Database, batches, check_key, conditions
from foldline.store.records import (
    TURN_COST,
    Checkpoint,
    Conversation,
    Draft,
    Link,
    OperatorCommand,
    Record,
    Segment,
    Spent,
    Splice,
    Turn,
)
from foldline.store.sqlite import Sqlite
from foldline.store.tables import CHECKPOINTS, CONVERSATIONS, DRAFTS, LINKS, ORDERS, SEGMENTS, SPLICES, TURNS

_SPENT = f"COALESCE(SUM(input_tokens + output_tokens + own_tokens), 0), COALESCE(SUM({TURN_COST} + own_cost), 0)"
# UNION, not UNION ALL, so that a damaged store's cycle ends.
_CHAIN = """WITH RECURSIVE chain (id, parent) AS (
    SELECT id, parent FROM segments WHERE id = ?
    UNION SELECT segments.id, segments.parent FROM segments JOIN chain ON segments.id = chain.parent)
    SELECT id FROM chain"""


class Store:
    """An open store at the current schema version. `secret` is random, and the same for all who open this store."""

    def __init__(self, database: Database, secret: bytes) -> None:
        self.database, self.secret = database, secret

    def commit(self, records: Iterable[Record]) -> None:
        """Writes all or none. Writing the same records again changes nothing.

        Of an erased conversation's records it keeps only what its turns spent, and tombstones.
        """
        if batch := list(records):
            with self.database.transaction() as transaction:
                writes.write(transaction, batch)

    def conversation(self, id: str) -> Conversation | None:
        return CONVERSATIONS.first(self.database, "id = ?", id)

    def erased_conversation(self, account: str, ids: Sequence[str]) -> Conversation | None:
        """The erased conversation that any of `ids` belonged to, with only its id, account and root."""
        for among, values in conditions(self.database, "id", filter(None, ids)):
            select = f"SELECT conversation, root FROM tombstones WHERE {among} AND account = ? AND conversation <> ''"
            for id, root in self.database.rows(f"{select} LIMIT 1", *values, account):
                return Conversation(id, account, root)
        return None

    def find_turn(self, account: str, digests: Sequence[bytes]) -> Turn | None:
        found = self._earliest("turns WHERE digest = column1 AND account = ? ORDER BY at DESC", digests, account)
        return TURNS.first(self.database, "id = ?", found[0]) if found else None

    def checkpoint(self, id: str) -> Checkpoint | None:
        return CHECKPOINTS.first(self.database, "id = ?", id)

    def find_checkpoint(self, tenant: str, digests: Sequence[bytes], comp_hash: str | None) -> Checkpoint | None:
        """Unless `comp_hash` is None, skips checkpoints that only another family of models can read."""
        usable, values = "tenant = ?", [tenant]
        if comp_hash is not None:
            usable, values = "tenant = ? AND comp_hash IN ('', ?)", [tenant, comp_hash]
        anchored = f"checkpoints WHERE anchor = column1 AND {usable} ORDER BY created_at DESC, id"
        found = self._earliest(anchored, digests, *values)
        return self.checkpoint(found[0]) if found else None

    def find_segment(self, root: str, digests: Sequence[bytes]) -> tuple[str, bytes] | None:
        """The id and digest of the segment that reaches furthest into a history."""
        return self._earliest("segments WHERE digest = column1 AND root = ? ORDER BY created_at DESC", digests, root)

    def segments(self, id: str) -> list[Segment] | None:
        """The chain that ends at `id`, oldest first, or None if any of it is missing. No id is an empty chain."""
        found = {segment.id: segment for segment in SEGMENTS.select(self.database, f"id IN ({_CHAIN})", id)}
        chain = []
        while id:
            if id not in found:
                return None
            chain.append(found.pop(id))
            id = chain[-1].parent
        return chain[::-1]

    def link(self, account: str, id: str) -> Link | None:
        return LINKS.first(self.database, "id = ? AND account = ?", id, account)

    def link_of_any_account(self, id: str) -> Link | None:
        """Skips the account check. Use it only after the upstream has let the caller read that response."""
        return LINKS.first(self.database, "id = ?", id)

    def delete_response(self, account: str, id: str) -> str:
        """Deletes it with all content that no other response builds on. Returns its lineage's root, if it has one."""
        return deletion.delete_response(self.database, account, id)

    def delete_upstream_conversation(self, account: str, upstream_conversation_id: str) -> list[str]:
        """Deletes all content of the lineages that are tied to it, and returns their roots."""
        return deletion.delete_upstream_conversation(self.database, account, upstream_conversation_id)

    def links_holding(self, account: str, item_ids: Iterable[str]) -> list[Link]:
        found = {}
        for among, values in conditions(self.database, "id", item_ids):
            holds = f"account = ? AND id IN (SELECT link FROM output_items WHERE account = ? AND {among})"
            found.update({link.id: link for link in LINKS.select(self.database, holds, account, account, *values)})
        return list(found.values())

    def splices(self, tenant: str, digests: Sequence[bytes]) -> list[Splice]:
        found = []
        for among, values in conditions(self.database, "digest", dict.fromkeys(digests)):
            found += SPLICES.select(self.database, f"tenant = ? AND {among}", tenant, *values)
        return found

    def claim_draft(self, draft: Draft, digests: Sequence[bytes], now: float) -> Draft:
        """An unexpired draft of the same recipe that fits this history.

        If there is none, `draft` is stored as a lease.
        """
        with self.database.transaction() as transaction:
            if not stale_writes.without_erased(transaction, [draft])[0]:
                return draft
            self.database.lock(transaction, draft.recipe)
            live = "SELECT fold FROM drafts WHERE recipe = ? AND expires_at > ?"
            folds = {fold for (fold,) in transaction.rows(live, draft.recipe, now)}
            for fold in filter(folds.__contains__, [*digests, draft.fold]):
                if found := DRAFTS.first(transaction, "recipe = ? AND fold = ?", draft.recipe, fold):
                    return found
            DRAFTS.write(transaction, DRAFTS.upsert, draft)
            return draft

    def release_draft(self, draft: Draft) -> None:
        mine = "DELETE FROM drafts WHERE recipe = ? AND fold = ? AND owner = ?"
        self.database.run(mine, draft.recipe, draft.fold, draft.owner)

    def lineage_spent(self, root: str) -> Spent:
        """By a conversation and all its forks, erased ones included."""
        live = f"SELECT {_SPENT} FROM conversations WHERE root = ?"
        erased = "SELECT COALESCE(SUM(tokens), 0), COALESCE(SUM(cost), 0) FROM erased_turns WHERE root = ?"
        rows = self.database.rows(f"{live} UNION ALL {erased}", root, root)
        return Spent(*(int(sum(column)) for column in zip(*rows, strict=True)))

    def account_spent(self, payer: str, account: str, since: float) -> Spent:
        """By the credential `payer` or by `account`, from the start of the hour that contains `since`."""
        select = f"SELECT {_SPENT} FROM usage WHERE (payer = ? AND hour >= ?) OR (account = ? AND hour >= ?)"
        hour = writes.hour_of(since)
        return Spent(*map(int, self.database.rows(select, payer or account, hour, account, hour)[0]))

    def orders(self) -> list[OperatorCommand]:
        return ORDERS.select(self.database, "TRUE ORDER BY created_at, id")

    def take_order(self, id: str) -> bool:
        """True for exactly one caller. An order to forget or drop is for every proxy, so none takes it."""
        return self.database.run(f"DELETE FROM orders WHERE id = ? AND NOT {erasure.IS_NOTICE}", id) > 0

    def expire(self, now: float) -> int:
        """Erases what retention no longer covers, and returns how many lineages that was."""
        return erasure.expire(self.database, now)

    def ping(self) -> None:
        check_key(self.database)

    def close(self) -> None:
        self.database.close()

    def _earliest(self, matches: str, digests: Sequence[bytes], *bound: str) -> tuple[str, bytes] | None:
        """The id of the first of `matches` for a digest, which it calls `column1`, with that digest.

        It reads one row a digest, since thousands of conversations may have the same opening.
        """
        for batch in batches(digests):
            wanted, values = self.database.digest_table(batch)
            select = f"SELECT column1, (SELECT id FROM {matches} LIMIT 1) AS id FROM {wanted}"
            rows = self.database.rows(f"SELECT * FROM ({select}) AS found WHERE id IS NOT NULL", *bound, *values)
            ids: dict[bytes, str] = dict(rows)
            if digest := next((digest for digest in batch if digest in ids), None):
                return ids[digest], digest
        return None


def open_store(location: str | None, *, create: bool = True) -> Store:
    """Opens a file, a postgresql:// URL or, for None, the default file, with the key in the environment."""
    key, database = keys.from_environment(), database_at(location, create=create)
    try:
        database.keyring = schema.migrate(database, key, create=create)
        return Store(database, database.keyring.secret)
    except StoreError as error:
        database.close()
        raise ConfigError(f"cannot use the store {database.name}: {error}") from None


def database_at(location: str | None, *, create: bool) -> Database:
    if not location:
        return Sqlite(user_data_path("foldline", appauthor=False) / "store.db", create=create)
    url = re.match(r"\s*([A-Za-z][\w+.-]*)://(.*)", location, re.DOTALL)
    if not url:
        return Sqlite(Path(location).expanduser(), create=create)
    if url[1].lower() not in ("postgresql", "postgres"):
        raise ConfigError(f"a store is a file's path or a postgresql:// URL, not {url[1]}://")
    try:
        from foldline.store.postgres import Postgres
    except ImportError:
        raise ConfigError("a PostgreSQL store needs psycopg. In the checkout: pip install '.[postgres]'") from None
    return Postgres(f"postgresql://{url[2].strip()}")
