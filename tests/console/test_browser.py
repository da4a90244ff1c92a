"""An operator's visit in Chromium: to one proxy on SQLite, and through nginx to two replicas on PostgreSQL."""

import asyncio
import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.invented import HOSTILE, invent
from tests.console.nginx import nginx
from tests.store.postgres import PostgresServer
from tests.support import items
from tests.support.programs import need

TOKEN, A, B = "open-sesame", "a" * 16, "b" * 16
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LABEL = "Équipe-ΟΔΟΣ-" + "nightly-" * 12
# Whatever is wider than its box or leaves the screen. Only the one-line gist of an item may end in an ellipsis.
CLIPPED = """() => [...document.querySelectorAll("body :not(option, title, .gist *, svg svg *)")].filter(each => {
    const box = each.getBoundingClientRect();
    const spills = each.matches("td, dd, h1, .card") && each.scrollWidth > each.clientWidth + 1;
    return each.checkVisibility() && (spills || box.left < 0 || box.right > innerWidth);
}).map(each => each.outerHTML.slice(0, 120))"""


@pytest.fixture
async def page():
    chromium = need("chromium", "apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield await browser.new_page(ignore_https_errors=True)
        await browser.close()


@pytest.fixture(params=["sqlite", "postgres behind nginx"])
async def site(request, proxy, stack, tmp_path):
    """A proxy, and the origin at which a browser reaches it."""
    if request.param == "sqlite":
        running = await proxy(token=TOKEN)
        return running, running.origin
    location = (await asyncio.to_thread(stack.enter_context, PostgresServer())).new_database()
    replicas = [await proxy(token=TOKEN, store=location) for _ in range(2)]
    return replicas[0], await stack.enter_async_context(nginx(tmp_path, [each.origin for each in replicas]))


async def test_a_visit(site, agent, page):
    running, origin = site
    checkpoint = invent(running.store, A, 9, every=4, text=HOSTILE, label=HOSTILE, model=HOSTILE, account_name=HOSTILE)
    invent(running.store, B, 2, root=A, parent=A)
    client = await agent(running.url, headers={"x-foldline-conversation": LABEL})
    await client.send(items.user("Never push.") | {"content": [items.image()]})
    await client.step(output="ok\n" * 60_000 + "FAILED test_refund")
    await client.grow(12, 900)
    await running.flush()
    trouble, requested = [], []
    page.on("console", lambda message: "Security Policy" in message.text and trouble.append(message.text))
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on("request", lambda request: requested.append(request.url))

    async def arrived(text):
        await expect(page.locator("main")).to_contain_text(text)
        await page.wait_for_load_state()
        assert await page.locator("script").count() == 0
        for width in (390, 640, 1280):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate(CLIPPED) == [], width

    async def follow(name, text):
        await page.get_by_role("link", name=name).first.click()
        await arrived(text)

    async def search(query, text):
        await page.get_by_label("Search").fill(query)
        await page.get_by_label("Search").press("Enter")
        await arrived(text)

    await page.goto(f"{origin}/?q={checkpoint}")
    await page.get_by_label("Token").fill(TOKEN)
    await page.get_by_role("button").click()
    await arrived(f"Checkpoint {checkpoint}")
    await expect(page.locator("#conversations tr[id]")).to_have_id(f"c{A}")
    [cookie] = await page.context.cookies()
    assert cookie["secure"] == origin.startswith("https")

    await follow(A, "<script>")
    await page.locator("#forks").get_by_role("link", name=B).click()
    await follow(A, "Compactions")
    await expect(page.locator(".chart .mark")).to_have_count(2)
    await page.locator(".chart .pin").first.click()
    await arrived("word for word")
    await page.locator("#before .kind").first.click()
    await expect(page.locator("#before pre").first).to_contain_text('</pre></title>"><script>alert(1)</script>{{7*7}}')
    await follow("Results", f"Checkpoint {checkpoint}")

    await search(f"{client.fields['model'].upper()} éQUIPE-οδος", LABEL)
    await page.locator("#conversations a.id").click()
    await follow("The user’s messages", "[image]")
    await follow(re.compile("^1$"), "Item 1")
    assert await page.locator("main img").evaluate("image => image.naturalWidth") == 64
    await follow("Among its neighbours", "Raw history")
    await search('"failed TEST_refund"', "Items 1 of")
    await page.locator(".item .place").click()
    await arrived("Folded at checkpoint")
    await expect(page.locator("mark")).to_have_text("FAILED test_refund")
    await follow("Raw history", "Items 1 of")

    await expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
    await page.get_by_role("button", name="Sign out").click()
    await arrived("needs its token")
    await page.context.add_cookies([cookie])
    for _ in range(2):  # once for each replica
        assert (await page.reload()).status == 401
    assert trouble == []
    assert [url for url in requested if not url.startswith(f"{origin}/") or TOKEN in url] == []
