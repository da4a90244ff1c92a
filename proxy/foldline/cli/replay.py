"""`foldline replay`. It imports what it needs when it runs, so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from foldline.cli.options import JsonOption, finite

_USUAL_POLICIES = ("default", "economy", "codex")


def _price(kind: str) -> Any:
    help = f"The price of a million {kind} tokens."
    return typer.Option(min=0, callback=finite, metavar="USD", help=help, show_default="the model's")


def replay(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Codex or Claude Code logs, request bodies, or lists of messages."),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(help="A preset or a policy file. Repeat for more.", show_default=", ".join(_USUAL_POLICIES)),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(
            min=256, metavar="TOKENS", help="The most input tokens.", show_default="the transcript's, or 128000"
        ),
    ] = None,
    input_price: Annotated[float | None, _price("uncached input")] = None,
    cached_price: Annotated[float | None, _price("cached input")] = None,
    output_price: Annotated[float | None, _price("output")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show, offline, what each policy would have done to your own transcripts."""
    import asyncio

    from foldline.console import terminal
    from foldline.replay import report

    options = {"input": input_price, "cached": cached_price, "output": output_price}
    rates = {name: rate for name, rate in options.items() if rate is not None}
    comparisons = asyncio.run(report.compare(files, policy or list(_USUAL_POLICIES), window, rates))
    if as_json:
        terminal.print_json(report.as_json(comparisons, rates))
    else:
        report.print_tables(comparisons)
