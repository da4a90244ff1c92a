"""Records to rows and back. A table's columns are its record's fields, plus a checksum where it holds content."""

import zlib
from dataclasses import fields
from operator import attrgetter
from typing import Any, Generic, TypeVar

import structlog

from foldline.store import records
from foldline.store.database import Row, RowSource
from foldline.store.records import OutputItem, Record, public_name

R = TypeVar("R", bound=Record)


class RecordTable(Generic[R]):
    """The SQL for one kind of record. Content columns (`blobs`) are checksummed, and checked at every `select`."""

    def __init__(self, record: type[R], name: str, key: str = "id", blobs: tuple[str, ...] = ()) -> None:
        self.record, self.name, self.key, self.blobs = record, name, key, blobs
        names = [field.name for field in fields(record)]
        self._values = attrgetter(*names)
        self._flags = [field.name for field in fields(record) if field.type is bool]
        columns = [f'"{public_name(name)}"' for name in names]
        self.columns = ", ".join(columns)
        written = columns + ["checksum"] * bool(blobs)
        marks = ", ".join("?" * len(written))
        self.on_conflict = f"INSERT INTO {name} ({', '.join(written)}) VALUES ({marks}) ON CONFLICT ({key})"
        self.insert = f"{self.on_conflict} DO NOTHING"
        self.upsert = f"{self.on_conflict} DO UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in written)

    def row(self, record: R) -> Row:
        values: Row = self._values(record)
        return (*values, self.checksum(record)) if self.blobs else values

    def checksum(self, record: R) -> int:
        checksum = 0
        for name in self.blobs:
            checksum = zlib.crc32(getattr(record, name), checksum)
        return checksum

    def read(self, row: Row) -> R:
        record = self.record(*row)
        for name in self._flags:  # SQLite has only integers
            setattr(record, name, bool(getattr(record, name)))
        return record

    def select(self, reader: RowSource, where: str, *values: object) -> list[R]:
        """`where` may go on to order and limit. A row whose content is damaged counts as missing."""
        columns = self.columns + ", checksum" * bool(self.blobs)
        rows = reader.rows(f"SELECT {columns} FROM {self.name} WHERE {where}", *values)
        if not self.blobs:
            return [self.read(row) for row in rows]
        sound = [record for row in rows if self.is_sound(record := self.read(row[:-1]), row[-1])]
        if len(sound) < len(rows):
            structlog.get_logger().error("store_damaged", table=self.name, hint="run foldline verify")
        return sound

    def is_sound(self, record: R, checksum: int) -> bool:
        return (
            all(isinstance(getattr(record, name), bytes) for name in self.blobs) and self.checksum(record) == checksum
        )

    def first(self, reader: RowSource, where: str, *values: object) -> R | None:
        return next(iter(self.select(reader, f"{where} LIMIT 1", *values)), None)


CONVERSATIONS = RecordTable(records.Conversation, "conversations")
TURNS = RecordTable(records.Turn, "turns")
TRAILS = RecordTable(records.Trail, "trails")
CHECKPOINTS = RecordTable(records.Checkpoint, "checkpoints", blobs=("replacement", "summary", "memory", "turn_context"))
EVENTS = RecordTable(records.Event, "events")
SEGMENTS = RecordTable(records.Segment, "segments", blobs=("items",))
LINKS = RecordTable(records.Link, "links", "id, account", ("preamble", "output", "owed", "notes"))
OUTPUT_ITEMS = RecordTable(OutputItem, "output_items", "id, account")
UPSTREAM_CONVERSATIONS = RecordTable(
    records.OutputItem, "held", "id, account, conversation"
)  # one held conversation may be several of ours
SPLICES = RecordTable(records.Splice, "splices", "digest, tenant", ("exchange",))
DRAFTS = RecordTable(records.Draft, "drafts", "recipe, fold", ("material",))
ORDERS = RecordTable(records.OperatorCommand, "orders")

# Every table whose rows belong to a conversation.
OWNED: tuple[RecordTable[Any], ...] = (
    TURNS, TRAILS, CHECKPOINTS, EVENTS, SEGMENTS, LINKS, OUTPUT_ITEMS, UPSTREAM_CONVERSATIONS, SPLICES, DRAFTS, ORDERS,
)  # fmt: skip
_TABLE_OF: dict[type, RecordTable[Any]] = {table.record: table for table in (CONVERSATIONS, *OWNED)}


def table_of(record: Record) -> RecordTable[Any]:
    if isinstance(record, OutputItem):
        return OUTPUT_ITEMS if record.link else UPSTREAM_CONVERSATIONS
    return _TABLE_OF[type(record)]
