"""`foldline demo`. It imports what it needs when it runs, so that `--help` stays quick."""

from typing import Annotated

import typer


def demo(
    ui: Annotated[bool, typer.Option("--ui", help="Leave the dashboard open afterwards, until Ctrl-C.")] = False,
    # Not FOLDLINE_STORE: the demo's conversation must not land in a real store unasked.
    store: Annotated[str | None, typer.Option(metavar="PATH", help="Keep the demo's store in this file.")] = None,
    show_checkpoint: Annotated[
        bool, typer.Option("--show-checkpoint", help="Print the last checkpoint as the model got it.")
    ] = False,
) -> None:
    """Watch an agent overflow a simulated model's window, then finish through Foldline. Needs no key or network."""
    import asyncio

    from foldline.demo.agent import run_demo

    if not asyncio.run(run_demo(ui=ui, store=store, show_checkpoint=show_checkpoint)):
        raise typer.Exit(1)
