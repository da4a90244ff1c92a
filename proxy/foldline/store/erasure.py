"""Retention, and forgetting on request.

Retention takes a lineage whole or not at all, because its forks share segments and checkpoints. Forgetting may take
part of one, and leaves the rest sound. Both work in short transactions, so a running proxy's writes get their turn.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from foldline.store import tombstones
from foldline.store.database import Database, Transaction
from foldline.store.queries import with_forks
from foldline.store.records import Conversation, OperatorCommand
from foldline.store.tables import ORDERS

DAY = 86_400
_USAGE_SECONDS, _ORDER_SECONDS, _NOTICE_SECONDS = 400 * DAY, 7 * DAY, 300
_BATCH_LINEAGES, _BATCH_SECONDS = 2_000, 0.25
_PAUSE_SECONDS = 0.11  # a writer that SQLite has kept waiting looks again every 0.1 s
IS_NOTICE = "action IN ('forget', 'drop')"  # a command for every proxy, so none removes it
IN_LINEAGE = "conversation IN (SELECT id FROM conversations WHERE root = ?)"
_LAPSED = """SELECT root FROM conversations c WHERE expires_at <= ?
    AND NOT EXISTS (SELECT 1 FROM conversations kin WHERE kin.root = c.root AND kin.expires_at > ?) LIMIT ?"""


def expire(database: Database, now: float) -> int:
    """Returns how many lineages it erased."""

    def erase_if_lapsed(transaction: Transaction, root: str) -> int:
        members = lock_lineage(transaction, root)
        if not members or max(members.values()) > now:  # a request may have come since
            return 0
        for member in members:
            tombstones.delete_conversation(transaction, member)
        return 1

    erased = sum(_in_batches(database, erase_if_lapsed, _LAPSED, now, now))
    database.run("DELETE FROM drafts WHERE expires_at <= ?", now)
    database.run("DELETE FROM usage WHERE hour < ?", int(now - _USAGE_SECONDS))
    for table in ("tombstones", "erased_turns"):
        database.run(f"DELETE FROM {table} WHERE created_at < ?", now - _USAGE_SECONDS)
    lapsed = f"DELETE FROM orders WHERE created_at < ? OR ({IS_NOTICE} AND created_at < ?)"
    database.run(lapsed, now - _ORDER_SECONDS, now - _NOTICE_SECONDS)
    database.shrink()
    return erased


def forget_conversation(database: Database, conversation: Conversation) -> int:
    """Erases it and its forks, and returns how many they were. What they spent stays counted, so that quotas hold."""
    account, root = conversation.account, conversation.root
    with database.transaction() as transaction:
        tombstones.lock_for_erasing(transaction, account)
        announce(transaction, "forget")
        if conversation.id == root:
            _forget_drafts(transaction, "root = ?", root)
            return _forget_lineage(account, transaction, root)
        members = lock_lineage(transaction, root)
        doomed = with_forks(transaction, conversation)
        _hand_over_segments(transaction, members.keys() - doomed, doomed)
        for id in doomed:
            tombstones.replace_conversation(transaction, id, account, root)
        detach_checkpoints(transaction, root)
    return len(doomed)


def forget_account(database: Database, account: str, *, usage: bool = False) -> Iterator[int]:
    """Erases all of the account's content, and its usage if asked. Yields how many conversations each batch held."""
    own = "SELECT root FROM conversations WHERE account = ? LIMIT ?"
    yield from _in_batches(database, partial(_forget_lineage, account), own, account)
    carried_on = "SELECT DISTINCT account, root FROM history_hashes WHERE sender <> '' AND sender = ?"
    for first, root in database.rows(carried_on, account):
        with database.transaction() as transaction:
            erased = _forget_lineage(first, transaction, root)
        yield erased
    with database.transaction() as transaction:
        tombstones.lock_for_erasing(transaction, account)
        _forget_drafts(transaction, "account = ?", account)
        if usage:
            transaction.run("DELETE FROM usage WHERE account = ?", account)
            transaction.run("DELETE FROM erased_turns WHERE account = ?", account)
        announce(transaction, "forget")


def announce(transaction: Transaction, action: str, root: str = "") -> None:
    """Tells every proxy to drop caches. Outdated notices go, since proxies read them all several times a second."""
    now = time.time()
    outdated = "DELETE FROM orders WHERE action = ? AND (conversation = ? OR created_at < ?)"
    transaction.run(outdated, action, root, now - _NOTICE_SECONDS)
    ORDERS.write(transaction, ORDERS.insert, OperatorCommand(secrets.token_hex(8), action, root, now))


def lock_lineage(transaction: Transaction, root: str) -> dict[str, float]:
    """Locks the rows of a conversation and its forks, and returns when each expires."""
    select = f"SELECT id, expires_at FROM conversations WHERE root = ? ORDER BY id{transaction.database.for_update}"
    return dict(transaction.rows(select, root))


def detach_checkpoints(transaction: Transaction, root: str) -> None:
    """Clears `previous` in each checkpoint whose predecessor has been deleted."""
    orphaned = "previous <> '' AND NOT EXISTS (SELECT 1 FROM checkpoints kin WHERE kin.id = checkpoints.previous)"
    transaction.run(f"UPDATE checkpoints SET previous = '' WHERE {IN_LINEAGE} AND {orphaned}", root)


def _in_batches(
    database: Database, erase: Callable[[Transaction, str], int], select_roots: str, *values: object
) -> Iterator[int]:
    while roots := database.rows(select_roots, *values, _BATCH_LINEAGES):
        erased = 0
        with database.transaction() as transaction:
            database.lock(transaction, "erasure")
            deadline = time.monotonic() + _BATCH_SECONDS
            for (root,) in sorted(set(roots)):
                erased += erase(transaction, root)
                if time.monotonic() > deadline:
                    break
        yield erased
        time.sleep(_PAUSE_SECONDS)


def _forget_lineage(account: str, transaction: Transaction, root: str) -> int:
    tombstones.lock_for_erasing(transaction, account)
    members = lock_lineage(transaction, root)
    for member in members:
        tombstones.replace_conversation(transaction, member, account, root)
    return len(members)


def _forget_drafts(transaction: Transaction, where: str, value: str) -> None:
    """Erases conversations that exist only as a draft, because their first request is still waiting for a summary."""
    select = f"""SELECT DISTINCT conversation, account, root FROM drafts
        WHERE {where} AND NOT EXISTS (SELECT 1 FROM conversations WHERE id = drafts.conversation)"""
    for id, account, root in transaction.rows(select, value):
        tombstones.replace_conversation(transaction, id, account, root)


def _hand_over_segments(transaction: Transaction, survivors: Iterable[str], doomed: list[str]) -> None:
    """Passes to each surviving conversation the segments that it needs and that an erased fork archived."""
    owned = "SELECT id, parent FROM segments WHERE conversation = ?"
    parents: dict[str, str] = dict(row for owner in doomed for row in transaction.rows(owned, owner))
    needed = """SELECT parent FROM segments WHERE conversation = ?
        UNION SELECT segment FROM links WHERE conversation = ?
        UNION SELECT segment FROM checkpoints WHERE conversation = ?"""
    for survivor in survivors:
        for (segment,) in transaction.rows(needed, survivor, survivor, survivor):
            while segment in parents:
                transaction.run("UPDATE segments SET conversation = ? WHERE id = ?", survivor, segment)
                segment = parents.pop(segment)
