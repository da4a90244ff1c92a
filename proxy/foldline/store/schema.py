"""The store's format, as the migrations that build it.

A store's version is the number of migrations that it has had. A released migration never changes: append another.
They run in one transaction under a lock, so processes may start together, and a crash leaves the old version whole.
A database that is someone else's, newer than this code, or not under the given key, is refused before anything is
written to it.
"""

import secrets
from collections.abc import Callable

import structlog

from foldline.errors import StoreError
from foldline.store import format1_credentials, keys
from foldline.store.database import Database, RowSource, Transaction
from foldline.store.keys import Keyring

_FIRST = """
CREATE TABLE foldline (version BIGINT, secret BLOB);

CREATE TABLE conversations (
    id TEXT PRIMARY KEY, account TEXT, root TEXT, parent TEXT, account_name TEXT, label TEXT, client TEXT, model TEXT,
    head BLOB, "window" TEXT, created_at DOUBLE PRECISION, updated_at DOUBLE PRECISION, expires_at DOUBLE PRECISION,
    turns BIGINT, compactions BIGINT, input_tokens BIGINT, cached_tokens BIGINT, output_tokens BIGINT,
    own_tokens BIGINT, saved_tokens BIGINT);
CREATE INDEX conversations_by_root ON conversations (root, expires_at);
CREATE INDEX conversations_by_account ON conversations (account);
CREATE INDEX conversations_by_update ON conversations (updated_at, id);
CREATE INDEX conversations_by_expiry ON conversations (expires_at);

CREATE TABLE turns (
    id TEXT PRIMARY KEY, conversation TEXT, root TEXT, account TEXT, at DOUBLE PRECISION, purpose TEXT, model TEXT,
    digest BLOB, "window" TEXT, limit_tokens BIGINT, raw_tokens BIGINT, sent_tokens BIGINT, input_tokens BIGINT,
    cached_tokens BIGINT, output_tokens BIGINT, shadow BOOLEAN);
CREATE INDEX turns_by_digest ON turns (digest, at);
CREATE INDEX turns_by_conversation ON turns (conversation, at);

CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY, previous TEXT, tenant TEXT, account TEXT, conversation TEXT, root TEXT,
    created_at DOUBLE PRECISION, anchor BLOB, "cursor" BLOB, fold BLOB, folded_items BIGINT, replaced_tokens BIGINT,
    comp_hash TEXT, segment TEXT, usage_tokens BIGINT, policy TEXT, "trigger" TEXT, reason TEXT, implementation TEXT,
    phase TEXT, tokens_before BIGINT, tokens_after BIGINT, checksum BIGINT,
    replacement BLOB, summary BLOB, memory BLOB, turn_context BLOB);
CREATE INDEX checkpoints_by_anchor ON checkpoints (anchor);
CREATE INDEX checkpoints_by_conversation ON checkpoints (conversation, created_at);

CREATE TABLE events (
    id TEXT PRIMARY KEY, conversation TEXT, root TEXT, account TEXT, at DOUBLE PRECISION, status TEXT, "trigger" TEXT,
    reason TEXT, implementation TEXT, phase TEXT, tokens_before BIGINT, tokens_after BIGINT, duration_ms BIGINT,
    "window" TEXT, policy TEXT, detail TEXT);
CREATE INDEX events_by_conversation ON events (conversation, at);

CREATE TABLE segments (
    id TEXT PRIMARY KEY, parent TEXT, conversation TEXT, root TEXT, account TEXT, digest BLOB,
    created_at DOUBLE PRECISION, redacted BOOLEAN, checksum BIGINT, items BLOB);
CREATE INDEX segments_by_digest ON segments (digest);
CREATE INDEX segments_by_conversation ON segments (conversation, created_at);

CREATE TABLE links (
    id TEXT, account TEXT, conversation TEXT, root TEXT, created_at DOUBLE PRECISION, upstream_id TEXT, "window" TEXT,
    segment TEXT, checksum BIGINT, preamble BLOB, output BLOB, owed BLOB, notes BLOB, PRIMARY KEY (id, account));
CREATE INDEX links_by_conversation ON links (conversation, created_at);

CREATE TABLE output_items (id TEXT, account TEXT, conversation TEXT, root TEXT, link TEXT, PRIMARY KEY (id, account));
CREATE INDEX output_items_by_conversation ON output_items (conversation);

CREATE TABLE splices (
    digest BLOB, tenant TEXT, account TEXT, conversation TEXT, root TEXT, checksum BIGINT, exchange BLOB,
    PRIMARY KEY (digest, tenant));
CREATE INDEX splices_by_conversation ON splices (conversation);

CREATE TABLE drafts (
    recipe TEXT, fold BLOB, account TEXT, conversation TEXT, root TEXT, owner TEXT, expires_at DOUBLE PRECISION,
    checksum BIGINT, material BLOB, PRIMARY KEY (recipe, fold));
CREATE INDEX drafts_by_conversation ON drafts (conversation);

CREATE TABLE orders (id TEXT PRIMARY KEY, action TEXT, conversation TEXT, created_at DOUBLE PRECISION);

CREATE TABLE usage (
    account TEXT, hour BIGINT, model TEXT, account_name TEXT, turns BIGINT, input_tokens BIGINT, cached_tokens BIGINT,
    output_tokens BIGINT, own_tokens BIGINT, saved_tokens BIGINT, shadow_tokens BIGINT,
    PRIMARY KEY (account, hour, model));
CREATE INDEX usage_by_hour ON usage (hour)
"""

_SECOND = """
CREATE TABLE tombstones (
    id TEXT, account TEXT, conversation TEXT, root TEXT, created_at DOUBLE PRECISION, PRIMARY KEY (id, account));
CREATE INDEX tombstones_by_age ON tombstones (created_at);

CREATE TABLE erased_turns (
    id TEXT PRIMARY KEY, account TEXT, root TEXT, tokens BIGINT, cost BIGINT, created_at DOUBLE PRECISION);
CREATE INDEX erased_turns_by_root ON erased_turns (root, tokens, cost);
CREATE INDEX erased_turns_by_age ON erased_turns (created_at);

CREATE TABLE held (
    id TEXT, account TEXT, conversation TEXT, root TEXT, link TEXT, PRIMARY KEY (id, account, conversation));
CREATE INDEX held_by_conversation ON held (conversation);

CREATE TABLE ended_sessions (id TEXT PRIMARY KEY, expires_at DOUBLE PRECISION);

ALTER TABLE splices ADD COLUMN segment TEXT DEFAULT '';
ALTER TABLE turns ADD COLUMN payer TEXT DEFAULT '';
ALTER TABLE conversations ADD COLUMN format TEXT DEFAULT 'responses';

CREATE TABLE paid_usage (
    account TEXT, hour BIGINT, model TEXT, account_name TEXT, turns BIGINT, input_tokens BIGINT, cached_tokens BIGINT,
    output_tokens BIGINT, own_tokens BIGINT, saved_tokens BIGINT, shadow_tokens BIGINT, payer TEXT,
    PRIMARY KEY (account, hour, model, payer));
INSERT INTO paid_usage SELECT *, account FROM usage;
DROP TABLE usage;
ALTER TABLE paid_usage RENAME TO usage;
CREATE INDEX usage_by_hour ON usage (hour);
CREATE INDEX usage_by_payer ON usage (payer, hour)
"""


_COSTS = ("cache_write_tokens", "input_cost", "cached_cost", "cache_write_cost", "output_cost", "saved_cost")
_COST_TOTALS = (*_COSTS, "own_cost", "shadow_cost", "unpriced_calls", "oversize_turns", "over_quota_turns")
_MONEY = [
    *(f"ALTER TABLE turns ADD COLUMN {name} BIGINT DEFAULT 0" for name in _COSTS),
    *(f"ALTER TABLE turns ADD COLUMN {name} BOOLEAN DEFAULT FALSE" for name in ("priced", "oversize", "over_quota")),
    *(f"ALTER TABLE conversations ADD COLUMN {name} BIGINT DEFAULT 0" for name in (*_COST_TOTALS, "shadow_tokens")),
    *(f"ALTER TABLE usage ADD COLUMN {name} BIGINT DEFAULT 0" for name in _COST_TOTALS),
    """
ALTER TABLE turns ADD COLUMN quota TEXT DEFAULT '';
ALTER TABLE usage ADD COLUMN quota TEXT DEFAULT '';
ALTER TABLE usage ADD COLUMN updated_at DOUBLE PRECISION DEFAULT 0;
UPDATE usage SET unpriced_calls = turns + CASE own_tokens WHEN 0 THEN 0 ELSE 1 END;
UPDATE conversations
    SET unpriced_calls = counted.calls, shadow_tokens = counted.unsaved, saved_tokens = saved_tokens - counted.unsaved
    FROM (SELECT conversation, COUNT(*) AS calls,
        SUM(CASE WHEN shadow AND purpose = 'turn' THEN raw_tokens - sent_tokens ELSE 0 END) AS unsaved
        FROM turns GROUP BY conversation) AS counted
    WHERE counted.conversation = conversations.id""",
]

_CONTINUITY = """
CREATE TABLE history_hashes (
    id TEXT PRIMARY KEY, conversation TEXT, root TEXT, account TEXT, at DOUBLE PRECISION, outline BLOB, proof BLOB,
    sender TEXT, has_call BOOLEAN, marks BLOB);
CREATE INDEX history_hashes_by_conversation ON history_hashes (conversation, at);
CREATE INDEX history_hashes_by_outline ON history_hashes (outline, account);
CREATE INDEX history_hashes_by_proof ON history_hashes (proof);
CREATE INDEX history_hashes_by_sender ON history_hashes (sender) WHERE sender <> '';

ALTER TABLE conversations ADD COLUMN realm TEXT DEFAULT '';
ALTER TABLE conversations ADD COLUMN session TEXT DEFAULT '';
ALTER TABLE conversations ADD COLUMN archives TEXT DEFAULT '';
ALTER TABLE conversations ADD COLUMN compacted_at BIGINT DEFAULT 0;
ALTER TABLE conversations ADD COLUMN client_limit BIGINT DEFAULT 0;
CREATE INDEX conversations_by_session ON conversations (session) WHERE session <> ''
"""

_EMPTY = "it is empty; `foldline serve` sets it up"

# A step is SQL, or a function that says whether it removed something of which no trace should remain.
Step = str | Callable[[Transaction], bool]
MIGRATIONS: list[list[Step]] = [[_FIRST], [_SECOND, *_MONEY, _CONTINUITY, format1_credentials.remove]]


def migrate(database: Database, key: bytes | None, *, create: bool) -> Keyring:
    """Brings the store to the newest version, and opens its secret. A new store is encrypted if there is a `key`."""
    version = _version(database, database)
    if version == len(MIGRATIONS) and not create:  # looking must not wait for a writer
        return keys.unlock(_secret(database), key)
    if not version:
        if not create:
            raise StoreError(_EMPTY)
        database.prepare()
    with database.transaction() as transaction:
        database.lift_timeouts(transaction)
        database.lock(transaction, "schema")
        version = _version(database, transaction)
        keyring = keys.unlock(_secret(transaction), key) if version else keys.lock(secrets.token_bytes(32), key)
        removed = [_apply(transaction, step) for migration in MIGRATIONS[version:] for step in migration]
        if not version:
            transaction.run("INSERT INTO foldline VALUES (0, ?)", keyring.stored)
        # Even where it changes nothing, this proves that the store can be written.
        transaction.run("UPDATE foldline SET version = ? WHERE version < ?", len(MIGRATIONS), len(MIGRATIONS))
    if any(removed):
        try:
            database.scrub()
        except StoreError as error:
            structlog.get_logger().warning("store_not_scrubbed", cause=str(error), hint="run foldline verify --scrub")
    return keyring


def stored_secret(database: Database) -> bytes:
    if not _version(database, database):
        raise StoreError(_EMPTY)
    return _secret(database)


def _apply(transaction: Transaction, step: Step) -> bool:
    if callable(step):
        return step(transaction)
    for ddl in step.split(";"):
        transaction.run(transaction.database.definition(ddl))
    return False


def _secret(reader: RowSource) -> bytes:
    return bytes(reader.rows("SELECT secret FROM foldline")[0][0])


def _version(database: Database, reader: RowSource) -> int:
    tables = reader.rows(database.list_tables)
    if not tables:
        return 0
    match reader.rows("SELECT * FROM foldline") if ("foldline",) in tables else []:
        case [(int(version), bytes(), *_)] if version > len(MIGRATIONS):
            raise StoreError(
                f"its format is version {version}, and this Foldline reads up to {len(MIGRATIONS)}; upgrade"
            )
        case [(int(version), bytes(), *_)] if version > 0:
            return version
    raise StoreError("it is not a Foldline store, and holds other tables")
