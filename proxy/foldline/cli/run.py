"""`foldline run`. It imports what it needs when it runs, so that `--help` stays quick."""

import os
from pathlib import Path
from typing import Annotated

import typer

from foldline.cli import serve
from foldline.cli.intercept import require_mitmproxy
from foldline.cli.options import StoreOption

SETTINGS = {"allow_interspersed_args": False}  # options after the command's name are the command's


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command, with its arguments.")],
    intercept: Annotated[
        bool, typer.Option("--intercept", help="Give it an HTTPS proxy and a CA, if its URL can't be changed.")
    ] = False,
    upstream: Annotated[
        str | None, serve.upstream_option("The API's base URL.", "the one that the command would use")
    ] = None,
    anthropic_upstream: serve.AnthropicOption = None,
    window: serve.WindowOption = None,
    store: StoreOption = None,
    policy: serve.PolicyOption = "default",
    timeout: serve.TimeoutOption = 600,
    log: Annotated[
        Path | None, typer.Option(envvar="FOLDLINE_LOG", metavar="FILE", help="Append the proxy's log to this file.")
    ] = None,
    log_level: serve.LogLevelOption = "info",
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Leave out the closing account.")] = False,
) -> None:
    """Run a command behind a private proxy, and end as it ends."""
    if intercept:
        require_mitmproxy()
    from foldline import logs
    from foldline.launch import adapters, child, private
    from foldline.launch.invocation import Invocation
    from foldline.server.app import Options

    invocation = Invocation(command, os.environ, Path(), upstream, anthropic_upstream, window)
    options = Options(port=0, window=window, store=store, policy=policy, timeout=timeout)
    with private.open_log(log) as file:
        logs.configure(log_level, file)
        status = private.run_behind(adapters.adapter_for(invocation), options, intercept=intercept, quiet=quiet)
    child.end_as(status)
