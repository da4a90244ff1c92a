"""All that is known of a conversation, short of its content."""

from dataclasses import dataclass

from foldline.store import Store, queries
from foldline.store.records import CheckpointInfo, Conversation, Event, Turn


@dataclass(slots=True)
class Overview:
    """What `foldline show` and the dashboard say of one conversation. It holds no message content."""

    conversation: Conversation
    shadow: bool
    lineage: list[tuple[int, Conversation]]
    events: list[Event]
    checkpoints: dict[str, CheckpointInfo]
    calls: list[Turn]  # the latest


def overview(store: Store, conversation: Conversation, calls: int) -> Overview:
    database, id = store.database, conversation.id
    return Overview(
        conversation,
        bool(queries.in_shadow(database, [conversation])),
        queries.lineage(database, conversation.root),
        queries.events(database, id),
        {checkpoint.id: checkpoint for checkpoint in queries.checkpoints(database, id)},
        queries.latest_turns(database, id, calls),
    )
