"""The model can search what was folded, and the client never learns of it."""

import re
from itertools import chain

import openai
import pytest

from tests.behaviour.doors import by_doors
from tests.behaviour.helpers import (
    NOW,
    RECALL,
    STEP,
    TRIGGER,
    check_one_response,
    checkpoint_in,
    conversation_of,
    extends,
    policy,
    recall_call,
    recalled,
    refusals_but_of_thinking,
    turns,
    until_compacted,
)
from tests.support import items
from tests.support.upstream import MODEL, SUMMARY, error_answer

FACT, JAPANESE = "the vault opens with marmalade sandwiches", "請求書の締め切りは来週の金曜日です"


async def fold_facts(client, upstream):
    upstream.queue(items.function_call("shell", command="vault status"))  # a file's lines may stay in the checkpoint
    await client.step()
    await client.step(output=f"{items.filler(100)}\n{FACT}\n{items.filler(100, 1)}\n{JAPANESE}\n")
    await until_compacted(client, upstream)
    assert FACT not in upstream.turns[-1].text
    return client


def shell():
    return items.function_call("shell", command="ls")


def commentary():
    return items.assistant("Let me look that up.") | {"phase": "commentary"}


def said(output, format="responses"):
    """The messages and the calls for the client, by their ids where the format has them."""
    shown = [item for item in output if item["type"] != "reasoning" and item.get("name") != RECALL]
    return [item["id"] if format == "responses" else items.text_of(item) for item in shown]


def check_invisible(reply):
    check_one_response(reply)
    assert RECALL not in str(reply.events or reply.body) and RECALL.encode() not in reply.raw


# Each gives the model's rounds for one request.
SHAPES = {
    "alone": lambda: [[recall_call("vault")], [shell()]],
    "after_reasoning": lambda: [[items.reasoning(), recall_call("vault")], [items.reasoning(), shell()]],
    "after_commentary": lambda: [[items.reasoning(), commentary(), recall_call("vault")], [shell()]],
    "before_own_call": lambda: [[items.reasoning(), recall_call("vault"), shell()]],
    "between_own_calls": lambda: [[items.reasoning(), shell(), recall_call("vault"), shell()]],
    "twice": lambda: [
        [items.reasoning(), recall_call("金曜日")],
        [items.reasoning(), recall_call("vault"), shell()],
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_recall_is_invisible_and_stays_in_the_models_context(door, upstream, shape):
    client = await fold_facts(await door.open(), upstream)
    rounds = SHAPES[shape]()
    upstream.queue(*rounds)
    reply = await client.step(20)

    check_invisible(reply)
    assert said(reply.output, door.format) == said(chain(*rounds), door.format)
    last_round = upstream.turns[-1]
    await client.step(20)
    assert extends(upstream.turns[-1], last_round)
    assert FACT in recalled(upstream.turns[-1])[-1]

    before = upstream.turns[-1]
    await door.restart()
    await client.step(20)
    assert extends(upstream.turns[-1], before)
    await until_compacted(client, upstream)
    assert len(upstream.summaries) == 2
    assert not upstream.refusals


async def test_usage_is_the_last_rounds_input_and_every_rounds_output(door, upstream):
    client = await fold_facts(await door.open(), upstream)
    upstream.queue([items.reasoning(30), recall_call("締め切り")], [items.reasoning(40), items.assistant("Friday.")])
    asked = {"stream_options": {"include_usage": True}} if door.name.endswith(("chat", "chat_strict")) else {}
    usage = (await client.step(20, **asked)).response["usage"]

    first, last = (turn.response["usage"] for turn in upstream.turns[-2:])
    assert JAPANESE in recalled(upstream.turns[-1])[0]
    assert usage["input_tokens"] == last["input_tokens"]
    assert usage["output_tokens"] == first["output_tokens"] + last["output_tokens"]
    if door.format == "messages":  # it reports neither a total nor reasoning
        return
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    thought = sum(each["output_tokens_details"]["reasoning_tokens"] for each in (first, last))
    assert usage["output_tokens_details"]["reasoning_tokens"] == thought


@by_doors("responses")
async def test_a_model_that_never_stops_recalling_is_made_to_answer(door, upstream):
    client = await fold_facts(await door.open(policy=policy("recall_rounds = 2")), upstream)
    upstream.script = lambda call: recall_call("vault") if RECALL in call.callable_tools else "I give up."
    asked = len(upstream.turns)
    reply = await client.step(20)

    check_invisible(reply)
    assert reply.text == "I give up."
    assert [turn.callable_tools for turn in upstream.turns[asked:]] == [["shell", RECALL]] * 2 + [["shell"]]
    assert "allowed_tools" not in str(reply.events or reply.body)
    await client.ask("Try again.")
    assert upstream.turns[asked + 3].callable_tools == ["shell", RECALL]
    assert all(turn.body["tools"] == upstream.turns[asked - 1].body["tools"] for turn in upstream.turns[asked:])
    assert not upstream.refusals


@pytest.mark.parametrize("transport", ["history", "history_plain", "chain", "websocket"])
@pytest.mark.parametrize("server", ["refuses", "ignores"])
async def test_recall_is_withdrawn_only_where_allowed_tools_does_not_work(start, upstream, transport, server):
    upstream.tool_choices = ("none",) if server == "refuses" else None
    _, client = await start(transport, policy=policy("recall_rounds = 2"))
    await fold_facts(client, upstream)
    upstream.script = lambda call: recall_call("vault") if RECALL in call.tool_names else "I give up."
    asked = len(upstream.turns)
    reply = await client.step(20)

    check_invisible(reply)
    assert reply.text == "I give up."
    tried, last = upstream.turns[asked + 2], upstream.turns[-1]
    assert (tried.tool_names, tried.callable_tools) == (["shell", RECALL], ["shell"])
    assert (last.tool_names, last.body.get("tool_choice")) == (["shell"], None)
    upstream.queue("Still here.")
    await client.ask("Try again.")


@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_the_last_round_of_recall_keeps_the_clients_mode_and_all_its_tools(start, upstream, mode):
    tools = [items.SHELL, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    _, client = await start(policy=policy("recall_rounds = 1"), tools=tools, tool_choice=mode)
    await fold_facts(client, upstream)
    upstream.queue(recall_call("vault"), shell())
    check_invisible(await client.step(20))
    last = upstream.turns[-1]
    assert RECALL in last.tool_names
    assert (last.body["tool_choice"]["mode"], last.callable_tools) == (mode, ["shell", "patch", "web_search"])


@by_doors("chat", "messages")
async def test_where_no_tool_can_be_forbidden_the_model_is_told_to_stop_and_then_loses_recall(door, upstream):
    client = await fold_facts(await door.open(policy=policy("recall_rounds = 2")), upstream)
    upstream.script = lambda call: recall_call("vault") if RECALL in call.callable_tools else "I give up."
    asked = len(upstream.turns)
    reply = await client.step(20)

    check_invisible(reply)
    assert reply.text == "I give up."
    answered = [turn for turn in upstream.turns[asked:] if not turn.refusal]
    assert [turn.callable_tools for turn in answered] == [["shell", RECALL]] * 3 + [["shell"]]
    assert recalled(answered[-1])[-1].startswith("No more searches")


async def test_a_cut_output_can_be_read_page_by_page(door, upstream):
    client = await door.open(policy=policy("recall_rounds = 2"))
    huge = "\n".join(f"row {number} of the ledger" for number in range(2_000))
    await client.step()

    def first_page(call):
        return recall_call(re.search(r"h:[0-9a-f]+", items.text_of(call.items[-1]))[0] + "@20000")

    def next_page(call):
        return recall_call(re.search(r"next page: (\S+)]", recalled(call)[-1])[1])

    upstream.queue(first_page, next_page, "Read.")
    check_invisible(await client.step(output=huge))
    pages = [page.partition("\n")[2].rpartition("\n")[0] for page in recalled(upstream.turns[-1])]
    assert all(pages)
    assert huge[20_000:].startswith("".join(pages))
    assert not upstream.refusals


async def test_results_never_overflow_a_nearly_full_window(door, upstream):
    client = await fold_facts(await door.open(), upstream)
    await client.step(3_300 - upstream.turns[-1].tokens - 150)
    upstream.queue(*([recall_call(word) for word in ("value", "line", "file")] for _ in range(4)), "Enough.")
    reply = await client.step(20)
    check_invisible(reply)
    assert reply.text == "Enough."
    await client.ask("Go on.")
    # Where recall can't be forbidden, a model that ignores "No room" fills the window, and that is healed.
    assert len(upstream.refusals) <= (door.format != "responses")


async def test_an_overflow_in_a_later_round_is_healed(door, upstream):
    client = await fold_facts(await door.open(), upstream)
    await client.grow(3, STEP)

    def shrink_then_recall(call):
        upstream.window = call.tokens
        return [items.reasoning(), commentary(), recall_call("vault")]

    upstream.queue(shrink_then_recall, [shell()])
    check_invisible(await client.step(20))
    assert FACT in recalled(upstream.turns[-1])[0]
    await client.step(20)
    assert len(refusals_but_of_thinking(upstream)) == 1


async def test_the_tool_is_offered_from_the_first_checkpoint_which_tells_of_it(start, upstream):
    _, client = await start()
    await until_compacted(client, upstream)
    *earlier, last = upstream.turns
    assert all(turn.tool_names == ["shell"] for turn in earlier)
    assert last.tool_names == ["shell", RECALL]
    assert RECALL in checkpoint_in(last)
    assert client.replies[-1].response["tools"] == [items.SHELL]


@pytest.mark.parametrize("options", [{"tools": []}, {"policy": policy("recall = false")}], ids=["no_tools", "policy"])
async def test_without_the_tool_nothing_speaks_of_it(start, upstream, options):
    _, client = await start(**options)
    await client.send(*items.history(12, STEP))
    assert checkpoint_in(upstream.turns[-1])
    assert RECALL.encode() not in upstream.turns[-1].raw


async def test_a_clients_own_tool_of_that_name_is_left_to_it(start, upstream):
    _, client = await start(tools=[items.SHELL, items.function_tool(RECALL, "The client's own.", "query")])
    await until_compacted(client, upstream)
    upstream.queue(call := recall_call("vault"))
    assert (await client.step(20)).output == [call]
    assert upstream.turns[-1].tool_names == ["shell", RECALL]


@pytest.mark.parametrize(
    "choice",
    [
        "none",
        "required",
        {"type": "function", "name": "shell"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "shell"}]},
    ],
    ids=["none", "required", "named", "allowed"],
)
async def test_tool_choice_reaches_the_model_unchanged(start, upstream, choice):
    _, client = await start(tool_choice=choice)
    await client.send(*items.history(12, STEP))
    assert checkpoint_in(upstream.turns[-1])
    assert upstream.turns[-1].body["tool_choice"] == choice


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_sdks_stream_helper_accepts_a_response_with_recall(start, upstream, shape):
    running, client = await start()
    await fold_facts(client, upstream)
    rounds = SHAPES[shape]()
    rounds[-1].append(items.assistant("Marmalade."))
    upstream.queue(*rounds)
    given = client.history + [items.function_output(call, "ok") for call in client.open_calls]
    async with (
        openai.AsyncOpenAI(base_url=running.url, api_key=client.key, max_retries=0) as sdk,
        sdk.responses.stream(model=MODEL, input=given, tools=[items.SHELL], store=False) as stream,
    ):
        texts = [event.snapshot async for event in stream if event.type == "response.output_text.delta"]
        final = await stream.get_final_response()
    assert texts[-1] == "Marmalade."
    assert [item.id for item in final.output if item.type != "reasoning"] == said(chain(*rounds))


async def test_every_round_is_in_foldlines_own_records(start, upstream):
    running, client = await start()
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES["after_reasoning"]())
    recorded = (await turns(running, conversation_of(await client.step(20))))[-2:]
    assert [turn.purpose for turn in recorded] == ["recall", "turn"]
    assert [turn.input_tokens for turn in recorded] == [turn.tokens for turn in upstream.turns[-2:]]


@pytest.mark.parametrize("transport", ["history", "history_plain"])
async def test_a_later_round_that_fails_ends_the_response_with_its_error(start, upstream, transport):
    _, client = await start(transport)
    await fold_facts(client, upstream)

    def recall_then_fail(call):
        upstream.intercept = lambda call: error_answer(429, "Slow down.", "rate_limit_exceeded")
        return [items.reasoning(), commentary(), recall_call("vault")]

    upstream.queue(recall_then_fail)
    reply = await client.step(20, check=False)
    assert reply.error["code"] == "rate_limit_exceeded"
    assert RECALL.encode() not in reply.raw
    upstream.intercept = None
    check_one_response(await client.step(20))


async def test_a_client_that_drops_reasoning_still_gets_the_exchange_spliced(start, upstream):
    _, client = await start()
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES["after_reasoning"]())
    await client.step(20)
    client.history = [item | {"id": None} for item in client.history if item["type"] != "reasoning"]
    await client.step(20)
    assert FACT in recalled(upstream.turns[-1])[0]


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_client_that_echoes_its_items_without_ids_gets_the_exchange_without_them(start, upstream, shape):
    """As OpenCode does. A hidden call's id would make the upstream ask for the id of its reasoning."""
    _, client = await start("history")
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES[shape]())
    await client.step(20)
    client.history = [{name: value for name, value in item.items() if name != "id"} for item in client.history]
    await client.step(20)
    assert any(FACT in result for result in recalled(upstream.turns[-1]))
    assert upstream.refusals == []


@pytest.mark.parametrize("transport", ["history", "chain", "conversation"])
async def test_a_history_that_held_recall_stays_valid_under_a_refreshed_credential(start, upstream, transport):
    """The reasoning that led to the hidden call is in the client's hands, and the exchange under the old account."""
    upstream.same_account["sk-new"] = "sk-test"
    _, client = await start(transport)
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES["after_reasoning"]())
    await client.step(20)
    client.key = "sk-new"
    await client.step(20)
    await until_compacted(client, upstream)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert len(upstream.refusals) <= 1, "it is mended once"


@pytest.mark.parametrize("transport", ["history", "chain", "websocket"])
@pytest.mark.parametrize("shape", ["after_reasoning", "before_own_call"])
@pytest.mark.parametrize("then", ["huge_result", "manual", "trigger", "served_trigger", "other_family"])
async def test_a_step_with_recall_can_be_compacted_at_once(start, upstream, transport, shape, then):
    upstream.compaction_trigger, upstream.families = then != "served_trigger", {"new": "2"}
    _, client = await start(transport, policy=policy('producer = "remote_v1"'))
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES[shape]())
    await client.step(20)
    if then.endswith("trigger"):
        reply = await client.send(items.function_output(client.open_calls[0], "ok"), TRIGGER)
        client.history = reply.output
    elif then == "manual":
        await client.disconnect()
        await client.step(20, headers=NOW)
    else:
        client.fields["model"] = "new" if then == "other_family" else MODEL
        await client.step(9_000 if then == "huge_result" else 20)
    await client.grow(2, 20)
    assert len(upstream.refusals) == (then == "served_trigger")


async def test_a_regenerated_answer_does_not_inherit_the_first_ones_exchange(start, upstream):
    _, client = await start()
    await fold_facts(client, upstream)
    upstream.queue([items.reasoning(), recall_call("vault")], "Yes.", [items.reasoning(), items.assistant("Yes.")])
    before = list(client.history)
    await client.ask("Is the vault shut?")
    client.history = before
    await client.ask("Is the vault shut?")
    await client.ask("Thanks.")
    assert not upstream.refusals


async def test_a_model_that_calls_recall_when_it_is_withdrawn_leaves_a_valid_history(door, upstream):
    client = await fold_facts(await door.open(policy=policy("recall_rounds = 1")), upstream)
    upstream.queue(*([items.reasoning(), recall_call("vault")] for _ in range(3)))
    check_invisible(await client.step(20))
    await client.ask("Well?")
    assert not refusals_but_of_thinking(upstream)


async def test_recall_works_where_the_final_output_is_left_empty(start, upstream):
    upstream.final_output = False
    _, client = await start()
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES["after_commentary"]())
    assert RECALL.encode() not in (await client.step(20)).raw
    await client.step(20)
    assert FACT in recalled(upstream.turns[-1])[0]


async def test_a_client_that_gives_its_tools_as_an_item_gets_recall_too(start, upstream):
    _, client = await start(tools=[])
    await client.send({"type": "additional_tools", "role": "developer", "tools": [items.SHELL]}, items.user("Go."))
    await fold_facts(client, upstream)
    upstream.queue(*SHAPES["alone"]())
    check_invisible(await client.step(20))
    assert FACT in recalled(upstream.turns[-1])[0]
