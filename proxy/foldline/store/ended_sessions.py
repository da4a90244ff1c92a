"""The dashboard's sessions that were signed out of. Each is remembered until it would have expired."""

from foldline.store.database import Database


def add(database: Database, id: str, *, expires_at: float, now: float) -> None:
    database.run("INSERT INTO ended_sessions VALUES (?, ?) ON CONFLICT DO NOTHING", id, expires_at)
    database.run("DELETE FROM ended_sessions WHERE expires_at < ?", now)


def holds(database: Database, id: str) -> bool:
    return bool(database.rows("SELECT 1 FROM ended_sessions WHERE id = ?", id))
