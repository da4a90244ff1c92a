"""Which intercepted requests belong to a configured API. No I/O.

A path is read as leniently as any server might read it, so that no spelling of it slips past policy.
"""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from yarl import URL

from foldline.upstream.client import parse_base
from foldline.upstream.router import ANTHROPIC, OPENAI, anthropic_base

_SEPARATOR = re.compile(r"(/|\\|%2f|%5c)", re.IGNORECASE)


@dataclass(frozen=True)
class ApiBase:
    """The base URL of one configured API. Only requests under it are redirected to Foldline."""

    base: URL  # with no query: an intercepted client sends its own

    @classmethod
    def of(cls, upstream: str) -> "ApiBase":
        return cls(parse_base(upstream).with_query(None))

    @property
    def host(self) -> str:
        return (self.base.raw_host or "").rstrip(".")

    @property
    def pattern(self) -> str:
        """For mitmproxy's `allow_hosts`, which searches "host:port"."""
        return rf"^{re.escape(self.host)}\.?:{self.base.port}$"

    @property
    def folders(self) -> list[str]:
        return [name.lower() for name in self.base.path.split("/") if name]

    def is_at(self, host: str, port: int) -> bool:
        return (host.lower().rstrip("."), port) == (self.host, self.base.port)

    def own_target(self, target: str) -> str | None:
        """A request's path and query as Foldline's own listener takes them, or None outside the base."""
        path, mark, query = target.partition("?")
        pieces = _SEPARATOR.split(path)  # names at even places, and separators between them
        names = [(at, unquote(pieces[at]).lower()) for at in range(0, len(pieces), 2)]
        names = [(at, name) for at, name in names if name not in ("", ".")]
        if any(name == ".." for _, name in names):
            return "/v1/.."  # it might climb into the base, and the listener refuses it
        depth = len(self.folders)
        if [name for _, name in names[:depth]] != self.folders:
            return None
        rest = "".join(pieces[names[depth][0] :]) if names[depth:] else ""
        return f"/v1/{rest}{mark}{query}"


def bases_for(upstreams: list[str], anthropic: str | None = None) -> list[str]:
    """The same defaults as `serve` has: both providers, unless an upstream is named."""
    if anthropic:
        return [*(upstreams or [OPENAI]), anthropic_base(anthropic)]
    return upstreams or [OPENAI, ANTHROPIC]


def routes_of(upstreams: list[str]) -> list[ApiBase]:
    """The longest base first, as one may lie within another."""
    return sorted(dict.fromkeys(map(ApiBase.of, upstreams)), key=lambda route: -len(route.folders))


def is_own_proxy(proxy: str | None, ports: list[int]) -> bool:
    """Whether a proxy from the environment is this very one, as in a shell that has had its exports."""
    url = proxy_url(proxy)
    return url is not None and url.host in ("localhost", "127.0.0.1", "::1") and url.port in ports


def proxy_url(proxy: str | None) -> URL | None:
    try:
        return URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
    except ValueError:
        return None
