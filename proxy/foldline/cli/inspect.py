"""The commands that read the store. Each imports what it needs when it runs, so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from foldline.cli.options import (
    AccountOption,
    ConversationArgument,
    JsonOption,
    StoreOption,
    complete_any_id,
    existing_store,
)

_GROUPINGS: tuple[Literal["account", "model", "day"], ...] = ("account", "model", "day")


def list_conversations(
    search: Annotated[str, typer.Argument(help="Part of an id, label, account, client or model.")] = "",
    account: AccountOption = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=10**9, help="The most to list.")] = 20,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """List conversations, latest first."""
    from foldline.console import lookup, reports, terminal
    from foldline.store import queries

    with existing_store(store) as opened:
        among = None if account is None else lookup.accounts(opened, account)
        found = queries.recent(opened.database, limit + 1, search=search, among=among)
        shadow = queries.in_shadow(opened.database, found[:limit])
    if json:
        terminal.print_json([reports.conversation_json(each, each.id in shadow) for each in found[:limit]])
    elif found:
        reports.print_conversations(found[:limit], shadow)
    else:
        terminal.note("No conversation matches." if search or account else "The store holds no conversations.")
    if len(found) > limit:
        terminal.note(f"These are the latest {limit:,}; --limit shows more.")


def show(
    conversation: ConversationArgument,
    calls: Annotated[int, typer.Option(min=0, max=10**9, help="How many of the latest upstream calls to list.")] = 10,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show a conversation's tokens, cost, compactions and forks."""
    from foldline.console import lookup, reports, terminal
    from foldline.console.overview import Overview

    with existing_store(store) as opened:
        found = Overview(opened, lookup.conversation(opened, conversation), calls)
    if json:
        terminal.print_json(reports.overview_json(found))
    else:
        reports.print_overview(found)


def diff(
    checkpoint: Annotated[
        str,
        typer.Argument(help="The start of its id, or a conversation for its latest.", autocompletion=complete_any_id),
    ],
    full: Annotated[bool, typer.Option("--full", help="Print every item's whole text.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Show what a checkpoint kept and what it folded."""
    from foldline.console import lookup, reports, terminal
    from foldline.console.comparison import compare

    with existing_store(store) as opened:
        comparison = compare(opened, lookup.checkpoint(opened, checkpoint))
    if json:
        terminal.print_json(reports.comparison_json(comparison))
    else:
        reports.print_comparison(comparison, full=full)


def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="account,model,day",
            help="What each row is: one or more of these.",
            show_default="account",
            autocompletion=lambda: _GROUPINGS,
        ),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=400, help="How many UTC days, today included.")] = 30,
    account: AccountOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Add up tokens and money, billed and saved, and show what is left of quotas."""
    from foldline.console import lookup, terminal, wording
    from foldline.console import usage as usage_report

    names = [name.strip().lower() for name in ",".join(by or ["account"]).split(",")]
    if wrong := [name for name in names if name not in _GROUPINGS]:
        raise typer.BadParameter(f"{wrong[0]!r} is not one of {', '.join(_GROUPINGS)}.", param_hint="'--by'")
    if json and csv:
        raise typer.BadParameter("give --json or --csv, not both.")
    groupings = [each for name in dict.fromkeys(names) for each in _GROUPINGS if each == name]
    since = lookup.days_back(days)
    with existing_store(store) as opened:
        among = None if account is None else lookup.accounts(opened, account)
        found = usage_report.UsageReport(opened, groupings, since, among)
    if json:
        terminal.print_json(usage_report.as_json(found))
    elif csv:
        usage_report.print_csv(found)
    elif found.rows:
        usage_report.print_table(found)
    else:
        terminal.note(f"No usage since {wording.moment(since)} UTC.")


def export(
    conversation: ConversationArgument,
    compacted: Annotated[
        bool, typer.Option("--compacted", help="From its latest checkpoint: a request that works without the proxy.")
    ] = False,
    request: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The client's last request body, or - for standard input. Implies --compacted."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file, in place of standard output.")
    ] = None,
    store: StoreOption = None,
    json: Annotated[bool, typer.Option("--json", hidden=True)] = True,  # accepted, as by every other command
) -> None:
    """Write a conversation's raw history, or a compacted one, as a request body in JSON."""
    from foldline.console import exporting, lookup, terminal

    with existing_store(store) as opened:
        found = lookup.conversation(opened, conversation)
        if request:
            body, notes = exporting.compacted_request(opened, found, request)
        else:
            body, notes = exporting.request_body(opened, found, compacted=compacted)
    exporting.write(body, output)
    for text in notes:
        terminal.note(text)
