"""What is particular to interception. Each host is a fake on loopback."""

import asyncio
import base64
import gc
import os
import socket
import ssl
import stat
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from foldline.errors import ConfigError
from foldline.server.app import Options
from foldline.server.intercept.routes import ApiBase
from tests.intercept.door import intercepted, intercepting, opened
from tests.support.relays import listening, splice
from tests.support.upstream import MODEL, FakeUpstream

BODY = {"model": MODEL, "input": "Hello."}


@pytest.fixture(autouse=True)
def _no_outer_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def options(tmp_path):
    return Options(upstream="unused", port=0, window=4000, store=str(tmp_path / "store.db"))


@pytest.fixture
def through(options, stack):
    """`session, door = await through(*fakes)`: a client of a door that is configured for those fakes."""

    async def start(*fakes):
        door = await stack.enter_async_context(opened(options, [fake.url for fake in fakes]))
        session = aiohttp.ClientSession(proxy=door.origin, headers={"authorization": "Bearer sk-test"})
        return await stack.enter_async_context(session), door

    return start


def trusting(path):
    return ssl.create_default_context(cafile=path)


async def governed(answer):
    """Only Foldline refuses this header's value."""
    async with answer as got:
        return got.status == 400 and (await got.json())["error"]["code"] == "invalid_header"


def probe(session, url, **options):
    return session.post(url, json=BODY, headers={"x-foldline-compact": "?"} | options.pop("headers", {}), **options)


async def test_other_hosts_are_tunnelled_and_keep_their_own_certificate(through, upstream, secure):
    session, door = await through(upstream)
    assert not await governed(probe(session, f"{secure.url}/responses", ssl=trusting(secure.trusted)))
    assert len(secure.turns) == 1
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await session.get(f"{secure.url}/models", ssl=trusting(door.certificate))


async def test_other_paths_reach_the_host_unchanged(through, secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.trusted))
    session, door = await through(secure)
    secure.intercept = lambda call: web.Response(body=call.raw[::-1])
    url, trust = URL(secure.url).with_path("/account/a%20b", encoded=True).with_query(x="1"), trusting(door.certificate)
    async with session.put(url, data=b"\x00bytes", headers={"x-foldline-kept": "yes"}, ssl=trust) as answer:
        assert await answer.read() == b"setyb\x00"
    [seen] = [call.request for call in secure.requests]
    assert (seen.raw_path, seen.host, seen.headers["x-foldline-kept"]) == (url.raw_path_qs, url.authority, "yes")
    assert await governed(probe(session, f"{secure.url}/responses", ssl=trust))


async def test_an_untrusted_upstream_gets_no_request(through, secure):
    session, door = await through(secure)
    for path in ("/v1/models", "/account"):
        async with session.get(URL(secure.url).with_path(path), ssl=trusting(door.certificate)) as answer:
            assert answer.status == 502
    assert secure.requests == []


async def test_the_host_header_does_not_choose_the_upstream(through, upstream, stack):
    second = await stack.enter_async_context(FakeUpstream())
    stranger = await stack.enter_async_context(FakeUpstream())
    session, _ = await through(upstream, second)
    for reached, named in ((upstream, second), (second, stranger), (stranger, upstream)):
        headers = {"host": URL(named.url).authority}
        assert await governed(probe(session, f"{reached.url}/responses", headers=headers)) == (reached is not stranger)
        (await session.post(f"{reached.url}/responses", json=BODY, headers=headers)).release()
    assert [len(fake.turns) for fake in (upstream, second, stranger)] == [1, 1, 2]


async def test_a_client_that_connects_by_address_is_known_by_its_tls_name(options, secure, stack):
    base = URL(secure.url)
    door = await stack.enter_async_context(opened(options, [str(base.with_host("localhost"))]))
    async with aiohttp.ClientSession(proxy=door.origin) as session:
        url = base.with_host("127.0.0.1") / "responses"
        assert await governed(probe(session, url, ssl=trusting(door.certificate), server_hostname="localhost"))


async def test_no_spelling_of_the_path_passes_ungoverned(through, upstream):
    session, _ = await through(upstream)
    origin = URL(upstream.url).origin()
    for path in ("//v1//responses", "/%76%31/responses", "/V1/./responses/"):
        assert await governed(probe(session, URL(f"{origin}{path}", encoded=True)))
    async with session.post(URL(f"{origin}/other/../v1/responses", encoded=True), json=BODY) as answer:
        assert (answer.status, (await answer.json())["error"]["code"]) == (400, "invalid_path")
    assert upstream.calls == []


@pytest.mark.expects_fault("foldline")
async def test_a_failing_hook_does_not_let_the_request_past(through, upstream, monkeypatch):
    session, _ = await through(upstream)
    monkeypatch.setattr(ApiBase, "own_target", lambda *_: 1 / 0)
    with pytest.raises(aiohttp.ClientConnectionError):
        await session.post(f"{upstream.url}/responses", json=BODY)
    assert upstream.requests == []


@pytest.mark.parametrize("where", ["under the base", "elsewhere on the host", "on another host"])
async def test_an_answer_is_relayed_as_it_comes(through, upstream, stack, where):
    other, arrived = await stack.enter_async_context(FakeUpstream()), asyncio.Event()

    async def in_two_parts(call):
        await (stream := web.StreamResponse()).prepare(call.request)
        await stream.write(b"first")
        await arrived.wait()
        await stream.write(b"second")
        return stream

    upstream.intercept = other.intercept = in_two_parts
    session, _ = await through(upstream)
    urls = {"under the base": f"{upstream.url}/files", "on another host": other.url}
    async with asyncio.timeout(20), session.get(urls.get(where, URL(upstream.url).with_path("/logs"))) as answer:
        assert await answer.content.readexactly(5) == b"first"
        arrived.set()
        assert await answer.read() == b"second"


async def test_nothing_of_a_conversation_piles_up_in_mitmproxy(options, upstream, stack, agent):
    from mitmproxy.http import HTTPFlow

    proxy = await stack.enter_async_context(intercepted(replace(options, upstream=upstream.url)))
    await (await agent(proxy.url, "websocket")).grow(5)
    flows = [flow for flow in gc.get_objects() if type(flow) is HTTPFlow and flow.live and flow.websocket]
    assert {len(flow.websocket.messages) for flow in flows} == {1}


async def test_tunnels_go_through_the_networks_own_proxy(through, upstream, secure, stack, monkeypatch):
    asked = []

    async def outer(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        far = await asyncio.open_connection("127.0.0.1", URL(secure.url).port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await splice((reader, writer), far)

    monkeypatch.setenv("HTTPS_PROXY", f"http://me:pass@127.0.0.1:{await stack.enter_async_context(listening(outer))}")
    session, _ = await through(upstream)
    assert await governed(probe(session, f"{upstream.url}/responses"))
    assert not await governed(probe(session, f"{secure.url}/responses", ssl=trusting(secure.trusted)))
    [request] = asked
    assert request.startswith(f"CONNECT {URL(secure.url).authority} ".encode())
    assert base64.b64encode(b"me:pass") in request


async def test_it_does_not_take_itself_for_the_networks_proxy(options, upstream, secure, stack, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
    door = await stack.enter_async_context(opened(replace(options, port=port), [upstream.url]))
    async with aiohttp.ClientSession(proxy=door.origin) as session:
        assert (await session.get(f"{secure.url}/models", ssl=trusting(secure.trusted))).status == 200


async def test_clients_keep_their_roots_and_lose_an_exemption_for_the_api(through, upstream, secure, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(secure.trusted))
    monkeypatch.setenv("NO_PROXY", "intranet.test, 127.0.0.1")
    for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"):
        monkeypatch.delenv(name, raising=False)
    _, door = await through(upstream)
    own = door.certificate.read_text()
    bundles = {name: path_text(door.variables[name]) for name in door.variables if "CA" in name or "CERT" in name}
    assert bundles["NODE_EXTRA_CA_CERTS"] == own
    assert bundles["REQUESTS_CA_BUNDLE"] == own + secure.trusted.read_text()
    assert own in bundles["SSL_CERT_FILE"]
    assert bundles["SSL_CERT_FILE"].count("BEGIN CERTIFICATE") > 10
    assert not any("PRIVATE" in text for text in bundles.values())
    assert door.variables["NO_PROXY"] == door.variables["no_proxy"] == "intranet.test"


def path_text(path):
    return Path(path).read_text(encoding="utf-8")


async def test_the_ca_is_private_and_lasts_and_damage_is_named(options, upstream, tmp_path):
    folder, seen = tmp_path / "data" / "ca", set()
    for _ in range(2):
        async with intercepting(options, [upstream.url], folder) as door:
            seen.add(door.certificate.read_bytes())
    assert len(seen) == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, *folder.iterdir())} == {0o700, 0o600}
    (folder / "mitmproxy-ca.pem").write_text("cut short")
    with pytest.raises(ConfigError, match="is damaged; delete"):
        async with intercepting(options, [upstream.url], folder):
            pass
