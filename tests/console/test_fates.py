"""What is said of each item agrees with what the model was sent, in every format."""

import html
import json
import random
import re

import pytest

from foldline.console import fates, pages
from foldline.console.reading import readable
from foldline.console.transcript import NumberedHistory
from foldline.formats.registry import FORMATS
from tests.console.invented import invent
from tests.console.test_with_proxy import until_compacted
from tests.support import items
from tests.support.responses import Item, message

TRANSPORTS = ["history", "chat_strict", "messages"]
RULE, PASTE = "Never push to main.", "Here is the log:\n" + items.filler(4_000)


def parts(*texts):
    return items.user("") | {"content": [{"type": "input_text", "text": text} for text in texts]}


def rows(page):
    """The fate and the text of each item on a page."""
    found = re.findall(r'<details class="item (\w+)".*?<pre>(.*?)</pre>', page, re.DOTALL)
    return [(fate, html.unescape(re.sub("</?mark>", "", text))) for fate, text in found]


async def converse(client, store):
    await client.step()
    await client.ask(PASTE)
    await client.send(*client._outputs("ok"), parts("<system-reminder>It is noon.</system-reminder>", RULE))
    await client.step(output="FAILED test_refund\n" + items.filler(300))
    await client.ask("Carry on.")
    await until_compacted(client, store, 3)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_users_words_are_kept_or_cut_on_both_sides(proxy, agent, cli, store, recorded, transport):
    client = await agent((await proxy()).url, transport)
    await converse(client, store)
    id = await recorded(client)
    checkpoints = [each["id"] for each in (await cli.json("show", id))["checkpoints"]]
    for checkpoint in checkpoints[1:]:
        diff = await cli.json("diff", checkpoint)
        for side in (diff["before"], diff["after"]):
            assert [entry["fate"] for entry in side if entry["text"].endswith(RULE)] == ["kept"]
            assert [entry["fate"] for entry in side if entry["text"].startswith(PASTE[:40])] == ["cut"]
        assert all(entry["text"].startswith("[") for entry in diff["after"] if entry["fate"] == "written")

    assert rows(pages.history(store, id, {"role": "user", "fate": "cut"}))[0][1].startswith(PASTE[:40])
    assert [fate for fate, _ in rows(pages.history(store, id, {"q": "PUSH never"}))] == ["kept"]
    found = pages.history(store, id, {"q": "test_refund", "role": "result"})
    assert [fate for fate, _ in rows(found)] == ["folded"]
    story = pages.item(store, id, {"number": re.search(r'id="i(\d+)"', found)[1]})
    [folded_at] = re.findall(r"Folded at checkpoint <a[^>]*>(\w+)", story)
    before = (await cli.json("diff", folded_at))["before"]
    assert [entry["fate"] for entry in before if entry["text"].startswith("FAILED test_refund")] == ["folded"]


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_without_an_archive_they_are_still_not_called_written(proxy, agent, cli, store, recorded, transport):
    client = await agent((await proxy(policy="[defaults]\narchive = false")).url, transport)
    await converse(client, store)
    after = {entry["text"][:19]: entry["fate"] for entry in (await cli.json("diff", await recorded(client)))["after"]}
    assert [after[text[:19]] for text in (RULE, PASTE, "[Foldline checkpoint]")] == ["kept", "cut", "written"]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_fate_follows_the_content_however_it_is_laid_out(format):
    plan, log = (items.filler(300, seed) for seed in "ab")
    texts = ["yes", "Use tabs.", "yes", "no", plan, log + " first", log + " second", "Use"]
    before = [format.message(text) for text in texts]
    note = format.message(f"[Foldline checkpoint]\n<folded_summary>\nno\n{plan}\n</folded_summary>")
    after = [format.message("Use tabs.\n\nyes"), before[5].shortened(100), note]
    assert fates.judge(before, after) == ["folded", "kept", "kept", "folded", "kept", "cut", "folded", "folded"]


def test_a_message_that_lost_its_image_is_cut():
    shown = Item.of(items.user("") | {"content": [{"type": "input_text", "text": "Like this."}, items.image()]})
    alone = shown.with_parts(shown.parts()[1:])
    assert fates.judge([shown], [shown.without_first_media()]) == ["cut"]
    assert fates.judge([alone], [shown]) + fates.judge([alone], [message("Other.")]) == ["kept", "folded"]
    assert readable(alone) == "[image]"


def test_escapes_in_arguments_and_results_are_read():
    call = items.function_call("note", text="消費税") | {"arguments": json.dumps({"text": "消費税"})}
    assert readable(Item.of(call)) == "note\ntext: 消費税"
    assert "消費税" in readable(Item.of(items.function_output(call, json.dumps({"said": "消費税"}))))


def test_an_items_fate_does_not_depend_on_the_page_that_shows_it(store):
    invent(store, "c", 30, every=7, text=items.filler(60))
    transcript = NumberedHistory(store, store.conversation("c"))
    whole = {entry.number: entry.fate for entry in transcript.entries(transcript.numbers)}
    assert set(whole.values()) == {"kept", "folded"}
    for seed in range(20):
        some = sorted(random.Random(seed).sample(transcript.numbers, 5))
        assert [entry.fate for entry in transcript.entries(some)] == [whole[number] for number in some]


def test_every_character_of_a_long_item_can_be_reached(store):
    invent(store, "c", 1, text=(text := "".join(f"line {n}\n" for n in range(25_000))))
    shown = [pages.item(store, "c", {"number": "1", "page": page}) for page in "123"]
    assert "".join(re.search(r'<pre class="whole">(.*?)</pre>', page, re.DOTALL)[1] for page in shown) == text
    assert "<mark>line 24999</mark>" in pages.item(store, "c", {"number": "1", "q": '"line 24999"'})
