"""The command's entry point. A user's mistake is reported as one line on standard error."""

import sys
from typing import Annotated

import typer

from foldline.cli import dashboard, demo, inspect, intercept, maintain, policy, replay, run, serve
from foldline.errors import ConfigError, StoreError

EXIT_FAILED, EXIT_USAGE = 1, 2

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"foldline {version('foldline')}")
        raise typer.Exit


@app.callback()
def foldline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A transparent proxy that keeps agents inside their model's context window."""


app.command()(serve.serve)
app.command(context_settings=run.SETTINGS)(run.run)
for command in (intercept.intercept, demo.demo, replay.replay, dashboard.dashboard):
    app.command()(command)
app.command("list")(inspect.list_conversations)
for reading in (inspect.show, inspect.diff, inspect.usage, inspect.export):
    app.command()(reading)
for changing in (maintain.compact, maintain.forget, maintain.verify, maintain.encrypt):
    app.command()(changing)
app.add_typer(policy.app, name="policy")


def main() -> None:
    if "--help" not in sys.argv:
        from foldline import logs

        logs.configure("warning")  # standard output is for results
    try:
        sys.exit(app(prog_name="foldline", standalone_mode=False))
    except (ConfigError, StoreError) as error:
        _fail(str(error), EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILED)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except typer.Abort:
        _fail("stopped", EXIT_FAILED)


def _fail(message: str, code: int) -> None:
    print(message if message.startswith("Usage:") else f"foldline: {message}", file=sys.stderr)
    sys.exit(code)
