"""A key reaches only the upstream that its client addressed."""

import pytest

from foldline.policy import PolicySource
from foldline.upstream.router import Router
from tests.behaviour.helpers import IN_ORDER, WINDOW, until_compacted
from tests.support.upstream import FakeUpstream


@pytest.fixture
async def other(stack):
    return await stack.enter_async_context(FakeUpstream(window=WINDOW))


def keys(fake):
    return {call.key for call in fake.requests}


async def test_with_no_flag_each_provider_gets_its_own_formats():
    router = Router(None, None, PolicySource("default"), 1)
    assert (router.default.name, router.anthropic.name) == ("https://api.openai.com/v1", "https://api.anthropic.com/v1")
    await router.close()


@pytest.mark.parametrize("spelling", ["origin", "url"])
async def test_anthropics_clients_go_to_their_own_upstream(proxy, agent, upstream, other, spelling):
    running = await proxy(WINDOW, IN_ORDER, anthropic_upstream=getattr(other, spelling))
    claude, gpt = await agent(running.url, "messages", key="sk-ant"), await agent(running.url, "chat", key="sk-oai")
    await claude.grow(2)
    await gpt.grow(2)
    await gpt.request("GET", "/models", headers={"anthropic-version": "2023-06-01", "authorization": "Bearer sk-ant"})
    assert (keys(upstream), keys(other)) == ({"sk-oai"}, {"sk-ant"})
    assert other.requests[-1].path == "/v1/models"


async def test_upstream_alone_takes_every_format(proxy, agent, upstream):
    running = await proxy(WINDOW, IN_ORDER)
    for transport in ("history", "chat", "messages"):
        await (await agent(running.url, transport)).step()
    assert [call.path for call in upstream.turns] == ["/v1/responses", "/v1/chat/completions", "/v1/messages"]


@pytest.mark.parametrize("transport", ["history", "websocket"])
async def test_a_named_upstream_gets_its_own_clients_and_their_summaries(proxy, agent, upstream, other, transport):
    running = await proxy(WINDOW, f'{IN_ORDER}\n[upstreams]\nLocal = "{other.url}"')
    await until_compacted(await agent(f"{running.origin}/local/v1", transport), other)
    assert other.summaries and not upstream.requests


async def test_one_key_has_another_account_at_each_upstream(proxy, agent, upstream, other):
    running = await proxy(WINDOW, f'{IN_ORDER}\n[upstreams]\nlocal = "{other.url}"')
    client = await agent(running.url)
    await until_compacted(client, upstream)
    client.url = f"{running.origin}/local/v1"
    await client.step()
    assert len(other.summaries) == 1


@pytest.mark.parametrize("prefix", ["/nobody/v1", "/openai", ""])
async def test_an_unknown_prefix_reaches_no_upstream(proxy, agent, upstream, prefix):
    reply = await (await agent((await proxy()).origin + prefix)).step(check=False)
    assert (reply.status, reply.error["code"], upstream.requests) == (404, "unknown_url", [])
