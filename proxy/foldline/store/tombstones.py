"""What remains of erased records: their ids, so that a write that comes late cannot bring them back.

A tombstone names the erased conversation that its id belonged to, or none where only that record was deleted.
Writers hold their accounts' locks shared, and whoever erases holds one alone. So a write either ends before an
erasure reads, or sees its tombstones.
"""

import time
from collections.abc import Iterable

from foldline.store.database import RowSource, Transaction, conditions
from foldline.store.records import TURN_COST, Turn
from foldline.store.tables import LINKS, OWNED, UPSTREAM_CONVERSATIONS

_INSERT = "INSERT INTO tombstones (id, account, conversation, root, created_at)"
_INSERT_TURN = "INSERT INTO erased_turns (id, account, root, tokens, cost, created_at)"


def lock_for_writing(transaction: Transaction, accounts: Iterable[str]) -> None:
    transaction.database.lock_shared(transaction, [f"account {account}" for account in accounts])


def lock_for_erasing(transaction: Transaction, account: str) -> None:
    transaction.database.lock(transaction, f"account {account}")


def add(transaction: Transaction, id: str, account: str, conversation: str = "", root: str = "") -> None:
    insert = f"{_INSERT} VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    transaction.run(insert, id, account, conversation, root, time.time())


def add_turn(transaction: Transaction, turn: Turn) -> bool:
    """Records what a turn of an erased conversation spent. False if it has been counted before."""
    tokens = turn.output_tokens + (0 if turn.purpose == "background" else turn.input_tokens)
    insert = f"{_INSERT_TURN} VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return transaction.run(insert, turn.id, turn.account, turn.root, tokens, turn.cost, time.time()) > 0


def replace_conversation(transaction: Transaction, id: str, account: str, root: str) -> None:
    """Deletes all of a conversation's rows, and leaves tombstones in their place."""
    add(transaction, id, account, id, root)
    owned, now = "WHERE conversation = ? ON CONFLICT DO NOTHING", time.time()
    for table in (LINKS, UPSTREAM_CONVERSATIONS):
        transaction.run(f"{_INSERT} SELECT id, account, conversation, root, ? FROM {table.name} {owned}", now, id)
    tokens = "output_tokens + CASE purpose WHEN 'background' THEN 0 ELSE input_tokens END"
    transaction.run(f"{_INSERT_TURN} SELECT id, account, root, {tokens}, {TURN_COST}, ? FROM turns {owned}", now, id)
    delete_conversation(transaction, id)


def delete_conversation(transaction: Transaction, id: str) -> None:
    transaction.run("DELETE FROM conversations WHERE id = ?", id)
    for table in OWNED:
        transaction.run(f"DELETE FROM {table.name} WHERE conversation = ?", id)


def among(reader: RowSource, ids: Iterable[str]) -> tuple[set[str], set[tuple[str, str]]]:
    """The ids that are erased conversations, and those that are deleted records, each with its account."""
    conversations, records = set(), set()
    for condition, values in conditions(reader, "id", set(ids) - {""}):
        select = f"SELECT id, account, conversation FROM tombstones WHERE {condition}"
        for id, account, conversation in reader.rows(select, *values):
            if id == conversation:
                conversations.add(id)
            elif not conversation:
                records.add((id, account))
    return conversations, records
