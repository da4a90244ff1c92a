"""The recipe in docs/recipes.md: Foldline before the real LiteLLM proxy. Opt in with FOLDLINE_TEST_AGENTS=1."""

import asyncio
import re
import socket
from pathlib import Path

import pytest

from tests.clients.agents import OFFLINE
from tests.support import items
from tests.support.agent import TASK
from tests.support.programs import need
from tests.support.proxies import clean_environment, end, eventually
from tests.support.upstream import SUMMARY, FakeUpstream, tool_loop

pytestmark = [pytest.mark.opt_in("FOLDLINE_TEST_AGENTS"), pytest.mark.timeout(300)]
RECIPES = Path(__file__).parents[2] / "docs/recipes.md"
GATEWAY_KEY, WINDOW, STEPS = "sk-gateway", 8000, 30


async def start_litellm(stack, folder, openai, anthropic):
    (folder / "litellm.yaml").write_text(re.search(r"```yaml\n(model_list:.*?)```", RECIPES.read_text(), re.S)[1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = clean_environment(HOME=str(folder), LITELLM_MASTER_KEY=GATEWAY_KEY, **OFFLINE)
    env |= {"OPENAI_API_KEY": "sk-openai", "OPENAI_BASE_URL": openai.url}
    env |= {"ANTHROPIC_API_KEY": "sk-anthropic", "ANTHROPIC_BASE_URL": anthropic.origin}
    command = [need("litellm", "pip install 'litellm[proxy]'"), "--config", "litellm.yaml", "--host", "127.0.0.1"]
    with (log := folder / "litellm.log").open("wb") as file:
        process = await asyncio.create_subprocess_exec(
            *command, "--port", str(port), stdout=file, stderr=file, env=env, cwd=folder
        )
    stack.push_async_callback(end, process)
    await eventually(lambda: process.returncode is not None or "Uvicorn running" in log.read_text(), 200)
    assert process.returncode is None, log.read_text()
    return f"http://127.0.0.1:{port}/v1"


def model(call):
    """LiteLLM drops the header that marks a summary request, so that is known by its last message."""
    is_turn = "call_id" in call.items[-1] or items.text_of(call.items[-1:]) == TASK
    return tool_loop(call) if is_turn else SUMMARY


async def test_one_key_reaches_two_providers_past_the_window(stack, upstream, proxy, agent, errand, tmp_path):
    anthropic = await stack.enter_async_context(FakeUpstream(script=model, window=WINDOW))
    upstream.script = model
    foldline = await proxy(WINDOW, upstream=await start_litellm(stack, tmp_path, upstream, anthropic))
    for seed, (transport, name) in enumerate(
        [("history", "gpt"), ("chat", "gpt"), ("chat", "claude"), ("messages", "claude")]
    ):
        fake = upstream if name == "gpt" else anthropic
        before, earlier = len(fake.calls), len(await errand.events(foldline))
        client = await agent(foldline.url, transport, key=GATEWAY_KEY, model=name, seed=seed)
        await client.grow(STEPS, 600)
        calls, events = fake.calls[before:], (await errand.events(foldline))[earlier:]
        assert fake.refusals == [], (transport, name)
        assert len(calls) > STEPS and all(TASK in call.text for call in calls)
        assert SUMMARY in calls[-1].text
        assert [event.status for event in events].count("installed") >= 2
    assert {call.key for call in upstream.calls} == {"sk-openai"}
    assert {call.key for call in anthropic.calls} == {"sk-anthropic"}
