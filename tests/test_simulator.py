"""The fake API is the judge of every other test, so it is tested itself: against the rules, and by the real SDK."""

import asyncio
import gzip
import ssl

import aiohttp
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from foldline.codec import jsonio
from foldline.simulator.rules import CALL_OF, Refusal, check_items
from tests.support import items
from tests.support.agent import TRANSPORTS
from tests.support.items import assistant, compaction, function_call, function_output, reasoning, user
from tests.support.proxies import eventually
from tests.support.tls import loopback_tls
from tests.support.upstream import MODEL, SUMMARY, FakeUpstream, broken_stream, error_answer, zstd

CALL, THOUGHT, SAID = function_call("shell"), reasoning(), assistant("Hello.")
RESULT = function_output(CALL, "ok")
PROGRAM = {"type": "program", "id": "prog_1", "call_id": "p1"}
INNER = CALL | {"caller": {"type": "program", "caller_id": "p1"}}
APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_1"}
APPROVED = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}
MCP_CALL = {"type": "mcp_call", "id": "mcp_1", "approval_request_id": "mcpr_1"}
LOCAL = {"type": "local_shell_call", "id": "lsh_1", "call_id": "l1"}
SEARCH, FOUND = ({"type": f"tool_search_{half}", "call_id": None} for half in ("call", "output"))
UPDATE, TRIGGER = {"type": "configuration_update"}, {"type": "compaction_trigger"}

VALID = {
    "a step": [THOUGHT, CALL, RESULT],
    "an async call that waits": [CALL | {"async": True}, user("Meanwhile…")],
    "an output with no call id": [{"type": "function_call_output", "output": "ok"}],
    "a paused program": [PROGRAM, INNER, RESULT],
    "an approval": [APPROVAL, APPROVED, MCP_CALL],
    "a local shell output that names its call by id": [LOCAL, {"type": "local_shell_call_output", "id": "l1"}],
    "a local shell output with a call id": [LOCAL, {"type": "local_shell_call_output", "call_id": "l1"}],
    "tool searches in order": [SEARCH, SEARCH, FOUND, FOUND],
    "updates apart": [UPDATE, user("Go."), UPDATE, TRIGGER],
    "hosted and unknown items": [{"type": "web_search_call", "id": "ws_1"}, {"type": "from_the_future"}],
    "another family's reasoning": [reasoning(family="other"), SAID],
}
INVALID = [
    ([RESULT], "No tool call found for function call output"),
    ([RESULT, CALL], "No tool call found"),
    ([CALL, RESULT, RESULT], "No tool call found"),
    ([CALL, user("Stop.")], "No tool output found for function call"),
    ([INNER, RESULT], "without its 'program' item"),
    ([PROGRAM], "No tool output found for program"),
    ([APPROVED], "No tool call found"),
    ([MCP_CALL], "without its 'mcp_approval_request' item"),
    ([SEARCH, SEARCH, FOUND], "No tool output found"),
    ([UPDATE, UPDATE], "adjacent"),
    ([TRIGGER, user("Go.")], "must be the last"),
    ([SAID, SAID], "Duplicate item"),
    ([SAID | {"id": "note_1"}], "Expected an ID that begins with 'msg'"),
    ([THOUGHT, user("Go.")], "without its required following item"),
    ([THOUGHT, SAID | {"id": None}], "without its required following item"),
    ([THOUGHT | {"encrypted_content": None}, SAID], "not found"),
    ([{"id": "msg_1"}], "not found"),
    ([THOUGHT | {"encrypted_content": THOUGHT["encrypted_content"][:-1]}, SAID], "could not be verified"),
    ([compaction(family="other")], "could not be verified"),
    ([user("Hi.", "assistant")], "Invalid value: 'input_text'"),
    (["text"], "Invalid type"),
]


@pytest.fixture
async def sdk(upstream):
    async with openai.AsyncOpenAI(base_url=upstream.url, api_key="sk-test", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("name", VALID)
def test_a_valid_history_passes(name):
    assert check_items(VALID[name]) == VALID[name]


@pytest.mark.parametrize(("history", "words"), INVALID)
def test_an_invalid_history_is_refused_in_the_apis_words(history, words):
    with pytest.raises(Refusal, match=words):
        check_items(history)


@pytest.mark.parametrize("output_type", sorted(CALL_OF.keys() - {"mcp_approval_response"}))
def test_each_kind_of_call_needs_its_own_kind_of_output(output_type):
    call, output = {"type": CALL_OF[output_type], "call_id": "c1"}, {"type": output_type, "call_id": "c1"}
    check_items([call, output])
    other = output | {"type": "program_output" if output_type != "program_output" else "shell_call_output"}
    for broken in ([call], [output], [call, other]):
        with pytest.raises(Refusal, match="No tool"):
            check_items(broken)


def test_a_rewrite_may_not_part_reasoning_from_its_follower():
    original = [THOUGHT, CALL, RESULT, SAID]
    items.check_rewrite([SAID], original)
    with pytest.raises(Refusal, match="without its required 'reasoning' item"):
        items.check_rewrite([CALL, RESULT], original)
    with pytest.raises(Refusal, match="without its required following item"):
        items.check_rewrite([THOUGHT, SAID], original)


def test_media_counts_by_pixels_and_encrypted_content_by_its_formula():
    def size(item):
        return items.input_tokens({"input": [item]}) - items.input_tokens({"input": [user("")]})

    assert size(user("") | {"content": [items.image(320, 320)]}) == 120
    assert size(user("") | {"content": [items.image(3200, 3200)]}) == 3000
    assert size(reasoning(500)) == 500
    assert 950 < size(user(items.filler(1000))) < 1050


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_every_transport_gives_the_model_the_whole_history_until_it_overflows(upstream, agent, transport):
    upstream.window = 3000
    client = await agent(upstream.url, transport)
    await client.grow(6, tokens=400)
    assert (await client.finish()).text == "Done."
    last = upstream.calls[-1]
    assert [item["type"] for item in last.items] == [item["type"] for item in client.history[:-1]]
    assert 2000 < last.cached < last.tokens < 3000
    reply = await client.ask("word " * 1000, check=False)
    assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")


async def test_the_server_remembers_which_reasoning_led_to_which_call(upstream, agent):
    client = await agent(upstream.url)
    await client.step()
    del client.history[1]
    assert "without its required 'reasoning' item" in (await client.step(check=False)).error["message"]


async def test_the_cache_needs_the_same_start_settings_and_credential(upstream, agent):
    client = await agent(upstream.url)
    history = items.history(5, tokens=400)

    async def cached(given=history, headers=None, **fields):
        await client.send(input=given, headers=headers, **fields)
        return upstream.calls[-1].cached

    assert await cached() == 0
    assert await cached([*history, user("More.")]) > 2000
    assert await cached([user("Other."), *history[1:]]) == 0
    assert await cached(tools=[]) == await cached(prompt_cache_key="k") == 0
    assert await cached(headers={"authorization": "Bearer other"}) == 0


async def test_the_sdk_accepts_the_stream_and_every_event_fits_its_types(upstream, sdk, agent):
    upstream.script = lambda call: [reasoning(), assistant("Let me look."), function_call("shell", command="ls")]
    async with sdk.responses.stream(model=MODEL, input="Hi.") as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == (await stream.get_final_response()).output_text == "Let me look."
    events = (await (await agent(upstream.url)).step()).events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    typed = TypeAdapter(ResponseStreamEvent)
    for event in events:
        assert typed.validate_python(event).type == event["type"]


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        ("stream", ["error", "response.failed"]),
        ("stream_error", ["response.in_progress", "error"]),
        ("stream_flat", ["response.created", "error"]),
        ("stream_failed", ["response.created", "response.failed"]),
    ],
)
async def test_an_overflow_can_come_inside_a_stream(upstream, agent, form, ending):
    upstream.window, upstream.overflow = 20, form
    reply = await (await agent(upstream.url)).step(check=False)
    assert (reply.status, reply.error["code"]) == (200, "context_length_exceeded")
    assert [event["type"] for event in reply.events[-2:]] == ending


@pytest.mark.parametrize(
    ("dialect", "in_list", "in_error"),
    [
        ("vllm", b'"max_model_len":20', b"exceeds the max_model_len 20"),
        ("llamacpp", b'"n_ctx":20', b'"n_ctx":20'),
        ("openrouter", b'"context_length":20', b"maximum context length is 20 tokens"),
    ],
)
async def test_other_servers_name_their_window(upstream, agent, dialect, in_list, in_error):
    upstream.dialect, upstream.windows = dialect, {MODEL: 20}
    client = await agent(upstream.url)
    assert in_list in (await client.request("GET", "/models")).raw
    assert in_error in (await client.step(check=False)).raw


async def test_ollama_lists_only_loaded_models_and_truncates_in_silence(upstream, agent):
    upstream.dialect, upstream.window = "ollama", 1000
    native = await agent(upstream.origin)
    assert (await native.request("GET", "/api/ps")).body == {"models": []}
    await native.request("POST", "/api/generate", {"model": MODEL})
    assert (await native.request("GET", "/api/ps")).body["models"][0]["context_length"] == 1000
    await (await agent(upstream.url)).grow(6)
    assert upstream.calls[-1].dropped and upstream.calls[-1].tokens <= 1000


async def test_stored_responses_belong_to_their_account(upstream, sdk):
    first = await sdk.responses.create(model=MODEL, input=[user(str(number)) for number in range(25)])
    listed = [item.content[0].text async for item in sdk.responses.input_items.list(first.id, order="asc")]
    assert listed == [str(number) for number in range(25)]
    await sdk.responses.create(model=MODEL, input=[{"id": first.output[0].id}, user("And?")])
    assert upstream.calls[-1].text == "Done.\nAnd?"

    other = sdk.with_options(api_key="sk-other")
    with pytest.raises(openai.BadRequestError, match="Previous response with id"):
        await other.responses.create(model=MODEL, input="Hi.", previous_response_id=first.id)
    upstream.same_account["sk-other"] = "sk-test"
    assert (await other.responses.retrieve(first.id)).output_text == "Done."
    await other.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        await sdk.responses.retrieve(first.id)


async def test_a_background_response_is_polled(upstream, sdk):
    answer = asyncio.get_running_loop().create_future()
    upstream.script = lambda call: answer
    queued = await sdk.responses.create(model=MODEL, input="Hi.", background=True)
    assert (queued.status, (await sdk.responses.retrieve(queued.id)).status) == ("queued", "in_progress")
    answer.set_result("Later.")
    assert (await sdk.responses.retrieve(queued.id)).output_text == "Later."


async def test_a_conversation_is_paged_extended_and_edited(upstream, sdk):
    made = (await sdk.conversations.create(items=[user("one")])).id
    with pytest.raises(openai.BadRequestError, match="too long"):
        await sdk.conversations.items.create(made, items=[user("more")] * 21)
    added = await sdk.conversations.items.create(made, items=[user("two"), user("three")])
    await sdk.conversations.items.delete(added.data[0].id, conversation_id=made)
    assert (await sdk.responses.create(model=MODEL, input="four", conversation=made)).conversation.id == made
    listed = [item.content[0].text async for item in sdk.conversations.items.list(made, limit=3)]
    assert listed == ["Done.", "four", "three", "one"]


async def test_a_socket_remembers_only_each_lanes_latest_response_until_it_fails(upstream, agent):
    client = await agent(upstream.url, "websocket")
    warm = await client.send(generate=False)
    assert warm.output == []
    first = await client.step()
    aside = await client.send(input="Aside.", previous_response_id=None, stream_id="b")
    assert {event["stream_id"] for event in aside.events} == {"b"}
    chained = {"input": [function_output(first.output[-1], "ok")], "previous_response_id": first.response["id"]}
    assert (await client.send(**chained, check=False, stream_id="c")).ok
    assert (
        (await client.send(previous_response_id=warm.response["id"], check=False)).error["code"].endswith("not_found")
    )
    assert (await client.send(**chained, check=False)).error["code"] == "previous_response_not_found"


async def test_native_compaction_is_read_only_by_its_own_family(upstream, sdk):
    upstream.families["other-model"] = "other"
    history = items.history(3)
    compacted = await sdk.responses.compact(model=MODEL, input=history)
    triggered = await sdk.responses.create(model=MODEL, input=[*history, TRIGGER])
    managed = await sdk.responses.create(
        model=MODEL, input=history, context_management=[{"type": "compaction", "compact_threshold": 500}]
    )
    kinds = [[item.type for item in response.output] for response in (compacted, triggered, managed)]
    assert kinds == [["message", "compaction"], ["compaction"], ["compaction", "message"]]
    later = await sdk.responses.create(model=MODEL, input="Go on.", previous_response_id=managed.id)
    assert later.usage.input_tokens < 300
    with pytest.raises(openai.BadRequestError, match="could not be verified"):
        await sdk.responses.create(model="other-model", input=triggered.output)


@pytest.mark.parametrize(
    ("switch", "path", "fields", "status"),
    [
        ("compact_endpoint", "/responses/compact", {}, 404),
        ("compaction_trigger", "/responses", {"input": [user("Hi."), TRIGGER]}, 400),
        ("context_management", "/responses", {"context_management": [{"type": "compaction"}]}, 400),
        ("background", "/responses", {"background": True}, 400),
        ("conversations", "/conversations", {}, 404),
    ],
)
async def test_a_feature_can_be_switched_off(upstream, agent, switch, path, fields, status):
    client, body = await agent(upstream.url), {"model": MODEL, "input": "Hi."} | fields
    assert (await client.request("POST", path, body)).status == 200
    setattr(upstream, switch, False)
    assert (await client.request("POST", path, body)).status == status


async def test_websocket_can_be_switched_off(upstream, agent):
    upstream.websocket = False
    with pytest.raises(aiohttp.WSServerHandshakeError, match="426"):
        await (await agent(upstream.url, "websocket")).step()


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
async def test_a_call_is_logged_as_it_came(upstream, agent, encoding, compress):
    raw = compress(b'{"model": "m", "input": "\\ud83d", "metadata": {"n": %d}}' % 2**80)
    headers = {"content-encoding": encoding, "x-foldline-purpose": "summary"}
    reply = await (await agent(upstream.url)).request("POST", "/responses", raw, headers)
    [call] = upstream.summaries
    assert (call.raw, call.text, call.key) == (raw, "\ud83d", "sk-test")
    assert (reply.text, reply.body["metadata"]) == (SUMMARY, {"n": 2**80})


async def test_faults_are_injected(upstream, agent):
    client = await agent(upstream.url)
    upstream.intercept = lambda call: error_answer(503)
    assert (await client.step(check=False)).status == 503
    upstream.intercept = broken_stream
    with pytest.raises(aiohttp.ClientPayloadError):
        await client.step()
    upstream.intercept, upstream.bad_keys = None, {client.key}
    assert (await client.step(check=False)).status == 401


@pytest.mark.parametrize("transport", ["history", "history_plain", "websocket"])
async def test_a_client_that_leaves_cancels_its_call(upstream, agent, transport):
    upstream.script = lambda call: asyncio.Event().wait()
    client = await agent(upstream.url, transport)
    step = asyncio.create_task(client.step())
    [call] = await eventually(lambda: upstream.calls)
    assert not call.cancelled
    step.cancel()
    await client.disconnect()
    await eventually(lambda: call.cancelled)


async def test_it_serves_tls(tmp_path):
    context, trusted = loopback_tls(tmp_path)
    async with FakeUpstream(tls=context) as fake, aiohttp.ClientSession() as session:
        answer = await session.get(f"{fake.url}/models", ssl=ssl.create_default_context(cafile=trusted))
        assert (answer.url.scheme, jsonio.loads(await answer.read())["data"][0]["id"]) == ("https", MODEL)
