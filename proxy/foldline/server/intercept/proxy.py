"""The intercepting proxy: mitmproxy on loopback, with Foldline's addon and its own certificate authority.

mitmproxy's `Master.run` is not used: it makes every task in the loop start eagerly, which the engine isn't written for.
"""

import asyncio
import logging
import os
import shlex
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import getproxies

from mitmproxy import certs
from mitmproxy.addons import core, disable_h2c, next_layer, proxyserver, tlsconfig, upstream_auth
from mitmproxy.master import Master
from mitmproxy.options import CONF_BASENAME
from platformdirs import user_data_path

from foldline.errors import ConfigError
from foldline.server import process
from foldline.server.app import Options, Proxy, listen
from foldline.server.intercept.addon import Redirect
from foldline.server.intercept.routes import is_own_proxy, proxy_url
from foldline.server.intercept.trust import proxy_variables, trust_variables

_HOST, _KEY_BITS = "127.0.0.1", 2_048
_LINGER_SECONDS = 2  # for mitmproxy to pass on the last that the engines wrote


@dataclass(frozen=True)
class Interceptor:
    """A running intercepting proxy: its address, its CA, and the Foldline behind it for each API."""

    origin: str
    certificate: Path
    variables: dict[str, str]  # for a client's environment
    proxies: list[Proxy]


async def serve(options: Options, upstreams: list[str]) -> None:
    """Until a signal stops it. It prints the variables that a client needs."""
    async with intercepting(options, upstreams) as interceptor:
        own = interceptor.proxies[0]
        lines = [f"export {name}={shlex.quote(value)}" for name, value in interceptor.variables.items()]
        lines.append(f"# Metrics: {own.origin}/metrics")
        names = " ".join(proxy.upstream.name for proxy in interceptor.proxies)
        await process.until_stopped(lambda: process.announce(interceptor.origin, names, lines, own.dashboard_url))


@asynccontextmanager
async def intercepting(
    options: Options, upstreams: list[str], folder: Path | None = None
) -> AsyncIterator[Interceptor]:
    """As `serving`, for each of `upstreams`. `folder` holds the CA. mitmproxy allows one of these in a process."""
    addon, server = Redirect(upstreams), proxyserver.Proxyserver()
    listen(_HOST, options.port).close()  # mitmproxy would only log why it can't
    folder = folder or user_data_path("foldline", appauthor=False) / "ca"
    certificate, trust = _authority(folder)
    master = _master(addon, server, options.port, folder)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(master.done)
        stack.push_async_callback(_hang_up, addon, server)
        await stack.enter_async_context(addon.engines(options, [options.port]))
        stack.push_async_callback(server.servers.update, [])
        if not await server.setup_servers():
            raise ConfigError(f"can't listen on {_HOST}:{options.port}")
        await master.running()
        origin = f"http://{_HOST}:{server.listen_addrs()[0][1]}"
        variables = proxy_variables(origin, addon.routes, os.environ) | trust
        yield Interceptor(origin, certificate, variables, list(addon.proxies.values()))


def _authority(folder: Path) -> tuple[Path, dict[str, str]]:
    """The CA's certificate, made at first use, and the variables that trust it."""
    certificate = folder / f"{CONF_BASENAME}-ca-cert.pem"
    try:
        with certs.CertStore.umask_secret():
            if not (folder / f"{CONF_BASENAME}-ca.pem").exists():
                _create_authority(folder)
            folder.chmod(0o700)
            certs.CertStore.from_store(folder, CONF_BASENAME, _KEY_BITS)
            return certificate, trust_variables(certificate, os.environ)
    except OSError as error:
        raise ConfigError(f"cannot use the CA in {folder}: {error.strerror} ({error.filename})") from None
    except ValueError:
        raise ConfigError(f"the CA in {folder} is damaged; delete that folder to get a new one") from None


def _create_authority(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "ca")
        certs.CertStore.create_store(draft, CONF_BASENAME, _KEY_BITS, "Foldline", "Foldline interception")
        with suppress(OSError):  # another process was first, and its CA stands
            draft.rename(folder)


def _master(addon: Redirect, server: proxyserver.Proxyserver, port: int, folder: Path) -> Master:
    logging.getLogger("mitmproxy").setLevel(logging.ERROR)  # its lesser messages quote requests
    master = Master(None)
    # Before the addons, which would make a CA in mitmproxy's usual folder.
    master.options.update(confdir=str(folder), listen_host=_HOST, listen_port=port)
    parts = (core.Core, disable_h2c.DisableH2C, next_layer.NextLayer, tlsconfig.TlsConfig, upstream_auth.UpstreamAuth)
    master.addons.add(server, *[part() for part in parts], addon)
    roots = ssl.get_default_verify_paths()  # as the engine trusts
    master.options.update(
        **addon.settings,
        **_outer_proxy(port),
        stream_large_bodies="1",  # plain HTTP to other hosts
        ssl_verify_upstream_trusted_ca=roots.cafile,
        ssl_verify_upstream_trusted_confdir=roots.capath,
    )
    return master


def _outer_proxy(port: int) -> dict[str, object]:
    """Clients give up their network's proxy for this one, so what it tunnels must go through that."""
    named = getproxies().get("https")
    if not named or is_own_proxy(named, [port]):
        return {}
    url = proxy_url(named)
    if url is None or url.scheme not in ("http", "https") or not url.host:
        raise ConfigError("HTTPS_PROXY must be an http or https URL, or unset")
    credential = f"{url.user}:{url.password or ''}" if url.user else None
    return {"mode": [f"upstream:{url.origin()}"], "upstream_auth": credential}


async def _hang_up(addon: Redirect, server: proxyserver.Proxyserver) -> None:
    await _linger(lambda: addon.is_busy)
    for handler in server.connections.values():
        if (client := handler.transports.get(handler.client)) and client.handler:
            client.handler.cancel()
    await _linger(lambda: server.connections)


async def _linger(condition: Callable[[], object]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while condition():  # noqa: ASYNC110 (mitmproxy has no event for these)
                await asyncio.sleep(0.01)
