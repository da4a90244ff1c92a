import random
from contextlib import closing

import pytest

from foldline.store import audit, open_store
from tests.store.samples import everything, link, segment

DAMAGE = [
    ("UPDATE segments SET checksum = checksum + 1", "segments a-segment: its content does not match"),
    ("UPDATE checkpoints SET memory = replacement", "checkpoints b-window: its content does not match"),
    ("DELETE FROM segments WHERE id = 'a-segment'", "segments a-segment: missing, but it is the parent of 1"),
    ("UPDATE links SET segment = 'x'", "segments x: missing, but it is the segment of 2 in links"),
    ("UPDATE checkpoints SET segment = 'y'", "segments y: missing, but it is the segment of 2 in checkpoints"),
    ("UPDATE checkpoints SET previous = 'z'", "checkpoints z: missing, but it is the previous"),
    ("DELETE FROM links", "links a-link: missing"),
    ("DELETE FROM turns", "conversations a: input_tokens is 10, but its records add up to 0"),
    ("DELETE FROM events", "conversations a: compactions is 1, but its records add up to 0"),
    (
        "DELETE FROM conversations WHERE id = 'b'",
        "conversations b: missing, but it is the conversation of 1 in splices",
    ),
]


def test_each_kind_of_damage_is_named(store):
    store.commit(everything("a") + everything("b", root="a", parent="a"))
    for damage, fault in DAMAGE:
        assert fault not in "\n".join(audit.faults(store.database))
        store.database.run(damage)
        assert fault in "\n".join(audit.faults(store.database))


@pytest.mark.parametrize(("output", "fault"), [(b"[secret", "not JSON"), (b'"secret"', "not a list of items")])
def test_every_blob_is_parsed_and_none_is_quoted(store, output, fault):
    owner = {"conversation": "a", "root": "a"}
    store.commit(everything("a") + [link("same", account=f"{n:03}", **owner) for n in range(100)])
    store.commit([link("same", account="099", output=output, **owner)])
    progress = []
    assert list(audit.faults(store.database, lambda *done: progress.append(done))) == [
        f"links same: its output is {fault}"
    ]
    assert progress[-1] == (105, 105)


def test_damage_on_disk_is_found(tmp_path):
    path, hay = tmp_path / "store.db", random.Random(0).randbytes(27_000).hex().encode()
    with closing(open_store(str(path))) as store:
        store.commit([*everything("c"), segment("n", items=b'["needle"]'), segment("s", items=b'["%b"]' % hay)])
    whole = path.read_bytes()
    for damaged, fault in [
        (whole.replace(b"needle", b"noodle"), "checksum"),
        (whole[:-9_000] + bytes(9_000), "database"),
    ]:
        path.write_bytes(damaged)
        with closing(open_store(str(path))) as store:
            assert fault in next(audit.faults(store.database))
