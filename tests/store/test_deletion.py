"""Deleting at a client's request takes what nothing else builds on, and only that."""

import random
import time

from foldline.store import audit
from tests.store.samples import checkpoint, conversation, digest, draft, everything, link, output_item, segment, splice


def response(id, previous="", owner="c"):
    """With a checkpoint and an exchange with recall."""
    mine = {"conversation": owner}
    return [
        conversation(owner, parent="" if owner == "c" else "c", label="private", checkpoint=f"w-{id}"),
        segment(f"s-{id}", parent=previous and f"s-{previous}", **mine),
        checkpoint(f"w-{id}", previous=previous and f"w-{previous}", segment=f"s-{id}", **mine),
        link(id, segment=f"s-{id}", checkpoint=f"w-{id}", **mine),
        output_item(f"i-{id}", link=id, **mine),
        splice(digest(id), exchange=b'["i-%b"]' % id.encode(), **mine),
    ]


def ids(store, table):
    return {id for (id,) in store.database.rows(f"SELECT id FROM {table}")}


def content(store):
    assert list(audit.faults(store.database)) == []
    tables = ("segments", "checkpoints", "links", "output_items", "splices", "drafts")
    found = {id for table in tables for (id,) in store.database.rows(f"SELECT conversation FROM {table}")}
    return found | {id for (id,) in store.database.rows("SELECT id FROM conversations WHERE label <> ''")}


def test_any_order_of_deletion_leaves_just_what_the_rest_build_on(store):
    for seed in range(3):
        chance, histories = random.Random(seed), {"": []}
        for id in (f"{seed}.{n}" for n in range(10)):
            previous = chance.choice(list(histories)[1:] or [""])
            store.commit(response(id, previous, chance.choice(["c", "fork"]) if previous else "c"))
            histories[id] = [*histories[previous], id]
        del histories[""]
        every = list(histories)
        for id in chance.sample(every, len(every)):
            assert store.delete_response("acct", id) == "c"
            del histories[id]
            needed = {each for history in histories.values() for each in history}
            assert ids(store, "links") == set(histories)
            assert ids(store, "segments") == {f"s-{each}" for each in needed}
            assert {f"w-{each}" for each in histories} <= ids(store, "checkpoints") <= {f"w-{each}" for each in needed}
            assert {found.digest for found in store.splices("tenant", list(map(digest, every)))} == set(
                map(digest, needed)
            )
            assert bool(content(store)) == bool(histories)


def test_the_conversation_goes_back_to_the_window_of_its_latest_response(store):
    store.commit([*response("r1"), *response("r2", "r1"), draft("d")])
    store.commit([segment("unstored", parent="s-r2"), checkpoint("on it", segment="unstored")])
    store.delete_response("acct", "r2")
    assert (store.conversation("c").checkpoint, ids(store, "checkpoints")) == ("w-r1", {"w-r1"})
    assert (ids(store, "segments"), store.database.rows("SELECT recipe FROM drafts")) == ({"s-r1"}, [])


def test_a_checkpoint_that_a_sibling_uses_stays_until_that_goes(store):
    store.commit([*response("r1"), *response("r2", "r1"), link("sibling", segment="s-r1", checkpoint="w-r2")])
    store.delete_response("acct", "r2")
    assert (store.checkpoint("w-r2").segment, content(store)) == ("", {"c"})
    store.delete_response("acct", "sibling")
    assert ids(store, "checkpoints") == {"w-r1"}


def test_the_last_response_takes_all_content_though_nothing_was_archived(store):
    store.commit([conversation("c", label="private"), link("r"), checkpoint("w"), splice(digest(0)), draft("d")])
    assert [store.delete_response(*each) for each in [("other", "r"), ("acct", "r"), ("acct", "r")]] == ["", "c", ""]
    assert content(store) == set()


def test_late_writes_restore_nothing_and_leave_the_store_sound(store):
    store.commit([*response("r1"), *response("r2", "r1")])
    store.delete_response("acct", "r2")
    for late in (response("r2", "r1"), response("r3", "r2"), response("r4", "r3")):
        store.commit(late)
    assert (ids(store, "segments"), ids(store, "checkpoints")) == ({"s-r1"}, {"w-r1"})
    assert (ids(store, "links"), content(store)) == ({"r1", "r3", "r4"}, {"c"})
    assert store.segments(store.link("acct", "r3").segment) is None  # which an empty history would not be
    assert store.erased_conversation("acct", ["r2", "c"]) is None


def test_a_checkpoint_outlives_a_segment_that_was_never_written(store):
    store.commit(response("r2", "never written"))
    assert (store.checkpoint("w-r2").segment, ids(store, "segments"), content(store)) == ("", set(), {"c"})


def test_a_held_conversation_takes_the_content_of_each_of_its_lineages(store):
    store.commit(everything("a") + everything("fork", root="a", parent="a") + everything("b") + everything("kept"))
    store.commit(output_item("conv", conversation=id, root=root) for id, root in [("fork", "a"), ("b", "b")])
    assert store.links_holding("acct", ["conv"]) == store.delete_upstream_conversation("other", "conv") == []
    assert store.delete_upstream_conversation("acct", "conv") == ["a", "b"]
    assert (content(store), store.lineage_spent("a").tokens, store.conversation("b").turns) == ({"kept"}, 20, 1)
    assert {order.conversation for order in store.orders() if order.action == "drop"} == {"a", "b"}


def test_every_proxy_sees_each_order_to_drop_for_five_minutes(store):
    store.commit([*response("r1"), *response("r2", "r1")])
    store.delete_response("acct", "r2")
    [first] = store.orders()
    store.delete_response("acct", "r1")
    [second] = store.orders()
    assert (second.action, second.conversation, second.id == first.id) == ("drop", "c", False)
    assert not store.take_order(second.id)
    store.expire(time.time() + 200)
    assert store.orders() == [second]
    store.expire(time.time() + 301)
    assert store.orders() == []
