"""Filter records that arrive after their conversation was erased, or after a record that they build on was deleted.

Such a write must neither bring content back nor leave a reference to a missing row.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from foldline.store import tombstones
from foldline.store.database import Transaction, conditions
from foldline.store.records import (
    LOST_SEGMENT,
    Checkpoint,
    Conversation,
    Link,
    OperatorCommand,
    OutputItem,
    Record,
    Segment,
    Turn,
)


def without_erased(transaction: Transaction, records: list[Record]) -> tuple[list[Record], list[Turn]]:
    """The records that may be written, and the turns of erased conversations that have yet to be counted."""
    tombstones.lock_for_writing(transaction, {r.account for r in records if not isinstance(r, OperatorCommand)})
    named = (id for record in records for id in (_owner(record), *_ancestors(record), *_needs(record)))
    erased, deleted = tombstones.among(transaction, named)
    if not erased and not deleted:
        return records, []
    _erase_offspring(transaction, records, erased)
    _delete_descendants(transaction, [r for r in records if isinstance(r, Segment)], deleted)
    writable, uncounted = list[Record](), []
    for record in records:
        if _owner(record) not in erased:
            if not _is_deleted(record, deleted):
                writable.append(record)
        elif isinstance(record, Turn) and tombstones.add_turn(transaction, record):
            uncounted.append(record)
        elif isinstance(record, Link) or (isinstance(record, OutputItem) and not record.link):
            tombstones.add(transaction, record.id, record.account, record.conversation, record.root)
    return writable, uncounted


def without_dangling(transaction: Transaction, records: list[Record]) -> Iterator[Record]:
    """A segment is useless without its parent. A link or checkpoint still serves without its raw history."""
    segments = [r for r in records if isinstance(r, Segment)]
    checkpoints = [r for r in records if isinstance(r, Checkpoint)]
    named = {s.parent for s in segments} | {r.segment for r in records if isinstance(r, Link | Checkpoint)}
    lost = _missing(transaction, "segments", named - {s.id for s in segments})
    while orphans := {s.id for s in segments if s.parent in lost} - lost:
        lost |= orphans
    gone = _missing(transaction, "checkpoints", {c.previous for c in checkpoints} - {c.id for c in checkpoints})
    for record in records:
        if isinstance(record, Checkpoint):
            segment = "" if record.segment in lost else record.segment
            yield replace(record, segment=segment, previous="" if record.previous in gone else record.previous)
        elif isinstance(record, Link) and record.segment in lost:
            yield replace(record, segment=LOST_SEGMENT)
        elif not (isinstance(record, Segment) and record.id in lost):
            yield record


def _owner(record: Record) -> str:
    return record.id if isinstance(record, Conversation) else record.conversation


def _ancestors(record: Record) -> tuple[str, ...]:
    if isinstance(record, Conversation):
        return record.root, record.parent
    return () if isinstance(record, OperatorCommand) else (record.root,)


def _needs(record: Record) -> tuple[str, ...]:
    """The ids whose deletion takes this record too."""
    match record:
        case Segment():
            return record.id, record.parent
        case Checkpoint():
            return (record.segment,)
        case Link():
            return (record.id,)
        case OutputItem():
            return (record.link,)
    return ()


def _is_deleted(record: Record, deleted: set[tuple[str, str]]) -> bool:
    return not isinstance(record, OperatorCommand) and any((id, record.account) in deleted for id in _needs(record))


def _erase_offspring(transaction: Transaction, records: list[Record], erased: set[str]) -> None:
    """A fork of an erased conversation is erased too, and joins `erased`."""
    owned = [record for record in records if not isinstance(record, OperatorCommand)]
    while forks := {_owner(r): r for r in owned if _owner(r) not in erased and erased.intersection(_ancestors(r))}:
        for id, record in sorted(forks.items()):
            tombstones.replace_conversation(transaction, id, record.account, record.root)
        erased.update(forks)


def _delete_descendants(transaction: Transaction, segments: list[Segment], deleted: set[tuple[str, str]]) -> None:
    """A segment that follows a deleted one is deleted too, and joins `deleted`."""
    while following := {(s.id, s.account) for s in segments if (s.parent, s.account) in deleted} - deleted:
        for id, account in sorted(following):
            tombstones.add(transaction, id, account)
        deleted |= following


def _missing(transaction: Transaction, table: str, ids: Iterable[str]) -> set[str]:
    missing = set(ids) - {""}
    for among, values in conditions(transaction, "id", missing):
        missing -= {id for (id,) in transaction.rows(f"SELECT id FROM {table} WHERE {among}", *values)}
    return missing
