"""Keep a raw history in the store, writing only what is new since its last segment."""

import asyncio
import time

from foldline.state.conversations import new_id
from foldline.state.request import Request
from foldline.store.async_store import AsyncStore
from foldline.store.records import Segment

_HEAVY_BYTES = 40_000  # more than this is encoded in a thread
_SEGMENT_BYTES = 8 << 20  # the database copies each row that it writes


async def archive(request: Request, store: AsyncStore) -> tuple[str, list[Segment]]:
    """The id of the segment that ends the request's history, and the records to commit if it is new."""
    history, state = request.history, request.conversation
    is_first_of_lineage = state.is_new and state.record.root == state.record.id
    if not is_first_of_lineage and not (state.is_current and (state.archived or state.is_new)):
        stored = await store.read(store.sync.find_segment, state.record.root, history.newest_first())
        state.archived = stored or state.archived
    parent, digest = state.archived or ("", history.seed)
    if (start := history.position(digest, state.length)) is None:
        parent, start = "", 0
    segments, size, lasting = [], 0, history.lasting
    for end in range(start + 1, len(history) + 1):
        size += history.items[end - 1].size
        if end in (lasting, len(history)) or (size > _SEGMENT_BYTES and not history.items[end - 1].from_model):
            items, encode = history.items[start:end], request.redact.stored
            data = await asyncio.to_thread(encode, items) if size > _HEAVY_BYTES else encode(items)
            segment = Segment(
                new_id(),
                parent,
                **request.owner,
                digest=history.digest_at(end),
                created_at=time.time(),
                items=data,
                redacted=bool(request.settings.redact),
            )
            segments.append(segment)
            parent, start, size = segment.id, end, 0
            if end == lasting:  # the next history may lack what follows
                state.archived = parent, segment.digest
    return parent, segments
