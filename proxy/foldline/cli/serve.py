"""`foldline serve`, and the options of every command that runs a proxy."""

from typing import Annotated, Any, Literal

import typer

from foldline.cli.options import StoreOption, finite


def _seconds(variable: str, meaning: str) -> Any:
    return typer.Option(envvar=variable, min=0.1, callback=finite, metavar="SECONDS", help=meaning)


def upstream_option(meaning: str, default: str = "OpenAI and Anthropic") -> Any:
    return typer.Option(envvar="FOLDLINE_UPSTREAM", metavar="URL", show_default=default, help=meaning)


AnthropicOption = Annotated[
    str | None,
    typer.Option(envvar="FOLDLINE_ANTHROPIC_UPSTREAM", metavar="URL", help="Another base URL, for Anthropic Messages."),
]
HostOption = Annotated[str, typer.Option(envvar="FOLDLINE_HOST", help="The address to listen on.")]
PortOption = Annotated[int, typer.Option(envvar="FOLDLINE_PORT", min=0, max=65_535, help="0 picks a free port.")]
WindowOption = Annotated[
    int | None,
    typer.Option(
        envvar="FOLDLINE_WINDOW",
        min=256,
        metavar="TOKENS",
        show_default="discovered",
        help="The most input tokens that the upstream accepts.",
    ),
]
PolicyOption = Annotated[
    str,
    typer.Option(
        envvar="FOLDLINE_POLICY", metavar="NAME|FILE", help="default, economy, codex, shadow, or a TOML file."
    ),
]
LogLevelOption = Annotated[
    Literal["info", "warning", "error"],
    typer.Option(envvar="FOLDLINE_LOG_LEVEL", case_sensitive=False, help="The least that is logged."),
]
TokenOption = Annotated[
    str | None,
    typer.Option(envvar="FOLDLINE_TOKEN", show_default="derived from the store", help="For the dashboard and metrics."),
]
CacheOption = Annotated[
    int, typer.Option(envvar="FOLDLINE_CACHE_MB", min=1, help="Memory for live histories, in each worker.")
]
TimeoutOption = Annotated[float, _seconds("FOLDLINE_TIMEOUT", "How long the upstream may stay silent.")]
GraceOption = Annotated[float, _seconds("FOLDLINE_GRACE", "How long streams may run on after SIGTERM.")]


def serve(
    upstream: Annotated[str | None, upstream_option("The API's base URL, for every format.")] = None,
    anthropic_upstream: AnthropicOption = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8484,
    window: WindowOption = None,
    store: StoreOption = None,
    policy: PolicyOption = "default",
    workers: Annotated[
        int,
        typer.Option(envvar="FOLDLINE_WORKERS", min=1, max=256, help="Processes that share the port and the store."),
    ] = 1,
    token: TokenOption = None,
    cache_mb: CacheOption = 384,
    timeout: TimeoutOption = 600,
    grace: GraceOption = 120,
    log_level: LogLevelOption = "info",
) -> None:
    """Run the proxy."""
    from foldline.server import process
    from foldline.server.app import Options

    options = Options(upstream, host, port, window, store, policy, token, cache_mb, timeout, grace, anthropic_upstream)
    process.serve(options, workers, log_level)
