"""The command as an operator meets it: its errors, its variables, and what it writes."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest
from typer.main import get_command
from typer.testing import CliRunner
from yarl import URL

from foldline.cli.main import app
from foldline.server.app import Options
from tests.support.agent import TASK
from tests.support.disk import readable_bytes
from tests.support.proxies import clean_environment, run_foldline

KEY = "sk-kept-out-of-everything"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["serve", "--wndow", "9"], "No such option.*--wndow"),
        (["serve", "--window", "many"], "--window.*integer"),
        (["serve", "--timeout", "nan"], "--timeout"),
        (["serve", "--port", "{busy}"], r"can't listen on 127.0.0.1:\d+: Address already in use"),
        (["serve", "--store", "{folder}/file/store.db", "--workers", "2"], "cannot use the store .*: Not a directory"),
        (["serve", "--upstream", "127.0.0.1/v1"], "--upstream must be an http or https URL"),
        (["serve", "--upstream", f"http://me:{KEY}@127.0.0.1:{{busy}}/v1"], "--upstream must hold no credential"),
        (["serve", "--policy", "{folder}/none.toml"], ".*none.toml"),
        (["run"], "Missing argument"),
        (["run", "--log", "{folder}/file/log", "--", "true"], "cannot write the log"),
    ],
)
async def test_a_mistake_is_one_clear_line(upstream, tmp_path, arguments, said):
    (tmp_path / "file").touch()
    env = clean_environment(FOLDLINE_UPSTREAM=upstream.url, FOLDLINE_PORT="0", FOLDLINE_STORE=str(tmp_path / "s.db"))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        filled = [argument.format(busy=busy.getsockname()[1], folder=tmp_path) for argument in arguments]
        finished = await run_foldline(*filled, env=env)
    assert (finished.code, finished.stdout) == (2, "")
    assert re.fullmatch(f"foldline: .*{said}.*\n", finished.stderr)
    assert KEY not in finished.stderr


def test_each_variable_sets_its_option_and_a_flag_wins(monkeypatch, upstream):
    served = []
    monkeypatch.setattr("foldline.server.process.serve", lambda *arguments: served.append(arguments))
    options = {"upstream": upstream.url, "host": "::1", "port": 1, "window": 999, "store": "s.db", "policy": "economy"}
    options |= {"token": "t", "cache_mb": 3, "timeout": 4.5, "grace": 5.5, "anthropic_upstream": upstream.origin}
    settings = options | {"workers": 6, "log_level": "WARNING"}
    assert {option.name for option in get_command(app).commands["serve"].params} == set(settings)
    env = {f"FOLDLINE_{name.upper()}": str(value) for name, value in settings.items()}
    for flags in ([], ["--port", "2"]):
        assert CliRunner().invoke(app, ["serve", *flags], env=env).exit_code == 0
    assert served == [(Options(**options | {"port": port}), 6, "warning") for port in (1, 2)]


@pytest.mark.parametrize("command", ["serve", "intercept"])
def test_each_option_has_its_help_and_a_variable_of_the_same_name(command):
    for option in get_command(app).commands[command].params:
        assert option.help
        assert option.envvar == "FOLDLINE_" + option.opts[0].removeprefix("--").replace("-", "_").upper()


def test_help_loads_no_heavy_library():
    script = "import sys, foldline.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"aiohttp", "mitmproxy", "pydantic", "tiktoken", "structlog", "rich"} & set(loaded) == set()


@pytest.mark.parametrize("arguments", [["intercept"], ["run", "--intercept", "--", "true"]])
def test_without_mitmproxy_it_says_what_to_install(monkeypatch, upstream, arguments):
    if find_spec("mitmproxy"):
        monkeypatch.setitem(sys.modules, "mitmproxy", None)
    said = str(CliRunner().invoke(app, arguments, env={"FOLDLINE_UPSTREAM": upstream.url}).exception)
    assert "pip install '.[intercept]'" in said
    assert ("Python 3.12" in said) == (sys.version_info < (3, 12))


async def test_no_key_reaches_a_log_or_a_file_and_no_content_a_log(serve, upstream, agent, tmp_path):
    upstream.window = 4000
    server = await serve("--window", 4000, env={"FOLDLINE_TOKEN": "dashboard-secret"})
    for transport in ("chain", "websocket"):
        client = await agent(server.url, transport, key=KEY, seed=transport)
        await client.grow(15, 450)
    await client.request("GET", f"/models?api-key={KEY}")
    upstream.bad_keys.add(KEY)
    assert (await client.request("POST", "/responses", {"model": "m", "input": TASK})).status == 401
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(server.url).port)
    writer.write(f"GET /v1/models HTTP/1.1\r\nAuthorization Bearer {KEY}\r\n\r\n".encode())
    assert b" 400 " in await reader.readline()
    writer.close()
    await client.disconnect()
    assert await server.stop() == 0

    log = server.stderr.read_text()
    assert {"listening", "request", "compaction"} <= {json.loads(line)["event"] for line in log.splitlines()}
    assert server.stdout.read_text() == f"export OPENAI_BASE_URL={server.url}\n"
    assert not any(secret in log for secret in (KEY, TASK, "dashboard-secret"))
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir()) + readable_bytes(tmp_path)
    assert TASK.encode() in stored
    assert KEY.encode() not in stored
