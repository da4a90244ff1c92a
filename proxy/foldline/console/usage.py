"""What `usage` prints: totals by group as a table, JSON or CSV, and what is left of each account's quota."""

from foldline.codec.jsonio import Json
from foldline.console import reports, terminal, wording
from foldline.console.terminal import Cell
from foldline.console.wording import amount, counted, money
from foldline.policy import Quota
from foldline.store import Store, queries
from foldline.store.queries import Group, Grouping, UsageTotals, net_saved, net_saved_cost
from foldline.store.records import DOLLAR, Spent

_COLUMNS = (
    "turns>", "input>", "cached>", "written>", "output>", "own>", "saved>", "share>", "shadow>", "cost>", "saved $>",
    "shadow $>", "over quota>",
)  # fmt: skip


class UsageReport:
    """A period's usage, and the quotas that its accounts were last under."""

    def __init__(self, store: Store, by: list[Grouping], since: float, among: list[str] | None) -> None:
        self.by, self.since = by, since
        self.rows = queries.grouped_usage(store.database, by, since, among)
        self.total = queries.total([totals for _, totals in self.rows])
        self.quotas = quotas(store, since, among)


def quotas(store: Store, since: float, among: list[str] | None) -> list[Json]:
    found = []
    for account, name, payer, stored in queries.account_quotas(store.database, since, among):
        if (quota := Quota.model_validate_json(stored)).limits_account:
            spent = store.account_spent(payer, account, quota.period_start())
            found.append({"account": account, "name": name, "period": quota.period} | _left(quota, spent))
    return found


def _left(quota: Quota, spent: Spent) -> Json:
    tokens, dollars = quota.account, quota.account_usd
    return {
        "tokens": tokens,
        "tokens_left": None if tokens is None else max(tokens - spent.tokens, 0),
        "usd": dollars,
        "usd_left": None if dollars is None else max(round(dollars * DOLLAR) - spent.cost, 0) / DOLLAR,
    }


def quota_left(quota: Json) -> str:
    parts = []
    if quota["tokens"] is not None:
        parts.append(f"{quota['tokens_left']:,} of {quota['tokens']:,} tokens")
    if quota["usd"] is not None:
        parts.append(" of ".join(money(round(quota[name] * DOLLAR)) for name in ("usd_left", "usd")))
    return ", ".join(parts)


def as_json(usage: UsageReport) -> Json:
    def row(groups: list[Group], totals: UsageTotals) -> Json:
        named = {name: group._asdict() for name, group in zip(usage.by, groups, strict=True)}
        return reports.totals_json(totals) | {"groups": named}

    return {
        "since": usage.since,
        "by": ",".join(usage.by),
        "rows": [row(*each) for each in usage.rows],
        "total": reports.totals_json(usage.total),
        "quotas": usage.quotas,
    }


def print_csv(usage: UsageReport) -> None:
    def labels(groups: list[Group]) -> list[str]:
        pairs = zip(usage.by, groups, strict=True)
        return [text for name, group in pairs for text in (group if name == "account" else [group.key])]

    figures = [name for name in reports.totals_json(UsageTotals()) if name not in Group._fields]
    header = labels([Group(name, f"{name}_name") for name in usage.by]) + figures
    rows = [[*labels(groups), *map(reports.totals_json(totals).get, figures)] for groups, totals in usage.rows]
    terminal.print_csv([header, *rows])


def print_table(usage: UsageReport) -> None:
    total = usage.total
    rows: list[list[Cell]] = [
        [*(group.name or group.key for group in groups), *_cells(totals)] for groups, totals in usage.rows
    ]
    if len(rows) > 1:
        rows.append([(text, "bold") for text in ("total", *[""] * (len(usage.by) - 1), *_cells(total))])
    terminal.table([*(f"{name}~" for name in usage.by), *_COLUMNS], rows)
    if queries.cost(total):
        terminal.say(f"\nCost: {wording.cost_parts(total)}.")
    if usage.quotas:
        terminal.heading("Quotas")
        rows = [[each["name"] or each["account"], each["period"], quota_left(each)] for each in usage.quotas]
        terminal.table(["account~", "period", "left"], rows)
    if total.unpriced_calls:
        terminal.note(f"No price is known for {counted(total.unpriced_calls, 'call')}; a policy can give one.")
    if total.oversize_turns:
        terminal.note(wording.oversize(total.oversize_turns))


def _cells(part: UsageTotals) -> list[str]:
    """Those that most stores have no use for are empty, which leaves their columns out."""
    return [
        *map(amount, (part.turns, part.input_tokens, part.cached_tokens)),
        amount(part.cache_write_tokens) if part.cache_write_tokens else "",
        *map(amount, (part.output_tokens, part.own_tokens, net_saved(part))),
        wording.saved_share(part),
        amount(part.shadow_tokens) if part.shadow_tokens else "",
        wording.cost(part),
        "" if queries.cost(part) is None else money(net_saved_cost(part)),
        money(part.shadow_cost) if part.shadow_cost else "",
        amount(part.over_quota_turns) if part.over_quota_turns else "",
    ]
