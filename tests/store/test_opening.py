import random
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from foldline.errors import ConfigError, StoreError
from foldline.store import open_store, schema
from tests.store.postgres import PASSWORD
from tests.store.samples import conversation, segment


def refusal(location, **options):
    with pytest.raises(ConfigError) as refused:
        open_store(str(location), **options)
    assert "\n" not in str(refused.value)
    assert PASSWORD not in str(refused.value)
    return str(refused.value)


def test_a_new_store_is_private(tmp_path):
    folder = tmp_path / "new" / "a b?c#d%20"
    with closing(open_store(str(folder / "store.db"))) as store:
        store.commit([conversation("c")])
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"new": 0o700, folder.name: 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}


@pytest.mark.skipif(sys.platform != "linux", reason="the data folder is moved with an XDG variable")
def test_the_default_is_in_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    open_store(None).close()
    assert (tmp_path / "foldline" / "store.db").exists()


def test_processes_that_start_together_share_one_secret(location):
    script = (
        "import sys, foldline.store as s; print(flush=True); input(); print(s.open_store(sys.argv[1]).secret.hex())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    starters = [subprocess.Popen([sys.executable, "-c", script, location], **pipes) for _ in range(4)]
    for starter in starters:
        starter.stdout.readline()
    for starter in starters:
        print(file=starter.stdin, flush=True)
    secrets = {starter.communicate()[0].strip() for starter in starters}
    with closing(open_store(location, create=False)) as store:
        assert (secrets, len(store.secret)) == ({store.secret.hex()}, 32)


def test_a_migration_keeps_data_and_an_older_program_refuses_the_result(store, location, monkeypatch):
    store.commit([conversation("c")])
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ["CREATE TABLE later (x TEXT); NONSENSE"]])
        refusal(location)
        schema.MIGRATIONS[-1] = ["CREATE TABLE later (x TEXT)"]  # succeeds only if the failure left nothing
        with closing(open_store(location)) as newer:
            assert (newer.secret, newer.conversation("c")) == (store.secret, conversation("c"))
    assert "upgrade" in refusal(location)


def test_a_store_can_be_read_during_a_long_write(store, location):
    with store.database.transaction() as transaction:
        store.database.lock(transaction, "schema")
        with closing(open_store(location, create=False)) as reader:
            assert reader.secret == store.secret


def foreign(path):
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TABLE recipes (name)")


def truncated(path):
    with closing(open_store(str(path))) as store:
        store.commit([segment("s", items=random.Random(0).randbytes(100_000))])
    path.write_bytes(path.read_bytes()[:50_000])


def newer(path):
    with closing(open_store(str(path))) as store:
        store.database.run("UPDATE foldline SET version = 99")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (foreign, "not a Foldline store"),
        (truncated, "malformed"),
        (newer, "version 99"),
        (lambda path: path.write_text("notes\n" * 500), "not a database"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_was(tmp_path, make, cause):
    path = tmp_path / "store.db"
    make(path)
    path.chmod(0o640)
    before = path.read_bytes()
    assert cause in refusal(path)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), list(tmp_path.iterdir())) == (before, 0o640, [path])


def test_paths_that_cannot_be_a_store(tmp_path):
    (tmp_path / "file").touch()
    assert "not a file" in refusal(tmp_path)
    assert "Not a directory" in refusal(tmp_path / "file" / "store.db")
    assert "no store at" in refusal(tmp_path / "absent" / "store.db", create=False)
    assert "empty" in refusal(tmp_path / "file", create=False)
    assert [(path.name, path.stat().st_size) for path in tmp_path.iterdir()] == [("file", 0)]


def test_postgres_that_cannot_be_used_is_named_without_its_password(postgres):
    url = postgres.new_database()
    assert "does not exist" in refusal(postgres.url("absent"))
    assert "authentication failed" in refusal(url.replace(PASSWORD, PASSWORD + "x"))
    assert "mysql://" in refusal(url.replace("postgresql", "mysql"))
    for stray in "@/%":
        assert "percent-encoding" in refusal(url.replace(PASSWORD, f"1{stray}{PASSWORD}"))
    with closing(open_store(url)) as store:
        assert "ReadOnly" in refusal(url + "?options=-cdefault_transaction_read_only%3Don")
        store.database.run("DROP TABLE foldline")
    assert "not a Foldline store" in refusal(url)


def test_a_missing_driver_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "foldline.store.postgres", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "pip install '.[postgres]'" in refusal(f"postgresql:///store?host={tmp_path}")


def test_postgres_is_used_again_after_an_outage(postgres):
    url = postgres.new_database()
    with closing(open_store(url)) as store, closing(open_store(url)) as idle:
        postgres.stop()
        try:
            with pytest.raises(StoreError):
                store.commit([conversation("c")])
            assert "refused" in refusal(url)
        finally:
            postgres.start()
        idle.commit([conversation("c")])  # its old connection died unnoticed
        assert store.conversation("c") == conversation("c")
