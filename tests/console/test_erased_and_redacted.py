"""What the commands and pages show of items that were redacted, or deleted by their client."""

import json

import pytest

from foldline.console import pages
from foldline.console.comparison import compare
from foldline.context.hidden_calls import key_for
from foldline.errors import ConfigError
from foldline.formats.items import encode_items
from foldline.formats.stored import encode_stored
from tests.store import samples
from tests.support import items
from tests.support.responses import History, Item, message

ID = "c" * 16


def cleaned(item):
    return Item(item.raw.replace(b"SECRET", b"[redacted]")) if b"SECRET" in item.raw else item


def archive(store, encode):
    """Two folded items and one kept; then a question that was answered after a recall. All are redacted."""
    said = [message(f"{n} SECRET") for n in range(4)]
    answer = [Item.of(items.reasoning()), message("answer SECRET", "assistant")]
    history = History("acct").extended(said)
    recall = items.function_call("foldline_recall", query="vendor")
    result = {"type": "function_call_output", "call_id": recall["call_id"], "output": "recalled"}
    exchange = json.dumps([[item.id for item in answer], [[1, json.dumps(each)] for each in (recall, result)]])
    owner = {"conversation": ID, "root": ID}
    place = {"fold": history.digest_at(2), "folded_items": 2, "cursor": history.digest_at(3), "segment": "s"}
    store.commit(
        [
            samples.conversation(ID, root=ID, checkpoint="w", format="responses"),
            samples.segment("s", items=encode(said), digest=history.head, redacted=True, **owner),
            samples.checkpoint("w", replacement=encode([message("Summary."), said[2]]), **place | owner),
            samples.link(
                "r", segment="s", output=encode(answer), preamble=encode([message("SECRET", "developer")]), **owner
            ),
            samples.splice(key_for(history, answer), exchange=exchange.encode(), **owner),
        ]
    )
    return [item.fingerprint.hex() for item in said + answer]


async def test_a_fingerprint_finds_the_cursor_and_the_recall_and_is_never_shown(cli, store):
    fingerprints = archive(store, lambda stored: encode_stored(stored, cleaned))
    whole, compacted = [(await cli.run("export", ID, *flags)).stdout for flags in ([], ["--compacted"])]
    assert [whole.count(f"{n} [redacted]") for n in range(4)] == [1, 1, 1, 1]
    assert [compacted.count(f"{n} [redacted]") for n in range(4)] == [0, 0, 1, 1]
    kinds = [item["type"] for item in json.loads(compacted)["input"]]
    assert kinds[-4:] == ["reasoning", "function_call", "function_call_output", "message"]
    assert [entry.fate for entry in compare(store, store.checkpoint("w")).before] == ["folded"] * 2 + ["kept"] * 2
    shown = [whole, compacted, (await cli.run("diff", ID)).stdout, pages.history(store, ID, {})]
    for text in shown:
        assert "3 [redacted]" in text
        assert not any(fingerprint in text for fingerprint in fingerprints)


async def test_without_fingerprints_an_export_leaves_out_reasoning(cli, store):
    archive(store, lambda stored: encode_items(list(map(cleaned, stored))))
    exported = json.loads((await cli.run("export", ID, "--compacted")).stdout)
    assert {item["type"] for item in exported["input"]} == {"message"}


async def test_a_deleted_response_leaves_the_export(proxy, agent, cli, recorded):
    client = await agent((await proxy()).url, "chain")
    first, second = [(await client.ask(text)).response["id"] for text in ("KEPT", "DELETED")]
    id = await recorded(client)
    assert "DELETED" in (await cli.run("export", id)).stdout
    assert (await client.request("DELETE", f"/responses/{second}")).status == 200
    exported = (await cli.run("export", id)).stdout
    assert ("KEPT" in exported, "DELETED" in exported) == (True, False)
    assert (await client.request("DELETE", f"/responses/{first}")).status == 200
    with pytest.raises(ConfigError, match="Nothing"):
        await cli.run("export", id)
    assert (await cli.json("verify"))["faults"] == []
