"""Deleting content at a client's request. Counts stay, and so does whatever a remaining response builds on."""

from collections import defaultdict
from collections.abc import Iterable

from foldline.codec import jsonio
from foldline.store import erasure, tombstones
from foldline.store.database import Database, Transaction
from foldline.store.erasure import IN_LINEAGE
from foldline.store.records import LOST_SEGMENT
from foldline.store.tables import CHECKPOINTS, DRAFTS, LINKS, OUTPUT_ITEMS, SEGMENTS, SPLICES, UPSTREAM_CONVERSATIONS

_EARLIER_CHECKPOINT = """UPDATE conversations SET "window" = COALESCE(
    (SELECT "window" FROM links WHERE conversation = conversations.id ORDER BY created_at DESC LIMIT 1), '')
    WHERE root = ? AND "window" = ?"""


def delete_response(database: Database, account: str, id: str) -> str:
    select = 'SELECT conversation, root, segment, "window" FROM links WHERE id = ? AND account = ?'
    with database.transaction() as transaction:
        tombstones.lock_for_erasing(transaction, account)
        if not (found := transaction.rows(select, id, account)):
            return ""
        conversation, root, segment, checkpoint = found[0]
        erasure.lock_lineage(transaction, root)
        exchanges = _exchanges_of(transaction, account, conversation, id)
        transaction.run("DELETE FROM output_items WHERE conversation = ? AND link = ?", conversation, id)
        transaction.run("DELETE FROM links WHERE id = ? AND account = ?", id, account)
        tombstones.add(transaction, id, account)
        if transaction.rows(f"SELECT 1 FROM links WHERE {IN_LINEAGE} LIMIT 1", root):
            needed = _prune(transaction, account, root, conversation, segment, checkpoint)
            _prune_exchanges(transaction, root, segment, exchanges, followed=set(needed.values()))
        else:
            _empty(transaction, account, root)
        erasure.announce(transaction, "drop", root)
    return str(root)


def delete_upstream_conversation(database: Database, account: str, id: str) -> list[str]:
    with database.transaction() as transaction:
        tombstones.lock_for_erasing(transaction, account)
        roots = sorted(
            {tie.root for tie in UPSTREAM_CONVERSATIONS.select(transaction, "id = ? AND account = ?", id, account)}
        )
        for root in roots:
            erasure.lock_lineage(transaction, root)
            _empty(transaction, account, root)
            erasure.announce(transaction, "drop", root)
        transaction.run("DELETE FROM held WHERE id = ? AND account = ?", id, account)
    return roots


def _empty(transaction: Transaction, account: str, root: str) -> None:
    select = f"SELECT id FROM segments WHERE {IN_LINEAGE} UNION SELECT id FROM links WHERE {IN_LINEAGE}"
    for (id,) in transaction.rows(select, root, root):
        tombstones.add(transaction, id, account)
    for table in (CHECKPOINTS, SEGMENTS, LINKS, OUTPUT_ITEMS, SPLICES, DRAFTS):
        transaction.run(f"DELETE FROM {table.name} WHERE {IN_LINEAGE}", root)
    transaction.run("""UPDATE conversations SET label = '', "window" = '' WHERE root = ?""", root)


def _exchanges_of(transaction: Transaction, account: str, conversation: str, link: str) -> list[tuple[bytes, str]]:
    """The keys of a response's exchanges with recall. Each names the items that the client was shown."""
    select = "SELECT id FROM output_items WHERE conversation = ? AND link = ? AND account = ?"
    shown = [jsonio.dumps(id) for (id,) in transaction.rows(select, conversation, link, account)]
    splices = SPLICES.select(transaction, "conversation = ?", conversation)
    return [(splice.digest, splice.tenant) for splice in splices if any(id in splice.exchange for id in shown)]


def _prune(
    transaction: Transaction, account: str, root: str, conversation: str, segment: str, checkpoint: str
) -> dict[str, str]:
    """Deletes the segments and checkpoints that only the deleted response needed.

    Returns the segments that the remaining responses need, each with its parent.
    """
    links = transaction.rows(f'SELECT conversation, segment, "window" FROM links WHERE {IN_LINEAGE}', root)
    segments = transaction.rows(f"SELECT id, parent, conversation FROM segments WHERE {IN_LINEAGE}", root)
    emptied = {conversation} - {owner for owner, _, _ in links}
    parents = {id: parent for id, parent, _ in segments}
    needed = _with_ancestors(parents, [end for _, end, _ in links])
    own = _with_ancestors(parents, [segment]) | {id for id, _, owner in segments if owner in emptied}
    doomed = _with_descendants(parents, own - needed)

    for id in doomed:
        transaction.run("DELETE FROM segments WHERE id = ?", id)
        tombstones.add(transaction, id, account)
    in_use = {used for _, _, used in links}
    for id, owner, end in transaction.rows(
        f"SELECT id, conversation, segment FROM checkpoints WHERE {IN_LINEAGE}", root
    ):
        if id not in in_use and (end in doomed or owner in emptied or (id == checkpoint and not end)):
            transaction.run("DELETE FROM checkpoints WHERE id = ?", id)
            transaction.run(_EARLIER_CHECKPOINT, root, id)
        elif end in doomed:
            transaction.run("UPDATE checkpoints SET segment = '' WHERE id = ?", id)
    erasure.detach_checkpoints(transaction, root)
    transaction.run(f"DELETE FROM drafts WHERE {IN_LINEAGE}", root)
    if emptied:
        transaction.run("""UPDATE conversations SET label = '', "window" = '' WHERE id = ?""", conversation)
        if not transaction.rows("SELECT 1 FROM conversations WHERE root = ? AND parent = ?", root, conversation):
            transaction.run("DELETE FROM splices WHERE conversation = ? AND segment = ''", conversation)
    return {id: parents[id] for id in needed}


def _prune_exchanges(
    transaction: Transaction, root: str, segment: str, exchanges: list[tuple[bytes, str]], followed: set[str]
) -> None:
    """A deleted response's exchange stays while another response goes on from the segment that it answered."""
    for key in exchanges:
        transaction.run("UPDATE splices SET segment = ? WHERE digest = ? AND tenant = ?", segment or LOST_SEGMENT, *key)
    waiting = f"SELECT digest, tenant, segment FROM splices WHERE segment <> '' AND {IN_LINEAGE}"
    for digest, tenant, answered in transaction.rows(waiting, root):
        if answered not in followed:
            transaction.run("DELETE FROM splices WHERE digest = ? AND tenant = ?", digest, tenant)


def _with_ancestors(parents: dict[str, str], ends: Iterable[str]) -> set[str]:
    found = set[str]()
    for id in ends:
        while id in parents and id not in found:
            found.add(id)
            id = parents[id]
    return found


def _with_descendants(parents: dict[str, str], starts: set[str]) -> set[str]:
    children = defaultdict(list)
    for id, parent in parents.items():
        children[parent].append(id)
    found, waiting = set[str](), list(starts)
    while waiting:
        found.add(id := waiting.pop())
        waiting += children.pop(id, [])
    return found
