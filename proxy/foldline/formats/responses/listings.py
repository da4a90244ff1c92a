"""The pages in which the API lists a response's or a conversation's items."""

from collections.abc import Iterator, Sequence

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.formats.items import Item, encode_items
from foldline.formats.responses.items import ResponsesItem

_ADDED_AT_ONCE = 20


# A listing leaves these out unless it is asked for them.
_INCLUDED = (
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
    "file_search_call.results",
)


def page_query(after: str) -> list[tuple[str, str]]:
    included = [("include[]", name) for name in _INCLUDED]
    return [("order", "asc"), ("limit", "100"), *included, *([("after", after)] if after else [])]


def is_locked(error: Json) -> bool:
    """Another request is using the conversation, so this one is worth trying again."""
    return error.get("code") == "conversation_locked"


def additions(items: Sequence[Item]) -> Iterator[bytes]:
    """The bodies that add `items` to a conversation."""
    for at in range(0, len(items), _ADDED_AT_ONCE):
        yield jsonio.join_object({"items": encode_items(items[at : at + _ADDED_AT_ONCE])})


def reference_to(stored_id: str) -> Item:
    return ResponsesItem.of({"type": "item_reference", "id": stored_id})
