"""Read the items that the upstream keeps for a response or a conversation."""

from urllib.parse import quote

from foldline.codec.jsonio import as_object
from foldline.errors import ApiError
from foldline.formats.errors import error_in
from foldline.formats.items import Item
from foldline.formats.responses import endpoints, listings
from foldline.formats.responses.items import ResponsesItem
from foldline.upstream.caller import Caller


def response_path(response_id: str) -> str:
    return f"{endpoints.RESPONSES}/{_segment(response_id)}"


def conversation_path(conversation: str) -> str:
    return f"{endpoints.CONVERSATIONS}/{_segment(conversation)}/items"


def _segment(name: str) -> str:
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def is_temporary(error: ApiError) -> bool:
    return error.status in (408, 429, 500, 502, 503, 504)


async def list_items(caller: Caller, path: str, after: str = "") -> list[Item]:
    """Raises ApiError with the upstream's status if any page is refused."""
    items: list[Item] = []
    while True:
        status, page = await caller.fetch(path, listings.page_query(after))
        if status != 200 or not isinstance(page.get("data"), list):
            status = 503 if listings.is_locked(error_in(page)) else max(status, 400)
            raise ApiError(status, "listing_failed", "The upstream would not list the items.")
        found = [ResponsesItem.of(as_object(value)) for value in page["data"]]
        if found and found[-1].id == after and after:
            raise ApiError(400, "listing_failed", "The upstream doesn't page its items.")
        items += found
        if not (found and page.get("has_more") is True):
            return items
        after = found[-1].id
