"""A store with a key, judged by the bytes that its database keeps."""

import asyncio
import json
import random
import shutil
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
from typer.testing import CliRunner

from foldline.cli.main import app
from foldline.errors import ConfigError, StoreError
from foldline.store import audit, continuity, open_store, queries, rekeying, search
from foldline.store.keys import KEY, OLD_KEY
from foldline.store.store import database_at
from foldline.store.tables import table_of
from tests.behaviour.helpers import recall_call, recalled, until_compacted
from tests.store.samples import checkpoint, conversation, everything, segment
from tests.support.proxies import clean_environment, run_foldline

FIRST, SECOND = "1" * 32, "2" * 32
MARKER = "marmalade"
CONTENT = json.dumps([MARKER, "x" * 5_000, MARKER]).encode()


def marked(id):
    """One record of each kind, with the marker in every field that isn't an id, a digest or a count."""
    digests = {"head", "digest", "anchor", "cursor", "fold", "outline", "proof"}
    records = []
    for record in everything(id):
        binary = [name for name in record.__slots__ if isinstance(getattr(record, name), bytes)]
        records.append(replace(record, **{name: CONTENT for name in binary if name not in digests}))
    return [replace(records[0], label=f"{MARKER} {id}"), *records[1:]]


def holds(store, records):
    return all(record in table_of(record).select(store.database, "TRUE") for record in records[1:]) and (
        store.conversation(records[0].id).label == records[0].label
    )


def raw(location):
    """Every byte of the database's files. Of PostgreSQL's, all but the log that the whole server shares."""
    if "://" not in location:
        return b"".join(file.read_bytes() for file in Path(location).parent.glob("store.db*"))
    with closing(database_at(location, create=False)) as database:
        database.run("CHECKPOINT")
        files = "SELECT pg_relation_filepath(oid) FROM pg_class WHERE oid >= 16384"
        return b"".join(each for (each,) in database.rows(f"SELECT pg_read_binary_file(f) FROM ({files}) AS t (f)"))


@pytest.fixture
def opened(location, monkeypatch):
    """`opened(key)` opens the store as a process with that key would."""
    stores = []

    def open_with(key):
        with monkeypatch.context() as patch:
            patch.setenv(KEY, key) if key is not None else patch.delenv(KEY, raising=False)
            stores.append(open_store(location))
        return stores[-1]

    yield open_with
    for store in stores:
        store.close()


def run(location, *arguments, key=None, old=None):
    arguments = [*arguments, "--store", location]
    return CliRunner().invoke(app, arguments, env={KEY: key, OLD_KEY: old}, catch_exceptions=False).stdout


def test_a_new_store_keeps_no_content_and_no_secret_in_the_clear(location, opened):
    store = opened(FIRST)
    store.commit(records := marked("c"))
    assert holds(opened(FIRST), records)
    assert continuity.marks(store.database, "c") == [CONTENT]
    assert b"c-segment" in (kept := raw(location))
    assert MARKER.encode() not in kept
    assert store.secret not in kept
    assert not list(audit.faults(store.database))


def test_encrypting_and_changing_the_key_lose_nothing_and_leave_nothing(location, opened):
    clear = opened(None)  # it stays open, so that the write-ahead log does
    conversations = [marked(f"c{number}") for number in range(40)]
    for records in conversations:
        clear.commit(records)
    assert MARKER.encode() in raw(location)
    assert clear.secret in raw(location)

    assert json.loads(run(location, "encrypt", "--json", key=FIRST)) == {"changed": True, "rows": 40 * 7}
    assert MARKER.encode() not in (kept := raw(location))
    assert clear.secret not in kept
    earlier = clear.database.rows("SELECT items FROM segments")[0][0][:40]
    assert earlier in kept

    assert "Restart every proxy" in run(location, "encrypt", key=SECOND, old=FIRST)
    assert earlier not in raw(location)
    assert "already" in run(location, "encrypt", key=SECOND, old=FIRST)
    store = opened(SECOND)
    assert store.secret == clear.secret
    assert all(holds(store, records) for records in conversations[::13])
    assert not list(audit.faults(store.database))
    with pytest.raises(ConfigError, match="is not the key"):
        opened(FIRST)


@pytest.mark.parametrize(
    ("has", "given", "cause"),
    [
        (FIRST, None, f"{KEY} is not set"),
        (FIRST, SECOND, "is not the key"),
        (None, FIRST, "run `foldline encrypt`"),
        (None, "", "32 random characters"),
    ],
)
def test_every_command_refuses_another_key_and_changes_nothing(location, opened, has, given, cause):
    opened(has).commit(records := marked("c"))
    commands = ["list", "usage", "verify", "dashboard", "show c", "diff c", "export c", "compact c", "forget c --yes"]
    for command in [*commands, "serve --port 0 --upstream http://127.0.0.1:9/v1"]:
        with pytest.raises(ConfigError, match=cause) as refusal:
            run(location, *command.split(), key=given)
        assert "\n" not in str(refusal.value)
    assert holds(opened(has), records)


def test_a_key_is_changed_only_with_the_present_one(location, opened):
    opened(FIRST).commit(records := marked("c"))
    for key, old, cause in [(SECOND, None, OLD_KEY), (SECOND, "3" * 32, OLD_KEY), (None, FIRST, f"set {KEY}")]:
        with pytest.raises(ConfigError, match=cause):
            run(location, "encrypt", key=key, old=old)
    assert holds(opened(FIRST), records)


def test_an_interrupted_run_changes_nothing_and_the_next_one_finishes(location, opened):
    opened(None).commit(records := marked("c"))

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with closing(database_at(location, create=False)) as database, pytest.raises(KeyboardInterrupt):
        rekeying.encrypt(database, FIRST.encode(), None, interrupt)
    assert holds(opened(None), records)
    with closing(database_at(location, create=False)) as database:
        rekeying.encrypt(database, FIRST.encode(), None, lambda *_: None)
    assert MARKER.encode() in raw(location)
    run(location, "encrypt", key=FIRST)
    assert MARKER.encode() not in raw(location)


@pytest.mark.parametrize("old", [None, FIRST])
def test_a_process_with_the_earlier_key_can_neither_write_nor_misread(location, opened, old):
    stale, written, refusals, begun = opened(old), [], [], threading.Event()

    def write():
        while not refusals:
            try:
                stale.commit(records := marked(f"c{len(written)}"))
                written.append(records)
            except StoreError as error:
                refusals.extend([error] * ("key has changed" in str(error)))
            begun.set()
            threading.Event().wait(0.005)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    begun.wait()
    run(location, "encrypt", key=SECOND, old=old)
    writer.join(20)
    assert refusals
    for attempt in (stale.ping, lambda: stale.checkpoint("c0-window"), lambda: continuity.marks(stale.database, "c0")):
        with pytest.raises(StoreError, match="key has changed"):
            attempt()
    store = opened(SECOND)
    assert queries.count_conversations(store.database) == len(written)
    assert holds(store, written[-1])
    assert not list(audit.faults(store.database))
    assert MARKER.encode() not in raw(location)


def test_damage_stays_damage_and_moved_content_does_not_open(location, opened):
    clear = opened(None)
    clear.commit([conversation("c", label="mine"), *(segment(id, items=CONTENT) for id in ("a", "b", "damaged"))])
    clear.database.run("UPDATE segments SET checksum = 0 WHERE id = 'damaged'")
    run(location, "encrypt", key=FIRST)
    store = opened(FIRST)
    moved = store.database.rows("SELECT items, checksum FROM segments WHERE id = 'a'")[0]
    store.database.run("UPDATE segments SET items = ?, checksum = ? WHERE id = 'b'", *moved)
    store.database.run("UPDATE conversations SET label = 'other'")
    assert MARKER.encode() not in raw(location)
    assert [bool(store.segments(id)) for id in ("a", "b", "damaged")] == [True, False, False]
    assert store.conversation("c").label == ""
    assert list(audit.faults(store.database)) == [
        "conversations c: its label does not decrypt",
        "segments b: its items does not decrypt",
        "segments damaged: its content does not match its checksum",
    ]


def test_a_search_finds_the_same_with_a_key(location, opened, monkeypatch):
    monkeypatch.setattr(search, "_PAGE", 7)
    chance, words = random.Random(0), ["Straße", "ÉCOLE", "nightly", "100%", "締め切り", "a\0b"]
    clear = opened(None)
    for number in range(40):
        label, account = " ".join(chance.sample(words, chance.randrange(3))), chance.choice("xy")
        clear.commit([conversation(f"c{number}", label=label, account=account, updated_at=number // 3, model="big")])
    clear.commit([checkpoint("abcdef12", conversation="c7")])

    def answers(store):
        database, found = store.database, []
        for text in ["strasse", "école BIG", "%", "切り nightly", "c1", "abcdef", "absent"]:
            for among, before in [(None, None), (["x"], store.conversation("c25"))]:
                found.append(queries.recent(database, 5, search=text, among=among, before=before))
        return [*found, sorted(queries.ids_labelled(database, "nightly", 50))]

    expected = answers(clear)
    assert sum(map(bool, expected)) >= 11
    run(location, "encrypt", key=FIRST)
    assert answers(opened(FIRST)) == expected


def test_a_released_store_is_migrated_and_encrypted(tmp_path):
    location = str(shutil.copy(Path(__file__).parents[1] / "compat/format-1/store.sqlite", tmp_path / "store.db"))
    before = raw(location)
    with pytest.raises(ConfigError, match="foldline encrypt"):
        run(location, "list", key=FIRST)
    assert raw(location) == before
    run(location, "encrypt", key=FIRST)
    assert b'"role"' in before
    assert b'"role"' not in raw(location)
    assert "is sound" in run(location, "verify", key=FIRST)


@pytest.mark.parametrize("transport", ["chain", "chat", "messages"])
async def test_a_conversation_goes_on_across_a_change_of_key(proxy, agent, upstream, tmp_path, monkeypatch, transport):
    location = str(tmp_path / "store.db")
    monkeypatch.setenv(KEY, FIRST)
    first = await proxy()
    client = await agent(first.url, transport, headers={"x-foldline-conversation": f"{MARKER}-label"})
    await client.step()
    await client.step(output=f"the vault opens with {MARKER}")
    window = (await until_compacted(client, upstream)).headers["x-foldline-window"]
    await first.engine.flush()
    await asyncio.to_thread(rekeying.encrypt, first.store.database, SECOND.encode(), FIRST.encode(), lambda *_: None)

    monkeypatch.setenv(KEY, SECOND)
    second = await proxy()
    client.url = second.url
    upstream.queue([recall_call("vault")])
    assert (await client.step(20)).headers["x-foldline-window"] == window
    assert MARKER in recalled(upstream.turns[-1])[0]
    await second.engine.flush()
    id = client.replies[-1].headers["x-foldline-conversation"]
    link, jar = f"{second.origin}/ui/?q={MARKER}&token={second.token}", aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(cookie_jar=jar) as browser, browser.get(link) as page:
        assert id in await page.text()
    assert MARKER in await asyncio.to_thread(run, location, "export", f"{MARKER}-label", key=SECOND)
    assert MARKER.encode() not in raw(location)


async def test_run_keeps_the_key_from_its_command(upstream, tmp_path):
    arguments = ["run", "--store", tmp_path / "store.db", "--upstream", upstream.url, "--", sys.executable, "-c"]
    done = await run_foldline(*arguments, "import os; print(dict(os.environ))", env=clean_environment(**{KEY: FIRST}))
    assert (done.code, "OPENAI_BASE_URL" in done.stdout, FIRST in done.stdout) == (0, True, False)
    refused = await run_foldline(*arguments, "print('started')")
    assert (refused.code, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
