"""Agents that read the SDKs' variables, but may have a URL elsewhere that those would override."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from platformdirs import user_config_path

from foldline.launch import settings
from foldline.launch.adapters.base import (
    ANTHROPIC_URL,
    OPENAI_ALIAS,
    OPENAI_URL,
    Adapter,
    Launch,
    checked,
    unconfirmed,
)


class Aider(Adapter):
    """Aider, whose `.env` files override the environment, and whose options override both."""

    @cached_property
    def variables(self) -> Mapping[str, str]:
        run = self.invocation
        roots = [folder for folder in run.folders if (folder / ".git").exists()]
        folders = [run.folder, *roots[:1], run.home]

        def files(name: str, *option: str) -> list[Path]:
            return [*(run.folder / given for _, given in run.given(*option)), *(folder / name for folder in folders)]

        config = settings.assignments(*files(".aider.conf.yml", "-c", "--config"))
        found = {**run.environment, **settings.assignments(*files(".env", "--env-file"))}
        found |= {name: value for name, value in config.items() if name.isupper()}  # under `set-env`
        found |= dict(given.partition("=")[::2] for _, given in run.given("--set-env"))
        own = run.option("--openai-api-base") or found.get("AIDER_OPENAI_API_BASE") or config.get("openai-api-base")
        return found | {OPENAI_ALIAS: own} if own else found


class MiniSweAgent(Adapter):
    """mini-swe-agent, which loads one `.env` of its own."""

    @cached_property
    def variables(self) -> Mapping[str, str]:
        folder = self.invocation.path("MSWEA_GLOBAL_CONFIG_DIR", user_config_path("mini-swe-agent"))
        return {**settings.assignments(folder / ".env"), **self.invocation.environment}


class OpenCode(Adapter):
    """OpenCode, whose client for Anthropic wants a base that ends in `/v1`."""

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        return super().pointed_at({**origins, ANTHROPIC_URL: f"{origins[ANTHROPIC_URL]}/v1"}, scratch)


class Qwen(Adapter):
    """Qwen Code, which falls back on `.env` files and then on its settings."""

    _OPTION = "--openai-base-url"

    @cached_property
    def variables(self) -> Mapping[str, str]:
        run = self.invocation
        home = run.path("QWEN_HOME", run.home / ".qwen")
        found = self._urls_in(home / ".env", run.home / ".env", config=home / "settings.json")
        options = {
            OPENAI_URL: ("--upstream", run.upstream or run.option(self._OPTION)),
            ANTHROPIC_URL: ("--anthropic-upstream", run.anthropic_upstream),
        }
        for folder in [folder for folder in run.folders if folder != run.home.resolve()]:
            urls = self._urls_in(folder / ".qwen/.env", folder / ".env", config=folder / ".qwen/settings.json")
            for name, (option, given) in options.items():
                if urls.get(name) and not (given or run.environment.get(name)):
                    raise unconfirmed(f"a .env or settings file in {folder}", option)
        return {**found, **run.environment}

    def upstreams(self) -> dict[str, str]:
        return super().upstreams() | {OPENAI_URL: self.openai(self.invocation.option(self._OPTION), self._OPTION)}

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        launch, run = super().pointed_at(origins, scratch), self.invocation
        if not run.option(self._OPTION):
            return launch
        return launch._replace(command=run.with_option(self._OPTION, launch.variables[OPENAI_URL]))

    def _urls_in(self, *dotenvs: Path, config: Path) -> dict[str, str]:
        document = settings.json_file(config)
        auth = settings.table(document, "security", "auth")
        name = ANTHROPIC_URL if auth.get("selectedType") == "anthropic" else OPENAI_URL
        return {
            name: settings.text(auth, "baseUrl"),
            **settings.table(document, "env"),
            **settings.assignments(*dotenvs),
        }


class Smolagent(Adapter):
    """The command of smolagents. A script that uses the library needs no adapter."""

    _OPTION, _DEFAULT = "--api-base", "https://api.fireworks.ai/inference/v1"

    def upstreams(self) -> dict[str, str]:
        run, found = self.invocation, super().upstreams()
        own = checked(run.option(self._OPTION), self._OPTION)
        if run.option("--model-type") == "OpenAIModel":
            found[self._OPTION] = run.upstream or own or self.inherited(OPENAI_URL) or self._DEFAULT
        return found

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        launch = super().pointed_at({name: url for name, url in origins.items() if name != self._OPTION}, scratch)
        if self._OPTION not in origins:
            return launch
        return launch._replace(command=self.invocation.with_option(self._OPTION, f"{origins[self._OPTION]}/v1"))
