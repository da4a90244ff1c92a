"""The Responses API as a `Format`."""

from collections.abc import Sequence

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.errors import ApiError
from foldline.formats import errors
from foldline.formats.envelope import Envelope
from foldline.formats.items import Item
from foldline.formats.responses import endpoints, governing, items, tool_secrets
from foldline.formats.responses.envelope import ResponsesEnvelope, of_responses
from foldline.formats.responses.items import ResponsesItem
from foldline.formats.responses.reply import ResponsesReply
from foldline.formats.responses.summary import ResponsesSummaryPlan


class ResponsesFormat:
    """Its salt stays empty, because the digests in released stores have none."""

    name, path, history_key, digest_salt = "responses", endpoints.CREATE, "input", b""
    provider = "openai"
    binds_reasoning = False
    envelope, item, reply = ResponsesEnvelope, ResponsesItem, ResponsesReply
    message, error_body = staticmethod(items.message), staticmethod(errors.error_body)
    carried, restored = staticmethod(governing.governing), staticmethod(tool_secrets.with_secrets)

    def split(self, raw: bytes, value: object) -> Sequence[Item]:
        return (ResponsesItem(raw, value),)

    def arranged(self, replacement: list[Item], unanswered: Sequence[Item]) -> list[Item]:
        return replacement

    def tool(self, name: str, description: str, parameters: Json) -> bytes:
        return jsonio.dumps(
            {"type": "function", "name": name, "description": description, "parameters": parameters, "strict": True}
        )

    def summary_plan(self, envelope: Envelope, model: str, items: Sequence[Item], tokens: int) -> ResponsesSummaryPlan:
        return ResponsesSummaryPlan.first(of_responses(envelope), model, items)

    def overflow_error(self) -> ApiError:
        return ApiError(400, "context_length_exceeded", errors.TOO_LARGE, "input")


RESPONSES = ResponsesFormat()
