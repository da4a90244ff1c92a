"""Claude Code, where the `env` of a settings file overrides the environment."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from foldline.codec import jsonio
from foldline.launch import settings
from foldline.launch.adapters.base import ANTHROPIC_URL, Adapter, Launch, unconfirmed
from foldline.launch.invocation import Invocation

_OPTION = "--settings"  # outranks the user's and the project's files


class Claude(Adapter):
    """It speaks only Messages, so `--upstream` is for those, and OpenAI's variables are left to the tools it runs."""

    advice = "Bedrock, Vertex, Foundry and a URL in managed settings go round the proxy."

    def __init__(self, invocation: Invocation) -> None:
        super().__init__(invocation)
        self._user_file = invocation.path("CLAUDE_CONFIG_DIR", invocation.home / ".claude").resolve() / "settings.json"
        given = invocation.option(_OPTION).strip()
        is_file = given and not given.startswith("{")
        self._given = settings.json_file(invocation.folder / given) if is_file else settings.json_text(given, _OPTION)

    def upstreams(self) -> dict[str, str]:
        run = self.invocation
        source, url = next(iter(self._urls.items()), ("", ""))
        if isinstance(source, Path) and source != self._user_file and not (run.upstream or run.anthropic_upstream):
            raise unconfirmed(source, "--anthropic-upstream")
        return {ANTHROPIC_URL: self.only_anthropic(url, f"{ANTHROPIC_URL} in {source}")}

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        if not self._urls:
            return Launch(self.invocation.command, dict(origins))
        path = scratch / "settings.json"
        path.write_bytes(jsonio.dumps(self._given | {"env": {**settings.table(self._given, "env"), **origins}}))
        return Launch(self.invocation.with_option(_OPTION, str(path)), dict(origins))

    @cached_property
    def _urls(self) -> dict[str | Path, str]:
        """The base URLs in its settings, by source. The first is in force."""
        project = self.invocation.folders[0] / ".claude"
        files = {
            "local": project / "settings.local.json",
            "project": project / "settings.json",
            "user": self._user_file,
        }
        sources = [names for _, names in self.invocation.given("--setting-sources")] or [",".join(files)]
        layers: dict[str | Path, object] = {_OPTION: self._given}
        layers |= {path: settings.json_file(path) for name, path in files.items() if name in sources[-1]}
        return {source: url for source, layer in layers.items() if (url := settings.text(layer, "env", ANTHROPIC_URL))}
