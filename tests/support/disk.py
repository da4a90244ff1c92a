"""What someone who holds a SQLite store's files could read."""

import sqlite3
from contextlib import closing

from foldline.codec.compression import decompressed
from foldline.store.tables import OWNED


def readable_bytes(folder):
    """Every byte of the files, and the content that they hold compressed."""
    found = [path.read_bytes() for path in folder.glob("store.db*")]
    if found:
        with closing(sqlite3.connect(folder / "store.db")) as database:
            for table in OWNED:
                for column in table.blobs:
                    found += [decompressed(blob) for (blob,) in database.execute(f"SELECT {column} FROM {table.name}")]
    return b"".join(found)
