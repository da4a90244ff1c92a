"""Cline, which takes a base URL only from `providers.json`."""

from collections.abc import Mapping
from pathlib import Path

from foldline.codec import jsonio
from foldline.errors import ConfigError
from foldline.launch import settings
from foldline.launch.adapters.base import Adapter, Launch
from foldline.launch.invocation import Invocation

_PROVIDERS = ("openai-compatible", "openai-native", "anthropic")
_FILE = "CLINE_PROVIDER_SETTINGS_PATH"


class Cline(Adapter):
    """Gives it a copy of that file for one run, with only the provider in use."""

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        home = invocation.option("--config") or invocation.path("CLINE_DIR", invocation.home / ".cline")
        data = invocation.option("--data-dir") or invocation.path("CLINE_DATA_DIR", Path(home, "data"))
        self._path = invocation.folders[0] / invocation.path(_FILE, Path(data, "settings/providers.json"))
        self._document = settings.json_file(self._path)
        self._name = invocation.option("-P", "--provider") or settings.text(self._document, "lastUsedProvider")

    def upstreams(self) -> dict[str, str]:
        own = settings.text(self._document, "providers", self._name, "settings", "baseUrl")
        choose = self.only_anthropic if self._name == "anthropic" else self.openai
        return {self._name: choose(own, f"the baseUrl in {self._path}")}

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        if self.invocation.option("--data-dir"):
            raise ConfigError("Cline's --data-dir would go round the proxy; set CLINE_DATA_DIR instead")
        entry = settings.table(self._document, "providers", self._name)
        if self._name not in _PROVIDERS or not entry:
            raise ConfigError(
                f"Cline's provider must be one of {', '.join(_PROVIDERS)}, set up with `cline auth`; "
                "for another, use --intercept with --upstream URL"
            )
        # Other providers are left out: a login that Cline renewed in the copy would be lost with it.
        entry = entry | {"settings": settings.table(entry, "settings") | {"baseUrl": f"{origins[self._name]}/v1"}}
        copy = scratch / self._path.name
        copy.write_bytes(jsonio.dumps(self._document | {"providers": {self._name: entry}}))
        if models := settings.read(self._path.with_name("models.json")):  # Cline looks for it beside the other
            copy.with_name("models.json").write_bytes(models)
        # Its shared background hub would go on using the real file.
        return Launch(self.invocation.command, {_FILE: str(copy), "CLINE_SESSION_BACKEND_MODE": "local"})
