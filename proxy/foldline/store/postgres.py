"""PostgreSQL, for replicas. Imported only when a URL asks for it."""

import zlib
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from foldline.codec.jsonio import printable
from foldline.errors import ConfigError, StoreError
from foldline.store.database import Database, Transaction

# The URL may override each. Without the last three, a server that vanishes would hold a thread for many minutes.
_DEFAULTS = {
    "application_name": "foldline",
    "client_encoding": "utf8",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
_TIMEOUTS = "SET statement_timeout = '5s'; SET idle_in_transaction_session_timeout = '10s'; SET jit = off"
_NO_TIMEOUTS = "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
_BAD_URL = "the store's URL is not valid: write postgresql://user:password@host/database, percent-encoding the password"


class Postgres(Database):
    """A PostgreSQL database that several machines share. Writers exclude each other with advisory locks."""

    errors = (psycopg.Error,)
    begin_write = "BEGIN ISOLATION LEVEL READ COMMITTED"
    begin_snapshot = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_NO_TIMEOUTS}"
    for_update = " FOR UPDATE"
    list_tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            raise ConfigError(_BAD_URL) from None
        host, port, database = (str(self._options.get(key, "")) for key in ("host", "port", "dbname"))
        # A bare @ or / in a password spills the rest of it into these, which messages show.
        if "@" in host + database or port.strip("0123456789,"):
            raise ConfigError(_BAD_URL)
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"

    def connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(autocommit=True, **self._options)
        connection.execute(_TIMEOUTS)
        return connection

    def cause(self, error: Exception) -> str:
        if state := getattr(error, "sqlstate", None):  # the server's message may quote a row
            return f"PostgreSQL reports {type(error).__name__} ({state})"
        if isinstance(error, psycopg.OperationalError):
            return " ".join(str(error).partition("\n")[0].split())
        return type(error).__name__

    def statement(self, sql: str) -> str:
        return sql.replace("?", "%s")

    def definition(self, ddl: str) -> str:
        # Bytewise order, as in SQLite, so that a prefix is a range.
        return ddl.replace(" BLOB", " BYTEA").replace(" TEXT", ' TEXT COLLATE "C"')

    def among(self, column: str, values: Sequence[object]) -> tuple[str, Sequence[object]]:
        return f"{column} = ANY(?)", [[printable(value) if isinstance(value, str) else value for value in values]]

    def digest_table(self, digests: Sequence[bytes]) -> tuple[str, Sequence[object]]:
        return "unnest(%b::bytea[]) AS wanted (column1)", [list(digests)]

    def was_dropped(self, connection: Any) -> bool:
        return bool(connection.broken)

    def prepare(self) -> None:
        """The database is used as its administrator made it."""

    def lock(self, transaction: Transaction, key: str) -> None:
        transaction.run("SELECT pg_advisory_xact_lock(?)", _lock_number(key))

    def lock_shared(self, transaction: Transaction, keys: Sequence[str]) -> None:
        numbers = sorted(map(_lock_number, keys))
        transaction.run("SELECT pg_advisory_xact_lock_shared(key) FROM unnest(?::bigint[]) AS key", numbers)

    def lift_timeouts(self, transaction: Transaction) -> None:
        transaction.run(_NO_TIMEOUTS)

    def shrink(self) -> None:
        """Autovacuum does this."""

    def scrub(self) -> None:
        """Dead rows last until the server vacuums them, and in its WAL and backups: see docs/store.md."""

    def exclude_writers(self, transaction: Transaction) -> None:
        transaction.run("LOCK TABLE foldline IN ACCESS EXCLUSIVE MODE")

    def rewrite(self, tables: Sequence[str]) -> None:
        try:
            with self.connect() as connection:
                connection.execute("SET statement_timeout = 0")
                connection.execute(f"VACUUM (FULL, ANALYZE) {', '.join(tables)}")  # statistics quote values too
        except psycopg.Error as error:
            raise StoreError(self.cause(error)) from None

    def damage(self) -> list[str]:
        invalid = (
            "SELECT c.relname FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid"
            " WHERE NOT i.indisvalid AND pg_table_is_visible(c.oid)"
        )
        return [f"index {name} is not valid" for (name,) in self.rows(invalid)]


def _lock_number(key: str) -> int:
    return zlib.crc32(printable(key).encode())
