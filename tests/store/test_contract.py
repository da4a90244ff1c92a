"""What the proxy relies on, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import fields, replace

import pytest

from foldline.errors import StoreError
from foldline.store import open_store
from foldline.store.tables import CONVERSATIONS, OWNED, SEGMENTS, UPSTREAM_CONVERSATIONS
from foldline.store.writes import TOTALS
from tests.store.samples import (
    checkpoint,
    conversation,
    digest,
    draft,
    event,
    link,
    order,
    output_item,
    segment,
    splice,
    turn,
)

MANY = [digest(number) for number in range(50_000)]


def test_every_field_of_every_record_comes_back(store):
    for table in dict.fromkeys((SEGMENTS, CONVERSATIONS, *OWNED)):
        record = table.record
        values = {
            field.name: {str: f"é{n}", int: 2**40 + n, float: 1.8e9 + n / 7, bytes: bytes([0, 255, n]), bool: True}[
                field.type
            ]
            for n, field in enumerate(fields(record))
            if table.name != "conversations" or field.name not in TOTALS
        }
        values |= {name: "é0" for name in ("parent", "segment", "previous") if name in values}  # rows that exist
        if table is UPSTREAM_CONVERSATIONS:
            values["link"] = ""
        store.commit([record(**values)])
        assert repr(table.select(store.database, "TRUE")) == repr([record(**values)])


def test_text_that_no_database_holds_is_made_printable(store):
    odd = "a\ud800b\0c'?%s"
    store.commit([conversation("c", label=odd), link(odd), output_item(odd, link=odd)])
    assert store.conversation("c").label == "a?b?c'?%s"
    assert store.links_holding("acct", [odd]) == [store.link("acct", odd)] == [link("a?b?c'?%s")]


def test_totals_follow_turns_and_events_once(store):
    batch = [
        turn("t1", raw_tokens=100, sent_tokens=40, input_tokens=41, cached_tokens=30, output_tokens=5),
        turn("t2", purpose="summary", raw_tokens=9, input_tokens=70, cached_tokens=60, output_tokens=7),
        *[event(status, status=status) for status in ("installed", "shadow", "client", "stopped")],
        conversation("c", turns=99, own_tokens=99),
    ]
    store.commit(batch)
    store.commit(batch)
    names = "turns", "compactions", "input_tokens", "cached_tokens", "output_tokens", "own_tokens", "saved_tokens"
    assert [getattr(store.conversation("c"), name) for name in names] == [1, 3, 41, 30, 5, 77, 60]
    assert store.lineage_spent("c").tokens == store.account_spent("acct", "acct", 0).tokens == 123


def test_a_conversation_only_moves_forward(store):
    store.commit([conversation("c", created_at=1, updated_at=1, label="job")])
    store.commit(
        [conversation("c", created_at=5, updated_at=5, head=b"new", checkpoint="w2", model="m2", expires_at=50)]
    )
    store.commit(
        [conversation("c", created_at=3, updated_at=3, head=b"old", checkpoint="w1", model="m1", expires_at=30)]
    )
    assert store.conversation("c") == conversation(
        "c", created_at=1, updated_at=5, head=b"new", checkpoint="w2", model="m2", expires_at=50, label="job"
    )


def test_a_failed_commit_writes_nothing_and_quotes_nothing(store):
    with pytest.raises(StoreError) as failure:
        store.commit([conversation("c", label="private"), turn("t", model="private", input_tokens=2**70)])
    assert "private" not in str(failure.value)
    assert store.conversation("c") is None


def test_usage_is_counted_by_lineage_and_by_hour(store):
    store.commit([conversation("c"), conversation("fork", parent="c"), conversation("other", root="other")])
    store.commit([turn("1", at=3599, input_tokens=1), turn("2", at=3600, conversation="fork", output_tokens=10)])
    store.commit([turn("3", at=7200, conversation="other", root="other", input_tokens=100)])
    assert [store.lineage_spent(root).tokens for root in ("c", "other", "none")] == [11, 100, 0]
    assert [store.account_spent("acct", "acct", since).tokens for since in (0, 3600, 7200, 10800)] == [111, 110, 100, 0]
    assert store.account_spent("stranger", "stranger", 0).tokens == 0


@pytest.mark.parametrize("place", [0, 31, 32, 49_998])
def test_the_earliest_digest_wins(store, place):
    near, far = MANY[place], MANY[place + 1]
    store.commit([turn("far", digest=far, at=9), turn("old", digest=near, at=1), turn("new", digest=near, at=2)])
    store.commit([checkpoint("far", anchor=far, created_at=9), checkpoint("old", anchor=near, created_at=1)])
    store.commit([checkpoint("new", anchor=near, created_at=2), segment("far", digest=far), segment("s", digest=near)])
    assert store.find_turn("acct", MANY).id == "new"
    assert store.find_checkpoint("tenant", MANY, None) == store.checkpoint("new")
    assert store.find_segment("c", MANY) == ("s", near)


def test_strangers_and_empty_histories_find_nothing(store):
    one = MANY[:1]
    store.commit([turn("t", digest=one[0]), checkpoint("w", anchor=one[0]), segment("s", digest=one[0])])
    store.commit([splice(one[0]), link("r"), output_item("i", link="r")])
    for account, tenant, root, digests in [("x", "x", "x", one), ("acct", "tenant", "c", [])]:
        assert store.find_turn(account, digests) is None
        assert store.find_checkpoint(tenant, digests, None) is None
        assert store.find_segment(root, digests) is None
        assert store.splices(tenant, digests) == []
    store.delete_response("x", "r")
    assert (store.link("x", "r"), store.links_holding("x", ["i"])) == (None, [])
    assert store.links_holding("acct", ["i"]) == [link("r")]


def test_an_opaque_checkpoint_is_skipped_for_other_models(store):
    store.commit([checkpoint("opaque", anchor=MANY[0], comp_hash="a"), checkpoint("plain", anchor=MANY[1])])
    found = [store.find_checkpoint("tenant", MANY[:2], comp_hash).id for comp_hash in (None, "a", "b", "")]
    assert found == ["opaque", "opaque", "plain", "plain"]


def test_a_chain_of_segments_is_whole_or_absent(store):
    chain = [segment(f"s{n}", parent=f"s{n - 1}" if n else "") for n in range(1_500)]
    store.commit([*chain, segment("branch", parent="s0"), segment("orphan", parent="gone")])
    store.commit([segment("x", parent="y"), segment("y", parent="x")])
    assert store.segments("s1499") == chain
    assert [found.id for found in store.segments("branch")] == ["s0", "branch"]
    assert [store.segments(id) for id in ("orphan", "gone", "x", "")] == [None, None, None, []]


def test_links_are_replaced_found_by_item_and_deleted(store):
    store.commit([conversation("c"), link("r1"), link("r2")])
    store.commit(output_item(f"i{n}", link=f"r{1 + n % 2}") for n in range(100))
    store.commit([link("r1", output=b"[1]")])
    holding = store.links_holding("acct", (f"i{n}" for n in range(200)))
    assert sorted((found.id, found.output) for found in holding) == [("r1", b"[1]"), ("r2", b"[]")]
    store.delete_response("acct", "r1")
    assert store.link("acct", "r1") is None
    assert store.database.rows("SELECT DISTINCT link FROM output_items") == [("r2",)]


def test_all_splices_are_found(store):
    store.commit([splice(MANY[0]), splice(MANY[-1]), splice(digest("elsewhere"))])
    assert store.splices("tenant", MANY) == [splice(MANY[0]), splice(MANY[-1])]


def test_a_lease_is_shared_renewed_finished_and_taken_over(store):
    mine, theirs = draft("r"), draft("r", owner="them", fold=digest(1), expires_at=900)
    history = [digest(1), digest(0)]
    assert store.claim_draft(mine, [digest(0)], 0) == mine
    assert store.claim_draft(theirs, history, 99) == mine
    store.commit([replace(mine, expires_at=200)])
    assert store.claim_draft(theirs, history, 150).owner == "me"
    finished = replace(mine, expires_at=300, material=b"{}")
    store.commit([finished, mine])  # the renewal comes late
    assert store.claim_draft(theirs, history, 250) == finished
    assert store.claim_draft(replace(theirs, recipe="other"), history, 250).owner == "them"
    assert store.claim_draft(theirs, history, 300) == theirs


def test_only_its_owner_releases_or_renews_a_lease(store):
    mine, theirs = draft("r"), draft("r", owner="them", expires_at=900)
    store.claim_draft(mine, [mine.fold], 0)
    assert store.claim_draft(theirs, [mine.fold], 100) == theirs
    store.commit([replace(mine, expires_at=500)])
    store.release_draft(mine)
    assert store.claim_draft(mine, [mine.fold], 101) == theirs
    store.release_draft(theirs)
    assert store.claim_draft(mine, [mine.fold], 0) == mine


def test_rivals_agree_on_one_lease_one_order_and_the_totals(store, location):
    store.commit([order("o"), order("f", action="forget", conversation="", created_at=1)])

    def rival(n):
        with closing(open_store(location)) as own:
            lease = own.claim_draft(draft("r", owner=str(n), fold=digest(n)), MANY[:8], 0)
            names = ["c", "d"] if n % 2 else ["d", "c"]
            for step in range(10):
                turns = [turn(f"{name}{n}.{step}", conversation=name, model=name, input_tokens=1) for name in names]
                own.commit([*map(conversation, names), *turns])
            return lease.owner, own.take_order("o"), own.take_order("f")

    with ThreadPoolExecutor(8) as pool:
        owners, taken, forgets = zip(*pool.map(rival, range(8)), strict=True)
    assert (len(set(owners)), sum(taken), sum(forgets)) == (1, 1, 0)
    assert store.lineage_spent("c").tokens == store.account_spent("acct", "acct", 0).tokens == 160
    assert [pending.id for pending in store.orders()] == ["f"]


def test_a_closed_store_says_so(store):
    store.ping()
    store.close()
    with pytest.raises(StoreError, match="closed"):
        store.ping()
