"""Stores written without a proxy, for sizes and texts that would be slow or impossible to send through one."""

import time

from foldline.codec import jsonio
from foldline.formats.items import encode_items
from tests.store import samples
from tests.support.responses import History, Item, message


def invent(store, id, turns, *, every=40, text="output", root=None, **described):
    """A chained conversation with a checkpoint `every` so many turns. `text` is in each item and free-text field."""
    owner, start = {"conversation": id, "root": root or id}, time.time() - turns
    records, walk, checkpoint, sent = [], History("acct"), "", 0
    for n in range(turns):
        call = {"type": "function_call", "call_id": f"call{n}", "name": "shell", "arguments": text[:200]}
        result = {"type": "function_call_output", "call_id": f"call{n}", "output": text}
        items = [Item.of(call), Item.of(result)] if n else [message(text)]
        fold, walk.seed, at, sent = walk.seed, walk.head_after(items), start + n, sent + 1_000
        here = {"segment": f"{id}.{n}", "created_at": at} | owner
        parent = f"{id}.{n - 1}" if n else ""
        records.append(
            samples.segment(
                f"{id}.{n}", parent=parent, digest=walk.seed, items=encode_items(items), created_at=at, **owner
            )
        )
        if n and n % every == 0:
            why = {"trigger": "auto", "reason": "context_limit", "implementation": "summary", "phase": "mid_turn"}
            why |= {"policy": text, "tokens_before": sent, "tokens_after": 2_000}
            place = {"anchor": walk.seed, "cursor": walk.seed, "fold": fold, "folded_items": 2 * n - 1}
            content = {
                "replacement": encode_items([message(f"Summary. {text}"), *items]),
                "turn_context": jsonio.dumps({"model": "m", "instructions": text, "preamble": []}),
            }
            previous, checkpoint, sent = checkpoint, f"f{n:05x}{id[-10:]}", 2_000
            records.append(samples.checkpoint(checkpoint, previous=previous, **here | why | place | content))
            records.append(samples.event(checkpoint, at=at, checkpoint=checkpoint, detail=text[:200], **owner | why))
        counts = {
            "raw_tokens": 1_000 * (n + 1),
            "sent_tokens": sent,
            "input_tokens": sent,
            "limit_tokens": 1_200 * every,
        }
        model = described.get("model", "m")
        records.append(
            samples.turn(f"{id}.{n}", at=at, digest=walk.seed, checkpoint=checkpoint, model=model, **owner | counts)
        )
        records.append(samples.link(f"{id}.{n}", checkpoint=checkpoint, **here))
    latest = {
        "root": root or id,
        "format": "responses",
        "model": "m",
        "head": walk.seed,
        "checkpoint": checkpoint,
        "created_at": start,
        "updated_at": at,
    }
    store.commit([samples.conversation(id, **latest | described), *records])
    return checkpoint


HOSTILE = (
    '\x1b]0;owned\x07\x1b[2J\x9b31m\u202e[bold]x[/nope]:smile:</pre></title>"><script>alert(1)</script>{{7*7}}\ud800'
)
