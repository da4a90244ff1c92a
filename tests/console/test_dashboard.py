"""The dashboard over HTTP, on stores written by hand."""

import re
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from foldline.console import chart, sessions
from foldline.console.dashboard import dashboard
from foldline.store.queries import TurnSize
from foldline.store.records import DOLLAR
from tests.console.invented import invent
from tests.store.samples import conversation, event, turn
from tests.support.proxies import run_foldline

TOKEN, A, B = "open-sesame", "a" * 16, "b" * 16


@pytest.fixture
async def client(store):
    app = web.Application()
    app.add_subapp("/ui/", dashboard(store, TOKEN))
    async with TestClient(TestServer(app)) as client:
        yield client


async def html(client, path, status=200):
    response = await client.get(f"/ui/{path}")
    assert response.status == status
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    return await response.text()


async def test_every_page_needs_the_token(client, store):
    window = invent(store, A, 5, every=2, label="private")
    paths = ["", f"conversations/{A}", f"conversations/{A}/history", f"checkpoints/{window}"]
    paths += [f"conversations/{A}/history/1", f"checkpoints/{window}/after/1", "nowhere"]
    for path in paths:
        for query in ("", "?token=", "?token=open", "?token=%ff%C3%A9"):
            assert "private" not in await html(client, path + query, 401)
    entry = await client.get(f"/ui/?q=x&token={TOKEN}", allow_redirects=False)
    cookie = entry.headers["Set-Cookie"]
    assert (entry.status, entry.headers["Location"]) == (303, "/ui/?q=x")
    assert ("HttpOnly" in cookie, "SameSite=Lax" in cookie, TOKEN in cookie) == (True, True, False)
    for path in paths[:-1]:
        assert A in await html(client, path)
    client.session.cookie_jar.clear()
    assert (await client.get("/ui", headers={"Cookie": cookie.partition("=")[0] + "=guess"})).status == 401


async def test_odd_addresses_and_a_failed_store_get_a_page(client, store):
    invent(store, A, 1)
    await html(client, f"?token={TOKEN}")
    for path in (
        "nowhere",
        "conversations/0",
        "conversations/%00%ff",
        f"checkpoints/{A}",
        f"conversations/{A}/history/2",
    ):
        assert "Not found" in await html(client, path, 404)
    for number in ("0", "-1", "-", "²", "9" * 5_000):
        assert "output" in await html(client, f"conversations/{A}/history?page={number}")
    store.close()
    assert "cannot be read" in await html(client, "", 503)


async def test_paging_visits_each_conversation_once(client, store):
    store.commit([conversation(f"{n:016x}", updated_at=n // 7, label="even" * (n % 2 == 0)) for n in range(230)])
    seen, link = [], f"?q=even&token={TOKEN}"
    while link:
        text = await html(client, link)
        seen += re.findall(r'href="/ui/conversations/(\w+)', text)
        link = "".join(re.findall(r'href="/ui/([^"]*)">Older', text)).replace("&amp;", "&")
    assert seen == [f"{n:016x}" for n in range(228, -1, -2)]


async def test_savings_are_net_of_own_calls(client, store):
    spent = turn("t", conversation=A, at=4e9, raw_tokens=10_000, sent_tokens=2_000, input_tokens=2_000)
    own = turn("s", conversation=A, at=4e9, purpose="summary", input_tokens=500)
    store.commit([conversation(A, root=A), spent, own])
    for path in (f"?token={TOKEN}", f"conversations/{A}"):
        assert "<strong>7.5k</strong>75% of" in await html(client, path)


def test_a_long_chart_comes_in_stretches_drawn_to_scale():
    steps = [TurnSize(n, n, 9_000 if n == 12_333 else 1_000, 10_000, f"w{n // 250}") for n in range(20_000)]
    events = [event(str(n), at=n + 0.5, checkpoint=f"w{n // 250}") for n in range(0, 20_000, 250)]
    drawn = chart.Chart(steps, events, 13_000)
    points = [tuple(map(float, point.split())) for point in drawn.sent[1:].split("L")]
    ticks = {text: y for y, text in drawn.y_ticks}
    x, y = min(points, key=lambda point: point[1])
    assert (x - chart.LEFT) / (chart.RIGHT - chart.LEFT) == pytest.approx(1 / 3, abs=0.001)
    assert (ticks["0"] - y) / (ticks["0"] - ticks["10k"]) == pytest.approx(0.9, abs=0.01)
    assert drawn.limit == f"M{chart.LEFT:.1f} {ticks['10k']}H{chart.RIGHT}"
    assert [(x, mark.id) for x, mark in drawn.marks] == [(points[n][0], str(12_000 + n)) for n in (0, 250, 500, 750)]
    assert [chart.Chart(steps, [], until).turns for until in (0, 10**9)] == [range(1_000), range(19_000, 20_000)]


def test_the_chart_gives_each_limit_of_a_model_switch():
    limits = [10_000] * 3 + [900_000] * 3 + [6_000] * 3
    drawn = chart.Chart([TurnSize(n, 3_000, 3_000, limit, "") for n, limit in enumerate(limits)], [], 9)
    ticks = {text: y for y, text in drawn.y_ticks}
    assert drawn.limits == [10_000, 900_000, 6_000]
    assert drawn.limit == f"M0.0 {ticks['10k']}H31.25M68.75 {ticks['6k']}H100"


async def test_a_session_ends_at_sign_out_on_every_replica_and_by_itself(client, store, monkeypatch):
    async def sign_in():
        entry = await client.post("/ui/?q=x", data={"token": TOKEN}, allow_redirects=False)
        client.session.cookie_jar.clear()
        assert entry.headers["Location"] == "/ui/?q=x"
        return {"Cookie": entry.headers["Set-Cookie"].partition(";")[0]}

    async def statuses(*cookies):
        return [(await client.get("/ui/", headers=cookie)).status for cookie in cookies]

    first, second = await sign_in(), await sign_in()
    prolonged = {"Cookie": second["Cookie"].replace("=", "=9")}
    assert await statuses(first, second, prolonged) == [200, 200, 401]
    await client.post("/ui/sign-out", headers=first)
    assert await statuses(first, second) == [401, 200]
    replica = sessions.SignIns(store, TOKEN)
    assert [replica.is_live(cookie["Cookie"].partition("=")[2]) for cookie in (first, second)] == [False, True]
    later = time.time() + 12 * 3_600 + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert await statuses(second) == [401]


async def test_a_chosen_account_has_its_own_bill(client, store):
    spent = {"at": time.time(), "priced": True, "input_tokens": 1_000, "cached_tokens": 600, "cache_write_tokens": 300}
    costs = {"input_cost": DOLLAR, "cached_cost": DOLLAR // 2, "cache_write_cost": 2 * DOLLAR, "saved_cost": 4 * DOLLAR}
    for id, account in ((A, "ops"), (B, "web")):
        store.commit(
            [conversation(id, root=id, account=account), turn(id, conversation=id, account=account, **spent | costs)]
        )
    own = {"purpose": "summary", "at": time.time(), "priced": True, "output_tokens": 10, "output_cost": DOLLAR}
    store.commit([turn("own", conversation=A, account="ops", **own)])
    store.commit(
        [conversation("local", account="lab"), turn("free", conversation="local", account="lab", at=time.time())]
    )

    async def figures(query):
        return re.findall(r"<strong>(.*?)</strong>", await html(client, query))[:2]

    assert await figures(f"?token={TOKEN}") == ["$8.00+", "$7.00"]
    assert await figures("?account=ops") == await figures(f"conversations/{A}") == ["$4.50", "$3.00"]
    assert await figures("?account=lab") == ["unknown", "0"]
    chosen = await html(client, "?account=ops")
    assert [text in chosen for text in (B, "$0.50 for 600", "$2.00 for 300", "$1.00 for 100")] == [0, 1, 1, 1]


async def test_turns_in_shadow_are_no_saving_once_it_is_live(client, store):
    counts = {"conversation": A, "raw_tokens": 5_000, "input_tokens": 5_000}
    shadowed = [turn(str(n), at=time.time() - 9, shadow=True, sent_tokens=2_000, **counts) for n in range(31)]
    store.commit([conversation(A, root=A), *shadowed, turn("live", at=time.time(), sent_tokens=1_140, **counts)])
    for path in (f"?token={TOKEN}", f"conversations/{A}"):
        assert re.findall(r"<strong>(.*?)</strong>", await html(client, path))[1:3] == ["3.86k", "93k"]


async def test_the_link_that_the_command_prints_opens_the_dashboard(proxy, cli):
    running = await proxy()
    printed = await run_foldline("dashboard", "--store", cli.path, "--url", running.url)
    assert printed.stdout == running.dashboard_url + "\n"


async def test_an_account_shows_what_is_left_of_its_quota(client, store):
    spent = turn("t", conversation=A, at=time.time(), input_tokens=400, quota='{"account": 1000, "period": "month"}')
    store.commit([conversation(A, root=A), spent])
    assert "quota for the month: 600 of 1,000 tokens" in await html(client, f"?account=acct&token={TOKEN}")


@pytest.mark.parametrize("oversize", [True, False])
async def test_no_loss_is_shown_against_a_run_that_would_have_overflowed(client, store, oversize):
    owner = {"conversation": A, "root": A, "at": time.time()}
    calls = [turn("1", oversize=oversize, **owner), turn("2", purpose="summary", input_tokens=500, **owner)]
    store.commit([conversation(A, root=A), *calls])
    await client.get(f"/ui/?token={TOKEN}")
    for page in (await html(client, f"conversations/{A}"), (await html(client, "")).partition('id="conversations"')[2]):
        assert (">n/a<" in page, ">-500" in page) == (oversize, not oversize)
