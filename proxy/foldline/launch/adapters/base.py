"""What every adapter does, and all that a command needs if it reads the SDKs' variables.

A command's key is forwarded, so an adapter that overrides a URL must first find the one that the command would have
used. Each upstream gets a proxy of its own: where a request goes depends only on the address that it was sent to.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from foldline.errors import ConfigError
from foldline.launch import settings
from foldline.launch.invocation import Invocation
from foldline.upstream.client import parse_base
from foldline.upstream.router import ANTHROPIC, OPENAI, anthropic_base

OPENAI_URL, ANTHROPIC_URL = "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"  # the official SDKs read these
OPENAI_ALIAS, ANTHROPIC_ALIAS = "OPENAI_API_BASE", "ANTHROPIC_API_BASE"  # LangChain and LiteLLM read these too


class Launch(NamedTuple):
    """A command as it is started, and the variables that it gets beside the usual ones."""

    command: list[str]
    variables: dict[str, str]


class Adapter:
    """Finds the upstreams of a command, and points it at the proxies in front of them."""

    advice = "If its URL is fixed, or set in its own settings, try --intercept with --upstream URL."

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation

    @cached_property
    def variables(self) -> Mapping[str, str]:
        """The variables as the command would see them, with any that it loads from its files."""
        return self.invocation.environment

    def upstreams(self) -> dict[str, str]:
        """Each base URL that the command may use, under a name that `pointed_at` knows."""
        found = {OPENAI_URL: self.openai(), ANTHROPIC_URL: self.anthropic()}
        if alias := settings.text(dict(self.variables), ANTHROPIC_ALIAS):
            found[ANTHROPIC_ALIAS] = self.anthropic(alias.removesuffix("/messages"), ANTHROPIC_ALIAS)
        return found

    def pointed_at(self, origins: Mapping[str, str], scratch: Path) -> Launch:
        """`origins` has a proxy for each of `upstreams`. `scratch` is a private folder that lasts for the run."""
        urls = dict.fromkeys((OPENAI_URL, OPENAI_ALIAS), f"{origins[OPENAI_URL]}/v1")
        return Launch(self.invocation.command, {**origins, **urls})

    def intercepted(self) -> list[str]:
        """The command, when it keeps its own URLs."""
        return self.invocation.command

    def openai(self, own: str = "", source: str = "") -> str:
        """The upstream for OpenAI's formats. `own` is a URL from the command's settings, found in `source`."""
        return self.invocation.upstream or checked(own, source) or self.inherited(OPENAI_URL, OPENAI_ALIAS) or OPENAI

    def anthropic(self, own: str = "", source: str = "") -> str:
        """`--upstream` has no say: a command that uses both providers would send it the other's key."""
        url = checked(self.invocation.anthropic_upstream or "", "--anthropic-upstream")
        url = url or checked(own, source) or self.inherited(ANTHROPIC_URL)
        return anthropic_base(url or ANTHROPIC)

    def only_anthropic(self, own: str = "", source: str = "") -> str:
        """For a command that speaks nothing but Messages, `--upstream` can mean nothing else."""
        run = self.invocation
        return run.upstream if run.upstream and not run.anthropic_upstream else self.anthropic(own, source)

    def inherited(self, *names: str) -> str:
        return next((url for name in names if (url := checked(settings.text(dict(self.variables), name), name))), "")


def checked(url: str, source: str) -> str:
    try:
        if url:
            parse_base(url)
    except ConfigError as error:
        raise ConfigError(str(error).replace("--upstream", source)) from None
    return url


def unconfirmed(source: Path | str, option: str) -> ConfigError:
    """For a URL in a project's files: its agent may ask whether to trust them, and Foldline can't."""
    return ConfigError(f"{source} names a base URL; if your key may go there, pass that URL as {option}")
