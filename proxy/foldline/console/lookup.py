"""Find the conversation, checkpoint or account that an operator names. No match, or several, is an error."""

import time

from foldline.console.wording import one_line, visible
from foldline.errors import ConfigError
from foldline.store import Store, queries
from foldline.store.erasure import DAY
from foldline.store.records import Checkpoint, Conversation

_SHOWN = 5


def conversation(store: Store, name: str) -> Conversation:
    """By the start of its id, or by its whole label."""
    found = store.conversation(_only(_conversations(store, name), "conversation", name))
    if not found:
        raise ConfigError("that conversation has just been erased")
    return found


def checkpoint(store: Store, name: str) -> Checkpoint:
    """By the start of its id, or the latest of a conversation."""
    checkpoints = queries.ids_starting(store.database, "checkpoints", name.strip().lower(), _SHOWN + 1)
    id = _only(checkpoints + _conversations(store, name), "checkpoint or conversation", name)
    if owner := store.conversation(id):
        id = next((checkpoint.id for checkpoint in reversed(queries.checkpoints(store.database, id))), owner.checkpoint)
    if found := store.checkpoint(id):
        return found
    raise ConfigError("that conversation has no checkpoint, so nothing has been folded")


def accounts(store: Store, name: str) -> list[str]:
    """The ids of all accounts that the policy calls `name`, or else the one id that starts with it."""
    named = queries.accounts(store.database, name)
    return named or [_only(queries.accounts_starting(store.database, name.strip().lower()), "account", name)]


def days_back(days: int) -> float:
    """When a period of whole UTC days starts, if today is its last."""
    return (time.time() // DAY - days + 1) * DAY


def _conversations(store: Store, name: str) -> list[str]:
    by_id = queries.ids_starting(store.database, "conversations", name.strip().lower(), _SHOWN + 1)
    return by_id or queries.ids_labelled(store.database, name, _SHOWN + 1)


def _only(ids: list[str], noun: str, name: str) -> str:
    quoted = f"'{visible(one_line(name, 80))}'"
    if not ids or not name.strip():
        raise ConfigError(f"no {noun} matches {quoted}; `foldline list` shows what the store holds")
    if len(ids) > 1:
        more = ", …" * (len(ids) > _SHOWN)
        raise ConfigError(f"more than one {noun} matches {quoted}: {', '.join(ids[:_SHOWN])}{more}")
    return ids[0]
