"""What the commands and the dashboard read.

A page of conversations is found by index, and a conversation's overview loads none of its content.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Literal, NamedTuple

from foldline.store.database import Row, RowSource, conditions
from foldline.store.records import LOST_SEGMENT, CheckpointInfo, Conversation, Event, Link, Segment, Totals, Turn
from foldline.store.search import decrypted_labelled, decrypted_matches, matching
from foldline.store.tables import CONVERSATIONS, EVENTS, LINKS, SEGMENTS, TURNS
from foldline.store.writes import USAGE, hour_of

Grouping = Literal["account", "model", "day"]

_PREFIX = "{0} >= ? AND {0} < ?"
_LATEST = "ORDER BY updated_at DESC, id DESC"
_GROUPS = {
    "account": ("account", "MAX(account_name)"),
    "model": ("model", "model"),
    "day": ("hour / 86400", "''"),
}


@dataclass(slots=True)
class UsageTotals(Totals):
    """The totals of one group."""

    key: str = ""  # an account's id, a model, or a date
    name: str = ""


class Group(NamedTuple):
    """One account, model or day."""

    key: str
    name: str


class TurnSize(NamedTuple):
    """The size of one client request, as a point on a conversation's chart."""

    at: float
    raw_tokens: int
    sent_tokens: int
    limit_tokens: int
    checkpoint: str


def net_saved(totals: Totals, *, shadow: bool = False) -> int:
    """Tokens saved, less those that Foldline's own calls cost. With `shadow`, those that shadow mode would have."""
    return totals.shadow_tokens if shadow else totals.saved_tokens - totals.own_tokens


def cost(totals: Totals) -> int | None:
    """Own calls included. None if no call had a price; too low if `unpriced_calls` says that some had none."""
    known = totals.input_cost + totals.cached_cost + totals.cache_write_cost + totals.output_cost + totals.own_cost
    return None if totals.unpriced_calls and not known else known


def net_saved_cost(totals: Totals, *, shadow: bool = False) -> int | None:
    """As `net_saved`, in money. None if no call had a price."""
    if cost(totals) is None:
        return None
    return totals.shadow_cost if shadow else totals.saved_cost - totals.own_cost


def ids_starting(
    reader: RowSource, table: Literal["conversations", "checkpoints"], prefix: str, limit: int
) -> list[str]:
    select = f"SELECT id FROM {table} WHERE {_PREFIX.format('id')} ORDER BY id LIMIT ?"
    return [id for (id,) in reader.rows(select, *_span(prefix), limit)]


def ids_labelled(reader: RowSource, label: str, limit: int) -> list[str]:
    if reader.cipher:
        return list(islice(decrypted_labelled(reader, label), limit))
    return [id for (id,) in reader.rows("SELECT id FROM conversations WHERE label = ? LIMIT ?", label, limit)]


def accounts(reader: RowSource, name: str) -> list[str]:
    """The ids of the accounts that the policy calls `name`.

    Usage rows are searched too, since they outlive conversations.
    """
    return _accounts(reader, "account_name = ?", name) if name else []


def accounts_starting(reader: RowSource, prefix: str) -> list[str]:
    if not prefix:
        return []
    senders = reader.rows(
        f"SELECT sender FROM history_hashes WHERE sender <> '' AND {_PREFIX.format('sender')}", *_span(prefix)
    )
    return sorted({*_accounts(reader, _PREFIX.format("account"), *_span(prefix)), *(each for (each,) in senders)})


def recent(
    reader: RowSource,
    limit: int,
    *,
    search: str = "",
    among: list[str] | None = None,
    before: Conversation | None = None,
) -> list[Conversation]:
    """A page of conversations, latest first.

    `among` limits it to some accounts; `before` is the previous page's last.
    """
    condition, bound = _of_accounts(reader, among)
    tests, values = [condition], [*bound]
    if before:
        tests.append("(updated_at, id) < (?, ?)")
        values += [before.updated_at, before.id]
    if search and reader.cipher:
        ids = list(islice(decrypted_matches(reader, search, " AND ".join(tests), values), limit))
        found = conditions(reader, "id", ids)
        return [each for where, bound in found for each in CONVERSATIONS.select(reader, f"{where} {_LATEST}", *bound)]
    if search:
        condition, bound = matching(search)
        tests.append(condition)
        values += bound
    where = f"{' AND '.join(tests)} {_LATEST} LIMIT ?"
    return CONVERSATIONS.select(reader, where, *values, limit)


def count_conversations(reader: RowSource, among: list[str] | None = None) -> int:
    condition, values = _of_accounts(reader, among)
    return int(reader.rows(f"SELECT COUNT(*) FROM conversations WHERE {condition}", *values)[0][0])


def in_shadow(reader: RowSource, conversations: list[Conversation]) -> set[str]:
    """The ids of the conversations whose latest turn ran in shadow mode, so that their savings are hypothetical."""
    latest = "SELECT shadow FROM turns WHERE conversation = ? AND purpose = 'turn' ORDER BY at DESC LIMIT 1"
    return {each.id for each in conversations if reader.rows(latest, each.id) == [(True,)]}


def lineage(reader: RowSource, root: str) -> list[tuple[int, Conversation]]:
    """Each member with its depth, every fork following its parent."""
    members = CONVERSATIONS.select(reader, "root = ? ORDER BY created_at DESC, id DESC", root)
    ids, forks = {member.id for member in members}, defaultdict(list)
    for member in members:
        forks[member.parent if member.parent in ids else ""].append(member)
    tree, waiting = [], [(0, member) for member in forks[""]]
    while waiting:
        tree.append(waiting.pop())
        depth, member = tree[-1]
        waiting += [(depth + 1, fork) for fork in forks[member.id]]
    return tree


def with_forks(reader: RowSource, conversation: Conversation) -> list[str]:
    """The ids of a conversation and of all its descendants."""
    found = {conversation.id: None}
    for _, member in lineage(reader, conversation.root):
        if member.parent in found:
            found[member.id] = None
    return list(found)


def steps(reader: RowSource, conversation: str) -> list[TurnSize]:
    select = """SELECT at, raw_tokens, sent_tokens, limit_tokens, "window" FROM turns
        WHERE conversation = ? AND purpose = 'turn' ORDER BY at"""
    return [TurnSize(*row) for row in reader.rows(select, conversation)]


def latest_turns(reader: RowSource, conversation: str, limit: int) -> list[Turn]:
    """Oldest first, Foldline's own calls included."""
    return TURNS.select(reader, "conversation = ? ORDER BY at DESC LIMIT ?", conversation, limit)[::-1]


def turns_after(reader: RowSource, conversation: str, digest: bytes, at: float) -> int:
    """How many turns followed the one with `digest` or, if there is none, the time `at`."""
    turns = "FROM turns WHERE conversation = ? AND purpose = 'turn'"
    select = f"SELECT COUNT(*) {turns} AND at > COALESCE((SELECT MAX(at) {turns} AND digest = ?), ?)"
    return int(reader.rows(select, conversation, conversation, digest, at)[0][0])


def latest_link(reader: RowSource, conversation: str) -> Link | None:
    """The conversation's latest stored response whose history was archived."""
    archived = "conversation = ? AND segment NOT IN ('', ?) ORDER BY created_at DESC"
    return LINKS.first(reader, archived, conversation, LOST_SEGMENT)


def latest_segment(reader: RowSource, conversation: str) -> Segment | None:
    return SEGMENTS.first(reader, "conversation = ? ORDER BY created_at DESC", conversation)


def events(reader: RowSource, conversation: str) -> list[Event]:
    return EVENTS.select(reader, "conversation = ? ORDER BY at, id", conversation)


def checkpoints(reader: RowSource, conversation: str) -> list[CheckpointInfo]:
    columns = ", ".join(f'"{field.name}"' for field in fields(CheckpointInfo))
    select = f"SELECT {columns} FROM checkpoints WHERE conversation = ? ORDER BY created_at, id"
    return [CheckpointInfo(*row) for row in reader.rows(select, conversation)]


def grouped_usage(
    reader: RowSource, by: Sequence[Grouping], since: float, among: list[str] | None = None
) -> list[tuple[list[Group], UsageTotals]]:
    """Each row with its group in every dimension of `by`. The totals are named after the first."""
    condition, values = _of_accounts(reader, among)
    keys = ", ".join(_GROUPS[each][0] for each in by)
    columns = [*(column for each in by for column in _GROUPS[each]), *(f"SUM({column})" for column in USAGE)]
    select = f"SELECT {', '.join(columns)} FROM usage WHERE hour >= ? AND {condition} GROUP BY {keys} ORDER BY {keys}"
    found = []
    for row in reader.rows(select, hour_of(since), *values):
        groups = [Group(str(row[2 * n]), row[2 * n + 1]) for n in range(len(by))]
        if "day" in by:
            day = time.strftime("%Y-%m-%d", time.gmtime(int(groups[by.index("day")].key) * 86_400))
            groups[by.index("day")] = Group(day, day)
        sums = dict(zip(USAGE, map(int, row[2 * len(by) :]), strict=True))
        found.append((groups, UsageTotals(groups[0].key, groups[0].name, **sums)))
    return found


def account_quotas(reader: RowSource, since: float, among: list[str] | None = None) -> list[Row]:
    """The id, name, payer and quota (JSON) of each account whose latest call since then was under a quota."""
    condition, values = _of_accounts(reader, among)
    ranked = f"""SELECT account, account_name, payer, quota,
        ROW_NUMBER() OVER (PARTITION BY account ORDER BY updated_at DESC) AS place
        FROM usage WHERE hour >= ? AND {condition}"""
    select = f"SELECT account, account_name, payer, quota FROM ({ranked}) ranked WHERE place = 1 AND quota <> ''"
    return reader.rows(f"{select} ORDER BY 1", hour_of(since), *values)


def total(parts: list[UsageTotals]) -> UsageTotals:
    return UsageTotals("", "", **{column: sum(getattr(part, column) for part in parts) for column in USAGE})


def _of_accounts(reader: RowSource, among: list[str] | None) -> tuple[str, Sequence[object]]:
    return ("TRUE", ()) if among is None else reader.among("account", among)


def _accounts(reader: RowSource, where: str, *values: str) -> list[str]:
    select = f"SELECT account FROM conversations WHERE {where} UNION SELECT account FROM usage WHERE {where} ORDER BY 1"
    return [account for (account,) in reader.rows(select, *values, *values)]


def _span(prefix: str) -> tuple[str, str]:
    return prefix, prefix + chr(0x10FFFF)
