"""Chat Completions as a `Format`."""

from collections.abc import Sequence

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.errors import ApiError
from foldline.formats import errors
from foldline.formats.chat import items, joining
from foldline.formats.chat.envelope import ChatEnvelope
from foldline.formats.chat.items import ChatItem
from foldline.formats.chat.reply import ChatReply
from foldline.formats.chat.summary import ChatSummaryPlan
from foldline.formats.envelope import Envelope
from foldline.formats.items import Item


class ChatFormat:
    """Nothing but messages is in its history, so nothing has to be carried past a fold."""

    name, path, history_key, digest_salt = "chat", "chat/completions", "messages", b"\0chat"
    provider = "openai"
    binds_reasoning = True  # Claude's, behind a gateway
    envelope, item, reply = ChatEnvelope, ChatItem, ChatReply
    split, message, error_body = staticmethod(items.split), staticmethod(items.message), staticmethod(errors.error_body)
    arranged, restored = staticmethod(joining.arranged), staticmethod(joining.restored)

    def carried(self, folded: Sequence[Item], tool_budget: int) -> list[Item]:
        return []

    def tool(self, name: str, description: str, parameters: Json) -> bytes:
        """Without `strict`, which some servers refuse, and others demand of every tool once one has it."""
        function = {"name": name, "description": description, "parameters": parameters}
        return jsonio.dumps({"type": "function", "function": function})

    def summary_plan(self, envelope: Envelope, model: str, items: Sequence[Item], tokens: int) -> ChatSummaryPlan:
        return ChatSummaryPlan.first(envelope, model, tokens)

    def overflow_error(self) -> ApiError:
        """LiteLLM, and so most Python agents, go by the wording and not the code."""
        text = f"This model's maximum context length is exceeded. {errors.TOO_LARGE}"
        return ApiError(400, "context_length_exceeded", text, "messages")


CHAT = ChatFormat()
