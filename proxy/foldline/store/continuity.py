"""The queries by which a request finds a conversation that its digests don't lead to."""

from collections.abc import Iterable, Sequence

from foldline.store.database import RowSource, check_key, conditions
from foldline.store.records import Conversation, HistoryHashes, Link
from foldline.store.tables import CONVERSATIONS, HISTORY_HASHES, LINKS

_MOST_ALIKE = 4


def with_outline(reader: RowSource, account: str, keys: Sequence[bytes]) -> list[str]:
    """The account's latest conversations among those that had the earliest of `keys` that any had."""
    for among, values in conditions(reader, "outline", keys):
        select = f"SELECT DISTINCT outline FROM history_hashes WHERE {among} AND account = ?"
        found = reader.rows(select, *values, account)
        if key := next(filter({key for (key,) in found}.__contains__, keys), None):
            latest = "WHERE outline = ? AND account = ? GROUP BY conversation ORDER BY MAX(at) DESC LIMIT ?"
            rows = reader.rows(f"SELECT conversation FROM history_hashes {latest}", key, account, _MOST_ALIKE)
            return [id for (id,) in rows]
    return []


def issuing(reader: RowSource, proofs: Iterable[bytes]) -> list[HistoryHashes]:
    """The records, of any account, of the answers that held these ids. Latest first."""
    batches = conditions(reader, "proof", proofs)
    found = [row for among, values in batches for row in HISTORY_HASHES.select(reader, among, *values)]
    return sorted(found, key=lambda row: -row.at)


def marks(reader: RowSource, conversation: str) -> list[bytes]:
    rows = HISTORY_HASHES.select(reader, "conversation = ? ORDER BY at", conversation)
    check_key(reader)  # marks have no checksum to show that they were encrypted meanwhile
    return [row.marks for row in rows]


def reaches(reader: RowSource, conversation: str, key: bytes) -> bool:
    """Whether a conversation has marks up to this key of its outline."""
    select = "SELECT 1 FROM history_hashes WHERE outline = ? AND conversation = ? LIMIT 1"
    return bool(reader.rows(select, key, conversation))


def of_session(reader: RowSource, session: str) -> Conversation | None:
    """A session's latest conversation. A side request, such as for a title, has one turn and no parent."""
    latest = "session <> '' AND session = ? ORDER BY (turns > 1 OR parent <> '') DESC, updated_at DESC"
    return CONVERSATIONS.first(reader, latest, session)


def ending(reader: RowSource, conversation: str) -> tuple[list[int], bool]:
    """The sizes of its two largest requests, and whether its last answer called a tool."""
    turns = "SELECT input_tokens FROM turns WHERE conversation = ? AND purpose = 'turn' ORDER BY 1 DESC LIMIT 2"
    last = HISTORY_HASHES.first(reader, "conversation = ? ORDER BY at DESC", conversation)
    return [size for (size,) in reader.rows(turns, conversation)], bool(last and last.has_call)


def archive_of(reader: RowSource, conversation: Conversation) -> list[str]:
    """The segment at which its archived history ends, if it has one."""
    own = reader.rows(
        "SELECT id FROM segments WHERE conversation = ? ORDER BY created_at DESC LIMIT 1", conversation.id
    )
    inherited = "SELECT segment FROM checkpoints WHERE id = ? AND segment <> ''"
    return [id for (id,) in own or reader.rows(inherited, conversation.checkpoint)]


def link_in_realm(reader: RowSource, id: str, realm: str) -> Link | None:
    in_realm = "id = ? AND EXISTS (SELECT 1 FROM conversations c WHERE c.id = links.conversation AND realm = ?)"
    return LINKS.first(reader, in_realm, id, realm)


def holders(reader: RowSource, upstream_conversation: str, realm: str) -> list[str]:
    """The accounts in a realm that have conversations tied to one that the upstream holds."""
    select = """SELECT DISTINCT held.account FROM held JOIN conversations ON conversations.id = held.conversation
        WHERE held.id = ? AND realm = ?"""
    return [account for (account,) in reader.rows(select, upstream_conversation, realm)]
