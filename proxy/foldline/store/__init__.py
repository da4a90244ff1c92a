"""Checkpoints, chains, usage and events, in SQLite or PostgreSQL.

`records` says what is kept and `schema` how. `store` is all that the proxy uses, over `writes`, `erasure`
and `deletion`. `tombstones` and `stale_writes` keep what was erased from coming back. `queries` and `audit` serve the
commands and the dashboard. SQL is written once, over `database`, whose two dialects are `sqlite` and `postgres`.
`tables` encrypts content with the cipher that `keys` opens, and `rekeying` changes the key.
"""

from foldline.store.store import Store, open_store

__all__ = ["Store", "open_store"]
