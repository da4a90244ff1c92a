"""Proxies that live as long as one command, and write nothing to the terminal while that runs."""

import os
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from foldline.errors import ConfigError
from foldline.launch import child, summary
from foldline.launch.adapters.base import Adapter
from foldline.server import process
from foldline.server.app import Options, serving

_INTERCEPT_ADVICE = "Does it read HTTPS_PROXY, and is --upstream its URL?"


def open_log(path: Path | None) -> TextIO:
    try:
        return Path(path or os.devnull).open("a", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write the log {path}: {error.strerror}") from None


def run_behind(adapter: Adapter, options: Options, *, intercept: bool, quiet: bool) -> int:
    """The command's status, once the proxies have written their counts."""
    try:
        status = process.run((_intercept if intercept else _redirect)(adapter, options))
    except child.LaunchError as error:
        _say([str(error)])
        return error.status
    if not quiet:
        _say(summary.closing_lines(_INTERCEPT_ADVICE if intercept else adapter.advice))
    return status


async def _intercept(adapter: Adapter, options: Options) -> int:
    from foldline.server.intercept.proxy import intercepting

    async with intercepting(options, [*adapter.upstreams().values()]) as interceptor:
        return await child.run(adapter.intercepted(), interceptor.variables)


async def _redirect(adapter: Adapter, options: Options) -> int:
    upstreams = adapter.upstreams()
    async with AsyncExitStack() as stack:
        proxies = {
            url: await stack.enter_async_context(serving(replace(options, upstream=url)))
            for url in dict.fromkeys(upstreams.values())
        }
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="foldline-")))
        launch = adapter.pointed_at({name: proxies[url].origin for name, url in upstreams.items()}, scratch)
        return await child.run(launch.command, launch.variables | _direct_to_loopback())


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
