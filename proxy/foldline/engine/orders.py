"""Orders to compact now: a client's header, or an operator's `foldline compact`."""

from foldline.errors import ApiError
from foldline.state.prompt import Prompt
from foldline.store.async_store import AsyncStore
from foldline.store.records import OperatorCommand

MANUAL_HEADER = "x-foldline-compact"


class Orders:
    """Each of an operator's orders is carried out once, by whichever process serves the conversation next."""

    def __init__(self, store: AsyncStore) -> None:
        self._store = store
        self.waiting: dict[str, OperatorCommand] = {}  # by conversation

    async def take(self, prompt: Prompt) -> str:
        """ "now", "reset", or empty."""
        request, checkpoint = prompt.request, prompt.view.checkpoint
        action = "" if request.settings.locks("manual") else request.caller.seen.get(MANUAL_HEADER, "").strip().lower()
        if action not in ("", "now", "reset"):
            raise ApiError(400, "invalid_header", f"The header {MANUAL_HEADER} must be 'now' or 'reset'.")
        may_take = self.waiting and request.can_compact and not request.is_on_trial
        if may_take and (order := self.waiting.pop(request.conversation.record.id, None)):
            action = order.action if await self._store.change(self._store.sync.take_order, order.id) else action
        if checkpoint and (checkpoint.record.trigger, checkpoint.record.anchor) == (
            "manual",
            request.history.lasting_head,
        ):
            return "" if action in ("now", checkpoint.record.implementation) else action  # a retry of the same request
        return action
