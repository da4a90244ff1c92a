import asyncio
import base64
import json
import runpy
import socket
from pathlib import Path

import aiohttp
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from structlog.testing import capture_logs

from foldline.compaction.hooks.run import Verdict, run_hooks
from foldline.policy.hook import Hook
from tests.policy.helpers import ALICE, ROOT, hook_table, python

FACTS = {
    "session_id": "conv",
    "turn_id": "turn",
    "model": "gpt-5",
    "trigger": "auto",
    "reason": "limit",
    "implementation": "summary",
    "phase": "mid_turn",
    "account": ALICE,
    "tokens_before": 900,
    "tokens_after": None,
    "window_id": None,
}
KEY = "whsec_" + base64.b64encode(b"twenty-four bytes of key").decode()


async def run(*hooks, event="pre_compact"):
    async with aiohttp.ClientSession() as session:
        return await run_hooks(hooks, event, FACTS, session)


def command(*words, **more):
    return Hook(event="pre_compact", command=words, **more)


def saying(reply, **more):
    return command("printf", "%s", reply if isinstance(reply, str) else json.dumps(reply), **more)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("", Verdict()),
        ("\r\n", Verdict()),
        ({"continue": True, "stopReason": "unused", "systemMessage": "hi", "suppressOutput": True}, Verdict()),
        ({"continue": False, "stopReason": "No."}, Verdict("turn", "No.")),
        ('\ufeff{"continue": false}\r\n', Verdict("turn", "a hook stopped the turn")),
        ({"decision": "block", "reason": "Later."}, Verdict("compaction", "Later.")),
        ({"additionalContext": "a", "hookSpecificOutput": {"additionalContext": "b"}}, Verdict(keep=("a", "b"))),
        ({"additionalContext": "cut \ud83d"}, Verdict(keep=("cut ?",))),
        ({"continue": "false"}, Verdict(failures=1)),
        ({"decision": "deny"}, Verdict(failures=1)),
        ('warning\n{"continue": false}', Verdict(failures=1)),
        ("[]", Verdict(failures=1)),
        pytest.param("[" * 50_000, Verdict(failures=1), id="deep"),
    ],
)
async def test_replies(reply, expected):
    assert await run(saying(reply)) == expected


async def test_all_hooks_of_the_event_run_and_the_strongest_stop_wins():
    verdict = await run(
        saying({"decision": "block", "reason": "weak", "additionalContext": "a"}),
        saying({"continue": False, "stopReason": "first"}),
        Hook(event="post_compact", command=("false",)),
        saying({"continue": False, "stopReason": "second", "additionalContext": "b"}),
    )
    assert verdict == Verdict("turn", "first", ("a", "b"))


@pytest.mark.parametrize(
    ("on_failure", "stop"), [("continue", ""), ("stop_compaction", "compaction"), ("stop_turn", "turn")]
)
@pytest.mark.parametrize(
    ("words", "cause"),
    [(["false"], "exit status 1"), (["yes"], "longer than"), (["./gone"], "No such file or directory")],
)
async def test_policy_decides_what_a_failure_does(words, cause, on_failure, stop):
    with capture_logs() as logs:
        verdict = await run(command(*words, on_failure=on_failure))
    assert (verdict.stop, verdict.failures) == (stop, 1)
    assert cause in logs[0]["cause"]


async def test_a_command_gets_the_facts_its_words_as_written_and_no_secret(load, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    monkeypatch.setenv("HOOK_KEY", KEY)
    code = "import json, os, sys; json.dump([json.load(sys.stdin), sys.argv[1:], dict(os.environ)], open('seen', 'w'))"
    policy = load(hook_table("pre_compact", [*python(code), "$HOME; echo *"]))
    assert await run(*policy.document.defaults.hooks) == Verdict()
    message, arguments, environment = json.loads((tmp_path / "seen").read_text())
    assert message == FACTS | {"hook_event_name": "PreCompact", "cwd": str(tmp_path), "transcript_path": None}
    assert arguments == ["$HOME; echo *"]
    assert "PATH" in environment and not {"sk-private", KEY} & set(environment.values())


async def test_a_relative_program_is_found_beside_the_policy(write, load):
    Path(write("""#!/bin/sh\necho '{"additionalContext": "here"}'""", "bin/hook")).chmod(0o755)  # noqa: ASYNC240
    assert (await run(*load(hook_table("pre_compact", ["bin/hook"])).document.defaults.hooks)).keep == ("here",)


@pytest.mark.parametrize("ending", ["timeout", "cancellation"])
async def test_a_hook_that_overstays_takes_its_children_with_it(ending):
    """The grandchild holds a connection to the test, which closes only when it dies."""
    connections = asyncio.Queue()
    async with await asyncio.start_server(lambda *pair: connections.put_nowait(pair), "127.0.0.1", 0) as server:
        address = server.sockets[0].getsockname()
        child = python(f"import socket; socket.create_connection({address}).recv(1)")
        hook = command("sh", "-c", '"$@" & wait', "sh", *child, timeout=2 if ending == "timeout" else 100)
        running = asyncio.create_task(run(hook))
        reader, writer = await connections.get()
        if ending == "timeout":
            assert (await running).failures == 1
        else:
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
        assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()


def test_commands_run_on_uvloop():
    import uvloop

    hooks = saying({"additionalContext": "a"}), command("true"), command("yes"), command("sleep", "9", timeout=0.05)
    assert uvloop.run(run(*hooks)) == Verdict(keep=("a",), failures=2)


@pytest.fixture
def webhook(stack, monkeypatch):
    async def start(answer, key=KEY, **more):
        async def handle(request):
            received.append((request.headers, await request.read()))
            return await answer() if callable(answer) else answer

        received = []
        monkeypatch.setenv("HOOK_KEY", key)
        server = await stack.enter_async_context(RawTestServer(handle))
        return Hook(event="pre_compact", url=str(server.make_url("/t0ken")), secret_env="HOOK_KEY", **more), received

    return start


@pytest.mark.parametrize("key", [KEY, "a plain key"])
async def test_a_webhook_verifies_with_another_implementation_of_standard_webhooks(webhook, key):
    hook, received = await webhook(web.json_response({"decision": "block", "reason": "Not now."}), key)
    assert await run(hook) == Verdict("compaction", "Not now.")
    [(headers, body)] = received
    assert json.loads(body)["session_id"] == "conv" and "authorization" not in headers
    verify = openai.OpenAI(api_key="unused", base_url=hook.url).webhooks.verify_signature
    verify(body, headers, secret=key)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        verify(body.replace(b"900", b"901"), headers, secret=key)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"status": 500}, "HTTP status 500"),
        ({"status": 307, "headers": {"location": "/elsewhere"}}, "HTTP status 307"),
        ({"text": " " * 1_000_000}, "longer than"),
    ],
)
async def test_a_webhook_fails_after_one_request(webhook, answer, cause):
    hook, received = await webhook(web.Response(**answer), on_failure="stop_turn")
    verdict = await run(hook)
    assert (verdict.stop, verdict.failures, len(received)) == ("turn", 1, 1)
    assert cause in verdict.reason


async def test_a_silent_webhook_times_out(webhook):
    hook, _ = await webhook(asyncio.Event().wait, timeout=0.05, on_failure="stop_turn")
    assert "no answer in 0.05 s" in (await run(hook)).reason


async def test_an_unreachable_webhook_does_not_give_its_address_away(monkeypatch):
    monkeypatch.setenv("HOOK_KEY", KEY)
    with socket.socket() as closed, capture_logs() as logs:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/t0ken"
        verdict = await run(Hook(event="pre_compact", url=url, secret_env="HOOK_KEY", on_failure="stop_turn"))
    assert verdict.failures == 1
    assert "127.0.0.1" not in f"{verdict}{logs}"


async def test_the_guides_verifier_takes_a_real_webhook_and_no_other(webhook):
    hook, received = await webhook(web.Response(status=204))
    assert await run(hook) == Verdict()
    [(headers, body)] = received
    guide = runpy.run_path(ROOT / "policies/hooks/verify.py")
    assert guide["verified"](KEY, headers, body)
    assert not guide["verified"](KEY, headers, body + b" ")
