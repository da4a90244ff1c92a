"""Costs, savings, price steps, quotas in money and denials. Expected amounts are worked out from the price lists."""

import csv
import io
import json
import random
from itertools import pairwise

import anthropic
import genai_prices
import openai
import pytest
from aiohttp import web

from foldline.formats.outcome import Usage
from foldline.policy import load_policy
from foldline.store import audit, queries
from foldline.store.records import DOLLAR
from foldline.upstream import pricing
from tests.behaviour.helpers import NOW, policy
from tests.support import items
from tests.support.proxies import run_foldline

HELLO = [{"role": "user", "content": "Hello."}]
RATES = "input = 2, cached = 0.2, cache_write = 2.5, output = 10"
PRICED = f'\n[models."test-*"]\nprice = {{ {RATES} }}\n'
STEPPED = f'[models."test-*"]\nprice = {{ {RATES}, step = {{ tokens = 20_000, input = 4, output = 15 }} }}\n'


def responses(size, cached, written, output):
    details = {"cached_tokens": cached, "cache_write_tokens": written}
    usage = {"input_tokens": size, "input_tokens_details": details, "output_tokens": output}
    return "/responses", {"id": "resp_1", "object": "response", "status": "completed", "output": [], "usage": usage}


def chat(size, cached, written, output):
    details = {"cached_tokens": cached, "cache_write_tokens": written}
    usage = {"prompt_tokens": size, "prompt_tokens_details": details, "completion_tokens": output}
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}
    return "/chat/completions", {"id": "c", "object": "chat.completion", "choices": [choice], "usage": usage}


def messages(fresh, cached, five_minutes, hour, output):
    usage = {
        "input_tokens": fresh,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": five_minutes + hour,
        "cache_creation": {"ephemeral_5m_input_tokens": five_minutes, "ephemeral_1h_input_tokens": hour},
        "output_tokens": output,
    }
    said = {"role": "assistant", "content": [{"type": "text", "text": "Hi."}], "stop_reason": "end_turn"}
    return "/messages", {"id": "msg_1", "type": "message", "usage": usage} | said


def answer_with(upstream, bodies):
    upstream.intercept = lambda call: web.json_response(next(bodies)) if call.request.method == "POST" else None


async def totals(running):
    await running.flush()
    assert list(audit.faults(running.store.database)) == []
    return queries.total([totals for _, totals in queries.grouped_usage(running.store.database, ["model"], 0)])


async def turns(running):
    await running.flush()
    [conversation] = queries.recent(running.store.database, 9)
    return queries.latest_turns(running.store.database, conversation.id, 999)


async def usage_command(running, tmp_path, *arguments):
    await running.flush()
    return (await run_foldline("usage", "--store", tmp_path / "store.db", *arguments)).stdout


# Dollars for a million tokens of input, cache reads, cache writes and output:
#   gpt-5.4            2.50, 0.25, as input, 15; past 272,000: 5, 0.50, as input, 22.50; flex: half
#   gpt-6-sol          2, 0.20, 2.50, 10; past 272,000: 4, 0.40, 5, 15
#   claude-sonnet-4-6  3, 0.30, 3.75 (6 for an hour), 15, at any size
@pytest.mark.parametrize(
    ("fields", "answer", "dollars"),
    [
        ({"model": "gpt-5.4"}, responses(272_000, 200_000, 0, 1_000), (0.18, 0.05, 0, 0.015)),
        ({"model": "gpt-5.4"}, responses(272_001, 200_000, 0, 1_000), (0.360005, 0.1, 0, 0.0225)),
        ({"model": "gpt-5.4", "service_tier": "flex"}, responses(100_000, 0, 0, 1_000), (0.125, 0, 0, 0.0075)),
        ({"model": "gpt-6-sol"}, responses(100_000, 60_000, 30_000, 2_000), (0.02, 0.012, 0.075, 0.02)),
        ({"model": "gpt-6-sol"}, chat(100_000, 60_000, 30_000, 2_000), (0.02, 0.012, 0.075, 0.02)),
        ({"model": "openai/gpt-6-sol"}, chat(300_000, 200_000, 90_000, 2_000), (0.04, 0.08, 0.45, 0.03)),
        ({"model": "claude-sonnet-4-6"}, messages(1_000, 50_000, 8_000, 0, 500), (0.003, 0.015, 0.03, 0.0075)),
        ({"model": "claude-sonnet-4-6"}, messages(1_000, 400_000, 8_000, 20_000, 500), (0.003, 0.12, 0.15, 0.0075)),
    ],
)
async def test_costs_agree_with_the_price_lists(start, upstream, fields, answer, dollars):
    running, client = await start(window=None)
    path, body = answer
    answer_with(upstream, iter([body]))
    request = {"input": HELLO} if path == "/responses" else {"messages": HELLO, "max_tokens": 9}
    assert (await client.request("POST", path, request | fields, {"anthropic-version": "2023-06-01"})).status == 200
    it = await totals(running)
    expected = [round(part * DOLLAR) for part in dollars]
    assert [it.input_cost, it.cached_cost, it.cache_write_cost, it.output_cost] == expected
    assert queries.cost(it) == sum(expected)


@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("gpt-5.5", "https://api.openai.com/v1"),
        ("gpt-6.1-sol", "https://api.openai.com/v1"),
        ("claude-sonnet-4-5", "https://api.anthropic.com/v1"),
        ("gemini-2.5-pro", "https://generativelanguage.googleapis.com/v1beta/openai"),
        ("anthropic/claude-haiku-4.5", "https://openrouter.ai/api/v1"),
    ],
)
def test_the_arithmetic_is_the_librarys(model, url):
    prices, rng = pricing.price_list(load_policy("default"), model, url), random.Random(1)
    for _ in range(30):
        fresh, cached, short, hour, output = (rng.randrange(130_000) for _ in range(5))
        size, written = fresh + cached + short + hour, short + hour
        theirs = genai_prices.Usage(
            input_tokens=size,
            cache_read_tokens=cached,
            cache_write_tokens=written,
            cache_write_1h_tokens=hour,
            output_tokens=output,
        )
        expected = genai_prices.calc_price(theirs, model, provider_api_url=url).total_price * DOLLAR
        assert sum(prices.cost(Usage(size, cached, output, written, hour))) == pytest.approx(float(expected), abs=4)


async def test_an_unknown_price_is_not_zero_and_a_local_model_is_not_its_makers(start, tmp_path):
    running, client = await start(model="deepseek-chat")
    await client.step()
    assert queries.cost(await totals(running)) is None
    assert json.loads(await usage_command(running, tmp_path, "--json"))["total"]["cost_usd"] is None
    assert "unknown" in await usage_command(running, tmp_path)


async def test_a_saving_is_net_of_the_cache_write_that_a_checkpoint_causes(start, upstream):
    running, client = await start(window=None, policy=policy('producer = "baseline"') + PRICED)
    complete, warm = upstream.complete, 0

    def with_a_cache(call, output):
        nonlocal warm
        done = complete(call, output)
        usage = call.response["usage"]
        size = usage["input_tokens"]
        cached, warm = (warm if size > warm else 0), size
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": size - cached}
        return done

    upstream.complete = with_a_cache
    await client.grow(12, 3_000)
    await client.step(3_000, headers=NOW)
    await client.grow(2, 3_000)
    calls = await turns(running)
    first = next(turn for turn in calls if turn.checkpoint)
    assert first.saved_cost < 0 < calls[-1].saved_cost
    # With no compaction, each request would have read the one before from the cache, and written the rest.
    raw = [0, *(turn.raw_tokens for turn in calls)]
    without = sum(200 * old + 2_500 * (new - old) for old, new in pairwise(raw))
    without += 10_000 * sum(turn.output_tokens for turn in calls)
    it = await totals(running)
    assert queries.net_saved_cost(it) == pytest.approx(without - queries.cost(it), abs=50_000)


async def test_nothing_is_saved_against_a_request_that_could_not_have_been_sent(start):
    running, client = await start(window=8_000, policy=policy() + PRICED)
    await client.grow(25, 600)
    calls, it = await turns(running), await totals(running)
    fitted = [turn for turn in calls if turn.purpose == "turn" and turn.raw_tokens <= 8_000]
    assert it.oversize_turns == 25 - len(fitted) > 5
    assert it.saved_tokens == sum(turn.raw_tokens - turn.sent_tokens for turn in fitted)
    assert it.own_cost > 0
    assert queries.net_saved_cost(it) == sum(turn.saved_cost for turn in fitted) - it.own_cost


@pytest.mark.parametrize("transport", ["history", "chat", "messages"])
async def test_compaction_stays_under_a_price_step_and_keeps_the_users_words(start, upstream, transport):
    running, client = await start(transport, window=None, policy=STEPPED)
    document = items.filler(7_000, "document")
    await client.ask(document)
    await client.grow(30, 1_200)
    calls = await turns(running)
    assert max(turn.input_tokens for turn in calls) <= 20_000
    events = queries.events(running.store.database, calls[0].conversation)
    assert len(events) >= 2
    assert {event.reason for event in events} == {"price_step"}
    checkpoint = running.store.checkpoint(calls[-1].checkpoint)
    assert json.dumps(document)[1:-1] in checkpoint.replacement.decode()


@pytest.mark.parametrize(
    ("window", "lines", "typed"),
    [(None, "", 30_000), (200_000, "", 10), (None, "defaults.avoid_price_step = false\n", 10)],
    ids=["a document past the step", "a chosen window", "policy"],
)
async def test_the_whole_window_is_used(start, window, lines, typed):
    running, client = await start(window=window, policy=lines + STEPPED)
    await client.ask(items.filler(typed, "document"))
    await client.grow(10, 3_000)
    calls = await turns(running)
    assert {(turn.purpose, turn.checkpoint) for turn in calls} == {("turn", "")}
    assert calls[-1].input_tokens > 20_000


def test_listed_price_steps_outlast_a_negotiated_price(tmp_path):
    (path := tmp_path / "policy.toml").write_text('[models]\n"*".window = 9000\n"gpt-5.4".price = {input=1, output=2}')
    given = load_policy(str(path))
    steps = [pricing.price_step(given, name) for name in ("gpt-5.4", "gpt-6.1-sol", "gpt-5", "claude-opus-5", "x")]
    assert steps == [272_000, 272_000, None, None, None]
    assert sum(pricing.price_list(given, "gpt-5.4").cost(Usage(1_000_000, 400_000, 1_000_000))) == 3 * DOLLAR
    assert given.limits("gpt-5.4").window == 9000


@pytest.mark.parametrize("kind", ["account", "conversation"])
async def test_a_quota_in_money_survives_a_restart_and_admits_no_unpriced_model(start, kind):
    rules = policy(f"quota.{kind}_usd = 0.02") + PRICED
    running, client = await start(window=None, policy=rules)
    assert (await client.step(check=False, model="local")).error["code"] == "unpriced_model"
    while (reply := await client.step(1_000, check=False)).ok:
        assert len(client.replies) < 40
    assert (reply.status, "of the quota of $0.02" in reply.error["message"]) == (429, True)
    costs = [turn.cost for turn in await turns(running)]
    assert sum(costs[:-1]) < 0.02 * DOLLAR <= sum(costs)
    client.url = (await start(window=None, policy=rules))[0].url
    assert (await client.step(1_000, check=False)).status == 429


async def test_usage_groups_writes_csv_and_shows_what_is_left(start, upstream, tmp_path):
    rules = 'account_header = "x-team"\n' + policy("quota.account_usd = 5", "quota.account = 1_000_000") + PRICED
    running, client = await start(window=None, policy=rules)
    asked = [("=SUM(A1)", "test-a"), ("=SUM(A1)", "test-b"), ("007", "test-a")]
    answer_with(upstream, (responses(100_000, 0, 0, 1_000)[1] for _ in asked))
    for team, model in asked:
        await client.request("POST", "/responses", {"model": model, "input": HELLO}, {"x-team": team})
    rows = csv.DictReader(io.StringIO(await usage_command(running, tmp_path, "--by", "account,model", "--csv")))
    found = [(row["account_name"], row["model"], row["cost_usd"]) for row in rows]
    assert sorted(found) == sorted((f"'{team}", model, "0.21") for team, model in asked)
    printed = await usage_command(running, tmp_path, "--by", "day", "--by", "model")
    assert "798,000 of 1,000,000 tokens, $4.58 of $5.00" in printed
    assert "$0.63" in printed


async def test_shadow_mode_says_who_would_have_hit_a_quota(start):
    running, client = await start(window=None, policy=policy("shadow = true", "deny = true", "quota.account = 3_000"))
    await client.grow(6, 1_000)
    spent, expected = 0, []
    for turn in (calls := await turns(running)):
        expected.append(spent >= 3_000)
        spent += turn.input_tokens + turn.output_tokens
    assert [turn.over_quota for turn in calls] == expected
    assert 0 < (await totals(running)).over_quota_turns == sum(expected) < 6


DENYING = """
account_header = "x-team"
rules = [
    { name = "costly", match.model = "*-pro", deny = "Use a smaller one." },
    { name = "left", match.account = "gone", deny = true },
    { name = "spent", match.account = "spent", quota.account = 0 },
]
"""


@pytest.mark.parametrize(
    ("team", "model", "status", "said"),
    [("a", "x-pro", 403, "x-pro.*costly.*smaller one"), ("gone", "x", 403, "denies"), ("spent", "x", 429, "quota")],
)
async def test_each_sdk_stops_at_a_refusal(start, upstream, team, model, status, said):
    running, _ = await start(policy=DENYING)
    options = {"api_key": "sk-test", "default_headers": {"x-team": team}}
    async with (
        openai.AsyncOpenAI(base_url=running.url, **options) as first,
        anthropic.AsyncAnthropic(base_url=running.url.removesuffix("/v1"), **options) as second,
    ):
        for call in (
            lambda: first.responses.create(model=model, input="Hello."),
            lambda: first.chat.completions.create(model=model, messages=HELLO),
            lambda: first.post("/completions", cast_to=object, body={"model": model, "prompt": "Hello."}),
            lambda: second.messages.create(model=model, messages=HELLO, max_tokens=9),
        ):
            with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=said) as raised:
                await call()
            assert raised.value.status_code == status
            assert raised.value.request.headers["x-stainless-retry-count"] == "0"
    assert upstream.requests == []


async def test_a_client_cannot_summarise_with_a_denied_model(start):
    _, client = await start(policy=DENYING)
    reply = await client.step(check=False, headers={"x-team": "a", "x-foldline-policy": "summary_model=x-pro"})
    assert (reply.status, reply.error["code"]) == (403, "denied_by_policy")


@pytest.mark.parametrize("client_name", ["opencode/1.19.5 ai-sdk/provider-utils/4.0.40", "QwenCode/0.24.4 (linux)"])
async def test_an_agent_that_retries_every_429_gets_a_402_with_no_figures(start, client_name):
    _, client = await start(policy=policy("quota.account = 500"), headers={"user-agent": client_name})
    await client.ask(items.filler(600, "task"))
    reply = await client.step(check=False)
    assert (reply.status, reply.error["code"]) == (402, "insufficient_quota")
    assert "This account has used the quota in" in reply.error["message"]
    assert not any(map(str.isdigit, reply.error["message"]))
