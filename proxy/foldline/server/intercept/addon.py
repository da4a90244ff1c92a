"""The mitmproxy addon: it hands each request under a configured base to a Foldline that listens on loopback.

The connection's destination picks among the configured bases, and the Host header never does. mitmproxy carries on
past a hook that raises, so a request on an API's host that can't be routed is killed here.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from weakref import WeakSet

import structlog
from mitmproxy import connection, http, tls
from yarl import URL

from foldline import faults
from foldline.server.app import Options, Proxy, serving
from foldline.server.intercept.routes import ApiBase, is_own_proxy, routes_of

log = structlog.get_logger()

_IDLE_SECONDS = 86_400  # a summary, or an idle WebSocket, may be silent for long; the engine has its own timeout
_SEEN = "foldline"


class Redirect:
    """Redirects requests under the configured API bases to Foldline on loopback. Other hosts are not decrypted."""

    def __init__(self, upstreams: list[str]) -> None:
        self.routes = routes_of(upstreams)
        self.proxies: dict[ApiBase, Proxy] = {}
        self._redirected: WeakSet[http.HTTPFlow] = WeakSet()

    @property
    def settings(self) -> dict[str, object]:
        """The options that mitmproxy must have."""
        return {
            "allow_hosts": [route.pattern for route in self.routes],
            "connection_strategy": "lazy",
            "tcp_timeout": _IDLE_SECONDS,
            "rawtcp": False,  # or a request that doesn't look like HTTP at its first bytes would pass unread
            "http2": False,  # of one HTTP/2 connection's streams, mitmproxy would redirect only five at a time
        }

    @property
    def is_busy(self) -> bool:
        return any(flow.live for flow in self._redirected)

    @asynccontextmanager
    async def engines(self, options: Options, own_ports: list[int]) -> AsyncIterator[None]:
        """One Foldline for each base, on the store of `options`."""
        async with AsyncExitStack() as stack:
            for route in self.routes:
                own = replace(options, upstream=str(route.base), anthropic_upstream=None)
                own = replace(own, host="127.0.0.1", port=0, door="intercept")
                proxy = await stack.enter_async_context(serving(own))
                upstream = proxy.upstream
                if is_own_proxy(upstream.proxy, own_ports):
                    upstream.proxy = None
                self.proxies[route] = proxy
                stack.callback(self.proxies.pop, route)
            yield

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        try:
            self._route(flow)
        except Exception as error:
            if flow.killable:
                flow.kill()
            faults.report("intercept_failed", error)

    def _route(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        # A client that resolves names itself connects to an address, and names the host only to TLS.
        hosts = (request.host, flow.client_conn.sni or "")
        for route in [route for host in hosts for route in self.routes if route.is_at(host, request.port)]:
            flow.metadata[_SEEN] = request.stream = True
            if target := route.own_target(request.path):
                origin = URL(self.proxies[route].origin)
                request.scheme, request.host, request.port = "http", origin.host or "", origin.port or 0
                request.path = target
                flow.server_conn = connection.Server(address=(request.host, request.port))  # not through an outer proxy
                self._redirected.add(flow)
                return

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        if flow.response and _SEEN in flow.metadata:
            flow.response.stream = True

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        if flow.websocket and _SEEN in flow.metadata:
            del flow.websocket.messages[:-1]  # mitmproxy would keep them all

    def tls_failed_client(self, data: tls.TlsData) -> None:
        log.warning("client_tls_failed", hint="Does the client trust the proxy's CA?")
