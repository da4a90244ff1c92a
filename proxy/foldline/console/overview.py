"""All that is known of a conversation, short of its content."""

from foldline.store import Store, queries
from foldline.store.records import Conversation


class Overview:
    """What `foldline show` and the dashboard say of one conversation, with its latest `calls`."""

    def __init__(self, store: Store, conversation: Conversation, calls: int) -> None:
        database, id = store.database, conversation.id
        self.conversation = conversation
        self.shadow = bool(queries.in_shadow(database, [conversation]))
        self.lineage = queries.lineage(database, conversation.root)
        self.events = queries.events(database, id)
        self.checkpoints = {checkpoint.id: checkpoint for checkpoint in queries.checkpoints(database, id)}
        self.calls = queries.latest_turns(database, id, calls)
