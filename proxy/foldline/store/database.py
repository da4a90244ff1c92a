"""The little that two databases need in common: connections, transactions and errors.

SQL is written with `?` marks. A connection serves one thread at a time, and one that has failed is never used
again. Whatever the driver raises leaves here as a StoreError that holds no stored content.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from foldline.codec.jsonio import printable
from foldline.errors import StoreError
from foldline.store.keys import KEY, Keyring, StoreCipher

Row = tuple[Any, ...]
T = TypeVar("T")

_FIRST_BATCH, _LARGEST_BATCH = 32, 2_048


class Database(ABC):
    """A pool of connections that any thread may use. A subclass supplies one SQL dialect."""

    name: str  # for messages, so without a password
    errors: tuple[type[Exception], ...]
    begin_write: str
    begin_snapshot: str
    for_update: str  # ends a SELECT whose rows no other writer may change before the transaction ends
    list_tables: str

    def __init__(self) -> None:
        self._idle: deque[Any] = deque()
        self._closed = False
        self.keyring: Keyring | None = None  # set once the store is open

    @property
    def cipher(self) -> StoreCipher | None:
        return self.keyring.cipher if self.keyring else None

    @abstractmethod
    def connect(self) -> Any:
        """A driver's connection that opens no transaction by itself."""

    @abstractmethod
    def cause(self, error: Exception) -> str:
        """What went wrong, in one line."""

    @abstractmethod
    def among(self, column: str, values: Sequence[object]) -> tuple[str, Sequence[object]]:
        """The condition that `column` is one of `values`, and what to bind to it."""

    @abstractmethod
    def digest_table(self, digests: Sequence[bytes]) -> tuple[str, Sequence[object]]:
        """A table with `digests` in its `column1`, and what to bind to it."""

    @abstractmethod
    def prepare(self) -> None:
        """Sets what must be set before the first table is made."""

    @abstractmethod
    def lock(self, transaction: "Transaction", key: str) -> None:
        """Makes other writers that name `key` wait for the end of `transaction`."""

    @abstractmethod
    def lock_shared(self, transaction: "Transaction", keys: Sequence[str]) -> None:
        """A shared lock on each of `keys`. It conflicts only with `lock` on the same key."""

    @abstractmethod
    def lift_timeouts(self, transaction: "Transaction") -> None:
        """Lets `transaction` take as long as it needs."""

    @abstractmethod
    def shrink(self) -> None:
        """Gives back the space of deleted rows, without holding up writers."""

    @abstractmethod
    def scrub(self) -> None:
        """Removes what remains of deleted rows, as far as this database allows."""

    @abstractmethod
    def damage(self) -> list[str]:
        """What the database's own integrity check finds."""

    def exclude_writers(self, transaction: "Transaction") -> None:  # noqa: B027
        """Waits for every transaction that has called `check_key`, and makes later ones wait there."""

    def rewrite(self, tables: Sequence[str]) -> None:
        """Removes the earlier versions of these tables' rows from the database's files, however long that takes."""
        self.scrub()

    def statement(self, sql: str) -> str:
        return sql

    def definition(self, ddl: str) -> str:
        return ddl

    def was_dropped(self, connection: Any) -> bool:
        return False

    def rows(self, sql: str, *values: object) -> list[Row]:
        with self._session(sql, values) as (_, cursor):
            return _fetch(cursor)

    def run(self, sql: str, *values: object) -> int:
        """Returns how many rows changed."""
        with self._session(sql, values) as (_, cursor):
            return int(cursor.rowcount)

    @contextmanager
    def transaction(self, *, snapshot: bool = False, alone: bool = False) -> Iterator["Transaction"]:
        """All or nothing. A snapshot only reads, for as long as it likes, and sees one state throughout.

        One that writes is refused if the store's key has changed. With `alone`, no other writes until it ends.
        """
        with self._session(self.begin_snapshot if snapshot else self.begin_write, ()) as (connection, _):
            transaction = Transaction(self, connection)
            if alone:
                self.lift_timeouts(transaction)
                self.exclude_writers(transaction)
            if not snapshot:
                check_key(transaction)
            yield transaction
            connection.execute("COMMIT")

    def execute(self, connection: Any, sql: str, values: Sequence[object]) -> Any:
        bound = [printable(value) if isinstance(value, str) else value for value in values]
        return connection.execute(self.statement(sql), bound)

    def close(self) -> None:
        self._closed = True
        self._close_idle()

    @contextmanager
    def _session(self, sql: str, values: Sequence[object]) -> Iterator[tuple[Any, Any]]:
        if self._closed:
            raise StoreError("the store is closed")
        try:
            connection, cursor = self._start(sql, values)
            try:
                yield connection, cursor
            except BaseException:
                connection.close()  # which rolls back
                raise
        except self.errors as error:
            raise StoreError(self.cause(error)) from None  # the driver's own text may quote a row
        self._idle.append(connection)
        if self._closed:
            self._close_idle()

    def _start(self, sql: str, values: Sequence[object]) -> tuple[Any, Any]:
        """Runs a session's first statement, which is where a connection dropped while idle shows."""
        while True:
            try:
                connection, reused = self._idle.pop(), True
            except IndexError:
                connection, reused = self.connect(), False
            try:
                return connection, self.execute(connection, sql, values)
            except self.errors:
                stale = reused and self.was_dropped(connection)
                connection.close()
                if not stale:
                    raise
                self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class Transaction:
    """Statements on one connection that commit together. Valid only inside `Database.transaction()`."""

    def __init__(self, database: Database, connection: Any) -> None:
        self.database, self._connection = database, connection
        self.keyring, self.cipher = database.keyring, database.cipher

    def rows(self, sql: str, *values: object) -> list[Row]:
        return _fetch(self.database.execute(self._connection, sql, values))

    def run(self, sql: str, *values: object) -> int:
        return int(self.database.execute(self._connection, sql, values).rowcount)

    def among(self, column: str, values: Sequence[object]) -> tuple[str, Sequence[object]]:
        return self.database.among(column, values)


RowSource = Database | Transaction  # anything that can run a query


def check_key(reader: RowSource) -> None:
    """Fails if the store has been encrypted, or given another key, since this process opened it."""
    if reader.keyring and reader.rows("SELECT secret FROM foldline") != [(reader.keyring.stored,)]:
        raise StoreError(f"the store's key has changed; restart with the new {KEY}")


def batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Slices that one statement can bind. The first is small, because a match is nearly always among the newest few."""
    start, size = 0, _FIRST_BATCH
    while start < len(values):
        yield values[start : start + size]
        start, size = start + size, min(size * 8, _LARGEST_BATCH)


def conditions(reader: RowSource, column: str, values: Iterable[object]) -> Iterator[tuple[str, Sequence[object]]]:
    """For each batch of `values`: the condition that `column` is one of them, and what to bind to it."""
    return (reader.among(column, batch) for batch in batches(list(values)))


def _fetch(cursor: Any) -> list[Row]:
    return list(cursor.fetchall()) if cursor.description else []
