"""Real processes: `foldline intercept`, `foldline run --intercept` and `mitmdump -s`, before a TLS fake."""

import asyncio
import contextlib
import re
import shlex
import socket
import ssl
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.clients import agents
from tests.support import guard, items
from tests.support.agent import TASK
from tests.support.programs import need
from tests.support.proxies import FOLDLINE, clean_environment, eventually, run_foldline, run_program

pytest.importorskip("mitmproxy")

MITMDUMP = Path(sys.executable).with_name("mitmdump")
ADDON = Path(__file__).parents[2] / "addons" / "foldline_addon.py"
SCRIPT = """
from openai import OpenAI

client, history = OpenAI(base_url="{url}", api_key="sk-test", max_retries=0), []
for part in range(20):
    history.append({{"role": "user", "content": f"Part {{part}}. " + {filler!r}}})
    with client.responses.stream(model="test-model", input=history, store=False) as stream:
        history.append({{"role": "assistant", "content": stream.get_final_response().output_text}})
print(len(history))
"""


@pytest.fixture
def env(secure, tmp_path, tmp_path_factory):
    home = tmp_path_factory.getbasetemp() / "intercept-home"  # the CA is made once
    store, trusted = str(tmp_path / "store.db"), str(secure.trusted)
    return clean_environment(HOME=str(home), XDG_DATA_HOME=str(home), FOLDLINE_STORE=store, SSL_CERT_FILE=trusted)


@contextlib.asynccontextmanager
async def started(output, ready, *command, env, guarded=True):
    with output.open("wb") as file:
        process = await asyncio.create_subprocess_exec(*map(str, command), stdout=file, stderr=file, env=env)
    if guarded:
        guard.watch(output)
    try:
        await eventually(lambda: process.returncode is not None or ready in output.read_text(), 60)
        assert process.returncode is None, output.read_text()
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def exported(output):
    lines = [shlex.split(line)[1] for line in output.read_text().splitlines() if line.startswith("export ")]
    return dict(line.split("=", 1) for line in lines)


async def behind(agent, secure, proxy, certificate, transport):
    client = await agent(secure.url, transport)
    await client.session.close()
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate))
    client.session = aiohttp.ClientSession(proxy=proxy, connector=connector)
    return client


async def test_an_sdk_script_with_a_fixed_url_runs_past_the_window(secure, env, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(url=secure.url, filler=items.filler(500, 1)))
    arguments = ("run", "--intercept", "--upstream", secure.url, "--window", 4000, "--", sys.executable, script)
    finished = await run_foldline(*arguments, env=env | {"NO_PROXY": "localhost,127.0.0.1"})
    assert (finished.code, finished.stdout) == (0, "40\n"), finished.stderr
    assert re.fullmatch(r"foldline: 20 requests, .*; [1-9]\d* compactions, .*\n", finished.stderr)
    assert (len(secure.turns), secure.refusals) == (20, [])
    assert not Path(env["HOME"], ".mitmproxy").exists()  # noqa: ASYNC240


async def test_intercept_prints_its_variables_and_lets_a_stream_finish(secure, env, tmp_path, agent):
    output, release = tmp_path / "output", asyncio.Event()

    async def slowly(call):
        await release.wait()
        return "Finished."

    command = (FOLDLINE, "intercept", "--upstream", secure.url, "--port", 0)
    async with started(output, "# Metrics", *command, env=env) as process:
        variables = exported(output)
        client = await behind(agent, secure, variables["HTTPS_PROXY"], variables["NODE_EXTRA_CA_CERTS"], "history")
        secure.queue(slowly)
        step = asyncio.create_task(client.step())
        await eventually(lambda: secure.turns)
        process.terminate()
        await eventually(lambda: "stopping" in output.read_text())
        release.set()
        assert (await step).text == "Finished."
        assert await process.wait() == 0
    assert '"door":"intercept"' in output.read_text()
    assert not re.search("sk-test|Traceback|token=|library", output.read_text())


async def test_a_busy_port_is_one_line(secure, env):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        finished = await run_foldline("intercept", "--upstream", secure.url, "--port", port, env=env)
    assert (finished.code, finished.stderr) == (
        2,
        f"foldline: can't listen on 127.0.0.1:{port}: Address already in use\n",
    )


def mitmdump(secure, env, script=ADDON, **settings):
    settings |= {"foldline_upstream": secure.url, "foldline_store": env["FOLDLINE_STORE"]}
    settings |= {"confdir": Path(env["HOME"], "own-mitmproxy"), "listen_host": "127.0.0.1", "listen_port": 0}
    return [MITMDUMP, "-s", script, *(f"--set={name}={value}" for name, value in settings.items())]


async def test_the_addon_compacts_in_mitmdump_and_outlives_a_reload(secure, env, tmp_path, agent):
    output, script = tmp_path / "output", tmp_path / ADDON.name
    script.write_bytes(ADDON.read_bytes())
    command = mitmdump(secure, env, script, foldline_window=4000)
    unbuffered = env | {"PYTHONUNBUFFERED": "1"}
    async with started(output, "Foldline governs", *command, env=unbuffered, guarded=False) as process:
        proxy = "http://" + re.search(r"listening at (127\.0\.0\.1:\d+)", output.read_text())[1]
        certificate = Path(env["HOME"], "own-mitmproxy", "mitmproxy-ca-cert.pem")
        await (await behind(agent, secure, proxy, certificate, "history")).grow(20)
        script.touch()
        await eventually(lambda: output.read_text().count("Foldline governs") == 2)
        await (await behind(agent, secure, proxy, certificate, "websocket")).grow(20)
        guard.watch(output.read_text())  # later, mitmdump may log tracebacks of its own for the open connections
        process.terminate()
        assert await process.wait() == 0
    assert (len(secure.turns), secure.refusals) == (40, [])
    assert all(TASK in turn.text for turn in secure.turns)
    usage = await run_foldline("usage", "--json", env=env)
    assert '"turns": 40' in usage.stdout


async def test_mitmdump_does_not_start_with_a_bad_policy(secure, env, tmp_path):
    finished = await run_program(*mitmdump(secure, env, foldline_policy=tmp_path / "missing.toml"), env=env)
    assert finished.code == 1
    assert re.search(r"foldline: .*missing\.toml", finished.stdout + finished.stderr)
    assert "Traceback" not in finished.stdout + finished.stderr


async def test_two_providers_are_compacted_in_all_three_formats(secure, upstream, env, tmp_path, agent):
    output, upstream.window = tmp_path / "output", 4000
    bases = ("--upstream", upstream.url, "--anthropic-upstream", secure.origin)
    async with started(output, "# Metrics", FOLDLINE, "intercept", *bases, "--window", 4000, "--port", 0, env=env):
        variables = exported(output)
        for fake, transport in ((upstream, "history"), (upstream, "chat"), (secure, "messages")):
            client = await behind(agent, fake, variables["HTTPS_PROXY"], variables["NODE_EXTRA_CA_CERTS"], transport)
            client.key = f"sk-{transport}"
            await client.grow(20)
    for fake, keys in ((upstream, {"sk-history", "sk-chat"}), (secure, {"sk-messages"})):
        assert (len(fake.turns), fake.refusals, {call.key for call in fake.requests}) == (20 * len(keys), [], keys)
        assert all(TASK in turn.text for turn in fake.turns)


async def test_claude_code_runs_past_the_window_on_its_own_url(secure, env, tmp_path):
    real, program = agents.IN_CI["claude"], need("claude", "see docs/recipes.md")
    secure.window = 24_000
    (tmp_path / "part-0.txt").write_text(items.filler(2000, 0))
    secure.queue(*(real.read(0) for _ in range(9)))
    secure.script = lambda call: agents.ANSWER
    own = agents.environment(env["HOME"], secure) | {name: env[name] for name in ("FOLDLINE_STORE", "SSL_CERT_FILE")}
    command = ("--intercept", "--window", secure.window, "--", program, *real.arguments(secure))
    finished = await run_foldline("run", *command, env=own, cwd=tmp_path)
    assert (finished.code, finished.stdout.strip()) == (0, agents.ANSWER), finished.stderr
    assert re.search(r"foldline: 10 requests, .*; [1-9] compactions?, ", finished.stderr)
    assert secure.refusals == []
