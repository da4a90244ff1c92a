"""Checking a store. It reads one snapshot, so a running proxy causes no false alarm. A fault quotes no content."""

from collections.abc import Iterator
from typing import Any

from foldline.codec import jsonio
from foldline.errors import StoreError
from foldline.store.database import Database, RowSource
from foldline.store.records import LOST_SEGMENT, TURN_COST
from foldline.store.tables import CONVERSATIONS, DRAFTS, ORDERS, OWNED, Progress, RecordTable, every_row
from foldline.store.writes import COMPACTED

_ITEM_LISTS = {"replacement", "items", "preamble", "output"}
_REFERENCES = [
    ("segments", "parent", "segments"),
    ("links", "segment", "segments"),
    ("checkpoints", "segment", "segments"),
    ("checkpoints", "previous", "checkpoints"),
    ("output_items", "link", "links"),
]
_CALL = "FROM turns WHERE conversation = c.id AND purpose"
_TURN, _CLIENTS = f"{_CALL} = 'turn'", "('turn', 'background')"
_TOTALS = {
    "turns": f"COUNT(*) {_TURN}",
    "input_tokens": f"SUM(input_tokens) {_TURN}",
    "cached_tokens": f"SUM(cached_tokens) {_TURN}",
    "output_tokens": f"SUM(output_tokens) {_CALL} IN {_CLIENTS}",
    "saved_tokens": f"SUM(raw_tokens - sent_tokens) {_TURN} AND NOT shadow AND NOT oversize",
    "shadow_tokens": f"SUM(raw_tokens - sent_tokens) {_TURN} AND shadow AND NOT oversize",
    **{
        column: f"SUM({column}) {_CALL} IN {_CLIENTS}"
        for column in ("input_cost", "cached_cost", "cache_write_cost", "output_cost")
    },
    "own_cost": f"SUM({TURN_COST}) {_CALL} NOT IN {_CLIENTS}",
    "saved_cost": f"SUM(saved_cost) {_TURN} AND NOT shadow",
    "own_tokens": f"SUM(input_tokens + output_tokens) {_CALL} NOT IN {_CLIENTS}",
    "compactions": f"COUNT(*) FROM events WHERE conversation = c.id AND status IN {COMPACTED}",
}


def faults(database: Database, progress: Progress = lambda done, total: None) -> Iterator[str]:
    try:
        yield from (f"database: {line}" for line in database.damage())
        with database.transaction(snapshot=True) as snapshot:
            yield from _content(snapshot, progress)
            yield from _references(snapshot)
            yield from _totals(snapshot)
    except StoreError as error:
        yield f"the check could not finish: {error}"


def _content(reader: RowSource, progress: Progress) -> Iterator[str]:
    tables = [table for table in (CONVERSATIONS, *OWNED) if (table.private if reader.cipher else table.blobs)]
    for table, row in every_row(reader, tables, progress):
        record, fault = table.open(row, reader.cipher)
        if fault := fault or _blob_fault(table, record):
            yield f"{table.name} {row[0].hex() if isinstance(row[0], bytes) else row[0]}: {fault}"


def _blob_fault(table: RecordTable[Any], record: object) -> str:
    for name in table.blobs:
        blob = getattr(record, name)
        try:
            if blob and not isinstance(jsonio.loads(blob), list) and name in _ITEM_LISTS:
                return f"its {name} is not a list of items"
        except (ValueError, RecursionError):
            return f"its {name} is not JSON"
    return ""


def _references(reader: RowSource) -> Iterator[str]:
    owners = [(table.name, "conversation", "conversations") for table in OWNED if table not in (DRAFTS, ORDERS)]
    for table, column, target in _REFERENCES + owners:
        dangling = f"""SELECT {column}, COUNT(*) FROM {table} source WHERE {column} NOT IN ('', '{LOST_SEGMENT}')
            AND NOT EXISTS (SELECT 1 FROM {target} target WHERE target.id = source.{column}) GROUP BY 1 ORDER BY 1"""
        for missing, count in reader.rows(dangling):
            yield f"{target} {missing}: missing, but it is the {column} of {count} in {table}"


def _totals(reader: RowSource) -> Iterator[str]:
    for column, recount in _TOTALS.items():
        actual = f"COALESCE((SELECT {recount}), 0)"
        for id, stored, found in reader.rows(
            f"SELECT id, {column}, {actual} FROM conversations c WHERE {column} <> {actual}"
        ):
            yield f"conversations {id}: {column} is {stored}, but its records add up to {found}"
