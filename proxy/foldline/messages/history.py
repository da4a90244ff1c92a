"""The `HistorySource` of a Messages request."""

from collections.abc import Callable, Mapping

from foldline.compaction.compactor import Compactor
from foldline.context import claude_code
from foldline.context.body_reader import Body
from foldline.engine.ports import LoadedHistory, Transport
from foldline.engine.whole_history import WholeHistory
from foldline.formats.envelope import Changes
from foldline.formats.items import Item
from foldline.formats.outcome import Outcome
from foldline.state.limits import Limits
from foldline.state.prompt import Prompt
from foldline.upstream.caller import Caller

Connect = Callable[[Caller], Transport]


class MessagesHistory(WholeHistory):
    """The history is in the body, unless the request continues a thread. Such a request can only be passed on."""

    def __init__(self, body: Body, caller: Caller, connect: Connect, compactor: Compactor, limits: Limits) -> None:
        self._caller, self._connect, self._compactor, self._limits = caller, connect, compactor, limits
        self._class = claude_code.request_class(caller.seen, body.history.items)
        loaded = LoadedHistory(body.history, can_rewrite=not body.envelope.is_delta, is_aside=self._class != "main")
        super().__init__(loaded, connect(caller))

    def outgoing(self, prompt: Prompt, changes: Changes) -> tuple[list[Item], Changes] | None:
        envelope = prompt.request.envelope
        if envelope.is_delta and not changes:
            return None
        own = prompt.view.checkpoint.notes.opaque if prompt.view.checkpoint else []
        self.transport = self._connect(_with_headers(self._caller, envelope.headers_for(own, {}, self._caller.seen)))
        return super().outgoing(prompt, changes)

    def finished(self, prompt: Prompt, outcome: Outcome) -> None:
        if not outcome.succeeded:
            return
        if window := outcome.filled_window:  # too late for this answer, but the next request is compacted
            self._limits.learn_window(prompt, window)
        if outcome.compactions:
            is_asked = "compaction" in prompt.request.envelope.values
            self._compactor.observe(
                prompt.would_be or prompt, "on_demand" if is_asked else "context_management", outcome
            )
        elif self._class == "compaction":
            self._compactor.observe(prompt.would_be or prompt, "client_summary", outcome)


def _with_headers(caller: Caller, changes: Mapping[str, str]) -> Caller:
    if not changes:
        return caller
    headers = caller.headers.copy()
    headers.update(changes)
    return caller._replace(headers=headers)
