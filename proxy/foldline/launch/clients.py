"""Which upstream a command would use by itself, and how to give it another."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from foldline.context.clients import CHATGPT_BASE
from foldline.errors import ConfigError
from foldline.launch.codex import Codex
from foldline.server.app import Proxy
from foldline.upstream.client import parse_base
from foldline.upstream.router import OPENAI

# The official SDKs read the first. LangChain prefers the second.
_URL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE")


@dataclass(frozen=True)
class LaunchedClient:
    """The command that `foldline run` starts, and the upstream that it would use with no proxy."""

    command: list[str]
    upstream: str
    codex: Codex | None = None

    def url_at(self, proxy: Proxy) -> str:
        return proxy.origin + CHATGPT_BASE if self.codex and self.codex.expects_chatgpt(self.upstream) else proxy.url

    def command_for(self, url: str, window: int | None) -> list[str]:
        return self.codex.pointed_at(url, window) if self.codex else self.command

    def variables_for(self, url: str) -> dict[str, str]:
        # Codex reads none, and the programs that it runs must not send their keys to its provider.
        return {} if self.codex else dict.fromkeys(_URL_VARIABLES, url)


def client_of(command: list[str], environment: Mapping[str, str], upstream: str | None) -> LaunchedClient:
    codex = Codex(command, environment) if Path(command[0]).stem == "codex" else None
    return LaunchedClient(command, upstream or (codex and codex.upstream()) or _inherited(environment), codex)


def _inherited(environment: Mapping[str, str]) -> str:
    for name in _URL_VARIABLES:
        if url := environment.get(name, "").strip():
            try:
                parse_base(url)
            except ConfigError as error:
                raise ConfigError(f"{name} stands in for --upstream, and {error}") from None
            return url
    return OPENAI
