"""What operators and load balancers ask: health, readiness and metrics."""

import hmac
import ipaddress
import os

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, generate_latest, multiprocess

from foldline.store.async_store import AsyncStore

_FORWARDED = ("forwarded", "x-forwarded-for", "x-real-ip")


class Operations:
    """Health and readiness are open to all. Metrics need the token, unless the caller is on this machine."""

    def __init__(self, store: AsyncStore, token: str) -> None:
        self._store, self._token = store, token

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/healthz", self._health), web.get("/readyz", self._ready), web.get("/metrics", self._metrics)]

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if await self._store.is_ready():
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "store unavailable"}, status=503)

    async def _metrics(self, request: web.Request) -> web.Response:
        given = request.headers.get("authorization", "").rpartition(" ")[2]
        if not (_is_local(request) or hmac.compare_digest(given.encode(errors="replace"), self._token.encode())):
            raise web.HTTPUnauthorized(text="Send the token as a bearer.", headers={"www-authenticate": "Bearer"})
        families = CollectorRegistry()
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            multiprocess.MultiProcessCollector(families)  # type: ignore[no-untyped-call]
        else:
            families = REGISTRY
        names = {sample.name for family in families.collect() for sample in family.samples}
        own = families.restricted_registry(
            name for name in names if name.startswith("foldline_") and not name.endswith("_created")
        )
        body = generate_latest(own if families is REGISTRY else families)
        return web.Response(body=body, headers={"content-type": CONTENT_TYPE_LATEST})


def _is_local(request: web.Request) -> bool:
    """A reverse proxy on this machine makes every caller look local."""
    direct = not any(name in request.headers for name in _FORWARDED)
    return direct and bool(request.remote) and ipaddress.ip_address(request.remote or "").is_loopback
