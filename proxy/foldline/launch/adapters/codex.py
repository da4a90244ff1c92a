"""The Codex CLI, which takes its URL from its settings and its kind of login. Its files are only read."""

import tomllib
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from foldline.codec import jsonio
from foldline.context import clients
from foldline.errors import ConfigError
from foldline.launch import settings
from foldline.launch.adapters.base import Adapter, Launch
from foldline.launch.invocation import Invocation

CHATGPT_UPSTREAM = f"https://chatgpt.com{clients.CHATGPT_BASE}"
_BUILT_IN_URL = "openai_base_url"
_WINDOW = "model_context_window"
_SYSTEM_SETTINGS = Path("/etc/codex/config.toml")


class Codex(Adapter):
    """The settings that one Codex command line would use: its `-c` overrides first, then its config files."""

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._command, self._arguments = invocation.command, invocation.options
        self._environment, self._given = invocation.environment, invocation.given
        self._home = invocation.path("CODEX_HOME", invocation.home / ".codex")
        overrides = [_override(text) for _, text in self._given("-c", "--config")]
        self._layers = [*overrides[::-1], *map(_read_settings, self._files())]  # the first that has a key wins
        provider = "oss" if "--oss" in self._arguments else self._setting("model_provider") or "openai"
        self._url_key = _BUILT_IN_URL if provider == "openai" else f"model_providers.{provider}.base_url"
        if provider != "openai" and not self._setting(self._url_key):
            raise ConfigError(
                f"Codex's provider {provider!r} has no base_url in its config.toml; define a provider that has one"
            )

    def upstreams(self) -> dict[str, str]:
        return {self._url_key: self._upstream()}

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        """It reads no variable, and the programs that it runs must not send their keys to its provider."""
        base = clients.CHATGPT_BASE if self._expects_chatgpt() else "/v1"
        return Launch(self._with_url(origins[self._url_key] + base), {})

    def intercepted(self) -> list[str]:
        return self._with_url(self._upstream())

    def _upstream(self) -> str:
        url = self._own_url()
        if not (url or self.invocation.upstream) and self._uses_chatgpt() is None:
            raise ConfigError(
                f"{self._home / 'auth.json'} shows no login: run `codex login`, or pass --upstream {CHATGPT_UPSTREAM} "
                "for a ChatGPT login or --upstream https://api.openai.com/v1 for an API key"
            )
        return self.openai(url, f"Codex's {self._url_key}")

    def _expects_chatgpt(self) -> bool:
        """Whether Codex would take its base URL for ChatGPT's, were there no proxy."""
        return any(url.rstrip("/").endswith(clients.CHATGPT_BASE) for url in (self._upstream(), self._own_url()))

    def _with_url(self, url: str) -> list[str]:
        """The command with `url` as its base URL.

        The overrides go after the user's own, because a subcommand's overrides replace earlier ones. Any override also
        stops Codex from using its shared background server, which would bypass this proxy.
        """
        overrides = ["-c", f"{self._url_key}={jsonio.dumps(url).decode()}"]
        raised = clients.codex_window_for(self.invocation.window or 0)
        if raised and not any(_WINDOW in layer for layer in self._layers):
            overrides += ["-c", f"{_WINDOW}={raised}"]  # Codex lowers it to the most that the model allows
        at = max((end for end, _ in self._given("-c", "--config")), default=1)
        return [*self._command[:at], *overrides, *self._command[at:]]

    def _own_url(self) -> str:
        return self._setting(self._url_key) or (CHATGPT_UPSTREAM if self._uses_chatgpt() else "")

    def _uses_chatgpt(self) -> bool | None:
        """None if no login shows."""
        if self._environment.get("CODEX_API_KEY") and {"exec", "e"} & {*self._arguments}:
            return False
        if login := jsonio.load_object(settings.read(self._home / "auth.json")):
            mode = login.get("auth_mode")
            return str(mode).lower() != "apikey" if mode else not login.get("OPENAI_API_KEY")
        if self._environment.get("CODEX_ACCESS_TOKEN"):
            return True
        if any(map(self._environment.get, ("CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"))):
            return False
        return None

    def _setting(self, key: str) -> str:
        return next((value for layer in self._layers if (value := settings.text(layer, *key.split(".")))), "")

    def _files(self) -> list[Path]:
        profiles = [self._home / f"{name}.config.toml" for _, name in self._given("-p", "--profile")]
        own = [] if "--ignore-user-config" in self._arguments else [*profiles[-1:], self._home / "config.toml"]
        return [*own, _SYSTEM_SETTINGS]


def _override(text: str) -> Any:
    """As Codex reads `key=value`: the value is TOML if it can be, and otherwise a string."""
    key, _, raw = text.partition("=")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw.strip()
    return reduce(lambda inner, name: {name: inner}, key.strip().split(".")[::-1], value)


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(settings.read(path).decode("utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"cannot read Codex's settings in {path}: {error}") from None
