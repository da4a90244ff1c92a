"""Real agents, kept offline: how each is set up and started, and which tools its model calls."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import items

TASK = "Read every part. Never edit the vendor folder."
ANSWER = "All parts are read."
OFFLINE = {
    **dict.fromkeys(("CI", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"),
    **{f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")},
    **{"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"},
    **{"CLINE_NO_AUTO_UPDATE": "1", "CLINE_TELEMETRY_DISABLED": "1", "QWEN_USAGE_STATISTICS_ENABLED": "false"},
    **{"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors", "MSWEA_SILENT_STARTUP": "1"},
    **{"LITELLM_LOCAL_MODEL_COST_MAP": "True", "npm_config_offline": "true", "LANG": "C.UTF-8", "TERM": "dumb"},
}


def environment(home, upstream):
    """Both providers' variables name the fake, so nothing is meant for any other host."""
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    urls = {"OPENAI_BASE_URL": upstream.url, "ANTHROPIC_BASE_URL": upstream.origin}
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "sk-test")
    return inherited | OFFLINE | urls | keys | {"HOME": str(home)}


def shell(tool, then="", **more):
    return lambda part: items.function_call(tool, command=f"cat part-{part}.txt{then}", **more)


@dataclass
class RealAgent:
    """One way to run an agent. In `command` and `files`, <URL> and <ORIGIN> stand for the fake's."""

    command: str  # split at spaces; TASK stands for the task
    path: str  # that its requests go to
    read: object  # part -> the model's output that has the agent read it
    finish: object = ANSWER
    window: int = 16_000
    files: dict = field(default_factory=dict)  # under the home folder

    @property
    def program(self):
        return self.command.split()[0]

    def arguments(self, upstream):
        return [TASK if word == "TASK" else _filled(word, upstream) for word in self.command.split()[1:]]

    def write_files(self, home, upstream):
        for name, content in self.files.items():
            path = Path(home, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_filled(content if isinstance(content, str) else json.dumps(content), upstream))


def _filled(text, upstream):
    return text.replace("<URL>", upstream.url).replace("<ORIGIN>", upstream.origin)


def claude(model, **more):
    command = f"claude -p TASK --model {model} --allowedTools Bash(cat:*)"
    return RealAgent(command, "messages", shell("Bash"), window=40_000, **more)


def mini(model, path):
    finish = items.function_call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    return RealAgent(f"mini -m {model} -y --exit-immediately -l 0 -t TASK", path, shell("bash"), finish)


def opencode(model, path):
    config = {"share": "disabled", "autoupdate": False, "snapshot": False, "permission": {"bash": "allow"}}
    files = {".config/opencode/opencode.json": config}
    return RealAgent(f"opencode run -m {model} TASK", path, shell("bash"), window=24_000, files=files)


def pi(provider, model, path, **settings):
    files = {".pi/agent/models.json": {"providers": {provider: settings}}} if settings else {}
    return RealAgent(f"pi --provider {provider} --model {model} -p TASK", path, shell("bash"), files=files)


def cline(provider, model, path):
    settings = {"provider": provider, "apiKey": "sk-test", "model": model, "baseUrl": "<URL>"}
    entry = {"settings": settings, "updatedAt": "2027-01-01T00:00:00.000Z", "tokenSource": "manual"}
    document = {"version": 1, "lastUsedProvider": provider, "modes": {}, "providers": {provider: entry}}
    return RealAgent(
        "cline TASK",
        path,
        lambda part: items.function_call("run_commands", commands=[f"cat part-{part}.txt"]),
        items.function_call("submit_and_exit", summary=f"{ANSWER} Nothing was edited.", verified=True),
        files={".cline/data/settings/providers.json": document},
    )


CHAT = "chat/completions"
IN_CI = {
    "claude": claude("claude-opus-5-6"),
    "mini-swe-agent": mini("openai/gpt-5.5", CHAT),
}
_QWEN_SETTINGS = {
    "privacy": {"usageStatisticsEnabled": False},
    "model": {"skipLoopDetection": True},
    "general": {"enableAutoUpdate": False},
}
OPT_IN = {
    "claude-with-a-url-in-its-settings": claude(
        "claude-sonnet-4-5", files={".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": "<ORIGIN>"}}}
    ),
    "mini-swe-agent-messages": mini("anthropic/claude-sonnet-4-5", "messages"),
    "opencode": opencode("openai/gpt-5.5", "responses"),
    "opencode-messages": opencode("anthropic/claude-sonnet-4-5", "messages"),
    "pi": pi("openai", "gpt-5.5", "responses", baseUrl="<URL>"),
    "pi-messages": pi("anthropic", "claude-sonnet-4-5", "messages"),
    "pi-own-provider": pi(
        "own", "local", CHAT, baseUrl="<URL>", api="openai-completions", apiKey="sk-test", models=[{"id": "local"}]
    ),
    "qwen": RealAgent(
        "qwen --auth-type openai --model gpt-5.5 -p TASK "
        "--allowed-tools run_shell_command(cat),run_shell_command(sleep)",
        CHAT,
        shell("run_shell_command", "; sleep 0.5", is_background=False),  # or it may lose the output
        window=36_000,
        files={".qwen/settings.json": _QWEN_SETTINGS},
    ),
    "cline": cline("openai-compatible", "gpt-5.5", CHAT),
    "cline-responses": cline("openai-native", "gpt-5.5", "responses"),
    "cline-messages": cline("anthropic", "claude-sonnet-4-5", "messages"),
    "smolagents": RealAgent(
        "smolagent TASK --model-type OpenAIModel --model-id gpt-5.5 --api-base <URL> --api-key sk-test "
        "--imports pathlib --tools python_interpreter",
        CHAT,
        lambda part: f"<code>\nimport pathlib\nprint(pathlib.Path('part-{part}.txt').read_text())\n</code>",
        f"<code>\nfinal_answer({ANSWER!r})\n</code>",
    ),
}
