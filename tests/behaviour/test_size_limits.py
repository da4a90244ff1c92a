"""Other refusals that compaction can cure: unlisted words, bytes, images and a minute's tokens."""

import pytest
from aiohttp import web

from tests.behaviour.doors import by_doors
from tests.behaviour.helpers import (
    STEP,
    WINDOW,
    check_one_response,
    checkpoint_in,
    conversation_of,
    events,
    turns,
    window_of,
)
from tests.support import dialects, items
from tests.support.agent import TASK
from tests.support.upstream import SUMMARY, error_answer, tool_loop

ROOMY = 100_000  # tokens: no test here fills it
MOST_BYTES, SHOT_BYTES, MOST_IMAGES = 100_000, 15_000, 6


def refuse_turns(upstream, *error, **more):
    upstream.intercept = lambda call: error_answer(*error, **more) if call in upstream.turns else None


async def check_goes_whole(running, agent, upstream, steps):
    """Another conversation of the tenant, larger than the one refused, is not compacted. Returns its answer."""
    upstream.intercept = None
    reply = await (await agent(running.url)).send(*items.history(steps, STEP, "bystander", "Another task."))
    assert window_of(reply) == "0"
    return reply


async def check_nothing_learned(running, agent, upstream, steps=20):
    reply = await check_goes_whole(running, agent, upstream, steps)
    assert [turn.limit_tokens for turn in await turns(running, conversation_of(reply))] == [ROOMY]


async def test_an_overflow_in_unlisted_words_is_healed_and_learned(door, upstream):
    upstream.window, upstream.overflow = WINDOW, "unlisted"
    client = await door.open(window=None)
    for reply in await client.grow(28, STEP):
        check_one_response(reply)
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert len(upstream.refusals) <= 2, "once could be a passing fault, but twice is a lesson"


async def test_unlisted_words_get_one_smaller_resend_and_no_more(start, upstream, agent):
    running, client = await start(window=ROOMY)
    refuse_turns(upstream, 400, dialects.UNLISTED)
    history = items.history(12, STEP)
    reply = await client.send(*history, check=False)
    assert (reply.status, reply.error["message"]) == (400, dialects.UNLISTED)
    assert len(upstream.turns) == 2
    assert len(upstream.turns[1].raw) < len(upstream.turns[0].raw)
    assert not await events(running)

    await check_nothing_learned(running, agent, upstream)
    assert window_of(await client.send(*history)) == "0"


@pytest.mark.parametrize(("accepted", "steps"), [(0, 3), (14, 12)], ids=["small", "smaller_than_one_accepted"])
async def test_unlisted_words_pass_where_size_is_an_unlikely_cause(start, upstream, agent, accepted, steps):
    running, client = await start(window=ROOMY)
    await (await agent(running.url)).send(*items.history(accepted, STEP, 1, "Another task."))
    refuse_turns(upstream, 400, dialects.UNLISTED)
    reply = await client.send(*items.history(steps, STEP), check=False)
    assert (reply.status, reply.error["message"]) == (400, dialects.UNLISTED)
    assert len(upstream.calls) == 2


@pytest.mark.parametrize("other", [{"key": "sk-other"}, {"model": "another"}], ids=["tenant", "model"])
async def test_what_another_tenant_or_model_was_allowed_is_no_evidence(start, upstream, agent, other):
    running, client = await start(window=ROOMY)
    await (await agent(running.url, **other)).send(*items.history(14, STEP, 1, "Another task."))
    upstream.window, upstream.overflow = 5_000, "unlisted"
    assert window_of(await client.send(*items.history(12, STEP))) != "0"


OTHER_CAUSES = {
    "value": (400, "Invalid value: 'loud'. Supported values are: 'low', 'medium', and 'high'.", "invalid_value"),
    "parameter": (400, "Unsupported parameter: 'temperature' is not supported with this model."),
    "schema": (400, "Invalid schema for function 'shell': 'additionalProperties' is required to be false."),
    "pairing": (400, "No tool output found for function call call_1."),
    "policy": (400, "Invalid prompt: your prompt was flagged as potentially violating our usage policy."),
    "filter": (400, "The response was filtered.", "content_filter"),
    "forbidden": (403, dialects.UNLISTED),
    "server": (500, dialects.UNLISTED),
    "quota": (429, "You exceeded your current quota, please check your plan.", "insufficient_quota"),
    "rate": (
        429,
        "Rate limit reached for test-model on tokens per min (TPM): Limit 30000, Used 28000, Requested 5800. "
        "Please try again in 7.6s.",
        "rate_limit_exceeded",
    ),
}


@pytest.mark.parametrize("cause", OTHER_CAUSES)
async def test_an_error_with_another_cause_passes_at_once(start, upstream, agent, cause):
    running, client = await start(window=ROOMY)
    refuse_turns(upstream, *OTHER_CAUSES[cause], headers={"retry-after": "8"})
    reply = await client.send(*items.history(12, STEP), check=False)
    assert (reply.status, reply.error["message"]) == OTHER_CAUSES[cause][:2]
    assert reply.headers["retry-after"] == "8"
    assert len(upstream.calls) == 1
    await check_nothing_learned(running, agent, upstream)


def as_tool_output(shot):
    return items.tool_step([shot], "screenshot")


def as_message(shot):
    said = {"role": "user", "content": [{"type": "input_text", "text": "Now it looks like this."}, shot]}
    return [items.assistant("Show me."), said]


CARRIERS = {"responses": items.computer_step, "chat": as_message, "messages": as_message}


async def look_around(client, upstream, steps, carrier=items.computer_step):
    """Each step brings a screenshot, which the model must be given along with the task."""
    upstream.script = lambda call: "Seen."
    await client.ask(TASK)
    for number in range(steps):
        shot = items.screenshot(f"{client.seed}/{number}", SHOT_BYTES)
        check_one_response(await client.send(*carrier(shot)))
        assert upstream.turns[-1].images[-1]["image_url"] == shot["image_url"]
        assert TASK in upstream.turns[-1].text


LIMITS = {"bytes": {"most_bytes": MOST_BYTES}, "images": {"most_images": MOST_IMAGES}}
by_measure = pytest.mark.parametrize("measure", LIMITS)


@by_measure
@pytest.mark.parametrize("carrier", [items.computer_step, as_tool_output, as_message])
async def test_a_limit_in_bytes_or_images_is_met_once_and_then_kept_ahead_of(start, upstream, measure, carrier):
    vars(upstream).update(LIMITS[measure])
    _, client = await start(window=ROOMY)
    await look_around(client, upstream, 20, carrier)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert [call.purpose for call in upstream.refusals] == ["turn"]
    assert len(upstream.summaries) <= 7, "each checkpoint leaves room for several steps"


async def test_screenshots_go_past_a_limit_on_images_by_every_door(door, upstream):
    upstream.most_images = MOST_IMAGES
    await look_around(await door.open(window=ROOMY), upstream, 16, CARRIERS[door.format])
    assert len(upstream.refusals) == 1


async def test_screenshots_go_past_a_limit_in_bytes_by_every_door(door, upstream):
    """Where the client sends only what is new, Foldline's own request is the first to meet the limit."""
    upstream.most_bytes = MOST_BYTES
    client = await door.open()
    await look_around(client, upstream, 12, CARRIERS[door.format])
    upstream.script = tool_loop
    await client.ask("Now read the code.")
    await client.grow(8, STEP)
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])


@by_measure
async def test_a_history_far_past_the_limit_arrives_at_once(start, upstream, measure):
    vars(upstream).update(LIMITS[measure])
    _, client = await start(window=ROOMY)
    shots = [items.screenshot(number, SHOT_BYTES) for number in range(40)]
    await client.send(items.user(TASK), *(item for shot in shots for item in items.computer_step(shot)))
    last = upstream.turns[-1]
    assert last.images[-1]["image_url"] == shots[-1]["image_url"]
    assert TASK in last.text
    assert SUMMARY in checkpoint_in(last)


@by_measure
async def test_a_limit_in_bytes_or_images_is_the_tenants_and_leaves_its_token_limit_alone(
    start, upstream, agent, measure
):
    vars(upstream).update(LIMITS[measure])
    running, client = await start(window=ROOMY)
    await look_around(client, upstream, 8)
    # A limit in bytes is recorded as the tokens that fit in it, so there the recorded limit does change.
    check = check_goes_whole if measure == "bytes" else check_nothing_learned
    await check(running, agent, upstream, steps=10)  # more tokens than was refused, in fewer bytes
    await look_around(await agent(running.url, seed=1), upstream, 10)
    assert len(upstream.refusals) == 1


@pytest.mark.parametrize("page", ["", "<html><h1>413 Request Entity Too Large</h1></html>"], ids=["empty", "html"])
async def test_a_gateways_413_is_healed(start, upstream, page):
    upstream.intercept = lambda call: (
        web.Response(status=413, text=page, content_type="text/html") if len(call.raw) > MOST_BYTES else None
    )
    _, client = await start(window=ROOMY)
    await look_around(client, upstream, 14)
    assert sum(len(call.raw) > MOST_BYTES for call in upstream.calls) == 1


async def test_text_too_is_compacted_for_a_limit_in_bytes(start, upstream):
    upstream.most_bytes = 30_000
    _, client = await start(window=ROOMY)
    await client.grow(24, STEP)
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert len(upstream.refusals) == 1


async def test_one_image_that_is_too_large_gets_the_upstreams_error_and_teaches_nothing(start, upstream, agent):
    upstream.most_bytes = MOST_BYTES
    running, client = await start(window=ROOMY)
    reply = await client.send(as_message(items.screenshot(0, 2 * MOST_BYTES))[1], check=False)
    assert (reply.status, reply.error["type"]) == (413, "request_too_large")
    assert not await events(running)
    await check_nothing_learned(running, agent, upstream)


@by_doors("responses", "chat")
async def test_a_request_over_a_minutes_tokens_is_compacted(door, upstream):
    upstream.tokens_a_minute = WINDOW
    client = await door.open(window=ROOMY)
    await client.grow(20, STEP)
    assert TASK in upstream.turns[-1].text
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert [call.purpose for call in upstream.refusals] == ["turn"]


async def test_a_summary_request_stays_within_a_minutes_tokens(start, upstream):
    upstream.tokens_a_minute = WINDOW
    _, client = await start(window=ROOMY)
    await client.send(*items.history(40, STEP, task=TASK))
    assert SUMMARY in checkpoint_in(upstream.turns[-1])
    assert [call.purpose for call in upstream.refusals] == ["turn"]
