"""From format 1 to format 2."""

import json
from contextlib import closing
from pathlib import Path

from foldline.formats.responses.format import RESPONSES
from foldline.formats.stored import decode_stored
from foldline.store import audit, open_store, schema
from foldline.store.records import Link, Segment
from foldline.store.tables import CHECKPOINTS, LINKS, SEGMENTS
from tests.store.samples import checkpoint, turn

MCP = {"type": "mcp", "server_label": "docs"}
FUNCTION = {"type": "function", "name": "get", "parameters": {"properties": {"headers": {}, "authorization": {}}}}


def context(**credentials):
    tool = MCP | credentials
    return {"model": "m", "tools": [tool, FUNCTION], "preamble": [{"type": "additional_tools", "tools": [tool]}]}


def test_credentials_go_and_usage_stays(location, monkeypatch):
    leaky = json.dumps(context(authorization="SECRET", headers={"x-key": "SECRET"})).encode()
    clean = checkpoint("clean", conversation="", turn_context=json.dumps(context(), indent=1).encode())
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        with closing(open_store(location)) as old:
            for each in (clean, *[checkpoint(id, conversation="", turn_context=leaky) for id in ("leaky", "damaged")]):
                old.database.run(CHECKPOINTS.insert, *CHECKPOINTS.row(each, None))
            old.database.run("UPDATE checkpoints SET checksum = 0 WHERE id = 'damaged'")
            old.database.run("INSERT INTO usage VALUES ('acct', 0, '', 'name', 1, 10, 0, 2, 0, 0, 0)")
    with closing(open_store(location, create=False)) as store:
        assert json.loads(store.checkpoint("leaky").turn_context) == context()
        assert store.checkpoint("clean") == clean
        assert list(audit.faults(store.database)) == ["checkpoints damaged: its content does not match its checksum"]
        assert not any(b"SECRET" in each for (each,) in store.database.rows("SELECT turn_context FROM checkpoints"))
        store.commit([turn("new", input_tokens=100)])
        assert store.database.rows("SELECT account_name, turns FROM usage") == [("name", 2)]
        assert store.account_spent("key", "acct", 0).tokens == 112
    if "://" not in location:
        assert not any(b"SECRET" in file.read_bytes() for file in Path(location).parent.iterdir())


def holders(mcp, network):
    shell = {"type": "shell", "environment": {"network_policy": {"type": "allowlist", **network}}}
    return [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [MCP | mcp, FUNCTION, shell]},
        {"role": "user", "content": "Use the mcp server.", "weight": 1.50},
        {"type": "tool_search_output", "call_id": "c", "status": "completed", "error": None, "tools": [MCP | mcp]},
    ]


def test_stored_items_lose_their_credentials_and_keep_their_fingerprints(location, monkeypatch):
    keys = {"authorization": "SECRET", "headers": {"x": "SECRET"}, "server_url": "https://docs.example/SECRET/mcp"}
    leaky = json.dumps(holders(keys, {"domain_secrets": [{"value": "SECRET"}]})).encode()
    notes = json.dumps({"deferred": leaky.decode()}).encode()
    rows = {
        CHECKPOINTS: checkpoint("one", conversation="", replacement=leaky),
        SEGMENTS: Segment("one", "", "", "", "acct", b"digest", 0, leaky),
        LINKS: Link("one", "acct", "", "", 0, "", "", "one", leaky, leaky, b"[]", notes),
    }
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        with closing(open_store(location)) as old:
            for table, record in rows.items():
                old.database.run(table.insert, *table.row(record, None))
    with closing(open_store(location, create=False)) as store:
        made, segment, link = [table.first(store.database, "id = 'one'") for table in rows]
    waiting = json.loads(link.notes)["deferred"].encode()
    before = decode_stored(leaky, RESPONSES)
    for array in (made.replacement, segment.items, link.preamble, link.output, waiting):
        after = decode_stored(array, RESPONSES)
        assert [item.value for item in after] == holders({"server_url": "https://docs.example"}, {})
        assert [item.fingerprint for item in after] == [item.fingerprint for item in before]
        assert after[1].raw == before[1].raw
    if "://" not in location:
        assert not any(b"SECRET" in file.read_bytes() for file in Path(location).parent.iterdir())
