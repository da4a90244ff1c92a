"""The commands that change or check the store. Proxies may be running: they learn of changes by polling the store."""

import secrets
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from foldline.cli.options import (
    AccountOption,
    ConversationArgument,
    JsonOption,
    StoreOption,
    complete_conversation,
    existing_store,
)
from foldline.errors import ConfigError, StoreError

if TYPE_CHECKING:
    from foldline.store import Store

_NOTICE_SECONDS = 0.6  # a proxy polls for commands, and writes out what it has batched, every 0.2 s


def compact(
    conversation: ConversationArgument,
    reset: Annotated[bool, typer.Option("--reset", help="Start a fresh window, with no summary.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Have a conversation compacted at its next request."""
    from foldline.console import lookup, terminal
    from foldline.store.records import OperatorCommand

    action = "reset" if reset else "now"
    with existing_store(store) as opened:
        id = lookup.conversation(opened, conversation).id
        opened.commit([OperatorCommand(secrets.token_hex(8), action, id, time.time())])
    time.sleep(_NOTICE_SECONDS)  # for the running proxies to see it
    if json:
        terminal.print_json({"conversation": id, "action": action})
    else:
        terminal.say(f"Conversation {id} will be {'reset' if reset else 'compacted'} at its next request.")


def forget(
    conversation: Annotated[
        str | None, typer.Argument(help="The start of its id, or its label.", autocompletion=complete_conversation)
    ] = None,
    account: AccountOption = None,
    usage: Annotated[
        bool, typer.Option("--usage", help="With --account, erase its usage too, which resets its quota.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Erase a conversation with its forks, or all of an account's conversations."""
    from foldline.console import lookup, terminal
    from foldline.console.wording import counted
    from foldline.store import erasure, queries

    if (conversation is None) == (account is None):
        raise ConfigError("name a conversation or give --account, but not both")
    if usage and account is None:
        raise ConfigError("usage is kept by account, so --usage needs --account")
    with existing_store(store) as opened:
        database = opened.database
        target = None if conversation is None else lookup.conversation(opened, conversation)
        accounts = [] if account is None else lookup.accounts(opened, account)
        count = len(queries.with_forks(database, target)) if target else queries.count_conversations(database, accounts)
        if not yes and target:
            _confirm(f"conversation {target.id}" + f" and {counted(count - 1, 'fork')}" * (count > 1))
        elif not yes:
            _confirm(f"{counted(count, 'conversation')}{' and the usage' * usage} of account {', '.join(accounts)}")
        with terminal.progress() as progress:
            task = progress.add_task("Erasing", total=count)
            if accounts:
                time.sleep(_NOTICE_SECONDS)  # for conversations so new that no proxy has written them yet
            erased = erasure.forget_conversation(database, target) if target else 0
            for batch in (batch for each in accounts for batch in erasure.forget_account(database, each, usage=usage)):
                erased += batch
                progress.update(task, completed=erased)
            time.sleep(_NOTICE_SECONDS)  # for the proxies to drop their caches
            progress.remove_task(task)
            progress.add_task("Rewriting the file", total=None)
            _scrub(opened)
    if json:
        terminal.print_json({"conversations": erased, "accounts": accounts})
    else:
        terminal.say(f"Erased {counted(erased, 'conversation')}{', and the usage' * usage}.")


def verify(
    scrub: Annotated[
        bool, typer.Option("--scrub", help="If it is sound, also wipe all traces of erased data.")
    ] = False,
    store: StoreOption = None,
    json: JsonOption = False,
) -> None:
    """Check the store's integrity, checksums, references and totals. Exits with 1 on a fault."""
    from foldline.console import terminal
    from foldline.console.wording import counted
    from foldline.store import audit

    with existing_store(store) as opened, terminal.progress() as progress:
        task = progress.add_task("Checking", total=None)
        faults = list(
            audit.faults(opened.database, lambda done, total: progress.update(task, completed=done, total=total))
        )
        if scrub and not faults:
            _scrub(opened)
    if json:
        terminal.print_json({"ok": not faults, "faults": faults})
    else:
        for fault in faults:
            terminal.say(fault)
        verdict = f"has {counted(len(faults), 'fault')}" if faults else "is sound"
        terminal.say(f"The store {opened.database.name} {verdict}.", "red" if faults else "green")
    raise typer.Exit(bool(faults))


def _confirm(what: str) -> None:
    try:
        agreed = typer.confirm(f"Erase {what}? This cannot be undone.", err=True)
    except typer.Abort:
        if sys.stdin.isatty():
            raise
        print(file=sys.stderr)
        raise ConfigError("there was no answer, so nothing was erased; --yes erases without asking") from None
    if not agreed:
        raise typer.Abort


def _scrub(store: "Store") -> None:
    try:
        store.database.scrub()
    except StoreError as error:
        raise StoreError(f"{error}, so traces of erased data may remain; run `foldline verify --scrub`") from None
