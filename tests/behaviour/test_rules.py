"""The organisation's rules are in every request, once, at a place that doesn't move."""

from tests.behaviour.helpers import STEP, extends, policy, until_compacted

RULE = "Deploy on Tuesdays only."
RULED = policy(f'pinned_rules = ["{RULE}"]')


def times_told(call):
    return f"{call.settings.get('instructions')}\n{call.text}".count(RULE)


async def test_rules_apply_from_the_first_request_on(door, upstream):
    client = await door.open(policy=RULED)
    await client.grow(3)
    assert extends(upstream.turns[2], upstream.turns[1]) and extends(upstream.turns[1], upstream.turns[0])
    await until_compacted(client, upstream)
    await door.restart()
    await client.grow(2)
    assert {times_told(call) for call in upstream.calls} == {1}
    assert RULE not in str(client.history)


async def test_a_chain_stays_a_chain_and_gets_rules_that_come_later(start, proxy, upstream):
    _, client = await start("chain")
    await client.grow(2, STEP)
    client.url = (await proxy(4_000, RULED)).url
    await client.grow(2, STEP)
    assert [times_told(call) for call in upstream.turns] == [0, 0, 1, 1]
    assert upstream.turns[-1].body["previous_response_id"]


async def test_a_chain_that_cannot_be_read_back_gets_them_once(agent, proxy, upstream):
    upstream.lists_input = False
    client = await agent(upstream.url, "chain")
    await client.finish()
    client.url = (await proxy(4_000, RULED)).url
    await client.grow(3)
    assert [times_told(call) for call in upstream.turns] == [0, 1, 1, 1]


async def test_shadow_mode_adds_none(start, upstream):
    _, client = await start(policy=f"{RULED}\nshadow = true")
    await client.grow(2)
    assert {times_told(call) for call in upstream.calls} == {0}
