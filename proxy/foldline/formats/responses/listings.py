"""What the API's other endpoints tell: pages of items, and the windows in lists of models."""

from collections.abc import Iterator, Sequence

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.items import Item, encode_items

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


def read_page(page: Json) -> tuple[list[Item], bool]:
    """Its items, and whether more follow."""
    items = [Item.of(as_object(value)) for value in as_list(page.get("data"))]
    return items, page.get("has_more") is True and bool(items)


def additions(items: Sequence[Item]) -> Iterator[bytes]:
    """The bodies that add `items` to a conversation."""
    for at in range(0, len(items), _ADDED_AT_ONCE):
        yield jsonio.join_object({"items": encode_items(items[at : at + _ADDED_AT_ONCE])})


def listed_window(listing: Json, model: str) -> int:
    """From vLLM, OpenRouter or llama.cpp; 0 where the list doesn't say. A lone model answers to any name."""
    models = [as_object(entry) for entry in as_list(listing.get("data"))]
    for entry in models:
        if entry.get("id") == model or len(models) == 1:
            stated = entry.get("max_model_len"), entry.get("context_length"), as_object(entry.get("meta")).get("n_ctx")
            return max(map(as_count, stated))
    return 0


def is_ollama(running: Json) -> bool:
    return isinstance(running.get("models"), list)


def running_window(running: Json, model: str) -> int:
    """From Ollama's list of loaded models."""
    for entry in map(as_object, as_list(running.get("models"))):
        if as_text(entry.get("name")) in (model, f"{model}:latest"):
            return as_count(entry.get("context_length"))
    return 0


def load_request(model: str) -> bytes:
    """With no prompt, Ollama only loads the model."""
    return jsonio.dumps({"model": model, "stream": False})


def is_page(page: Json) -> bool:
    return isinstance(page.get("data"), list)


def reference_to(stored_id: str) -> Item:
    return Item.of({"type": "item_reference", "id": stored_id})
