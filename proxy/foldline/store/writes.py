"""Writing records, and keeping the totals that follow from them.

Only a row that is really new adds to a total, so a batch may be written twice. Accounts are locked first, then
conversations, and usage last, each in key order, so two writers never wait for each other.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from foldline.store import stale_writes
from foldline.store.database import Transaction
from foldline.store.records import Conversation, Draft, Event, Link, Record, Totals, Turn, field_names
from foldline.store.tables import CONVERSATIONS, DRAFTS, LINKS, table_of

HOUR = 3600
COMPACTED = ("installed", "shadow", "client")  # the statuses of an event that count as a compaction
USAGE = field_names(Totals)
TOTALS = (*USAGE, "compactions")

_NO_TOTALS = dict.fromkeys(TOTALS, 0)
_DESCRIBE = f"""{CONVERSATIONS.on_conflict} DO UPDATE SET
    account_name = excluded.account_name, label = COALESCE(NULLIF(excluded.label, ''), conversations.label),
    client = COALESCE(NULLIF(excluded.client, ''), conversations.client), model = excluded.model, head = excluded.head,
    "window" = excluded."window", updated_at = excluded.updated_at, expires_at = excluded.expires_at,
    client_limit = excluded.client_limit, realm = excluded.realm,
    session = COALESCE(NULLIF(excluded.session, ''), conversations.session)
    WHERE excluded.updated_at >= conversations.updated_at"""
_ADD_TOTALS = f"UPDATE conversations SET {', '.join(f'{name} = {name} + ?' for name in TOTALS)} WHERE id = ?"
_ADD_USAGE = f"""INSERT INTO usage (account, hour, model, payer, account_name, quota, updated_at, {", ".join(USAGE)})
    VALUES (?, ?, ?, ?, ?, ?, ?, {", ".join("?" * len(USAGE))}) ON CONFLICT (account, hour, model, payer) DO UPDATE SET
    account_name = COALESCE(NULLIF(excluded.account_name, ''), usage.account_name),
    quota = excluded.quota, updated_at = excluded.updated_at,
    {", ".join(f"{name} = usage.{name} + excluded.{name}" for name in USAGE)}"""
_UPSERTS: dict[type, str] = {
    Link: LINKS.upsert,
    # A late renewal must not undo finished material, nor take back a lease that another process now holds.
    Draft: f"""{DRAFTS.upsert}
        WHERE length(excluded.material) > 0 OR (length(drafts.material) = 0 AND drafts.owner = excluded.owner)""",
}


def write(transaction: Transaction, records: list[Record]) -> None:
    names = {record.account: record.account_name for record in records if isinstance(record, Conversation)}
    records, erased_turns = stale_writes.without_erased(transaction, records)
    conversations = sorted((r for r in records if isinstance(r, Conversation)), key=lambda c: (c.id, c.updated_at))
    for conversation in conversations:
        CONVERSATIONS.write(transaction, _DESCRIBE, replace(conversation, **_NO_TOTALS))  # type: ignore[arg-type]
    owned = stale_writes.without_dangling(
        transaction, [record for record in records if not isinstance(record, Conversation)]
    )
    new = [record for record in owned if _put(transaction, record)]
    _add_totals(transaction, new)
    _add_usage(transaction, [*new, *erased_turns], names)


def hour_of(time: float) -> int:
    return int(time // HOUR) * HOUR


def _put(transaction: Transaction, record: Record) -> bool:
    table = table_of(record)
    return table.write(transaction, _UPSERTS.get(type(record), table.insert), record) > 0


def _amounts(turn: Turn) -> dict[str, int]:
    unpriced = {"unpriced_calls": int(not turn.priced)}
    if turn.purpose == "background":
        return unpriced | {"output_tokens": turn.output_tokens, "output_cost": turn.output_cost}
    if turn.purpose != "turn":
        return unpriced | {"own_tokens": turn.input_tokens + turn.output_tokens, "own_cost": turn.cost}
    saving = "shadow" if turn.shadow else "saved"  # in shadow mode nothing was really saved
    return unpriced | {
        "turns": 1,
        "input_tokens": turn.input_tokens,
        "cached_tokens": turn.cached_tokens,
        "cache_write_tokens": turn.cache_write_tokens,
        "output_tokens": turn.output_tokens,
        "input_cost": turn.input_cost,
        "cached_cost": turn.cached_cost,
        "cache_write_cost": turn.cache_write_cost,
        "output_cost": turn.output_cost,
        f"{saving}_tokens": 0 if turn.oversize else turn.raw_tokens - turn.sent_tokens,
        f"{saving}_cost": turn.saved_cost,
        "oversize_turns": int(turn.oversize),
        "over_quota_turns": int(turn.over_quota),
    }


def _add_totals(transaction: Transaction, new: list[Record]) -> None:
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in new:
        if isinstance(record, Turn):
            totals[record.conversation].update(_amounts(record))
        elif isinstance(record, Event) and record.status in COMPACTED:
            totals[record.conversation]["compactions"] += 1
    for conversation, added in sorted(totals.items()):
        transaction.run(_ADD_TOTALS, *[added[name] for name in TOTALS], conversation)


def _add_usage(transaction: Transaction, new: list[Record], names: dict[str, str]) -> None:
    usage: defaultdict[tuple[str, int, str, str], list[Turn]] = defaultdict(list)
    for record in new:
        if isinstance(record, Turn):
            usage[record.account, hour_of(record.at), record.model, record.payer or record.account].append(record)
    for key, turns in sorted(usage.items()):
        added, latest = Counter[str](), max(turns, key=lambda turn: turn.at)
        for turn in turns:
            added.update(_amounts(turn))
        described = names.get(key[0], ""), latest.quota, latest.at
        transaction.run(_ADD_USAGE, *key, *described, *[added[name] for name in USAGE])
