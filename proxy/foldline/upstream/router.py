"""Which upstream a request is for.

That follows from where the client sent it, and never from its model: the client's key is forwarded, so it must reach
only the provider that the client meant.
"""

from foldline.policy import PolicySource
from foldline.upstream.client import Upstream, parse_base

OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"


def anthropic_base(url: str) -> str:
    """Anthropic's clients are given a base without `/v1`, so either spelling is taken."""
    base = parse_base(url)
    path = base.raw_path.rstrip("/")
    return str(base.with_path(path if path.endswith("/v1") else f"{path}/v1", encoded=True, keep_query=True))


class Router:
    """The default upstreams, and those that policy names. Each has one pool of connections."""

    def __init__(self, upstream: str | None, anthropic: str | None, policies: PolicySource, timeout: float) -> None:
        self._policies, self._timeout = policies, timeout
        self._by_url: dict[str, Upstream] = {}
        self.default = self._at(upstream or OPENAI)
        self.anthropic = self._at(anthropic_base(anthropic) if anthropic else upstream or ANTHROPIC)

    def named(self, name: str) -> Upstream | None:
        url = self._policies.current.document.upstreams.get(name.lower())
        return self._at(url) if url else None

    async def close(self) -> None:
        for upstream in self._by_url.values():
            await upstream.close()

    def _at(self, url: str) -> Upstream:
        if url not in self._by_url:
            self._by_url[url] = Upstream(url, self._timeout)
        return self._by_url[url]
