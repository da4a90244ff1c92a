"""Arguments and options that several commands share."""

import math
import os
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from foldline.errors import ConfigError, StoreError

if TYPE_CHECKING:
    from foldline.store import Store

_STORE_VARIABLE = "FOLDLINE_STORE"
_COMPLETIONS = 50


def finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise typer.BadParameter("should be a number")
    return number


def existing_store(location: str | None) -> "closing[Store]":
    from foldline.store import open_store

    return closing(open_store(location, create=False))


def complete_conversation(ctx: typer.Context, incomplete: str) -> list[str]:
    return _ids(ctx, "conversations", incomplete)


def complete_any_id(ctx: typer.Context, incomplete: str) -> list[str]:
    return _ids(ctx, "checkpoints", incomplete) + _ids(ctx, "conversations", incomplete)


def _ids(ctx: typer.Context, table: Literal["conversations", "checkpoints"], prefix: str) -> list[str]:
    """Ids alone: a label is a client's text, and completions reach the shell."""
    from foldline.store import queries

    try:
        with existing_store(ctx.params.get("store") or os.environ.get(_STORE_VARIABLE)) as store:
            return queries.ids_starting(store.database, table, prefix, _COMPLETIONS)
    except (ConfigError, StoreError):
        return []


StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        envvar=_STORE_VARIABLE,
        metavar="PATH|URL",
        help="A SQLite file or a postgresql:// URL.",
        show_default="store.db in your data folder",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AccountOption = Annotated[
    str | None, typer.Option("--account", help="An account's name in the policy, or the start of its id.")
]
ConversationArgument = Annotated[
    str, typer.Argument(help="The start of its id, or its label.", autocompletion=complete_conversation)
]
