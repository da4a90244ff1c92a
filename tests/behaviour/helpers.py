"""What the behavioural tests ask of a client, of the upstream's log and of the store."""

from foldline.store import queries
from tests.support import items

WINDOW, STEP = 4_000, 450  # tokens: a window holds about seven steps
MARK, RECALL = "[Foldline checkpoint]", "foldline_recall"
NOW, RESET = {"x-foldline-compact": "now"}, {"x-foldline-compact": "reset"}
ERROR = "ValueError: ledger 7 is out of balance"
TRIGGER = {"type": "compaction_trigger"}


def policy(*lines, **models):
    """TOML for these defaults and model windows. Nothing runs in the background, so calls come in a known order."""
    tables = [f'[models."{name}"]\n{entry}' for name, entry in models.items()]
    return "\n".join(["[defaults]", "background = false", *lines, *tables])


IN_ORDER = policy()


def is_checkpoint(item):
    return item.get("role") == "user" and items.text_of(item).startswith(MARK)


def checkpoint_in(call):
    """The text of the checkpoint message that the model was given, or ""."""
    return items.text_of([item for item in call.items if is_checkpoint(item)])


def of_type(given, kind):
    return [item for item in given if item.get("type") == kind]


def meanings(given):
    """Items without what the API adds when it stores them."""
    return [(item.get("type", "message"), item.get("role"), item.get("call_id"), items.text_of(item)) for item in given]


def extends(later, earlier):
    return meanings(later.items)[: len(earlier.items)] == meanings(earlier.items)


def recall_call(query):
    return items.function_call(RECALL, query=query)


def recalled(call):
    """The results of recall among what the model was given."""
    asked = {item["call_id"] for item in call.items if item.get("name") == RECALL}
    return [item["output"] for item in of_type(call.items, "function_call_output") if item["call_id"] in asked]


def refusals_but_of_thinking(upstream):
    """Anthropic refuses thinking once the prefix before it has changed. Foldline then sends the request without."""
    return [call for call in upstream.refusals if "bound to a different conversation" not in str(call.refusal)]


def conversation_of(reply):
    return reply.headers["x-foldline-conversation"]


def window_of(reply):
    return reply.headers["x-foldline-window"]


async def until_compacted(client, upstream, tokens=STEP, most=40):
    """Steps until the model is given something other than the last request with more at its end."""
    for _ in range(most):
        before = [turn for turn in upstream.turns if not turn.refusal][-1:]
        reply = await client.step(tokens)
        if before and len(client.replies) > 1 and not extends(upstream.turns[-1], before[0]):
            return reply
    raise AssertionError(f"no compaction in {most} steps")


async def fail_a_check(client, upstream):
    """Three steps, which leave ERROR unresolved."""
    await client.step()
    upstream.queue([items.reasoning(), items.function_call("shell", command="pytest tests/test_ledger.py")])
    await client.step(20)
    await client.step(output=f"Exit code: 1\n{ERROR}")


async def conversations(running):
    """Oldest first."""
    await running.flush()
    return sorted(queries.recent(running.store.database, 1_000), key=lambda found: found.created_at)


async def events(running):
    found = [
        event for each in await conversations(running) for event in queries.events(running.store.database, each.id)
    ]
    return sorted(found, key=lambda event: event.at)


async def turns(running, conversation):
    await running.flush()
    return queries.latest_turns(running.store.database, conversation, 1_000)


def check_one_response(reply):
    """A stream is one response, numbered without gaps, that ends as it was told."""
    assert reply.ok, reply.error
    if not reply.events:
        return
    kinds = [event["type"] for event in reply.events]
    assert kinds[0] == "response.created", kinds
    assert [kinds.count(kind) for kind in ("response.created", "response.completed", "error")] == [1, 1, 0], kinds
    numbers = [event["sequence_number"] for event in reply.events]
    assert numbers == list(range(len(numbers))), numbers
    ids = {event["response"]["id"] for event in reply.events if "response" in event}
    assert len(ids) == 1, ids
    added = [event for event in reply.events if event["type"] == "response.output_item.added"]
    assert [event["output_index"] for event in added] == list(range(len(reply.output))), added
    for event in reply.events:
        if "output_index" in event:
            assert reply.output[event["output_index"]]["id"] == (event.get("item_id") or event["item"]["id"]), event
    assert reply.response["output"] == reply.output, reply.response["output"]
