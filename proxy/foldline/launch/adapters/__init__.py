"""The agents that need more than the SDKs' variables, by the name of their command."""

from pathlib import Path

from foldline.launch.adapters.base import Adapter
from foldline.launch.adapters.claude import Claude
from foldline.launch.adapters.cline import Cline
from foldline.launch.adapters.codex import Codex
from foldline.launch.adapters.pi import Pi
from foldline.launch.adapters.variables import Aider, MiniSweAgent, OpenCode, Qwen, Smolagent
from foldline.launch.invocation import Invocation

ADAPTERS: dict[str, type[Adapter]] = {
    "aider": Aider,
    "claude": Claude,
    "cline": Cline,
    "codex": Codex,
    "mini": MiniSweAgent,
    "mini-swe-agent": MiniSweAgent,
    "opencode": OpenCode,
    "pi": Pi,
    "qwen": Qwen,
    "smolagent": Smolagent,
}


def adapter_for(invocation: Invocation) -> Adapter:
    return ADAPTERS.get(Path(invocation.command[0]).stem, Adapter)(invocation)
