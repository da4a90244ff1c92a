"""Records with every field filled in, so that a test names only what matters to it."""

import hashlib
from dataclasses import fields

from foldline.store import records

_BLANKS = {str: "", int: 0, float: 0.0, bytes: b"[]", bool: False}
_OWNER = {"account": "acct", "tenant": "tenant", "conversation": "c", "root": "c"}


def digest(number):
    return hashlib.sha256(str(number).encode()).digest()[:16]


def _maker(record, **usual):
    blank = {field.name: _OWNER.get(field.name, _BLANKS[field.type]) for field in fields(record)}
    first = records.field_names(record)[0]
    return lambda key, **changes: record(**blank | usual | {first: key} | changes)


conversation = _maker(records.Conversation, head=b"", expires_at=4e9)
turn = _maker(records.Turn, purpose="turn", digest=b"")
history_hashes = _maker(records.HistoryHashes, marks=b"")
checkpoint = _maker(records.Checkpoint, summary=b"{}", memory=b"{}", turn_context=b"{}")
event = _maker(records.Event, status="installed")
segment = _maker(records.Segment)
link = _maker(records.Link, notes=b"{}")
output_item = _maker(records.OutputItem)
splice = _maker(records.Splice)
draft = _maker(records.Draft, material=b"", owner="me", expires_at=100.0, fold=digest(0))
order = _maker(records.OperatorCommand, action="now")


def everything(id, *, root=None, parent="", account="acct", expires_at=4e9):
    """A conversation with one record of each kind."""
    owner = {"conversation": id, "root": root or id, "account": account}
    return [
        conversation(id, root=root or id, parent=parent, account=account, expires_at=expires_at),
        turn(f"{id}-turn", input_tokens=10, **owner),
        history_hashes(f"{id}-hashes", **owner),
        segment(f"{id}-segment", parent=parent and f"{parent}-segment", **owner),
        checkpoint(f"{id}-window", previous=parent and f"{parent}-window", segment=f"{id}-segment", **owner),
        event(f"{id}-event", **owner),
        link(f"{id}-link", segment=f"{id}-segment", **owner),
        output_item(f"{id}-item", link=f"{id}-link", **owner),
        output_item(f"{id}-held", **owner),
        splice(digest(id), **owner),
        draft(f"{id}-recipe", expires_at=4e9, **owner),
        order(f"{id}-order", conversation=id),
    ]
