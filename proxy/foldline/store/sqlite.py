"""SQLite: one private file, shared by the processes of one machine."""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from foldline.errors import ConfigError, StoreError
from foldline.store.database import Database, Transaction

_BUSY_SECONDS = 2
_PATIENCE_SECONDS = 20
_SHRINK_PAGES = 2_000
# None of these writes to the file, which may yet turn out to be someone else's.
_PRAGMAS = "PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON; PRAGMA journal_size_limit=16777216"


class Sqlite(Database):
    """A SQLite file that only its owner can read. It has one writer at a time, so it needs no other locks."""

    errors = (sqlite3.Error, OverflowError)
    begin_write = "BEGIN IMMEDIATE"
    begin_snapshot = "BEGIN"
    for_update = ""
    list_tables = "SELECT name FROM sqlite_master WHERE type = 'table'"

    def __init__(self, path: Path, *, create: bool) -> None:
        super().__init__()
        self.path, self.name = path.absolute(), str(path)
        try:
            if create:
                _create_private(self.path)
            if not self.path.exists():
                raise ConfigError(f"there is no store at {path}; `foldline serve` makes one, and --store names another")
            if not self.path.is_file():
                raise ConfigError(f"cannot use the store {path}: it is not a file")
        except OSError as error:
            raise ConfigError(f"cannot use the store {path}: {error.strerror}") from None
        if not os.access(self.path, os.R_OK | os.W_OK):
            raise ConfigError(f"cannot use the store {path}: no permission to read and write it")

    def connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw", _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            connection.executescript(_PRAGMAS)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def cause(self, error: Exception) -> str:
        # Errors from SQLite itself name tables and columns. Those from Python's driver may quote a value.
        return str(error) if getattr(error, "sqlite_errorcode", None) else type(error).__name__

    def among(self, column: str, values: Sequence[object]) -> tuple[str, Sequence[object]]:
        return f"{column} IN ({','.join('?' * len(values))})", values

    def digest_table(self, digests: Sequence[bytes]) -> tuple[str, Sequence[object]]:
        return f"(VALUES {','.join(['(?)'] * len(digests))})", digests

    def prepare(self) -> None:
        with suppress(PermissionError):  # an empty file that its owner made for us
            self.path.chmod(0o600)  # the WAL takes its mode from here
        self._patiently(lambda: self._script("PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL"))

    def lock(self, transaction: Transaction, key: str) -> None:
        """There is only ever one writer."""

    def lock_shared(self, transaction: Transaction, keys: Sequence[str]) -> None:
        """There is only ever one writer."""

    def lift_timeouts(self, transaction: Transaction) -> None:
        """A transaction that has begun has none."""

    def shrink(self) -> None:
        for _ in range(0, self.rows("PRAGMA freelist_count")[0][0], _SHRINK_PAGES):
            self._script(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
            time.sleep(0.05)

    def scrub(self) -> None:
        # secure_delete zeroes a deleted row, but not the copies left behind when it moved between pages.
        self._patiently(lambda: self._script("VACUUM"))
        self._patiently(self._empty_wal)

    def damage(self) -> list[str]:
        return [
            line for (found,) in self.rows("PRAGMA integrity_check(20)") if found != "ok" for line in found.splitlines()
        ]

    def _script(self, sql: str) -> None:
        try:
            with closing(self.connect()) as connection:
                connection.executescript(sql)
        except sqlite3.Error as error:
            raise StoreError(self.cause(error)) from None

    def _empty_wal(self) -> None:
        if self.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise StoreError("the write-ahead log is locked by a reader")

    def _patiently(self, action: Callable[[], None]) -> None:
        """For what needs the whole file to itself, where SQLite may refuse at once rather than wait."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return action()
            except StoreError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)


def _create_private(path: Path) -> None:
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(0o700, exist_ok=True)
    # Closing an existing file would drop the locks that this process holds on it.
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
