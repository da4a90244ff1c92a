"""Histories that the upstream holds: `previous_response_id`, references, background responses and conversations."""

import asyncio

import pytest

from tests.behaviour.helpers import (
    RECALL,
    STEP,
    WINDOW,
    checkpoint_in,
    conversations,
    extends,
    meanings,
    policy,
    recall_call,
    recalled,
    until_compacted,
    window_of,
)
from tests.support import items
from tests.support.agent import TASK
from tests.support.proxies import eventually
from tests.support.upstream import SUMMARY, error_answer, tool_loop


async def test_a_compaction_starts_a_new_chain_which_then_gets_only_what_is_new(start, upstream):
    _, client = await start("chain")
    made = await until_compacted(client, upstream)
    assert "previous_response_id" not in upstream.turns[-1].body
    assert made.response["previous_response_id"] == client.replies[-2].response["id"]
    await client.step(20)
    assert upstream.turns[-1].body["previous_response_id"] == made.response["id"]
    assert len(upstream.turns[-1].body["input"]) == 1


@pytest.mark.parametrize("archive", ["true", "false"])
@pytest.mark.parametrize("restarted", [False, True])
async def test_any_older_response_can_be_branched_from(start, upstream, restarted, archive):
    chosen = policy(f"archive = {archive}")
    _, client = await start("chain", policy=chosen)
    marks = []
    for _ in range(15):
        await client.step(STEP)
        marks.append((client.previous, list(client.history), upstream.turns[-1]))
    if restarted:
        client.url = (await start(policy=chosen))[0].url
    for client.previous, client.history, then in (marks[2], marks[9], marks[14]):
        await client.step(20)
        assert extends(upstream.turns[-1], then)
        assert len(upstream.turns[-1].items) == len(then.items) + 3
    await until_compacted(client, upstream)
    assert TASK in upstream.turns[-1].text
    assert not upstream.refusals


async def test_a_chain_whose_input_is_a_string_is_compacted(start, upstream):
    upstream.script = lambda call: items.filler(STEP, len(upstream.calls))
    _, client = await start("chain", tools=[])
    for number in range(12):
        await client.send(input=f"Question {number}?")
    assert checkpoint_in(upstream.turns[-1])
    assert all(f"Question {number}?" in upstream.turns[-1].text for number in range(12))


@pytest.mark.parametrize("whole", [False, True])
async def test_a_chain_that_began_elsewhere_is_read_back(start, upstream, whole):
    upstream.lists_whole_chain = whole
    running, client = await start("chain")
    client.url = upstream.url
    await client.send(items.user(TASK), *(item for _ in range(55) for item in (items.user("a"), items.assistant("b"))))
    await client.grow(4, STEP)
    client.url = running.url
    await until_compacted(client, upstream)
    [summary] = upstream.summaries
    assert meanings(summary.items[:-1]) == meanings(client.history)[: len(summary.items) - 1]
    assert not upstream.refusals


@pytest.mark.parametrize("path", ["", "/input_items"])
async def test_a_client_that_asks_for_stored_encrypted_reasoning_gets_the_apis_error(start, path):
    _, client = await start("chain")
    await client.step()
    reply = await client.request("GET", f"/responses/{client.previous}{path}?include[]=reasoning.encrypted_content")
    assert (reply.status, reply.error["param"]) == (400, "include")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("failing", ["/responses/", "/input_items"])
@pytest.mark.parametrize("transport", ["chain", "websocket"])
async def test_a_chain_is_read_back_again_after_a_passing_failure(start, upstream, transport, failing, status):
    running, client = await start(transport, store=True)
    client.url = upstream.url
    previous = (await client.grow(2, STEP))[-1].response["id"]
    await client.disconnect()
    client.url, client.previous = running.url, previous
    upstream.intercept = lambda call: error_answer(status) if failing in call.path else None
    await client.grow(2, STEP)
    upstream.intercept = None
    await until_compacted(client, upstream)
    [summary] = upstream.summaries
    assert meanings(summary.items[:-1]) == meanings(client.history)[: len(summary.items) - 1]
    assert not upstream.refusals


async def test_a_chain_that_cannot_be_read_back_passes_through_whole(start, upstream):
    upstream.lists_input = False
    running, client = await start("chain")
    client.url = upstream.url
    await client.grow(3, STEP)
    client.url = running.url
    while (reply := await client.step(STEP, check=False)).ok:
        assert meanings(upstream.turns[-1].items + reply.output) == meanings(client.history)
    assert reply.error["code"] == "context_length_exceeded"


async def test_a_chain_goes_on_under_a_refreshed_credential(start, upstream):
    upstream.same_account["sk-new"] = "sk-test"
    _, client = await start("chain")
    await until_compacted(client, upstream)
    client.key = "sk-new"
    upstream.bad_keys.add("sk-test")
    await until_compacted(client, upstream)
    assert list(map(items.text_of, upstream.turns[-1].items)).count(TASK) == 1
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


@pytest.mark.parametrize("transport", ["chain", "websocket", "bridged"])
@pytest.mark.parametrize("whose", ["nobody's", "another account's"])
async def test_an_id_that_is_not_the_callers_gets_the_apis_error(start, upstream, transport, whose):
    _, owner = await start(transport, store=True)
    await until_compacted(owner, upstream)
    _, stranger = await start(transport, key="sk-other")
    stranger.url, asked = owner.url, len(upstream.calls)
    stranger.previous = owner.previous if whose != "nobody's" else "resp_unknown"
    reply = await stranger.send(items.user("What was the task?"), check=False)
    assert (reply.status, reply.error["code"]) == (400, "previous_response_not_found")
    assert not any(TASK.encode() in call.raw for call in upstream.calls[asked:])


async def test_a_response_that_was_not_stored_cannot_be_chained_over_http(start):
    _, client = await start("chain", store=False)
    await client.step()
    assert (await client.step(check=False)).error["code"] == "previous_response_not_found"


async def test_a_history_of_references_is_compacted(start, upstream):
    def referred(item):
        return {"type": "item_reference", "id": item["id"]} if "id" in item else item

    _, client = await start(store=True)
    await client.step()
    for step in range(16):
        output = items.function_output(client.open_calls[0], items.filler(STEP, step))
        await client.send(output, input=[*map(referred, client.history), output])
    assert "src/part_" in checkpoint_in(upstream.turns[-1]), "the memory knows what the references stand for"
    assert len(upstream.summaries) <= 3
    assert not upstream.refusals


async def test_references_count_as_what_they_stand_for(start, upstream):
    upstream.script = lambda call: items.filler(STEP, len(upstream.calls))
    _, client = await start(store=True)
    for number in range(14):
        client.history = [{"id": item["id"]} if "id" in item else item for item in client.history]
        await client.ask(f"Question {number}?")
    assert checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals


async def background_step(client, tokens):
    new = [items.function_output(call, items.filler(tokens, client.previous)) for call in client.open_calls]
    reply = await client.send(*new, check=False, background=True, stream=False)
    assert reply.body["status"] == "queued"
    while not reply.ok:
        await asyncio.sleep(0)
        reply = await client.request("GET", f"/responses/{reply.body['id']}")
    client.history += new + reply.output
    client.previous = reply.body["id"]
    return reply


@pytest.mark.parametrize("transport", ["chain", "conversation"])
async def test_background_responses_go_past_the_window(start, upstream, transport):
    running, client = await start(transport)
    await client.step()
    for _ in range(14):
        previous = client.previous
        reply = await background_step(client, STEP)
        assert transport != "chain" or reply.body["previous_response_id"] == previous
    assert checkpoint_in(upstream.turns[-1])
    assert RECALL not in upstream.turns[-1].tool_names, "nobody would be there to answer it"
    assert not upstream.refusals
    if transport == "conversation":
        assert meanings(upstream.account(client.key).conversations[client.conversation]) == meanings(client.history)
    [conversation] = await conversations(running)
    assert conversation.output_tokens >= sum(turn.response["usage"]["output_tokens"] for turn in upstream.turns)
    assert conversation.turns == 15


@pytest.mark.parametrize("transport", ["chain", "conversation"])
async def test_streamed_background_responses_go_past_the_window(start, upstream, transport):
    async def unhurried(call):
        await asyncio.sleep(0.02)  # so that the stream's start arrives without its end
        return tool_loop(call)

    upstream.script = unhurried
    running, client = await start(transport, background=True)
    await client.grow(14, STEP)
    assert checkpoint_in(upstream.turns[-1])
    assert not upstream.refusals
    if transport == "conversation":
        assert meanings(upstream.account(client.key).conversations[client.conversation]) == meanings(client.history)
    [conversation] = await conversations(running)
    assert conversation.output_tokens == sum(turn.response["usage"]["output_tokens"] for turn in upstream.turns)


async def test_a_chain_of_background_responses_that_nobody_fetches_is_compacted(start, upstream):
    upstream.script = lambda call: f"Answer {len(upstream.turns)}."
    _, client = await start("chain", background=True, stream=False)
    for number in range(12):
        reply = await client.send(items.user(items.filler(STEP, number)), check=False)
        assert reply.status == 200, reply.error
        client.previous = reply.body["id"]
        await eventually(lambda: upstream.turns[-1].response["status"] == "completed")
    assert checkpoint_in(upstream.turns[-1])
    assert not [call for call in upstream.requests if call.refusal]


@pytest.mark.parametrize("stream", [True, False])
async def test_an_id_that_recall_disguised_can_be_fetched_and_deleted(start, upstream, stream):
    _, client = await start("chain", stream=stream)
    await until_compacted(client, upstream)
    upstream.queue([items.assistant("One moment."), recall_call("value")], "Found it.")
    shown = (await client.step(20)).response
    client.url = (await start())[0].url
    path = f"/responses/{shown['id']}"
    assert (await client.request("GET", path)).body == shown

    assert (await client.request("DELETE", path)).body["id"] == shown["id"]
    assert (await client.request("GET", path)).status == 404
    assert not {turn.response["id"] for turn in upstream.turns[-2:]} & upstream.account(client.key).responses.keys()
    assert (await client.ask("Still there?", check=False)).error["code"] == "previous_response_not_found"


async def test_the_input_items_of_a_disguised_id_hold_no_trace_of_recall(start, upstream):
    _, client = await start("chain")
    await until_compacted(client, upstream)
    upstream.queue(recall_call("value"), "Found it.")
    await client.step(20)
    listed = await client.request("GET", f"/responses/{client.previous}/input_items")
    assert meanings(listed.body["data"]) == meanings(client.history[-2:-1])


async def test_a_conversations_record_stays_whole(start, upstream):
    _, client = await start("conversation")
    await until_compacted(client, upstream)
    upstream.queue([recall_call("value")], [items.function_call("shell", command=str(n)) for n in range(25)])
    await client.step(20)
    assert recalled(upstream.turns[-1])
    await client.step(5)
    last = await until_compacted(client, upstream)
    listed = await client.request("GET", f"/conversations/{client.conversation}/items?order=asc&limit=100")
    assert meanings(listed.body["data"]) == meanings(client.history)
    assert last.response["conversation"] == {"id": client.conversation}


async def test_items_added_to_or_deleted_from_a_conversation_reach_the_model(start, upstream):
    _, client = await start("conversation")
    await until_compacted(client, upstream)
    await client.finish()
    path = f"/conversations/{client.conversation}/items"
    added = await client.request("POST", path, {"items": [items.user("Added aside.")]})
    await client.ask("Go on.")
    assert "Added aside." in upstream.turns[-1].text
    await client.step(20)
    await client.request("DELETE", f"{path}/{added.body['first_id']}")
    await client.step(20)
    assert "Added aside." not in upstream.turns[-1].text


async def test_a_turn_that_the_conversation_did_not_take_is_not_reported_as_done(start, upstream):
    _, client = await start("conversation")
    made = await until_compacted(client, upstream)
    upstream.intercept = lambda call: error_answer(500) if "items" in call.body else None
    assert (await client.step(20, check=False)).error["code"] == "conversation_not_saved"
    upstream.intercept = None
    assert window_of(await client.step(20)) == window_of(made)
    assert meanings(upstream.account(client.key).conversations[client.conversation]) == meanings(client.history)


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_passing_failure_to_list_a_conversation_is_an_error_to_retry(start, upstream, restarted):
    _, client = await start("conversation")
    made = await until_compacted(client, upstream)
    if restarted:
        client.url = (await start())[0].url
    asked = len(upstream.calls)
    upstream.intercept = lambda call: error_answer(429) if call.path.endswith("/items") else None
    reply = await client.step(20, check=False)
    assert (reply.status, reply.error["code"]) == (503, "conversation_unavailable")
    assert reply.headers.get("x-should-retry") != "false"
    assert len(upstream.calls) == asked
    upstream.intercept = None
    assert window_of(await client.step(20)) == window_of(made)


async def test_an_unknown_conversation_gets_the_upstreams_error(start):
    _, client = await start("conversation")
    client.conversation = "conv_unknown"
    reply = await client.step(check=False)
    assert (reply.status, reply.error["message"]) == (404, "Conversation with id 'conv_unknown' not found.")


async def test_an_overflow_that_refuses_a_background_response_is_healed(start, upstream):
    upstream.window = WINDOW
    _, client = await start("chain", window=None)
    await client.step()
    for _ in range(10):
        await background_step(client, STEP)
    assert len(upstream.refusals) == 1


async def test_another_end_user_on_a_chain_is_not_given_the_first_ones_checkpoint(start, upstream):
    upstream.summarise = lambda call: f"Summary for {call.body['user']}."
    _, client = await start("chain", user="alice")
    await until_compacted(client, upstream)
    await client.step(20, user="bob")
    assert "Summary for bob." in checkpoint_in(upstream.turns[-1])


def with_images():
    """A history with an image from the user and a screenshot, and their URLs."""
    attached, shot = items.screenshot("attached"), items.screenshot("screen")
    said = {"role": "user", "content": [{"type": "input_text", "text": "Make it look like this."}, attached]}
    return [said, *items.computer_step(shot)], [attached["image_url"], shot["image_url"]]


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_conversations_images_reach_the_model_after_a_checkpoint(start, upstream, restarted):
    _, client = await start("conversation")
    await until_compacted(client, upstream)
    await client.finish()
    given, urls = with_images()
    await client.send(*given)
    if restarted:
        client.url = (await start())[0].url
    await client.step(20)
    assert [part["image_url"] for part in upstream.turns[-1].images] == urls
    await until_compacted(client, upstream)
    assert len(upstream.summaries) == 2
    assert not upstream.refusals


@pytest.mark.parametrize("transport", ["chain", "conversation"])
async def test_a_history_that_is_read_back_keeps_what_listings_give_only_on_request(start, upstream, transport):
    ran = {"type": "code_interpreter_call", "id": "ci_1", "outputs": [{"type": "logs", "logs": "The total is 4071."}]}
    found = {"type": "file_search_call", "id": "fs_1", "results": [{"text": "Clause 9 applies."}]}
    given, urls = with_images()
    running, client = await start(transport)
    client.url = upstream.url
    await client.send(*given, ran, found, items.user(TASK))
    client.url = running.url
    await until_compacted(client, upstream)
    assert not upstream.refusals
    [summary] = upstream.summaries
    assert [part["image_url"] for part in summary.images] == urls
    assert "The total is 4071." in summary.text
    assert "Clause 9 applies." in summary.text


async def test_a_turn_is_added_to_a_conversation_that_was_locked_for_a_moment(start, upstream):
    _, client = await start("conversation")
    await until_compacted(client, upstream)
    upstream.locks = 1
    await client.step(20)
    assert [call.refusal.code for call in upstream.requests if call.refusal] == ["conversation_locked"]
    assert meanings(upstream.account(client.key).conversations[client.conversation]) == meanings(client.history)


async def test_a_conversation_that_is_locked_to_listings_is_not_sent_without_its_checkpoint(start, upstream):
    _, client = await start("conversation")
    made = await until_compacted(client, upstream)
    locked = 400, "Another process is operating on this conversation.", "conversation_locked"
    upstream.intercept = lambda call: error_answer(*locked) if call.request.method == "GET" else None
    asked = len(upstream.calls)
    reply = await client.step(20, check=False)
    assert len(upstream.calls) == asked
    assert (reply.status, reply.error["code"]) == (503, "conversation_unavailable")
    upstream.intercept = None
    assert window_of(await client.step(20)) == window_of(made)


async def test_a_lock_before_any_checkpoint_is_the_clients_to_see(start, upstream):
    _, client = await start("conversation")
    await client.step()
    upstream.locks = 100
    reply = await client.step(check=False)
    assert (reply.status, reply.error["code"]) == (400, "conversation_locked")
