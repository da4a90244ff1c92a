"""What `list`, `show` and `diff` print, each as a table and as JSON."""

from dataclasses import replace
from itertools import groupby

from foldline.codec.jsonio import Json
from foldline.console import fates, terminal, wording
from foldline.console.comparison import Comparison, Entry
from foldline.console.overview import Overview
from foldline.console.reading import readable
from foldline.console.terminal import Cell
from foldline.console.wording import amount, counted, moment, money, one_line
from foldline.store.queries import cost, net_saved, net_saved_cost
from foldline.store.records import DOLLAR, CheckpointInfo, Conversation, Event, Totals, Turn, field_names, public_name

_LISTED = 20  # compactions or forks, of which --json has all
_RUN_ENDS = 3  # items shown at each end of a run with one fate
_FATES = {"kept": "", "cut": "yellow", "folded": "red", "written": "green"}


def record_json(record: Totals | Event | Turn) -> Json:
    """Each `_cost` becomes `_usd`, in dollars, and is null where no price was known."""
    is_priced = record.priced if isinstance(record, Turn) else isinstance(record, Event) or cost(record) is not None
    described = {}
    for name in field_names(record):
        value = getattr(record, name)
        if name.endswith("_cost"):
            described[name.removesuffix("cost") + "usd"] = _dollars(value if is_priced else None)
        else:
            described[public_name(name)] = value
    return described


def totals_json(totals: Totals) -> Json:
    return record_json(totals) | {
        "net_saved_tokens": net_saved(totals),
        "cost_usd": _dollars(cost(totals)),
        "net_saved_usd": _dollars(net_saved_cost(totals)),
    }


def _dollars(billionths: int | None) -> float | None:
    return None if billionths is None else billionths / DOLLAR


def conversation_json(conversation: Conversation, shadow: bool) -> Json:
    """In shadow mode, its savings are those that the policy would have made."""
    if shadow:
        conversation = replace(
            conversation, saved_tokens=conversation.shadow_tokens, saved_cost=conversation.shadow_cost
        )
    return totals_json(conversation) | {"shadow": shadow}


def overview_json(overview: Overview) -> Json:
    return conversation_json(overview.conversation, overview.shadow) | {
        "lineage": [{"id": member.id, "parent": member.parent} for _, member in overview.lineage],
        "events": list(map(record_json, overview.events)),
        "checkpoints": list(overview.checkpoints.values()),
        "calls": list(map(record_json, overview.calls)),
    }


def comparison_json(comparison: Comparison) -> Json:
    def described(entry: Entry) -> Json:
        item = entry.item
        return {"fate": entry.fate, "kind": wording.kind(item), "tokens": item.tokens, "text": item.text}

    sides = {"before": [*map(described, comparison.before)], "after": [*map(described, comparison.after)]}
    info = {name: getattr(comparison.checkpoint, name) for name in field_names(CheckpointInfo)}
    return info | {"notes": comparison.notes} | sides


def print_conversations(conversations: list[Conversation], shadow: set[str]) -> None:
    columns = ["id", "updated", "account~", "model~", "turns>", "folds>", "input>", "saved>", "cost>", "label~"]
    rows: list[list[Cell]] = [
        [
            (each.id, "cyan"),
            wording.ago(each.updated_at),
            wording.account(each.account, each.account_name),
            each.model,
            f"{each.turns:,}",
            f"{each.compactions:,}",
            amount(each.input_tokens),
            _saved(each, shadow=each.id in shadow),
            wording.cost(each),
            each.label,
        ]
        for each in conversations
    ]
    terminal.table(columns, rows)
    if shadow:
        terminal.note("* In shadow mode: what the policy would have saved.")
    compared = [each for each in conversations if each.id in shadow or not wording.has_no_comparison(each)]
    if len(compared) < len(conversations):
        terminal.note(f"n/a: {wording.NO_COMPARISON}.")
    if oversize := sum(each.oversize_turns for each in compared):
        terminal.note(wording.oversize(oversize))


def _saved(conversation: Conversation, *, shadow: bool) -> str:
    if shadow:
        return f"{amount(net_saved(conversation, shadow=True))}*"
    return "n/a" if wording.has_no_comparison(conversation) else amount(net_saved(conversation))


def print_overview(overview: Overview) -> None:
    it, cached = overview.conversation, overview.conversation.cached_tokens
    tokens = net_saved(it, shadow=overview.shadow)
    saved = f"{tokens:,} tokens ({wording.saved_share(it, shadow=overview.shadow)}), net of own calls"
    if cost(it) is not None:
        saved = f"{money(net_saved_cost(it, shadow=overview.shadow))} and {saved}"
    if wording.has_no_comparison(it) and not overview.shadow:
        saved = f"n/a: {wording.NO_COMPARISON}"
    written = f", {it.cache_write_tokens:,} written to the cache" * bool(it.cache_write_tokens)
    terminal.say(f"Conversation {it.id}", "bold")
    terminal.facts(
        {
            "Label": it.label,
            "Account": f"{it.account_name} ({it.account})" if it.account_name not in ("", it.account) else it.account,
            "Client": it.client,
            "Model": it.model,
            "Fork of": it.parent,
            "Active": f"{moment(it.created_at)} to {moment(it.updated_at)} UTC, {counted(it.turns, 'turn')}",
            "Expires": f"{moment(it.expires_at)} UTC",
            "Billed": f"{it.input_tokens:,} input ({cached:,} cached{written}), {it.output_tokens:,} output",
            "Own calls": counted(it.own_tokens, "token"),
            "Cost": wording.cost(it) + f" ({wording.cost_parts(it)})" * bool(cost(it)),
            "Would save" if overview.shadow else "Saved": saved,
            "Over quota": f"{counted(it.over_quota_turns, 'turn')} would have been refused" * bool(it.over_quota_turns),
        }
    )
    if it.oversize_turns:
        terminal.say(wording.oversize(it.oversize_turns))
    if overview.events:
        _print_events(overview)
    if len(overview.lineage) > 1:
        _print_lineage(overview)
    if overview.calls:
        _print_calls(overview)


def print_comparison(comparison: Comparison, *, full: bool) -> None:
    info = comparison.checkpoint
    terminal.say(f"Checkpoint {info.id}", "bold")
    terminal.facts(
        {
            "Conversation": info.conversation,
            "Previous": info.previous,
            "Made": f"{moment(info.created_at)} UTC by {info.implementation}",
            "Cause": wording.cause(info),
            "Policy": info.policy,
            "Tokens": f"{info.tokens_before:,} before, {info.tokens_after:,} after",
        }
    )
    for text in comparison.notes:
        terminal.note(text)
    for title, entries in (("Before", comparison.before), ("After", comparison.after)):
        if entries:
            terminal.heading(f"{title}: {comparison.tally(entries)}")
            (_print_whole if full else _print_abridged)(entries)
    terminal.say()
    terminal.facts(fates.MEANINGS)


def _print_events(overview: Overview) -> None:
    terminal.heading("Compactions" + _part_of("latest", len(overview.events)))
    rows: list[list[Cell]] = [
        [
            (event.checkpoint, "cyan"),
            moment(event.at)[5:],
            event.status,
            event.implementation,
            f"{amount(event.tokens_before)} → {amount(event.tokens_after)}",
            "; ".join(filter(None, (wording.cause(event), event.detail))),
        ]
        for event in overview.events[-_LISTED:]
    ]
    terminal.table(["checkpoint", "at", "status", "by", "tokens>", "cause~"], rows)


def _print_lineage(overview: Overview) -> None:
    terminal.heading("Forks" + _part_of("first", len(overview.lineage)))
    rows: list[list[Cell]] = [
        [
            ("  " * min(depth - 1, 8) + "└ " * bool(depth) + member.id, "cyan"),
            moment(member.created_at)[5:],
            f"{member.turns:,}",
            "this one" * (member.id == overview.conversation.id),
        ]
        for depth, member in overview.lineage[:_LISTED]
    ]
    terminal.table(["id", "started", "turns>", ""], rows)


def _print_calls(overview: Overview) -> None:
    terminal.heading("Latest calls")
    rows = [
        [moment(call.at)[5:], call.purpose]
        + [f"{count:,}" if count else "-" for count in (call.raw_tokens, call.sent_tokens, call.limit_tokens)]
        + [f"{count:,}" for count in (call.input_tokens, call.cached_tokens, call.output_tokens)]
        + [money(call.cost) if call.priced else ""]
        for call in overview.calls
    ]
    terminal.table(["at", "purpose", "raw>", "sent>", "limit>", "input>", "cached>", "output>", "cost>"], rows)


def _part_of(which: str, count: int) -> str:
    return f" (the {which} {_LISTED} of {count:,})" * (count > _LISTED)


def _print_abridged(entries: list[Entry]) -> None:
    def row(entry: Entry) -> list[Cell]:
        item = entry.item
        return [(entry.fate, _FATES[entry.fate]), wording.kind(item), f"{item.tokens:,}", one_line(readable(item), 120)]

    rows: list[list[Cell]] = []
    for fate, group in groupby(entries, lambda entry: entry.fate):
        run = list(group)
        if (hidden := len(run) - 2 * _RUN_ENDS) > 1:
            gap: list[Cell] = [(fate, _FATES[fate]), "", "", (f"… {hidden:,} more", "dim")]
            rows += [*map(row, run[:_RUN_ENDS]), gap, *map(row, run[-_RUN_ENDS:])]
        else:
            rows += map(row, run)
    terminal.table(["fate", "item", "tokens>", "text~"], rows)


def _print_whole(entries: list[Entry]) -> None:
    for entry in entries:
        title = f"{entry.fate}: {wording.kind(entry.item)}, {counted(entry.item.tokens, 'token')}"
        terminal.say(title, f"bold {_FATES[entry.fate]}")
        print("    " + wording.visible(readable(entry.item)).replace("\n", "\n    "))
