"""What the fake API keeps for one account: responses, their items and conversations."""

import time
from dataclasses import dataclass, field

from foldline.simulator import shapes
from foldline.simulator.rules import Refusal
from tests.support import dialects

_MOST_ADDED = 20
_OPT_IN_FIELDS = {"code_interpreter_call": "outputs", "file_search_call": "results"}


@dataclass
class Kept:
    response: dict
    own_input: list
    context: list  # the chain before it, and its own input

    @property
    def history(self):
        return self.context + self.response["output"]


def not_found(what, name):
    return Refusal(f"{what} with id '{name}' not found.", param=None, status=404)


@dataclass
class Account:
    responses: dict = field(default_factory=dict)
    items: dict = field(default_factory=dict)
    conversations: dict = field(default_factory=dict)

    def keep_items(self, items):
        """The items as the API lists them: each with an id, and a message's content as parts."""
        listed = [shapes.listed(item) for item in items]
        self.items |= {item["id"]: item for item in listed}
        return listed

    def response(self, response_id):
        if response_id not in self.responses:
            raise not_found("Response", response_id)
        return self.responses[response_id]

    def conversation(self, conversation_id):
        if conversation_id not in self.conversations:
            raise not_found("Conversation", conversation_id)
        return self.conversations[conversation_id]

    def create_conversation(self, items):
        conversation_id = shapes.new_id("conv")
        self.conversations[conversation_id] = []
        self.add_to_conversation(conversation_id, items)
        return self.describe_conversation(conversation_id)

    def describe_conversation(self, conversation_id):
        self.conversation(conversation_id)
        return {"id": conversation_id, "object": "conversation", "created_at": int(time.time()), "metadata": {}}

    def add_to_conversation(self, conversation_id, items):
        held = self.conversation(conversation_id)
        if len(items) > _MOST_ADDED:
            message = f"Invalid 'items': array too long. Expected an array with maximum length {_MOST_ADDED}."
            raise Refusal(message, code="array_above_max_length", param="items")
        dialects.check_images(items)
        if {item["id"] for item in held} & {item.get("id") for item in items}:
            raise Refusal("Item already in conversation.", code="item_already_in_conversation", param="items")
        added = self.keep_items([self._referent(item) for item in items])
        held += added
        return added

    def delete_from_conversation(self, conversation_id, item_id):
        held = self.conversation(conversation_id)
        del held[_position(held, item_id)]
        return self.describe_conversation(conversation_id)

    def _referent(self, item):
        if shapes.type_of(item) != "item_reference":
            return item
        if item.get("id") not in self.items:
            raise not_found("Item", item.get("id"))
        return self.items[item["id"]]


def included(query):
    return query.getall("include[]", []) + query.getall("include", [])


def _shown(item, include):
    """Without what a listing gives only on request."""
    kind = item["type"]
    if kind == "message" and "message.input_image.image_url" not in include:
        return item | {"content": list(map(_without_url, item["content"]))}
    if kind == "computer_call_output" and "computer_call_output.output.image_url" not in include:
        return item | {"output": _without_url(item["output"])}
    if kind in _OPT_IN_FIELDS and f"{kind}.{_OPT_IN_FIELDS[kind]}" not in include:
        return item | {_OPT_IN_FIELDS[kind]: None}
    return item


def _without_url(part):
    return part | {"image_url": None} if dialects.is_image(part) else part


def listing(items, query, has_more=False):
    items = [_shown(item, included(query)) for item in items]
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


def page(items, query):
    """As the API pages: newest first and 20 at a time, unless asked otherwise."""
    limit = int(query.get("limit", 20))
    if not 1 <= limit <= 100:
        raise Refusal("Invalid 'limit': expected an integer from 1 to 100.", param="limit")
    ordered = items if query.get("order") == "asc" else items[::-1]
    start = _position(ordered, query["after"]) + 1 if "after" in query else 0
    return listing(ordered[start : start + limit], query, start + limit < len(ordered))


def _position(items, item_id):
    ids = [item["id"] for item in items]
    if item_id not in ids:
        raise not_found("Item", item_id)
    return ids.index(item_id)
