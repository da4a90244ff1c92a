"""Keep a raw history in the store, writing only what is new since its last segment."""

import asyncio
import time

from foldline.state.conversations import new_id
from foldline.state.request import Situation
from foldline.store.records import Segment

_HEAVY_BYTES = 40_000  # more than this is redacted in a thread


async def archive(s: Situation) -> tuple[str, list[Segment]]:
    """The id of the segment that ends the request's history, and the record to commit if it is new."""
    history, trail, ledger = s.history, s.trail, s.services.ledger
    if not trail.warm or (not trail.archived and not trail.is_new):
        stored = await ledger.read(ledger.store.find_segment, trail.conversation.root, history.newest_first())
        trail.archived = stored or trail.archived
    parent, digest = trail.archived or ("", history.seed)
    if (start := history.position(digest, trail.length)) is None:
        parent, start = "", 0
    if not (items := history.items[start:]):
        return parent, []
    is_slow = sum(len(item.raw) for item in items) > _HEAVY_BYTES
    data = await asyncio.to_thread(s.redact.stored, items) if is_slow else s.redact.stored(items)
    owner = trail.conversation
    segment = Segment(
        id=new_id(),
        parent=parent,
        conversation=owner.id,
        root=owner.root,
        account=s.account,
        digest=history.head,
        created_at=time.time(),
        items=data,
        redacted=bool(s.settings.redact),
    )
    trail.archived = segment.id, history.head
    return segment.id, [segment]
