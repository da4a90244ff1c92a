"""Encrypting a store, or changing its key.

Every row and the secret change in one transaction, so a crash leaves the whole store under one key or the other.
The secret keeps its value, so accounts, the dashboard's token and the items that clients hold stay valid.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from foldline.errors import StoreError
from foldline.store import keys, schema
from foldline.store.database import Database, Row, Transaction
from foldline.store.keys import Keyring
from foldline.store.tables import CONVERSATIONS, OWNED, Progress, RecordTable, every_row

_TABLES = [table for table in (CONVERSATIONS, *OWNED) if table.private]


def encrypt(database: Database, key: bytes, old_key: bytes | None, progress: Progress) -> int | None:
    """Returns how many rows it rewrote, or None if the store had this key. Traces remain until `wipe`."""
    stored = schema.stored_secret(database)
    if _opens(stored, key):
        return None
    if not keys.is_encrypted(stored):
        old_key = None
    elif not (old_key and _opens(stored, old_key)):
        raise StoreError(f"it is encrypted with another key; to change that, set {keys.OLD_KEY} to the one it has")
    database.keyring = old = schema.migrate(database, old_key, create=False)
    new, done = keys.lock(old.secret, key), 0
    with database.transaction(alone=True) as transaction:
        for table, row in every_row(transaction, _TABLES, progress):
            _rewrite(transaction, table, row, old, new)
            done += 1
        transaction.run("UPDATE foldline SET secret = ?", new.stored)
    database.keyring = new
    return done


def wipe(database: Database) -> None:
    """Removes what remains of the rows as they were."""
    database.rewrite(["foldline", *(table.name for table in _TABLES)])


def _opens(stored: bytes, key: bytes) -> bool:
    with suppress(StoreError):
        keys.unlock(stored, key)
        return True
    return False


def _rewrite(transaction: Transaction, table: RecordTable[Any], row: Row, old: Keyring, new: Keyring) -> None:
    """A damaged row is encrypted as it stands, and stays damaged."""
    record, fault = table.open(row, old.cipher)
    if fault:
        texts = [name for name in table.blobs if not isinstance(getattr(record, name), bytes)]
        record = replace(record, **{name: str(getattr(record, name)).encode() for name in texts})
    record = table.as_stored(record, new.cipher)
    changes = {name: getattr(record, name) for name in table.private}
    if table.blobs:
        changes["checksum"] = table.checksum(record, new.cipher) ^ bool(fault)
    assignments = ", ".join(f"{name} = ?" for name in changes)
    where = " AND ".join(f"{name} = ?" for name in table.key_columns)
    transaction.run(f"UPDATE {table.name} SET {assignments} WHERE {where}", *changes.values(), *table.key_of(record))
