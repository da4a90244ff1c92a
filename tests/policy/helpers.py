import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from foldline.codec.compression import decompressed
from foldline.policy import RequestFacts
from tests.support.disk import readable_bytes

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/policy.md").read_text(encoding="utf-8")
ALICE, BOB = "0123456789abcdef", "fedcba9876543210"


def caller(model="gpt-5", account=BOB, client="sdk/1.0", **headers):
    return RequestFacts(model, account, client, {name.replace("_", "-"): value for name, value in headers.items()})


def python(code):
    return [sys.executable, "-S", "-c", code]


def hook_table(event, command, **more):
    """A hook of the defaults, as TOML."""
    keys = {"event": event, "command": command} | more
    return "[[defaults.hooks]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def rows(folder, table):
    """What the proxies of a test have stored so far."""
    with closing(sqlite3.connect(folder / "store.db")) as database:
        database.row_factory = sqlite3.Row
        found = [dict(row) for row in database.execute(f"SELECT * FROM {table}")]
    return [{name: decompressed(cell) if type(cell) is bytes else cell for name, cell in row.items()} for row in found]


def stored_bytes(folder):
    return readable_bytes(folder)


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def checkpoints(folder):
    return sorted(rows(folder, "checkpoints"), key=lambda row: row["created_at"])


def rewritten(upstream):
    """The turns that reached the model with a checkpoint in place of the first tool call."""
    calls = [[item["call_id"] for item in turn.items if "call_id" in item] for turn in upstream.turns]
    first = next((ids[0] for ids in calls if ids), None)
    return [turn for turn, ids in list(zip(upstream.turns, calls, strict=True))[1:] if first not in ids]


async def until_refused(client, tokens=300, most=40):
    for _ in range(most):
        if not (reply := await client.step(tokens, check=False)).ok:
            return reply
    raise AssertionError(f"{most} steps went through")
