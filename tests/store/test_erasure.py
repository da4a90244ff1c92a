import random
from contextlib import closing

from foldline.store import audit, erasure, open_store
from foldline.store.erasure import DAY
from foldline.store.tables import OWNED
from tests.store.samples import checkpoint, conversation, draft, everything, link, order, segment, turn


def assert_holds_exactly(store, *ids):
    for table, column in [("conversations", "id"), *[(table.name, "conversation") for table in OWNED]]:
        notices = {""} if table == "orders" and any(each.action == "forget" for each in store.orders()) else set()
        assert {id for (id,) in store.database.rows(f"SELECT {column} FROM {table}")} == set(ids) | notices, table
    assert list(audit.faults(store.database)) == []


def test_a_lineage_lasts_as_long_as_any_member(store):
    store.commit(everything("old", expires_at=10) + everything("parent", expires_at=10))
    store.commit(everything("fork", root="parent", parent="parent", expires_at=30))
    assert store.expire(9) == 0
    assert store.expire(20) == 1
    assert_holds_exactly(store, "parent", "fork")
    assert store.expire(30) == 1
    assert_holds_exactly(store)
    assert store.account_spent("acct", "acct", 0).tokens == 30


def test_expiry_goes_on_past_one_batch(store, monkeypatch):
    monkeypatch.setattr(erasure, "_BATCH_LINEAGES", 2)
    store.commit(record for n in range(5) for record in everything(f"c{n}", expires_at=1))
    assert store.expire(2) == 5
    assert_holds_exactly(store)


def test_drafts_orders_and_usage_each_have_their_term(store):
    store.commit([conversation("c"), turn("t", input_tokens=1), draft("r", expires_at=100)])
    store.commit([order("now"), order("forget", action="forget", conversation="")])

    def left_at(now):
        store.expire(now)
        drafts = store.database.rows("SELECT recipe FROM drafts")
        return len(drafts), [pending.id for pending in store.orders()], store.account_spent("acct", "acct", 0).tokens

    assert left_at(99) == (1, ["forget", "now"], 1)
    assert left_at(301) == (0, ["now"], 1)
    assert left_at(399 * DAY) == (0, [], 1)
    assert left_at(401 * DAY) == (0, [], 0)


def test_retention_stops_the_file_growing(tmp_path):
    path, sizes = tmp_path / "store.db", []
    for day in range(4):
        with closing(open_store(str(path))) as store:
            id = f"c{day}"
            store.commit(
                [
                    conversation(id, root=id, expires_at=day + 1),
                    segment(id, conversation=id, items=random.Random(day).randbytes(2**21)),
                ]
            )
            store.expire(day)
        sizes.append(path.stat().st_size)
    assert 2**21 < max(sizes) < 2**21 * 1.2


def test_forgetting_takes_descendants_and_leaves_the_quota(store):
    store.commit(everything("a") + everything("other"))
    for id, parent in [("b", "a"), ("c", "b"), ("sibling", "a")]:
        store.commit(everything(id, root="a", parent=parent))
    assert erasure.forget_conversation(store.database, store.conversation("b")) == 2
    assert_holds_exactly(store, "a", "sibling", "other")
    assert store.account_spent("acct", "acct", 0).tokens == 50


def test_a_survivor_keeps_the_history_that_a_forgotten_fork_archived(store):
    store.commit([conversation("c"), conversation("fork", parent="c")])
    for id, parent in [("shared1", ""), ("shared2", "shared1"), ("its own", "shared2")]:
        store.commit([segment(id, parent=parent, conversation="fork")])
    store.commit([checkpoint("w1", conversation="fork", segment="its own"), segment("mine", parent="shared2")])
    store.commit([checkpoint("w2", previous="w1", segment="mine")])
    erasure.forget_conversation(store.database, store.conversation("fork"))
    assert [found.id for found in store.segments("mine")] == ["shared1", "shared2", "mine"]
    assert store.segments("its own") is store.checkpoint("w1") is None
    assert list(audit.faults(store.database)) == []


def test_forgetting_an_account_can_take_its_usage_too(store):
    store.commit(everything("a") + everything("b", root="a", parent="a") + everything("kept", account="other"))
    store.commit([draft("unattached", conversation="never committed")])
    assert sum(erasure.forget_account(store.database, "acct", usage=True)) == 2
    assert_holds_exactly(store, "kept")
    assert (store.account_spent("acct", "acct", 0).tokens, store.account_spent("other", "other", 0).tokens) == (0, 10)


def test_no_byte_remains_though_rows_moved_between_pages(tmp_path):
    """With this seed, deleting alone leaves fragments behind, even under secure_delete."""
    chance, path = random.Random(4), str(tmp_path / "store.db")
    with closing(open_store(path)) as store, closing(open_store(path)) as proxy:
        for round in range(8):
            batch = []
            for _ in range(600):
                id = chance.choice([f"bad{round}", f"bad{min(round + 1, 7)}", "good"])
                word = f"{id.upper()}X".encode()
                batch.append(conversation(id))
                batch.append(segment(chance.randbytes(8).hex(), conversation=id, items=word * chance.randint(1, 200)))
                batch.append(
                    link(f"{id}{chance.randint(0, 80)}", conversation=id, output=word * chance.randint(1, 200))
                )
            proxy.commit(batch)
            erasure.forget_conversation(store.database, conversation(f"bad{round}"))
        store.database.scrub()
        on_disk = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert (b"GOODX" in on_disk, b"BAD" in on_disk) == (True, False)
