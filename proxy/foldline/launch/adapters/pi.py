"""pi, which takes base URLs only from `models.json` and from extensions."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from foldline.codec import jsonio
from foldline.launch import settings
from foldline.launch.adapters.base import Adapter, Launch, checked
from foldline.upstream.router import anthropic_base

_MESSAGES = "anthropic-messages"
_BUILT_IN = {"openai": "openai-responses", "anthropic": _MESSAGES}
_APIS = ("openai-completions", "openai-responses", _MESSAGES)


class Pi(Adapter):
    """Redirects OpenAI, Anthropic and the user's own providers, with an extension that lasts for one run."""

    def upstreams(self) -> dict[str, str]:
        return {name: self._upstream(name, provider) for name, provider in self._providers.items()}

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        urls = {
            name: url if self._providers[name]["api"] == _MESSAGES else f"{url}/v1" for name, url in origins.items()
        }
        entries = jsonio.dumps([*urls.items()]).decode()
        path = scratch / "foldline.js"
        path.write_text(
            f"export default (pi) => {entries}.forEach(([name, baseUrl]) => pi.registerProvider(name, {{ baseUrl }}));",
            encoding="utf-8",
        )
        return Launch(self.invocation.adding("--extension", str(path)), {})

    def _upstream(self, name: str, provider: dict[str, Any]) -> str:
        own, source = settings.text(provider, "baseUrl"), f"the baseUrl of {name!r} in pi's models.json"
        if name in _BUILT_IN:
            return (self.openai if name == "openai" else self.anthropic)(own, source)
        return anthropic_base(checked(own, source)) if provider["api"] == _MESSAGES else checked(own, source)

    @cached_property
    def _providers(self) -> dict[str, dict[str, Any]]:
        run = self.invocation
        folder = run.option("--agent-dir") or run.path("PI_CODING_AGENT_DIR", run.home / ".pi/agent")
        own = settings.table(settings.json_file(run.folder / folder / "models.json"), "providers")
        providers = {name: {"api": _BUILT_IN.get(name)} | settings.table(own, name) for name in [*_BUILT_IN, *own]}
        return {
            name: provider
            for name, provider in providers.items()
            if provider["api"] in _APIS and (name in _BUILT_IN or settings.text(provider, "baseUrl"))
            # The extension would also override the URL of a model that has its own.
            if not any(settings.text(model, "baseUrl") for model in provider.get("models") or [])
        }
