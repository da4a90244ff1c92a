"""The usual `HistorySource`: the client sends its whole history with each request."""

from collections.abc import Awaitable, Callable

from foldline.engine.ports import LoadedHistory, Sink, Transport
from foldline.formats.envelope import Changes
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome
from foldline.formats.protocols import Reply
from foldline.state.prompt import Prompt
from foldline.state.request import Request
from foldline.store.records import Record


class WholeHistory:
    """The upstream keeps nothing, so there is nothing to load, repair or record. Other sources extend this."""

    compact_for_client: Callable[[Prompt, Sink], Awaitable[int]] | None = None
    shown_items_stand_alone = False
    reply: Reply

    def __init__(self, loaded: LoadedHistory, transport: Transport) -> None:
        self.loaded, self.transport = loaded, transport

    def begin(self, *, hold: bool) -> None:
        self.reply = self.loaded.history.format.reply(hold=hold)

    def client_threshold(self, request: Request) -> int | None:
        return None

    def outgoing(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        view = prompt.view
        is_changed = changes or prompt.rules or view.checkpoint or view.hidden_calls or view.history.expanded_from
        return (prompt.items(), changes) if is_changed or view.stale_reasoning else None

    def repair(self, prompt: Prompt) -> Prompt | None:
        return None

    async def record(self, prompt: Prompt, shown: list[Item], unsent: list[Item]) -> list[Record]:
        return []

    def finished(self, prompt: Prompt, outcome: Outcome) -> None:
        pass
