"""What counts as a tool's credential, and how a chain gets it back when the store doesn't hold it."""

import pytest

from tests.behaviour.helpers import conversation_of, conversations, policy, until_compacted, window_of
from tests.behaviour.test_credentials import KEY, MCP_HEADER, MCP_TOKEN, leaked, mcp_tool, offer, offered
from tests.support import items
from tests.support.agent import TASK

URL_KEY = "ZapSecret0123456789abcdef"


async def restart(start, running, client):
    await running.flush()
    running, _ = await start()
    client.url = running.url
    return running


@pytest.mark.parametrize("place", ["tools", "additional_tools"])
@pytest.mark.parametrize("url", ["http://{host}/s/{key}/mcp", "http://{host}?k={key}", "http://me:{key}@{host}/mcp"])
async def test_a_key_in_a_servers_url_goes_upstream_and_is_not_stored(start, upstream, tmp_path, url, place):
    url = url.format(host=upstream.origin.removeprefix("http://"), key=URL_KEY)
    running, client = await start()
    await offer(client, tool := {"type": "mcp", "server_label": "crm", "server_url": url}, place)
    await until_compacted(client, upstream)
    assert offered(upstream.turns[-1]) == [tool]
    assert await leaked(running, tmp_path, URL_KEY) == []


@pytest.mark.parametrize("is_folded", [False, True], ids=["recent", "folded"])
@pytest.mark.parametrize("place", ["opening", "additional_tools", "tool_search_output"])
async def test_a_chains_tool_has_its_credentials_after_a_restart(start, upstream, tmp_path, place, is_folded):
    running, client = await start("chain")
    await offer(client, mcp_tool(upstream), place)
    if is_folded:
        await until_compacted(client, upstream)
    last, asked = client.replies[-1], len(upstream.turns)
    running = await restart(start, running, client)
    reply = await client.step(20)
    assert (conversation_of(reply), window_of(reply)) == (conversation_of(last), window_of(last))
    await until_compacted(client, upstream)
    assert all(offered(call) == [mcp_tool(upstream)] for call in upstream.turns[asked:] + upstream.summaries)
    assert await leaked(running, tmp_path, MCP_TOKEN, MCP_HEADER) == []


async def test_a_chain_passes_through_where_its_tools_credentials_cannot_be_read_back(start, upstream):
    running, client = await start("chain")
    await offer(client, mcp_tool(upstream), "additional_tools")
    upstream.lists_input, upstream.window = False, 100_000
    await restart(start, running, client)
    await client.grow(3, 2_000)
    assert offered(upstream.turns[-1]) == [mcp_tool(upstream)]


async def test_a_harmless_header_of_a_tool_is_not_taken_out_of_the_users_words(start, upstream):
    tool = mcp_tool(upstream) | {"headers": {"X-Project": "billing-service-prod"}}
    _, client = await start(tools=[items.SHELL, tool])
    await client.ask(said := "Deploy billing-service-prod only.")
    await until_compacted(client, upstream)
    assert items.user(said)["content"] in [item.get("content") for item in upstream.turns[-1].items]


async def test_a_message_that_grows_when_it_is_redacted_is_kept(start, upstream):
    _, client = await start(policy=policy("redact = ['prod']"))
    await client.ask("Deploy prod only.")
    await until_compacted(client, upstream)
    assert "Deploy [redacted] only." in [items.text_of(item) for item in upstream.turns[-1].items]


async def test_a_random_value_in_an_unknown_header_beside_a_placeholder_is_a_credential(start, upstream, tmp_path):
    running, client = await start(key="unused", headers={"X-Gate-Pass": KEY})
    await client.ask(TASK)
    await client.step(output=f"PASS={KEY}")
    await until_compacted(client, upstream)
    assert await leaked(running, tmp_path, KEY) == []


@pytest.mark.parametrize(
    "header", ["X-MS-Client-Principal-Id", "X-Forwarded-Client-Cert", "X-Amzn-Oidc-Identity", "X-App-Id"]
)
async def test_a_gateways_identity_header_tells_callers_apart_beside_a_placeholder(start, agent, header):
    running, _ = await start()
    for seed, caller in enumerate(["caller-1", "caller-2", "caller-1"]):
        await (await agent(running.url, key="sk-no-key-required", headers={header: caller})).ask(f"Task {seed}")
    first, second, first_again = [each.account for each in await conversations(running)]
    assert first == first_again != second
