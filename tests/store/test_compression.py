import zlib
from contextlib import closing

import pytest

from foldline.codec.compression import compressed
from foldline.store import audit, open_store
from tests.store.samples import checkpoint

LARGE = b'{"read":"%b"}' % (b"src/app/models.py " * 5_000)


@pytest.fixture
def opened(location):
    with closing(open_store(location)) as store:
        yield store


@pytest.mark.parametrize("memory", [b"", b"{}", LARGE, compressed(LARGE)], ids=["empty", "small", "large", "marked"])
def test_content_comes_back_as_it_was_written(opened, memory):
    opened.commit([made := checkpoint("one", conversation="", memory=memory)])
    assert opened.checkpoint("one") == made
    assert opened.database.rows("SELECT length(memory) FROM checkpoints")[0][0] < 1_000


def put_as_it_is(store, memory):
    made = checkpoint("one", conversation="", memory=memory)
    store.commit([made])
    checksum = zlib.crc32(made.replacement + made.summary + memory + made.turn_context)
    store.database.run("UPDATE checkpoints SET memory = ?, checksum = ?", memory, checksum)


def test_large_content_that_was_never_compressed_is_read(opened):
    put_as_it_is(opened, LARGE)
    assert opened.checkpoint("one").memory == LARGE


def test_content_that_does_not_decompress_counts_as_damaged(opened):
    put_as_it_is(opened, compressed(LARGE)[:-5])
    assert opened.checkpoint("one") is None
    assert list(audit.faults(opened.database)) == ["checkpoints one: its memory does not decompress"]
