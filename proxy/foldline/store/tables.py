"""Records to rows and back. A table's columns are its record's fields, plus a checksum where it holds content.

Content is compressed and, in a store with a key, encrypted here and nowhere else. An empty value stays empty, so SQL
can test for one.
"""

import base64
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, Generic, TypeVar

import structlog

from foldline.codec.compression import compressed, decompressed
from foldline.codec.jsonio import printable
from foldline.store import records
from foldline.store.database import Row, RowSource, Transaction, check_key
from foldline.store.keys import StoreCipher
from foldline.store.records import OutputItem, Record, field_names, public_name

R = TypeVar("R", bound=Record)
Progress = Callable[[int, int], None]  # rows done, of how many

_PAGE = 32  # rows in memory at once; one may be megabytes


class RecordTable(Generic[R]):
    """The SQL for one kind of record.

    Content columns (`blobs`) are checksummed, and checked at every `select`. A key encrypts them and `private` ones.
    """

    def __init__(
        self, record: type[R], name: str, key: str = "id", blobs: tuple[str, ...] = (), private: tuple[str, ...] = ()
    ) -> None:
        self.record, self.name, self.key, self.blobs = record, name, key, blobs
        self.private, self.key_columns = blobs + private, key.split(", ")
        self._names = names = field_names(record)
        self._values = attrgetter(*names)
        self._flags = [field.name for field in fields(record) if field.type is bool]
        self._blanks = {field.name: "" if field.type is str else b"" for field in fields(record)}
        written = [f'"{public_name(name)}"' for name in names] + ["checksum"] * bool(blobs)
        self._columns, marks = ", ".join(written), ", ".join("?" * len(written))
        self.on_conflict = f"INSERT INTO {name} ({self._columns}) VALUES ({marks}) ON CONFLICT ({key})"
        self.insert = f"{self.on_conflict} DO NOTHING"
        self.upsert = f"{self.on_conflict} DO UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in written)

    def write(self, transaction: Transaction, sql: str, record: R) -> int:
        """Runs `sql`, which begins as `on_conflict` does, and returns how many rows changed."""
        return transaction.run(sql, *self.row(record, transaction.cipher))

    def row(self, record: R, cipher: StoreCipher | None) -> Row:
        record = self.as_stored(record, cipher)
        values: Row = self._values(record)
        return (*values, self.checksum(record, cipher)) if self.blobs else values

    def checksum(self, stored: R, cipher: StoreCipher | None) -> int:
        checksum = cipher.checksum_start if cipher else 0
        for name in self.blobs:
            checksum = zlib.crc32(getattr(stored, name), checksum)
        return checksum

    def open(self, row: Row, cipher: StoreCipher | None) -> tuple[R, str]:
        """The record, and what is wrong with its content, if anything."""
        record = self.record(**dict(zip(self._names, row, strict=False)))  # any checksum comes last
        for name in self._flags:  # SQLite has only integers
            setattr(record, name, bool(getattr(record, name)))
        if self.blobs and not self._is_sound(record, row[-1], cipher):
            return record, "its content does not match its checksum"
        fault = ""
        if cipher:
            for name in self.private:
                try:
                    setattr(record, name, self.decrypted(cipher, name, self.key_of(record), getattr(record, name)))
                except (ValueError, TypeError):
                    setattr(record, name, self._blanks[name])
                    fault = f"its {name} does not decrypt"
        for name in self.blobs:
            try:
                setattr(record, name, decompressed(getattr(record, name)))
            except ValueError:
                fault = f"its {name} does not decompress"
        return record, fault

    def select(self, reader: RowSource, where: str, *values: object) -> list[R]:
        """`where` may go on to order and limit. A row whose blobs are damaged counts as missing."""
        rows, cipher = reader.rows(f"SELECT {self._columns} FROM {self.name} WHERE {where}", *values), reader.cipher
        opened = [self.open(row, cipher) for row in rows]
        if any(fault for _, fault in opened):
            check_key(reader)
            structlog.get_logger().error("store_damaged", table=self.name, hint="run foldline verify")
        return [record for record, fault in opened if not (fault and self.blobs)]

    def first(self, reader: RowSource, where: str, *values: object) -> R | None:
        return next(iter(self.select(reader, f"{where} LIMIT 1", *values)), None)

    def all_rows(self, reader: RowSource) -> Iterator[Row]:
        """As they are stored, for `open`."""
        size, where, last = len(self.key_columns), "TRUE", list[object]()
        select = f"SELECT {self.key}, {self._columns} FROM {self.name}"
        while page := reader.rows(f"{select} WHERE {where} ORDER BY {self.key} LIMIT {_PAGE}", *last):
            yield from (row[size:] for row in page)
            where, last = f"({self.key}) > ({', '.join('?' * size)})", [*page[-1][:size]]

    def key_of(self, record: R) -> Row:
        return tuple(getattr(record, name) for name in self.key_columns)

    def as_stored(self, record: R, cipher: StoreCipher | None) -> R:
        changes: dict[str, Any] = {name: compressed(getattr(record, name)) for name in self.blobs}
        if cipher:
            for name in self.private:
                value, place = changes.get(name, getattr(record, name)), self._place(name, self.key_of(record))
                if value and isinstance(value, str):
                    changes[name] = base64.b64encode(cipher.encrypt(printable(value).encode(), place)).decode()
                elif value:
                    changes[name] = cipher.encrypt(value, place)
        return replace(record, **changes) if changes else record

    def decrypted(self, cipher: StoreCipher, column: str, key: Row, value: str | bytes) -> str | bytes:
        if not value:
            return value
        if isinstance(value, str):
            return cipher.decrypt(base64.b64decode(value), self._place(column, key)).decode()
        return cipher.decrypt(value, self._place(column, key))

    def _place(self, column: str, key: Row) -> bytes:
        """Names one cell, so that content can't be moved to a row that someone else may read."""
        parts = [part.hex() if isinstance(part, bytes) else printable(str(part)) for part in key]
        return "\0".join([self.name, column, *parts]).encode()

    def _is_sound(self, stored: R, checksum: int, cipher: StoreCipher | None) -> bool:
        is_binary = all(isinstance(getattr(stored, name), bytes) for name in self.blobs)
        return is_binary and self.checksum(stored, cipher) == checksum


CONVERSATIONS = RecordTable(records.Conversation, "conversations", private=("label",))
TURNS = RecordTable(records.Turn, "turns")
# Marks are private because a short item could be guessed from its hash.
HISTORY_HASHES = RecordTable(records.HistoryHashes, "history_hashes", private=("marks",))
CHECKPOINTS = RecordTable(records.Checkpoint, "checkpoints", blobs=("replacement", "summary", "memory", "turn_context"))
EVENTS = RecordTable(records.Event, "events")
SEGMENTS = RecordTable(records.Segment, "segments", blobs=("items",))
LINKS = RecordTable(records.Link, "links", "id, account", ("preamble", "output", "owed", "notes"))
OUTPUT_ITEMS = RecordTable(OutputItem, "output_items", "id, account")
# One held conversation may be several of ours.
UPSTREAM_CONVERSATIONS = RecordTable(OutputItem, "held", "id, account, conversation")
SPLICES = RecordTable(records.Splice, "splices", "digest, tenant", ("exchange",))
DRAFTS = RecordTable(records.Draft, "drafts", "recipe, fold", ("material",))
ORDERS = RecordTable(records.OperatorCommand, "orders")

# Every table whose rows belong to a conversation.
OWNED: tuple[RecordTable[Any], ...] = (
    TURNS, HISTORY_HASHES, CHECKPOINTS, EVENTS, SEGMENTS, LINKS, OUTPUT_ITEMS, UPSTREAM_CONVERSATIONS, SPLICES, DRAFTS,
    ORDERS,
)  # fmt: skip
_TABLE_OF: dict[type, RecordTable[Any]] = {table.record: table for table in (CONVERSATIONS, *OWNED)}


def every_row(
    reader: RowSource, tables: Sequence[RecordTable[Any]], progress: Progress
) -> Iterator[tuple[RecordTable[Any], Row]]:
    total = sum(reader.rows(f"SELECT COUNT(*) FROM {table.name}")[0][0] for table in tables)
    for done, found in enumerate(((table, row) for table in tables for row in table.all_rows(reader)), 1):
        yield found
        progress(done, total)


def table_of(record: Record) -> RecordTable[Any]:
    if isinstance(record, OutputItem):
        return OUTPUT_ITEMS if record.link else UPSTREAM_CONVERSATIONS
    return _TABLE_OF[type(record)]
