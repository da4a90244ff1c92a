"""`foldline intercept`. It imports what it needs when it runs, so that `--help` stays quick."""

import sys
from importlib.util import find_spec
from typing import Annotated

from foldline.cli import serve
from foldline.cli.options import StoreOption
from foldline.errors import ConfigError


def require_mitmproxy() -> None:
    if not find_spec("mitmproxy"):
        python = "" if sys.version_info >= (3, 12) else "Python 3.12 or later (this is 3.11), and on it "
        remedy = "In the checkout: pip install '.[intercept]'"
        raise ConfigError(f"interception needs {python}mitmproxy. {remedy}")


def intercept(
    upstream: Annotated[
        list[str] | None, serve.upstream_option("An API's base URL. Only its host is decrypted. Repeat for more.")
    ] = None,
    anthropic_upstream: serve.AnthropicOption = None,
    port: serve.PortOption = 8485,
    window: serve.WindowOption = None,
    store: StoreOption = None,
    policy: serve.PolicyOption = "default",
    token: serve.TokenOption = None,
    cache_mb: serve.CacheOption = 384,
    timeout: serve.TimeoutOption = 600,
    grace: serve.GraceOption = 120,
    log_level: serve.LogLevelOption = "info",
) -> None:
    """Run as an HTTPS proxy on loopback, for clients whose URL can't be changed."""
    require_mitmproxy()
    from foldline import logs
    from foldline.server import process
    from foldline.server.app import Options
    from foldline.server.intercept import proxy
    from foldline.server.intercept.routes import bases_for

    logs.configure(log_level)
    options = Options(
        port=port,
        window=window,
        store=store,
        policy=policy,
        token=token,
        cache_mb=cache_mb,
        timeout=timeout,
        grace=grace,
    )
    process.allow_many_files()
    process.run(proxy.serve(options, bases_for(upstream or [], anthropic_upstream)))
