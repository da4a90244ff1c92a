"""The Messages API as a `Format`."""

from collections.abc import Sequence

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.errors import ApiError
from foldline.formats.envelope import Envelope
from foldline.formats.errors import TOO_LARGE
from foldline.formats.items import Item
from foldline.formats.messages import errors, folding, items
from foldline.formats.messages.envelope import MessagesEnvelope, of_messages
from foldline.formats.messages.reply import MessagesReply
from foldline.formats.messages.summary import MessagesSummaryPlan


class MessagesFormat:
    """Its histories hold no tool's credentials: those are in `mcp_servers`, which is never stored."""

    name, path, history_key, digest_salt = "messages", "messages", "messages", b"\0messages"
    provider = "anthropic"
    binds_reasoning = True
    envelope, item, reply = MessagesEnvelope, items.MessagesItem, MessagesReply
    split, message = staticmethod(items.split), staticmethod(items.message)
    carried, arranged = staticmethod(folding.carried), staticmethod(folding.arranged)
    error_body = staticmethod(errors.error_body)

    def restored(self, stored: list[Item], history: Sequence[Item]) -> list[Item]:
        return stored

    def tool(self, name: str, description: str, parameters: Json) -> bytes:
        return jsonio.dumps({"name": name, "description": description, "input_schema": parameters})

    def summary_plan(self, envelope: Envelope, model: str, items: Sequence[Item], tokens: int) -> MessagesSummaryPlan:
        return MessagesSummaryPlan.first(of_messages(envelope), model, tokens)

    def overflow_error(self) -> ApiError:
        return ApiError(400, "context_length_exceeded", f"prompt is too long: {TOO_LARGE}", "messages")


MESSAGES = MessagesFormat()
