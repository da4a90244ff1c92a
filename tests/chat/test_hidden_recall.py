"""The client sees one message, and the model gets its own messages back, reasoning and signatures included."""

import base64
import re

import pytest

from tests.behaviour.helpers import IN_ORDER, RECALL, policy, recall_call, recalled, until_compacted
from tests.support import items

ROOMY, NOW = 30_000, {"x-foldline-compact": "now"}
FACT = "the vault opens with marmalade sandwiches"


def shell():
    return items.function_call("shell", command="ls")


SHAPES = [
    lambda: [[items.reasoning(), recall_call("vault")], [items.reasoning(), shell()]],
    lambda: [[items.reasoning(), items.assistant("Wait."), recall_call("vault")], [items.assistant("So."), shell()]],
    lambda: [[items.reasoning(), recall_call("vault"), shell(), shell()]],
    lambda: [[shell(), recall_call("vault"), shell()]],
    lambda: [[recall_call("vault"), recall_call("opens")], [recall_call("vault")], [items.assistant("Marmalade.")]],
]


async def folded(client):
    await client.step()
    await client.step(output=f"{items.filler(100)}\n{FACT}")
    await client.grow(6)
    await client.step(headers=NOW)
    return client


@pytest.mark.parametrize("transport", ["chat", "chat_plain", "chat_strict"])
@pytest.mark.parametrize("dialect", [None, "deepseek", "openrouter", "gemini"])
async def test_the_original_messages_come_back(start, proxy, upstream, transport, dialect):
    upstream.chat.repeats_ids = True
    client = await folded(await start(transport, dialect, window=ROOMY))
    client.native.drops_reasoning, upstream.chat.usage_on_choice = dialect == "openrouter", dialect == "deepseek"
    for shape in SHAPES:
        upstream.queue(*(rounds := shape()))
        reply = await client.step(10)
        written = [turn.answer["choices"][0]["message"] for turn in upstream.turns[-len(rounds) :]]
        visible = [item for item in rounds[-1] if item.get("name") == "shell"]
        assert RECALL.encode() not in reply.raw and len(client.open_calls) == len(visible)
        assert reply.text == "\n\n".join(said["content"] for said in written if said["content"])

        await client.step(10)
        sent = upstream.turns[-1].body["messages"]
        answers = [(at, said) for at, said in enumerate(sent) if said["role"] == "assistant"][-len(rounds) :]
        assert [said | {"content": said["content"] or None} for _, said in answers] == written
        for at, said in answers:
            ids = [call["id"] for call in said.get("tool_calls", [])]
            assert [result["tool_call_id"] for result in sent[at + 1 :][: len(ids)]] == ids
    assert FACT in "".join(recalled(upstream.turns[-1]))

    client.url = (await proxy(ROOMY, IN_ORDER)).url
    await client.step(10)
    assert upstream.turns[-1].body["messages"][: len(sent)] == sent
    assert not upstream.refusals


@pytest.mark.parametrize("transport", ["chat", "chat_strict"])
@pytest.mark.parametrize("dialect", [None, "deepseek", "gemini"])
@pytest.mark.parametrize("beside_a_tool", [False, True])
async def test_recall_brings_back_an_attachment(start, proxy, upstream, transport, dialect, beside_a_tool):
    small = policy("budgets.user_messages = 500")
    client = await start(transport, dialect, window=ROOMY, policy=small)
    data = base64.b64encode(b"%PDF-1.4 " + b"<< /Type /Page >> " * 3).decode()
    spec = {"type": "input_file", "filename": "spec.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    await client.send({"role": "user", "content": [{"type": "input_text", "text": "Build this."}, spec]})
    await folded(client)
    assert data.encode() not in upstream.turns[-1].raw
    [handle] = re.findall(r"h:[0-9a-f]+", str(upstream.turns[-1].body["messages"]))

    upstream.queue(*([[recall_call(handle), shell()]] if beside_a_tool else [[recall_call(handle)], [shell()]]))
    await client.step(10)
    await client.step(10)
    sent = upstream.turns[-1].body["messages"]
    [at] = [at for at, each in enumerate(sent) if data in str(each)]
    assert [each["role"] for each in sent[at - 2 : at + 1]] == ["tool", "assistant", "user"]
    assert b"foldline_attached" not in upstream.turns[-1].raw

    client.url = (await proxy(ROOMY, small)).url
    await client.step(10)
    assert upstream.turns[-1].body["messages"][: len(sent)] == sent
    await client.step(10, headers=NOW)
    assert not upstream.refusals


async def test_another_answer_with_the_same_text_and_call_id_is_left_alone(start, upstream):
    upstream.chat.repeats_ids = True
    client = await folded(await start(window=ROOMY))
    upstream.queue([recall_call("vault")], [items.assistant("So."), shell()])
    await client.step(10)
    client.history[-1]["arguments"] = '{"command": "pwd"}'
    await client.step(10)
    assert b"pwd" in upstream.turns[-1].raw and not recalled(upstream.turns[-1])


async def test_recall_outlasts_a_trailing_reminder(start, upstream):
    client = await start()
    client.native.reminder = "Be brief."
    await until_compacted(client, upstream)
    upstream.queue([recall_call("value")], [shell()])
    await client.grow(2, 10)
    assert len(recalled(upstream.turns[-1])) == 1


@pytest.mark.parametrize("transport", ["chat", "chat_plain"])
async def test_a_model_that_only_ever_recalls_still_ends_its_answer(start, upstream, transport):
    client = await folded(await start(transport, window=ROOMY, policy=policy("recall_rounds = 1")))
    upstream.script = lambda call: [items.assistant("Hm."), recall_call("vault")]
    reply = await client.step(10)
    assert RECALL.encode() not in reply.raw and reply.body["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("transport", ["chat", "chat_plain"])
async def test_usage_has_the_last_input_and_all_the_output(start, upstream, transport):
    client = await folded(await start(transport, window=ROOMY))
    upstream.queue([items.assistant("Wait."), recall_call("vault")], [shell()])
    reply = await client.step(10, **({"stream_options": {"include_usage": True}} if transport == "chat" else {}))
    first, last = (turn.answer["usage"] for turn in upstream.turns[-2:])
    assert reply.body["usage"]["prompt_tokens"] == last["prompt_tokens"]
    assert reply.body["usage"]["completion_tokens"] == first["completion_tokens"] + last["completion_tokens"]
