"""`foldline dashboard`."""

import re
from typing import Annotated

import typer

from foldline.cli.options import StoreOption, existing_store
from foldline.cli.serve import PortOption, TokenOption
from foldline.errors import ConfigError


def dashboard(
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", show_default="this machine", help="Where a browser reaches the proxy."),
    ] = None,
    port: PortOption = 8484,
    store: StoreOption = None,
    token: TokenOption = None,
) -> None:
    """Print the dashboard's link, which holds its token. Give the proxy's own --store or --token."""
    from foldline.server.app import Options, dashboard_link, token_for

    if not (origin := re.match(r"https?://[^/?#\s]+", url or f"http://127.0.0.1:{port}", re.IGNORECASE)):
        raise ConfigError("--url should start with http:// or https://, and name a host")
    if not token:
        with existing_store(store) as opened:
            token = token_for(Options(), opened)
    print(dashboard_link(origin[0], token))
