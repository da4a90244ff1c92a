"""The real Codex CLI, kept offline: its own home, and loopback for every address that it knows."""

import os

from foldline.codec import jsonio
from tests.support.programs import need
from tests.support.proxies import run_program

_OFF = ("apps", "plugins", "remote_plugin", "daemon_auto_start", "daemon_updates", "shell_snapshot")


class Codex:
    """`websocket` picks Codex's built-in provider, which tries WebSocket first; otherwise a custom one, over HTTP."""

    def __init__(self, folder, url, *, websocket=False, model="gpt-5.5", **settings):
        self.program = need("codex", "npm install -g @openai/codex")
        self.home, self.work = folder / "codex-home", folder / "codex-work"
        self.home.mkdir()
        self.work.mkdir()
        settings = _offline(url) | _provider(url, websocket) | {"model": model} | settings
        lines = [f"{name} = {jsonio.dumps(value).decode()}\n" for name, value in settings.items()]
        (self.home / "config.toml").write_text("".join(lines))

    @property
    def environment(self):
        return {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": str(self.home),
            "CODEX_HOME": str(self.home),
            "CODEX_API_KEY": "sk-test",
        }

    @property
    def rollouts(self):
        return sorted(self.home.glob("sessions/**/rollout-*.jsonl"))

    async def run(self, *arguments):
        """`codex exec`, which must succeed."""
        command = [self.program, "exec", "--skip-git-repo-check", *arguments]
        finished = await run_program(*command, env=self.environment, cwd=self.work)
        assert finished.code == 0, finished.stderr[-3000:]
        return finished


def _offline(url):
    return {
        "chatgpt_base_url": url.removesuffix("/v1") + "/backend-api/",
        "check_for_update_on_startup": False,
        "cli_auth_credentials_store": "file",
        "approval_policy": "never",
        "sandbox_mode": "read-only",
        "web_search": "disabled",
        "analytics.enabled": False,
        "feedback.enabled": False,
        "features.unbounded_connection_retries": False,
        **{f"features.{feature}": False for feature in _OFF},
        **{f"otel.{kind}exporter": "none" for kind in ("", "metrics_", "trace_")},
    }


def _provider(url, websocket):
    if websocket:
        return {"openai_base_url": url}
    provider = {"name": "Foldline", "base_url": url, "wire_api": "responses", "env_key": "CODEX_API_KEY"}
    return {"model_provider": "foldline"} | {
        f"model_providers.foldline.{name}": value for name, value in provider.items()
    }
