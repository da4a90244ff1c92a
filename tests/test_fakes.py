"""The fakes of Chat Completions and Messages keep their APIs' rules, and the real SDKs can read them."""

import anthropic
import openai
import pytest

from foldline.simulator.rules import Refusal
from tests.support import items
from tests.support.agent import NATIVE_TRANSPORTS, TASK
from tests.support.messages.rules import BINDING_BETA, COMPACT_BETA
from tests.support.native import sse_frames, without
from tests.support.upstream import MODEL, SUMMARY, error_answer

USER, SAID, SYSTEM = ({"role": role, "content": "Hello."} for role in ("user", "assistant", "system"))
MARKER = {"type": "ephemeral"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


@pytest.fixture
def start(upstream, agent):
    def direct(transport, **fields):
        upstream.chat.strict_roles = transport == "chat_strict"
        return agent(upstream.url, transport, **fields)

    return direct


def full_output():
    calls = [items.function_call("shell", command=command) for command in ("ls", "cat 設定.txt")]
    return [items.reasoning(), items.assistant("Let me look."), *calls]


def visible(given):
    return [(item["type"], items.text_of(item)) for item in given if item["type"] != "reasoning"]


@pytest.mark.parametrize("transport", NATIVE_TRANSPORTS)
async def test_a_conversation_reads_the_same_at_both_ends(start, upstream, transport):
    client = await start(transport)
    await client.send(*items.history(3))
    upstream.queue(output := full_output())
    assert visible((await client.step()).output) == visible(output)
    await client.grow(2)
    assert (await client.finish()).text == "Done."

    before, last = upstream.turns[-2:]
    assert visible(last.items) == visible(client.history[:-1])
    assert last.items[: len(before.items)] == before.items
    assert (last.tool_names, last.key) == (["shell"], "sk-test")
    assert before.tokens - 128 < last.cached <= before.tokens
    await client.step()
    await client.ask("And now?")
    await client.send(*(items.function_output(call, "") for call in client.open_calls), items.developer("Be brief."))


@pytest.mark.parametrize("transport", NATIVE_TRANSPORTS)
async def test_the_shared_switches_work(start, upstream, transport):
    client, anthropics = await start(transport), transport.startswith("messages")
    assert (await client.ask("Hi.", headers={"x-foldline-purpose": "summary"})).text == SUMMARY
    upstream.token_scale, upstream.window = 100, 1_000
    words = "prompt is too long" if anthropics else "maximum context length is 1000"
    assert words in (await client.step(check=False)).error["message"]
    upstream.most_bytes = 10
    reply = await client.step(check=False)
    assert (reply.status, reply.error["type"]) == (413, "request_too_large")
    upstream.intercept = lambda call: error_answer(429)
    assert (await client.step(check=False)).error["type"] == (
        "rate_limit_error" if anthropics else "invalid_request_error"
    )


@pytest.mark.parametrize("way", [("chat", "plain"), ("chat", "chunk"), ("chat", "event"), ("messages", "plain")])
async def test_a_stream_can_fail_midway(start, upstream, way):
    def fail(call):
        raise Refusal("Sorry.", status=500)

    client, upstream.chat.error_form = await start(way[0]), way[1]
    upstream.queue(fail)
    upstream.chat.fail_after = upstream.messages.fail_after = 2
    replies = [await client.step(check=False) for _ in range(2)]
    assert [(reply.status, reply.error["message"]) for reply in replies] == [(200, "Sorry."), (200, "Overloaded")]


def calling(call_id="abcdefghi"):
    call = {"id": call_id, "type": "function", "function": {"name": "shell", "arguments": "{}"}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(call_id="abcdefghi"):
    return {"role": "tool", "tool_call_id": call_id, "content": "ok"}


@pytest.mark.parametrize(
    ("transport", "given", "fields", "words"),
    [
        ("chat", [USER, calling(), USER], {}, "must be followed by tool messages"),
        ("chat", [USER, result()], {}, "role 'tool' must be a response to a"),
        ("chat", [USER, calling(), result(), result()], {}, "role 'tool' must be a response to a"),
        ("chat", [USER | {"content": ""}], {}, "must not be empty"),
        ("chat", [USER, SAID | {"tool_calls": []}, USER], {}, "empty array"),
        ("chat", [items.user("Hi.")], {}, "'input_text'"),
        ("chat", [USER], {"stream_options": {"include_usage": True}}, "only allowed when 'stream'"),
        ("chat", [USER], {"tools": [items.SHELL]}, "function.name"),
        ("chat", [USER], {"tool_choice": "none"}, "no tools"),
        ("chat_strict", [SYSTEM, USER, SYSTEM], {}, "must be at the beginning"),
        ("chat_strict", [SYSTEM, calling(), result()], {}, "No user query"),
        ("chat_strict", [SAID, USER], {}, "must alternate"),
        ("chat_strict", [USER, USER], {}, "must alternate"),
        ("chat_strict", [USER, calling(), result(), USER], {}, "'user' after role 'tool'"),
        ("chat_strict", [USER, SAID, calling(), result()], {}, "immediately after a user turn"),
        ("chat_strict", [USER, calling("call_1"), result("call_1")], {}, "with a length of 9"),
        ("chat_strict", [USER, SAID], {}, "prefill"),
    ],
)
async def test_chat_refuses(start, transport, given, fields, words):
    reply = await (await start(transport)).post_native({"model": MODEL, "messages": given} | fields)
    assert reply.status == 400
    assert words in reply.error["message"]


@pytest.mark.parametrize("transport", ["chat", "chat_plain", "chat_strict"])
@pytest.mark.parametrize("dialect", ["deepseek", "openrouter", "gemini"])
async def test_chat_reasoning_must_come_back_exactly(start, upstream, transport, dialect):
    client = await start(transport)
    upstream.chat.reasoning = client.native.reasoning = dialect
    upstream.chat.repeats_ids = True
    await client.send(*items.history(1))
    upstream.queue(full_output())
    await client.grow(3, 20)
    assert upstream.turns[1].answer["choices"][0]["message"]["content"] == "Let me look."
    assert client.open_calls[0]["call_id"] == client.replies[0].output[-1]["call_id"]

    sent = (
        upstream.turns[-1]
        .raw.replace(b"Thought ", b"Idea ")
        .replace(b'"thought_signature":"', b'"thought_signature":"x')
    )
    assert (await client.request("POST", "/chat/completions", sent)).status == 400
    client.native.drops_reasoning = True
    assert (await client.step(check=False)).ok == (dialect == "openrouter")


async def test_chat_usage_reminders_and_azure(start, upstream):
    client = await start("chat", tool_choice="none")
    client.native.reminder = "Reply in the edit format."
    assert (await client.step()).response["usage"] is None
    asked = await client.step(stream_options={"include_usage": True})
    assert (asked.chunks[-2]["choices"], asked.response["usage"]["input_tokens"]) == ([], upstream.turns[-1].tokens)
    assert [each["role"] for each in upstream.turns[-1].body["messages"]][1:] == ["user", "assistant", "user", "system"]

    upstream.chat.usage_on_choice = upstream.chat.ignores_tool_choice = True
    client.url, client.native.path = upstream.origin, "/openai/deployments/mine/chat/completions?api-version=1"
    del client.fields["model"]
    reply = await client.step()
    assert (reply.chunks[0]["choices"], upstream.turns[-1].model) == ([], "mine")
    assert reply.chunks[-2]["choices"] and reply.chunks[-2]["usage"] and client.open_calls


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def model(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words="Hello.", **fields):
    return {"type": "text", "text": words, **fields}


USE = {"type": "tool_use", "id": "toolu_1", "name": "shell", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "ok"}
REFERENCE = RESULT | {"content": [{"type": "tool_reference", "tool_name": "lint"}]}


@pytest.mark.parametrize(
    ("given", "fields", "words"),
    [
        ([USER, model(USE), USER], {}, "without `tool_result` blocks immediately after"),
        ([USER, model(USE), user(text(), RESULT)], {}, "without `tool_result` blocks immediately after"),
        ([user(RESULT)], {}, "unexpected `tool_use_id`"),
        ([USER, model(USE), user(RESULT, RESULT)], {}, "must have a single result"),
        ([USER, SAID, SYSTEM], {}, "must follow a 'user' message"),
        ([USER, SYSTEM, USER], {}, "must precede an 'assistant' message"),
        ([USER, SAID], {}, "prefill"),
        ([user(text(" "))], {}, "non-whitespace"),
        ([user()], {}, "non-empty"),
        ([user(text(id="msg_1"))], {}, "id: Extra inputs"),
        ([USER], {"store": False}, "store: Extra inputs"),
        ([USER], {"max_tokens": None}, "max_tokens: Field required"),
        ([USER], {"compaction": {"type": "summarize"}}, "compaction: Extra inputs"),
        ([USER], {"thinking": {"type": "adaptive", "block_binding": {}}}, "block_binding: Extra inputs"),
        ([USER, model(USE), user(REFERENCE)], {}, "Tool reference 'lint' not found"),
        ([USER, model(FOUND), USER], {}, "unexpected `tool_use_id`"),
        ([USER, model(SEARCH, USE), user(RESULT, text())], {}, "without its result"),
        ([USER, model(SEARCH, USE), user(RESULT), SAID, USER], {}, "without its result"),
        ([USER, model({"type": "thinking", "thinking": "", "signature": "x"}), USER], {}, "Invalid `signature`"),
        ([user(*[text(cache_control=MARKER)] * 4)], {"cache_control": MARKER}, "maximum of 4"),
        ([user(text(cache_control=MARKER), text(cache_control=MARKER | {"ttl": "1h"}))], {}, "must not come after"),
    ],
)
async def test_messages_refuses(start, given, fields, words):
    body = {"model": MODEL, "max_tokens": 100, "messages": given} | fields
    reply = await (await start("messages")).post_native({name: each for name, each in body.items() if each is not None})
    assert (reply.status, reply.body["type"], reply.error["type"]) == (400, "error", "invalid_request_error")
    assert words in reply.error["message"]


def unthought(history, *numbers):
    thoughts = [item for item in history if item["type"] == "reasoning"]
    return [item for item in history if item not in [thoughts[number] for number in numbers]]


LINT = items.function_tool("lint", "Lint.")
# Each gives the fields that change, and whether the signatures still hold.
EDITS = {
    "no_first_thinking": (lambda history: {"input": unthought(history, 0)}, True),
    "no_last_thinking": (lambda history: {"input": unthought(history, 2)}, True),
    "deferred_tool": (lambda history: {"tools": [items.SHELL, LINT | {"defer_loading": True}]}, True),
    "gap": (lambda history: {"input": unthought(history, 1)}, False),
    "tool": (lambda history: {"tools": [items.SHELL, LINT]}, False),
    "system": (lambda history: {"instructions": "Be quick."}, False),
    "summary": (lambda history: {"input": [items.user(SUMMARY), *history[4:]]}, False),
}


@pytest.mark.parametrize("edit", EDITS)
async def test_thinking_is_bound_to_what_came_before(start, upstream, edit):
    client = await start("messages")
    await client.grow(4, 20)
    change, holds = EDITS[edit]
    history = client.history[:-2]
    body = client.fields | {"input": history} | change(history)
    reply = await client.post(body)
    assert reply.ok if holds else "bound to a different conversation" in reply.error["message"]

    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    reply = await client.post(body | {"thinking": thinking}, {"anthropic-beta": BINDING_BETA})
    assert reply.ok
    assert ("input_transformations" not in reply.body) == holds


async def test_removed_thinking_cannot_come_back_and_manual_thinking_needs_its_opening(start, upstream):
    client = await start("messages", thinking={"type": "enabled", "budget_tokens": 1_024})
    await client.step()
    client.native.drops_reasoning = True
    assert [item["type"] for item in (await client.step()).output] == ["function_call"]
    assert (await client.step(thinking={"type": "adaptive"})).output[0]["type"] == "reasoning"
    client.native.drops_reasoning = False
    assert "different conversation" in (await client.step(check=False)).error["message"]


async def test_only_markers_cache(start, upstream):
    client = await start("messages", instructions=items.filler(1_200))
    client.native.environment = "The folder is /srv."
    await client.grow(2)
    first, second = upstream.turns
    assert [each["content"] for each in second.body["messages"][:2]] == [TASK, "The folder is /srv."]
    assert first.body["messages"][1]["content"][0]["cache_control"] == MARKER
    assert (first.cached, first.written) == (0, first.tokens)
    assert (second.cached, second.written) == (first.tokens, second.tokens - first.tokens)

    await client.step(tool_choice="required")
    await client.step(thinking=None)
    await client.send(items.function_output(client.open_calls[0], "ok"), *items.history(12, 5))
    *changed, far = upstream.turns[2:]
    assert all(1_100 < turn.cached < first.tokens for turn in [*changed, far]), "only the system prompt is read"
    client.native.marks = False
    assert (await client.step()).body["usage"]["input_tokens"] == upstream.turns[-1].tokens


async def test_server_tools_and_deferred_tools(start, upstream):
    client = await start("messages", tools=[items.SHELL, LINT | {"defer_loading": True}])
    upstream.queue([SEARCH, items.function_call("shell", command="ls")], [FOUND, *full_output()])
    await client.grow(2)
    await client.step(output=REFERENCE["content"])
    assert [turn.tool_names for turn in upstream.turns[-2:]] == [["shell"], ["shell", "lint"]]
    assert SEARCH in upstream.turns[-1].items


@pytest.mark.parametrize("transport", ["messages", "messages_plain"])
async def test_thinking_survives_compaction_on_demand(start, upstream, transport):
    client = await start(transport)
    client.native.betas = (COMPACT_BETA,)
    await client.grow(4)
    request = client.fields | {"input": client.history[:7], "compaction": {"type": "summarize"}}
    reply = await client.post(request)
    assert (reply.body["stop_reason"], reply.output[0]["content"]) == ("compaction", SUMMARY)
    client.history[:7] = reply.output
    await client.step()
    del client.history[1:4]
    assert "different conversation" in (await client.step(check=False)).error["message"]
    upstream.messages.compaction = False
    assert "Extra inputs" in (await client.post(request)).error["message"]


def renumbered(frames):
    return [frame.replace(b'"index":1', b'"index":2') for frame in frames]


FAULTS = {
    "two_starts": lambda frames: [frames[0], *frames],
    "two_endings": lambda frames: [*frames[:-1], *frames[-2:]],
    "no_ending": lambda frames: frames[:-1],
    "gap": renumbered,
    "usage": lambda frames: [*frames[:-1], frames[0].replace(b'"choices"', b'"choices":[],"usage"'), frames[-1]],
}


@pytest.mark.parametrize("transport", ["chat", "messages"])
@pytest.mark.parametrize("fault", FAULTS)
async def test_the_client_notices_a_malformed_stream(start, upstream, transport, fault):
    client = await start(transport)
    upstream.queue(full_output())
    frames = (await client.step()).raw.strip().split(b"\n\n")
    with pytest.raises(AssertionError):
        client.native.assemble(sse_frames(b"\n\n".join(FAULTS[fault](frames))), upstream.turns[0].body)


@pytest.mark.parametrize("dialect", [None, "deepseek", "openrouter"])
async def test_the_openai_sdk_reads_the_fake(start, upstream, dialect):
    upstream.chat.reasoning, upstream.chat.empty_first_chunk = dialect, dialect is None
    client = await start("chat")
    request = without(client.written(client.fields | {"input": [items.user(TASK)]}), "stream")
    upstream.queue(full_output())
    async with openai.AsyncOpenAI(base_url=upstream.url, api_key="sk-test", max_retries=0) as sdk:
        async with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            final = await stream.get_final_completion()
        said = final.choices[0].message
        assert said.content == "Let me look."
        assert [call.function.parsed_arguments["command"] for call in said.tool_calls] == ["ls", "cat 設定.txt"]
        assert final.usage.prompt_tokens == upstream.turns[0].tokens
        echoed = said.to_dict()
        assert echoed.get("reasoning_content") == upstream.turns[0].answer["choices"][0]["message"].get(
            "reasoning_content"
        )
        request["messages"] += [echoed, *(result(call.id) for call in said.tool_calls)]
        plain = await sdk.chat.completions.create(**request)
    assert type(plain).model_validate(upstream.turns[-1].answer).choices[0].finish_reason == "tool_calls"


async def test_the_anthropic_sdk_reads_the_fake(start, upstream):
    upstream.window = 9_000
    client = await start("messages", max_output_tokens=1_000)
    request = without(client.written(client.fields | {"input": [items.user(TASK)]}), "stream")
    upstream.queue([{"type": "redacted_thinking"}, SEARCH, FOUND, *full_output()])
    async with anthropic.AsyncAnthropic(base_url=upstream.origin, api_key="sk-test", max_retries=0) as sdk:
        async with sdk.messages.stream(**request) as stream:
            final = await stream.get_final_message()
        assert [block.to_dict() for block in final.content] == upstream.turns[0].answer["content"]
        assert (final.stop_reason, final.usage.input_tokens) == ("tool_use", upstream.turns[0].tokens)
        results = [RESULT | {"tool_use_id": block.id} for block in final.content[-2:]]
        request["messages"] += [model(*final.content), user(*results)]
        counted = await sdk.messages.count_tokens(**without(request, "max_tokens"))
        plain = await sdk.messages.create(**request)
        assert type(plain).model_validate(upstream.turns[-1].answer).usage.input_tokens == counted.input_tokens
        assert (await sdk.models.retrieve(MODEL)).max_input_tokens == 9_000

        async with sdk.beta.messages.stream(
            **request, compaction={"type": "summarize"}, betas=[COMPACT_BETA]
        ) as stream:
            summary = (await stream.get_final_message()).content
        await sdk.beta.messages.create(**request | {"messages": [model(*summary), USER]}, betas=[COMPACT_BETA])
    assert SUMMARY in upstream.turns[-1].text
