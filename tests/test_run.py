"""`foldline run`. Which upstream it picks by default is tested without connecting to any."""

import asyncio
import base64
import contextlib
import datetime
import json
import os
import pty
import re
import signal
import sys

import pytest
from aiohttp import web

from foldline.errors import ConfigError
from foldline.launch.adapters import adapter_for
from foldline.launch.adapters.codex import CHATGPT_UPSTREAM
from foldline.launch.invocation import Invocation
from tests.support import items
from tests.support.codex import Codex
from tests.support.proxies import FOLDLINE, clean_environment, eventually, run_foldline
from tests.support.upstream import FakeUpstream

OPENAI, OTHER, THIRD = "https://api.openai.com/v1", "https://other.test/v1", "https://third.test/v1"
CHATGPT_LOGIN = {"auth_mode": "chatgpt", "OPENAI_API_KEY": None, "tokens": {"access_token": "x"}}
PROVIDER = f'model_provider = "own"\n[model_providers.own]\nbase_url = "{OTHER}"'
CLIENT = """
import json, os, urllib.request

history = []

def ask(text):
    history.append({"role": "user", "content": text})
    body = json.dumps({"model": "test-model", "input": history, "store": False}).encode()
    headers = {"authorization": "Bearer sk-secret", "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/responses", body, headers)
    history.extend(json.load(urllib.request.urlopen(request))["output"])
"""


@pytest.fixture
def arguments(upstream, tmp_path):
    return ["run", "--upstream", upstream.url, "--store", str(tmp_path / "store.db")]


async def test_a_command_runs_past_the_window_on_the_base_url_that_it_had(upstream, tmp_path):
    upstream.window, log = 4000, tmp_path / "proxy.log"
    script = CLIENT + f"for part in range(20): ask(str(part) + {items.filler(500, 1)!r})\nprint('over'); exit(7)"
    # A network's proxy must not get the requests; here the fake stands in for it, and would count them.
    env = clean_environment(OPENAI_BASE_URL=upstream.url, http_proxy=upstream.url.removesuffix("/v1"))
    options = ("--store", tmp_path / "store.db", "--window", 4000, "--log", log)
    finished = await run_foldline("run", *options, sys.executable, "-c", script, env=env)
    assert (finished.code, finished.stdout) == (7, "over\n"), finished.stderr
    assert (len(upstream.turns), upstream.refusals) == (20, [])
    events = [json.loads(line) for line in log.read_text().splitlines()]
    installed = [event.get("status") for event in events].count("installed")
    tokens = r"\S+k tokens in \(\S+ cached\), \S+ out, cost unknown"
    account = rf"foldline: 20 requests, {tokens}; {installed} compactions, \S+ tokens saved.*would not have fitted\n"
    assert re.fullmatch(account, finished.stderr)
    assert "sk-secret" not in log.read_text()
    assert '"turns": 20' in (await run_foldline("usage", "--json", *options[:2])).stdout


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        (["no-such-command"], 127, "foldline: no-such-command: command not found\n"),
        ([os.devnull], 126, f"foldline: {os.devnull}: Permission denied\n"),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL, ""),
        (["sh", "-c", "kill -INT $$"], -signal.SIGINT, ""),
    ],
)
async def test_it_ends_as_the_command_did(arguments, command, code, said):
    finished = await run_foldline(*arguments, "--quiet", "--", *command)
    assert (finished.code, finished.stderr) == (code, said)


async def test_signals_are_passed_on_and_the_proxy_outlasts_them(arguments, upstream):
    script = CLIENT + (
        "import signal\nwanted = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM}\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, wanted); print('ready', flush=True)\n"
        "for _ in wanted: name = signal.sigwait(wanted).name; ask(name); print(name, flush=True)"
    )
    pipes = {"stdout": asyncio.subprocess.PIPE, "start_new_session": True, "env": clean_environment()}
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    process = await asyncio.create_subprocess_exec(FOLDLINE, *arguments, "--", sys.executable, "-c", script, **pipes)
    try:
        assert await process.stdout.readline() == b"ready\n"
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
            process.send_signal(number)
            assert await process.stdout.readline() == f"{number.name}\n".encode()
        assert (await process.wait(), len(upstream.turns)) == (0, 3)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


async def test_on_a_terminal_ctrl_c_comes_once_and_nothing_else_is_written(arguments):
    script = CLIENT + (
        "import signal, sys\nsignal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})\n"
        "ask('Hello.'); print('terminal', all(map(os.isatty, range(3))), flush=True)\n"
        "signal.sigwait({signal.SIGINT}); ask('Still there?'); print('interrupted', flush=True)\n"
        "ask(input()); print('again', signal.SIGINT in signal.sigpending())"
    )
    keyboard, terminal = pty.openpty()
    screen = bytearray()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login, FOLDLINE, *arguments, "--", sys.executable, "-c", script]
    process = await asyncio.create_subprocess_exec(*command, stdin=terminal, env=clean_environment())
    asyncio.get_running_loop().add_reader(keyboard, lambda: screen.extend(os.read(keyboard, 4096)))
    try:
        for cue, keys in ((b"terminal True\r\n", b"\x03"), (b"interrupted\r\n", b"typed\n"), (b"compactions\r\n", b"")):
            await eventually(lambda cue=cue: cue in screen, 60)
            os.write(keyboard, keys)
        assert await process.wait() == 0
    finally:
        asyncio.get_running_loop().remove_reader(keyboard)
        os.close(keyboard)  # hangs up on whatever is left
        os.close(terminal)
    *shown, account = screen.decode().splitlines()
    assert shown == ["terminal True", "^Cinterrupted", "typed", "again False"]
    assert account.startswith("foldline: 3 requests")


POST = """
import json, os, sys, urllib.request

for variable, path in zip(sys.argv[1::2], sys.argv[2::2]):
    body = {"model": "test-model", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello."}]}
    headers = {"authorization": "Bearer " + variable, "content-type": "application/json", "anthropic-version": "1"}
    urllib.request.urlopen(urllib.request.Request(os.environ[variable] + path, json.dumps(body).encode(), headers))
"""


async def test_each_key_reaches_only_the_upstream_that_its_variable_named(upstream, tmp_path):
    """A gateway may serve Messages under OpenAI's variable too."""
    async with FakeUpstream() as anthropic:
        env = clean_environment(OPENAI_BASE_URL=upstream.url, ANTHROPIC_BASE_URL=anthropic.origin)
        posts = ["OPENAI_BASE_URL", "/chat/completions", "OPENAI_BASE_URL", "/messages"]
        posts += ["ANTHROPIC_BASE_URL", "/v1/messages"]
        command = ["--store", tmp_path / "store.db", sys.executable, "-c", POST, *posts]
        finished = await run_foldline("run", *command, env=env)
    assert finished.code == 0, finished.stderr
    assert finished.stderr.startswith("foldline: 3 requests")
    assert [turn.key for turn in upstream.turns] == ["OPENAI_BASE_URL"] * 2
    assert {call.key for call in anthropic.requests} == {"ANTHROPIC_BASE_URL"}


@pytest.mark.parametrize(
    ("posts", "said"),
    [
        ([], "foldline: no request for a model came through the proxy. If its URL is fixed"),
        (["OPENAI_BASE_URL", "/embeddings"] * 2, "foldline: 2 requests passed through unchanged. Only Responses"),
    ],
)
async def test_the_closing_line_tells_whether_anything_came(arguments, upstream, posts, said):
    upstream.intercept = lambda call: web.json_response({})
    finished = await run_foldline(*arguments, sys.executable, "-c", POST, *posts)
    assert finished.stderr.startswith(said)


def codex_client(home, *arguments, login=None, config="", upstream=None, window=None, **environment):
    (home / "config.toml").write_text(config, encoding="utf-8")
    (home / "work.config.toml").write_text(f'openai_base_url = "{THIRD}"')
    if login:
        (home / "auth.json").write_text(json.dumps(login))
    environment |= {"CODEX_HOME": str(home)}
    return adapter_for(Invocation(["/bin/codex", *arguments], environment, upstream=upstream, window=window))


def command_behind(codex, origin):
    return codex.pointed_at(dict.fromkeys(codex.upstreams(), origin), None).command


@pytest.mark.parametrize(
    ("arguments", "state", "expected"),
    [
        ([], {"login": CHATGPT_LOGIN, "OPENAI_BASE_URL": OTHER, "OPENAI_API_KEY": "k"}, CHATGPT_UPSTREAM),
        ([], {"login": {"tokens": {"access_token": "x"}}}, CHATGPT_UPSTREAM),
        ([], {"login": CHATGPT_LOGIN, "CODEX_API_KEY": "k"}, CHATGPT_UPSTREAM),
        (["exec"], {"login": CHATGPT_LOGIN, "CODEX_API_KEY": "k"}, OPENAI),
        ([], {"login": {"auth_mode": "apikey", "OPENAI_API_KEY": "k"}}, OPENAI),
        ([], {"login": {"OPENAI_API_KEY": "k"}, "OPENAI_BASE_URL": OTHER}, OTHER),
        ([], {"login": CHATGPT_LOGIN, "config": f'\ufeffopenai_base_url = "{OTHER}"\r\n'}, OTHER),
        ([], {"login": CHATGPT_LOGIN, "config": PROVIDER}, OTHER),
        (["-c", f"model_providers.own.base_url={THIRD}"], {"config": PROVIDER}, THIRD),
        (["--profile=work", '-cmodel_provider="openai"'], {"config": PROVIDER}, THIRD),
        (["exec", "--", "-c", "model_provider=ollama"], {"config": PROVIDER}, OTHER),
    ],
)
def test_codexs_upstream_follows_its_settings_and_login(tmp_path, arguments, state, expected):
    assert [*codex_client(tmp_path, *arguments, **state).upstreams().values()] == [expected]


@pytest.mark.parametrize(
    ("arguments", "config", "said"),
    [
        ([], 'cli_auth_credentials_store = "keyring"', f"pass --upstream {CHATGPT_UPSTREAM}"),
        ([], 'model_provider = "ollama"', "'ollama' has no base_url"),
        (["--oss"], "", "has no base_url"),
        ([], "model = ", "config.toml"),
    ],
)
def test_where_it_cannot_tell_it_says_what_to_set(tmp_path, arguments, config, said):
    with pytest.raises(ConfigError, match=said) as raised:
        codex_client(tmp_path, *arguments, config=config).upstreams()
    assert "\n" not in str(raised.value)


def log_in_with_chatgpt(codex):
    """Made-up tokens, fresh enough that Codex doesn't renew them."""
    claims = {"exp": 2**32, "https://api.openai.com/auth": {"chatgpt_plan_type": "plus", "chatgpt_account_id": "a"}}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in ({}, claims, "x")]
    tokens = {"id_token": ".".join(parts), "access_token": ".".join(parts), "refresh_token": "r", "account_id": "a"}
    now = datetime.datetime.now(datetime.UTC).isoformat()
    (codex.home / "auth.json").write_text(json.dumps(CHATGPT_LOGIN | {"tokens": tokens, "last_refresh": now}))
    return tokens["access_token"]


@pytest.mark.parametrize("case", ["api key", "custom provider", "chatgpt login"])
async def test_the_real_codex_runs_past_the_window(upstream, tmp_path, case):
    """Its settings name the fake, so a run that missed the proxy would overflow there."""
    upstream.window = 14_000
    codex = Codex(tmp_path, upstream.url, websocket=case != "custom provider")
    env, key = codex.environment | {"CODEX_REFRESH_TOKEN_URL_OVERRIDE": upstream.url}, "sk-test"
    if case == "chatgpt login":
        key = log_in_with_chatgpt(codex)
        del env["CODEX_API_KEY"]
    (codex.work / "part.txt").write_text(items.filler(1500, 1))
    upstream.queue(*(items.function_call("exec_command", cmd="cat part.txt", login=False) for _ in range(8)))
    upstream.script = lambda call: "All read."
    own = ["-c", "model_reasoning_effort=low"] if case == "custom provider" else []
    command = [codex.program, "exec", "--skip-git-repo-check", *own, "Read it."]
    finished = await run_foldline("run", "--window", 14_000, "--", *command, env=env, cwd=codex.work)
    assert (finished.code, finished.stdout.strip()) == (0, "All read."), finished.stderr[-3000:]
    assert re.search(r"; [1-9] compactions?, ", finished.stderr.splitlines()[-1])
    assert (upstream.refusals, {call.key for call in upstream.calls}) == ([], {key})


@pytest.mark.parametrize(
    ("state", "given", "base"),
    [
        ({"login": CHATGPT_LOGIN}, None, "/backend-api/codex"),
        ({"login": CHATGPT_LOGIN}, OTHER, "/backend-api/codex"),
        ({}, CHATGPT_UPSTREAM, "/backend-api/codex"),
        ({"login": CHATGPT_LOGIN, "config": PROVIDER}, None, "/v1"),
        ({"login": {"OPENAI_API_KEY": "k"}}, None, "/v1"),
        ({}, OTHER, "/v1"),
    ],
)
async def test_codex_gets_the_kind_of_base_that_it_had_and_the_proxy_serves_it(
    tmp_path, proxy, agent, state, given, base
):
    running = await proxy()
    override = command_behind(codex_client(tmp_path, upstream=given, **state), running.origin)[2]
    url = json.loads(override.partition("=")[2])
    assert url == running.origin + base
    for transport in ("history", "websocket"):
        assert (await (await agent(url, transport)).step()).ok


@pytest.mark.parametrize(
    ("window", "config", "added"),
    [
        (None, "", []),
        (244_800, "", []),
        (450_000, "", ["-c", "model_context_window=500000"]),
        (450_000, "model_context_window = 300000", []),
    ],
)
def test_codexs_window_is_only_raised_and_the_users_own_stands(tmp_path, window, config, added):
    command = command_behind(codex_client(tmp_path, "exec", login=CHATGPT_LOGIN, config=config, window=window), OTHER)
    assert command[3:] == [*added, "exec"]


async def test_the_real_codex_uses_a_window_larger_than_its_own(upstream, tmp_path):
    upstream.token_scale = 40  # so that a few short steps count as more than Codex's own threshold
    codex = Codex(tmp_path, upstream.url, model="gpt-5.6-sol")
    upstream.queue(items.function_call("exec_command", cmd="true", login=False))
    upstream.script = lambda call: "All read."
    command = [codex.program, "exec", "--skip-git-repo-check", "Read it."]
    finished = await run_foldline("run", "--window", 780_000, "--", *command, env=codex.environment, cwd=codex.work)
    assert (finished.code, finished.stdout.strip()) == (0, "All read."), finished.stderr[-3000:]
    assert upstream.calls[0].tokens > 244_800
    assert len(upstream.calls) == 2 and '"compacted"' not in codex.rollouts[0].read_text()


async def test_the_real_codex_takes_the_proxy_for_chatgpt_and_stays_behind_it(upstream, tmp_path):
    """Under that base, Codex could move to the origin of its workspace, and so go round the proxy."""
    codex = Codex(tmp_path, upstream.url, websocket=True, openai_base_url=f"{upstream.origin}/backend-api/codex")
    env = codex.environment | {"CODEX_REFRESH_TOKEN_URL_OVERRIDE": upstream.url}
    del env["CODEX_API_KEY"]
    log_in_with_chatgpt(codex)
    elsewhere = upstream.origin.replace("http:", "https:")
    found = {"accounts": [{"id": "a", "workspace_backend_origin": elsewhere, "account_routing_override": "us"}]}
    upstream.intercept = lambda call: web.json_response(found) if call.path.endswith("/accounts/check") else None
    upstream.script = lambda call: "Hello."
    command = [codex.program, "exec", "--skip-git-repo-check", "Greet me."]
    finished = await run_foldline("run", "--upstream", upstream.url, "--", *command, env=env, cwd=codex.work)
    assert (finished.code, finished.stdout.strip()) == (0, "Hello."), finished.stderr[-3000:]
    assert re.match(r"foldline: \d requests?, ", finished.stderr.splitlines()[-1])
