"""A running proxy: the store, the engine and the doors on one socket."""

import asyncio
import hmac
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from urllib.parse import quote

from aiohttp import web

from foldline.codec import tokens
from foldline.console.dashboard import dashboard, to_dashboard
from foldline.engine.engine import Engine
from foldline.errors import ConfigError
from foldline.formats.messages.format import MESSAGES
from foldline.formats.responses.format import RESPONSES
from foldline.messages import on_demand
from foldline.policy import Policy, PolicySource
from foldline.responses import remote_producers
from foldline.responses.api import ResponsesApi
from foldline.server.health import Operations
from foldline.server.otlp import exporting
from foldline.server.routes import Routes
from foldline.store import Store, open_store
from foldline.upstream.client import Upstream, parse_base
from foldline.upstream.router import ANTHROPIC, OPENAI, Router, anthropic_base


@dataclass(frozen=True)
class Options:
    """How a proxy is started."""

    upstream: str | None = None  # takes every format, unless the next is given; by default, each provider's own API
    host: str = "127.0.0.1"
    port: int = 8484
    window: int | None = None
    store: str | None = None
    policy: str | Policy = "default"
    token: str | None = None  # for the dashboard and metrics; by default derived from the store's secret
    cache_mb: int = 384
    timeout: float = 600  # seconds of silence from the upstream
    grace: float = 0.1  # seconds that streams get to finish at shutdown
    anthropic_upstream: str | None = None
    door: str = "http"  # as logs and metrics name it
    traces: bool = True  # if the environment asks for them


@dataclass(frozen=True)
class Proxy:
    """A proxy that is serving."""

    origin: str
    router: Router
    store: Store
    engine: Engine
    token: str

    @property
    def url(self) -> str:
        return f"{self.origin}/v1"

    @property
    def upstream(self) -> Upstream:
        return self.router.default

    @property
    def dashboard_url(self) -> str:
        return dashboard_link(self.origin, self.token)

    async def flush(self) -> None:
        await self.engine.flush()


def dashboard_link(origin: str, token: str) -> str:
    return f"{origin}/ui/?token={quote(token, safe='')}"


def token_for(options: Options, store: Store) -> str:
    return options.token or hmac.digest(store.secret, b"dashboard", "sha256")[:16].hex()


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2_048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ConfigError(f"can't listen on {host}:{port}: {cause}") from None


def origin_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(options: Options, listener: socket.socket | None = None) -> AsyncIterator[Proxy]:
    """Raises ConfigError before it serves anything. On leaving, streams get their grace and counts are written."""
    parse_base(options.upstream or OPENAI)
    anthropic_base(options.anthropic_upstream or ANTHROPIC)
    policies = PolicySource(options.policy)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listener or listen(options.host, options.port))
        store = stack.enter_context(closing(open_store(options.store)))
        tokens.encoding()
        router = Router(options.upstream, options.anthropic_upstream, policies, options.timeout)
        stack.push_async_callback(router.close)
        cache_bytes = options.cache_mb << 20
        native = {RESPONSES.name: remote_producers.PRODUCERS, MESSAGES.name: on_demand.PRODUCERS}
        tracer = await stack.enter_async_context(exporting()) if options.traces else None
        engine = Engine(store, policies, native, options.window, cache_bytes, tracer)
        stack.push_async_callback(engine.close)
        routes = Routes(engine, ResponsesApi(engine, cache_bytes), router, policies, options.door)
        proxy = Proxy(origin_of(listener), router, store, engine, token_for(options, store))
        runner = web.AppRunner(
            _application(proxy, routes),
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            read_bufsize=1 << 22,
            max_field_size=1 << 16,
            shutdown_timeout=options.grace / 2,  # aiohttp waits this long twice before it cuts a response
        )
        await runner.setup()
        stack.push_async_callback(_stop, runner, routes)
        await web.SockSite(runner, listener, backlog=2_048).start()
        yield proxy


async def _stop(runner: web.AppRunner, api: Routes) -> None:
    """WebSockets and HTTP responses get their grace side by side."""
    draining = asyncio.create_task(api.drain())
    try:
        await runner.cleanup()
    finally:
        draining.cancel()


def _application(proxy: Proxy, api: Routes) -> web.Application:
    app = web.Application()
    app.router.add_route("*", "/v1/responses", api.handle)
    app.router.add_route("*", "/v1/{path:.*}", api.handle)

    app.add_routes(Operations(proxy.engine.store, proxy.token).routes())
    app.router.add_get("/", to_dashboard)
    app.add_subapp("/ui/", dashboard(proxy.store, proxy.token))
    app.router.add_route("*", "/{path:.*}", api.handle)
    return app
