"""The commands that change or check the store. Proxies may be running: they learn of changes by polling the store."""

import secrets
import sys
import time
from contextlib import closing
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
        with terminal.progress("Erasing") as progress:
            if accounts:
                time.sleep(_NOTICE_SECONDS)  # for conversations so new that no proxy has written them yet
            erased = erasure.forget_conversation(database, target) if target else 0
            for batch in (batch for each in accounts for batch in erasure.forget_account(database, each, usage=usage)):
                erased += batch
                progress(erased, count)
            time.sleep(_NOTICE_SECONDS)  # for the proxies to drop their caches
        with terminal.progress("Rewriting the file"):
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

    with existing_store(store) as opened, terminal.progress("Checking") as progress:
        faults = list(audit.faults(opened.database, progress))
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


def encrypt(store: StoreOption = None, json: JsonOption = False) -> None:
    """Encrypt the store with FOLDLINE_STORE_KEY. To change its key, put the present one in FOLDLINE_OLD_STORE_KEY."""
    from foldline.console import terminal
    from foldline.store import keys, rekeying
    from foldline.store.store import database_at

    if not (key := keys.from_environment()):
        raise ConfigError(f"set {keys.KEY} to the new key, as from `openssl rand -hex 32`, and keep a copy of it")
    old_key = keys.from_environment(keys.OLD_KEY)
    with closing(database_at(store, create=False)) as database, terminal.progress("Encrypting") as progress:
        try:
            rows = rekeying.encrypt(database, key, old_key, progress)
        except StoreError as error:
            raise ConfigError(f"cannot encrypt the store {database.name}: {error}") from None
        try:
            rekeying.wipe(database)  # also if it had the key, since an earlier run may have been cut short here
        except StoreError as error:
            raise StoreError(f"the store has the new key, but old traces may remain: {error}; run this again") from None
    if json:
        terminal.print_json({"changed": rows is not None, "rows": rows or 0})
    elif rows is None:
        terminal.say(f"The store {database.name} has this key already.")
    else:
        terminal.say(f"Encrypted the store {database.name}. Restart every proxy with this {keys.KEY}.")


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
