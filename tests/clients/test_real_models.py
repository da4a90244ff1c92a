"""A real model behind the proxy, with no `--window`. Opt in with FOLDLINE_TEST_GGUF=/path/to/model.gguf."""

import asyncio
import os
import re
from pathlib import Path

import aiohttp
import openai
import pytest

from tests.support import items
from tests.support.programs import need
from tests.support.proxies import clean_environment, end, eventually, run_program

WINDOW, MODEL, LONGEST_ANSWER = 2048, "small", 40
END_OF_TURN = 2  # in SmolLM2
pytestmark = [pytest.mark.opt_in("FOLDLINE_TEST_GGUF"), pytest.mark.timeout(3600)]


async def start(stack, folder, command, **environment):
    """Start a server on a port of its own choice, and return its origin."""
    log = folder / "server.log"
    with log.open("wb") as file:
        environment = clean_environment(HOME=str(folder), **environment)
        process = await asyncio.create_subprocess_exec(*command, stdout=file, stderr=file, env=environment)
    stack.push_async_callback(end, process)
    address = await eventually(lambda: re.search(r"[Ll]istening on \S*(127\.0\.0\.1:\d+)", log.read_text()), 120)
    return f"http://{address[1]}"


async def llama_cpp(stack, folder, gguf, *options):
    command = [need("llama-server", "conda-forge's llama.cpp"), "--model", gguf, "--alias", MODEL, "--offline"]
    command += f"--ctx-size {WINDOW} -n {LONGEST_ANSWER} --parallel 1 --threads 1 --host 127.0.0.1 --port 0".split()
    origin = await start(stack, folder, [*command, *options])
    async with aiohttp.ClientSession() as session:
        while (await session.get(f"{origin}/health")).status != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    return origin


async def ollama(stack, folder, gguf):
    program = need("ollama", "conda-forge's ollama")
    settings = {"OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(WINDOW)}
    origin = await start(stack, folder, [program, "serve"], OLLAMA_MODELS=str(folder / "models"), **settings)
    (folder / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_thread 1\nPARAMETER num_predict {LONGEST_ANSWER}\n")
    environment = clean_environment(HOME=str(folder), OLLAMA_HOST=origin)
    created = await run_program(program, "create", MODEL, cwd=folder, env=environment)
    assert created.code == 0, created.stderr
    return origin


@pytest.mark.parametrize("server", [llama_cpp, ollama])
async def test_five_windows_of_conversation_with_a_discovered_limit(server, stack, proxy, errand, tmp_path):
    origin = await server(stack, tmp_path, os.environ["FOLDLINE_TEST_GGUF"])
    foldline = await proxy(window=None, upstream=f"{origin}/v1")
    history, sizes = [], []
    async with openai.AsyncOpenAI(base_url=foldline.url, api_key="none", max_retries=0) as client:
        while items.input_tokens({"input": history}) < 5 * WINDOW:
            history.append(items.user(f"Note {len(sizes)}:\n{items.filler(300, len(sizes))}\nHave you read it?"))
            response = await client.responses.create(model=MODEL, input=history, max_output_tokens=4)
            assert response.usage.output_tokens
            history += [item.model_dump(exclude_none=True) for item in response.output]
            sizes.append(response.usage.input_tokens)
    check(sizes, await errand.events(foldline))


def check(sizes, events):
    print(f"input tokens by step: {sizes}", *events, sep="\n")
    assert max(sizes) < WINDOW
    assert len(events) >= 4
    assert "summary" in {event.implementation for event in events}
    assert not any("overflow" in event.reason for event in events), "the window was to be discovered, not hit"


async def test_five_windows_of_chat_under_a_template_that_demands_alternating_roles(stack, proxy, errand, tmp_path):
    template = Path(__file__).with_name("alternating.jinja")
    # So small a model rambles, and a summary that is cut off is discarded. The bias makes it end its turn sooner.
    options = ["--chat-template-file", str(template), "-n", "200", "--seed", "1", "--logit-bias", f"{END_OF_TURN}+4"]
    origin = await llama_cpp(stack, tmp_path, os.environ["FOLDLINE_TEST_GGUF"], *options)
    foldline = await proxy(window=None, upstream=f"{origin}/v1")
    messages, sizes = [{"role": "system", "content": "Answer briefly."}], []
    async with openai.AsyncOpenAI(base_url=foldline.url, api_key="none", max_retries=0) as client:
        with pytest.raises(openai.APIStatusError, match="roles must alternate"):
            twice = [{"role": "user", "content": "Hello."}] * 2
            await client.with_options(base_url=f"{origin}/v1").chat.completions.create(model=MODEL, messages=twice)
        while items.input_tokens({"input": messages}) < 5 * WINDOW:
            note = f"Note {len(sizes)}:\n{items.filler(300, len(sizes))}\nHave you read it?"
            messages.append({"role": "user", "content": note})
            answer = await client.chat.completions.create(model=MODEL, messages=messages, max_tokens=4)
            assert answer.usage.completion_tokens
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
            sizes.append(answer.usage.prompt_tokens)
    check(sizes, await errand.events(foldline))
    refusals = (tmp_path / "server.log").read_text().count("got exception")
    assert refusals == 1, "only the probe may be refused, and none of Foldline's own calls"
