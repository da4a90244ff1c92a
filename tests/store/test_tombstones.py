"""What is erased stays erased, and what it spent stays counted."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest

from foldline.store import audit, erasure, open_store, writes
from foldline.store.erasure import DAY
from foldline.store.records import Conversation
from foldline.store.tables import CONVERSATIONS, ORDERS, OWNED
from tests.store.samples import conversation, digest, draft, everything, link, output_item, turn


def owners(store):
    assert list(audit.faults(store.database)) == []
    selects = [f"SELECT conversation FROM {table.name}" for table in OWNED if table is not ORDERS]
    return {id for (id,) in store.database.rows(" UNION ".join([f"SELECT id FROM {CONVERSATIONS.name}", *selects]))}


def forget(store, id):
    return erasure.forget_conversation(store.database, store.conversation(id))


def spent(store, root):
    return store.lineage_spent(root).tokens, store.account_spent("acct", "acct", 0).tokens


def test_late_records_are_dropped_and_their_tokens_counted_once(store):
    store.commit(everything("c") + everything("kept", account="other"))
    forget(store, "c")
    late = [turn("late", input_tokens=100, output_tokens=1), turn("bg", purpose="background", output_tokens=1000)]
    for _ in range(2):
        store.commit([*everything("c"), *late, link("late-link"), output_item("late-held")])
        assert (owners(store), spent(store, "c")) == ({"kept"}, (1111, 1111))
    assert [order.action for order in store.orders() if order.conversation != "kept"] == ["forget"]
    for id in ("c", "c-link", "c-held", "late-link", "late-held"):
        assert store.erased_conversation("acct", ["", "unknown", id]) == Conversation("c", "acct", "c")
        assert store.erased_conversation("other", [id]) is None
    assert store.erased_conversation("other", ["kept", "kept-link"]) is store.erased_conversation("acct", []) is None


def test_new_forks_of_an_erased_fork_are_erased_but_its_kin_go_on(store):
    store.commit(everything("a") + everything("b", root="a", parent="a"))
    store.claim_draft(draft("early", conversation="child", root="a"), [], 0)
    forget(store, "b")
    store.commit(everything("grandchild", root="a", parent="child") + everything("child", root="a", parent="b"))
    store.commit(everything("sibling", root="a", parent="a"))
    store.commit([link("later", conversation="grandchild", root="a")])
    assert (owners(store), spent(store, "a")) == ({"a", "sibling"}, (50, 50))
    assert store.erased_conversation("acct", ["later"]) == Conversation("grandchild", "acct", "a")


def test_a_conversation_that_has_only_a_lease_is_erased_with_its_account(store):
    lease = draft("r")
    store.claim_draft(lease, [digest(0)], 0)
    assert sum(erasure.forget_account(store.database, "acct")) == 0
    assert store.claim_draft(lease, [digest(0)], 0) == lease
    store.commit([conversation("c", label="private"), draft("r", material=b"{}"), turn("t", input_tokens=7)])
    assert (owners(store), spent(store, "c")) == (set(), (7, 7))
    store.commit(everything("new"))
    assert owners(store) == {"new"}


@pytest.mark.parametrize(("usage", "left"), [(False, 10), (True, 0)])
def test_an_accounts_quota_holds_unless_its_usage_is_erased(store, usage, left):
    store.commit(everything("c"))
    assert sum(erasure.forget_account(store.database, "acct", usage=usage)) == 1
    assert (owners(store), spent(store, "c")) == (set(), (left, left))


def test_tombstones_expire_with_usage(store):
    store.commit(everything("c"))
    forget(store, "c")
    store.expire(time.time() + 399 * DAY)
    assert (store.erased_conversation("acct", ["c-link"]).id, store.lineage_spent("c").tokens) == ("c", 10)
    store.expire(time.time() + 401 * DAY)
    assert (store.erased_conversation("acct", ["c", "c-link"]), store.lineage_spent("c").tokens) == (None, 0)


def test_forget_waits_for_a_write_that_saw_no_tombstone(store, location, monkeypatch):
    """The write is of a new fork alone, so that no row's lock can order the two."""
    store.commit(everything("c"))
    checked, forgotten, put = Event(), Event(), writes._put

    def slow_put(transaction, record):
        if not checked.is_set():
            checked.set()
            forgotten.wait(0.3)
        return put(transaction, record)

    monkeypatch.setattr(writes, "_put", slow_put)
    with closing(open_store(location)) as proxy, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(proxy.commit, everything("fork", root="c", parent="c"))
        checked.wait(10)
        forget(store, "c")
        forgotten.set()
        writing.result()
    assert (owners(store), spent(store, "c")) == (set(), (20, 20))


def test_a_payer_is_counted_across_its_accounts(store):
    store.commit(
        [
            turn("old", input_tokens=1),
            turn("first project", payer="key", input_tokens=10),
            turn("second project", account="second", payer="key", input_tokens=100),
            turn("stranger", account="third", payer="other key", input_tokens=1000),
        ]
    )
    asked = [("key", "acct"), ("key", "fresh"), ("", "acct"), ("other key", "second")]
    assert [store.account_spent(*each, 0).tokens for each in asked] == [111, 110, 11, 1100]
    assert store.account_spent("key", "acct", 3600).tokens == 0
