"""`foldline encrypt`."""

from contextlib import closing

from foldline.cli.options import JsonOption, StoreOption
from foldline.errors import ConfigError, StoreError


def encrypt(store: StoreOption = None, json: JsonOption = False) -> None:
    """Encrypt the store with FOLDLINE_STORE_KEY. To change its key, put the present one in FOLDLINE_OLD_STORE_KEY."""
    from foldline.console import terminal
    from foldline.store import keys, rekeying
    from foldline.store.store import database_at

    if not (key := keys.from_environment()):
        raise ConfigError(f"set {keys.KEY} to the new key, as from `openssl rand -hex 32`, and keep a copy of it")
    old_key = keys.from_environment(keys.OLD_KEY)
    with closing(database_at(store, create=False)) as database, terminal.progress() as progress:
        task = progress.add_task("Encrypting", total=None)
        try:
            rows = rekeying.encrypt(
                database, key, old_key, lambda done, total: progress.update(task, completed=done, total=total)
            )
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
