"""The dashboard over HTTP and in Chromium, on stores written by hand."""

import re
import shutil

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from playwright.async_api import async_playwright, expect

from foldline.console import chart
from foldline.console.dashboard import dashboard
from foldline.store.queries import TurnSize
from tests.console.invented import HOSTILE, invent
from tests.store.samples import conversation, event, turn

TOKEN, A, B = "open-sesame", "a" * 16, "b" * 16
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
async def client(store):
    app = web.Application()
    app.add_subapp("/ui/", dashboard(store, TOKEN))
    async with TestClient(TestServer(app)) as client:
        yield client


@pytest.fixture
async def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield await browser.new_page()
        await browser.close()


async def html(client, path, status=200):
    response = await client.get(f"/ui/{path}")
    assert response.status == status
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    return await response.text()


async def test_every_page_needs_the_token(client, store):
    window = invent(store, A, 5, every=2, label="private")
    paths = ["", f"conversations/{A}", f"conversations/{A}/history", f"checkpoints/{window}", "nowhere"]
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
    for path in ("nowhere", "conversations/0", "conversations/%00%ff", f"checkpoints/{A}"):
        assert "Not found" in await html(client, path, 404)
    for number in ("0", "-1", "²", "9" * 5_000):
        assert "output" in await html(client, f"conversations/{A}/history?page={number}")
    store.close()
    assert "cannot be read" in await html(client, "", 503)


async def test_paging_visits_each_conversation_once(client, store):
    store.commit([conversation(f"{n:016x}", updated_at=n // 7, label="even" * (n % 2 == 0)) for n in range(230)])
    seen, link = [], f"?q=even&token={TOKEN}"
    while link:
        text = await html(client, link)
        seen += re.findall(r'href="/ui/conversations/(\w+)"', text)
        link = "".join(re.findall(r'href="([^"]*)">Older', text)).replace("&amp;", "&")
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
    drawn = chart.chart(steps, events, 13_000)
    points = [tuple(map(float, point.split())) for point in drawn.sent[1:].split("L")]
    ticks = {text: y for y, text in drawn.y_ticks}
    x, y = min(points, key=lambda point: point[1])
    assert (x - chart.LEFT) / (chart.RIGHT - chart.LEFT) == pytest.approx(1 / 3, abs=0.001)
    assert (ticks["0"] - y) / (ticks["0"] - ticks["10k"]) == pytest.approx(0.9, abs=0.01)
    assert drawn.limit == f"M{chart.LEFT:.1f} {ticks['10k']}H{chart.RIGHT}"
    assert [(x, mark.id) for x, mark in drawn.marks] == [(points[n][0], str(12_000 + n)) for n in (0, 250, 500, 750)]
    assert [chart.chart(steps, [], until).turns for until in (0, 10**9)] == [range(1_000), range(19_000, 20_000)]


async def test_a_visit_in_chromium(client, store, page):
    invent(store, A, 9, every=4, text=HOSTILE, label=HOSTILE, model=HOSTILE, account_name=HOSTILE)
    invent(store, B, 2, root=A, parent=A)
    await page.goto(str(client.make_url("/ui/")))
    trouble, requested = [], []
    page.on("console", lambda message: trouble.append(message.text))  # where the CSP would complain
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on("request", lambda request: requested.append(request.url))

    async def arrived(text):
        await expect(page.locator("main")).to_contain_text(text)
        assert await page.locator("script").count() == 0
        await page.set_viewport_size({"width": 390, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") == 390
        await page.set_viewport_size({"width": 1280, "height": 800})

    await page.get_by_label("Token").fill(TOKEN)
    await page.get_by_role("button").click()
    await arrived(B)
    assert TOKEN not in page.url
    await page.get_by_role("link", name=B).click()
    await page.locator("#forks").get_by_role("link", name=A).click()
    await arrived("<script>")
    await expect(page.locator(".chart .mark")).to_have_count(2)
    await page.locator(".chart .pin").first.click()
    await arrived("7 folded, 2 kept")
    await page.locator("#before summary").first.click()
    await expect(page.locator("#before pre").first).to_contain_text('</pre></title>"><script>alert(1)</script>{{7*7}}')
    await page.get_by_role("link", name=A).click()
    await page.get_by_role("link", name="Raw history").click()
    await arrived("Items 17")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
    assert trouble == []
    assert [url for url in requested if not url.startswith(str(client.make_url("/ui/")))] == []
