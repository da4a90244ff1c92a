"""A proxy that lives as long as one command, and writes nothing to the terminal while that runs."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from foldline import logs
from foldline.errors import ConfigError
from foldline.launch import child, summary
from foldline.launch.clients import LaunchedClient
from foldline.server import process
from foldline.server.app import Options, serving


@contextmanager
def logging_to(path: Path | None, level: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(Path(path or os.devnull).open("a", encoding="utf-8"))
        except OSError as error:
            raise ConfigError(f"cannot write the log {path}: {error.strerror}") from None
        logs.configure(level, file)
        yield


def run_behind(client: LaunchedClient, options: Options, *, intercept: bool, quiet: bool) -> int:
    """The command's status, once the proxy has written its counts."""
    try:
        status = process.run(_run(client, options, intercept))
    except child.LaunchError as error:
        _say([str(error)])
        return error.status
    if not quiet:
        _say(summary.closing_lines(intercepted=intercept))
    return status


async def _run(client: LaunchedClient, options: Options, intercept: bool) -> int:
    if intercept:
        from foldline.server.intercept.proxy import intercepting

        async with intercepting(options, [client.upstream]) as interceptor:
            return await child.run(client.command_for(client.upstream, options.window), interceptor.variables)
    async with serving(options) as proxy:
        variables = client.variables_for(proxy.url) | _direct_to_loopback()
        return await child.run(client.command_for(client.url_at(proxy), options.window), variables)


def _direct_to_loopback() -> dict[str, str]:
    """Exempts 127.0.0.1 from any HTTP proxy in the environment, which couldn't reach it and must not see the key."""
    if not any(os.environ.get(name) for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")):
        return {}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    return {} if exempt == "*" else {"no_proxy": hosts, "NO_PROXY": hosts}


def _say(lines: list[str]) -> None:
    with suppress(OSError):  # the terminal may have hung up
        print(*(f"foldline: {line}" for line in lines), sep="\n", file=sys.stderr, flush=True)
