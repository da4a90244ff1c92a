"""A secret reaches the model as the client sent it, and goes nowhere else."""

import base64
import json
import random

import pytest

from tests.policy.helpers import ROOT, checkpoints, rewritten, rows, stored_bytes
from tests.support import items
from tests.support.agent import TRANSPORTS

SECRET = "tok_9f8e7d6c5b4a39281706"
TELLTALE = SECRET[4:14]  # a part of it is a leak too
POLICY = "[defaults]\nredact = ['(?i)TOK_[0-9a-f]{20}']\npins = ['deploy']\n"
ORGANISATION = ROOT / "policies/organisation.toml"
KEY = "sk-" + "A1b2C3d4" * 5  # its pattern there begins at a word boundary


async def handle_secrets(client, upstream):
    """The secret comes up in every kind of text, and is then folded."""
    upstream.summarise = lambda call: f"The work goes on, with {SECRET}."
    upstream.queue([items.reasoning(), items.function_call("shell", command=f"cat /srv/{SECRET}/app.py")])
    await client.ask(f"Use {SECRET} for the harbour job.")
    await client.step(output=f"deploy key: {SECRET}\nError: lighthouse refused {SECRET}\n{items.filler(300)}")
    assert SECRET in upstream.turns[-1].text
    await client.grow(20, 700)


@pytest.mark.parametrize(
    ("transport", "producer"),
    [
        *((transport, "summary") for transport in TRANSPORTS),
        *(("history", name) for name in ("baseline", "remote_v1", "remote_v2")),
    ],
)
async def test_a_secret_is_in_no_checkpoint_and_no_byte_of_the_store(
    proxy, agent, upstream, stack, tmp_path, transport, producer
):
    running = await proxy(policy=f'{POLICY}producer = "{producer}"')
    client = await agent(running.url, transport, instructions=f"Sign in with {SECRET}.")
    await handle_secrets(client, upstream)
    assert "harbour job" in upstream.turns[-1].text
    assert not [turn for turn in rewritten(upstream) if TELLTALE in turn.text]
    assert TELLTALE.encode() not in stored_bytes(tmp_path)
    await stack.aclose()
    assert checkpoints(tmp_path) and rows(tmp_path, "segments")
    assert TELLTALE.encode() not in stored_bytes(tmp_path)


async def test_without_a_pattern_the_same_secret_is_found_in_the_store(proxy, agent, upstream, tmp_path):
    await handle_secrets(await agent((await proxy()).url), upstream)
    assert TELLTALE.encode() in stored_bytes(tmp_path)


async def test_a_secret_in_the_steps_that_a_checkpoint_keeps_is_not_stored(proxy, agent, stack, tmp_path):
    client = await agent((await proxy(policy=POLICY)).url)
    await client.step()
    for size in [600] * 14 + [12_000, 600]:  # the large one is cut
        await client.step(output=f"{SECRET}\n{items.filler(size)}\n{SECRET}")
    await stack.aclose()
    assert checkpoints(tmp_path)
    assert TELLTALE.encode() not in stored_bytes(tmp_path)


@pytest.mark.parametrize("query", ["lighthouse", SECRET[:12]])
async def test_recall_neither_shows_a_secret_nor_confirms_a_guess(proxy, agent, upstream, query):
    client = await agent((await proxy(policy=POLICY)).url)
    await handle_secrets(client, upstream)
    upstream.queue(items.function_call("foldline_recall", query=query))
    await client.step(10)
    answer = upstream.turns[-1].items[-1]
    assert answer["type"] == "function_call_output"
    assert ("lighthouse refused" in answer["output"]) == (query == "lighthouse")
    assert TELLTALE not in answer["output"]


async def test_a_new_pattern_applies_to_what_an_earlier_checkpoint_held(proxy, agent, upstream, tmp_path):
    client = await agent((await proxy()).url)
    await handle_secrets(client, upstream)
    earlier = len(checkpoints(tmp_path))
    client.url = (await proxy(policy=POLICY)).url
    await client.grow(12, 700)
    assert checkpoints(tmp_path)[earlier:]
    assert TELLTALE not in str(checkpoints(tmp_path)[earlier:])


OUTPUTS = {
    "array": lambda url: json.dumps([{"type": "text", "text": f"lighthouse:\n{KEY}"}]),
    "object": lambda url: json.dumps({"text": f"lighthouse:\n{KEY}"}),
    "object_key": lambda url: json.dumps({f"lighthouse\n{KEY}": 1}),
    "nested": lambda url: json.dumps([json.dumps({"text": f"lighthouse:\t{KEY}"})]),
    "unicode_escape": lambda url: json.dumps([{"type": "text", "text": f"lighthouse: \u201c{KEY}\u201d"}]),
    "image_url": lambda url: beside_text(type="input_image", image_url=f"{url}/a.png?key={KEY}"),
    "file_url": lambda url: beside_text(type="input_file", file_url=f"{url}/a.pdf?key={KEY}"),
    "capital_url": lambda url: beside_text(type="input_image", image_url=f"{url.upper()}/a.png?key={KEY}"),
}


def beside_text(**part):
    return [{"type": "input_text", "text": "lighthouse"}, part]


@pytest.mark.parametrize("shape", OUTPUTS)
async def test_a_secret_behind_an_escape_or_in_a_url_is_neither_stored_nor_recalled(
    proxy, agent, upstream, stack, tmp_path, shape
):
    running = await proxy(policy=ORGANISATION)
    client = await agent(running.url)
    await client.step()
    await client.step(output=OUTPUTS[shape](upstream.url))
    await client.grow(12, 900)
    await running.engine.wait_for_summaries()  # or the window may be too full for the result
    upstream.queue(items.function_call("foldline_recall", query="lighthouse"))
    await client.step(10)
    await stack.aclose()
    assert "lighthouse" in upstream.turns[-1].items[-1]["output"]
    assert KEY[3:].encode() not in upstream.turns[-1].raw
    assert checkpoints(tmp_path) and rows(tmp_path, "segments")
    assert KEY[3:].encode() not in stored_bytes(tmp_path)


async def test_a_secret_is_redacted_before_a_cut_can_take_its_opening(proxy, agent, upstream, stack, tmp_path):
    lines = [base64.b64encode(random.Random(number).randbytes(48)).decode() for number in range(25)]
    private_key = "\n".join(["-----BEGIN PRIVATE KEY-----", *lines, "-----END PRIVATE KEY-----"])
    client = await agent((await proxy(4_000, ORGANISATION)).url)
    await client.grow(2)
    await client.step(output=f"{items.filler(6_000)}\n{private_key}")
    await stack.aclose()
    assert "cut by Foldline" in upstream.turns[-1].text
    assert checkpoints(tmp_path)
    assert not [line for line in lines if line.encode() in stored_bytes(tmp_path)]
