"""`foldline replay`. It imports what it needs when it runs, so that `--help` stays quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from foldline.cli.options import JsonOption, finite

_USUAL_POLICIES = ("default", "economy", "codex")


def _price(kind: str) -> Any:
    return typer.Option(min=0, callback=finite, metavar="USD", help=f"The price of a million {kind} tokens.")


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
    input_price: Annotated[float, _price("uncached input")] = 1.25,
    cached_price: Annotated[float, _price("cached input")] = 0.125,
    output_price: Annotated[float, _price("output")] = 10.0,
    as_json: JsonOption = False,
) -> None:
    """Show, offline, what each policy would have done to your own transcripts."""
    from foldline.console import terminal
    from foldline.replay import report
    from foldline.replay.transcript import Prices

    prices = Prices(input_price, cached_price, output_price)
    comparisons = report.compare(files, policy or list(_USUAL_POLICIES), window)
    if as_json:
        terminal.print_json(report.as_json(comparisons, prices))
    else:
        report.print_tables(comparisons, prices)
