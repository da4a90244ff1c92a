"""The core's classes, bound to the Responses format, for tests that build items and histories by hand."""

from functools import partial

from foldline.context import history
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.items import ResponsesItem as Item
from foldline.formats.responses.items import message
from foldline.formats.stored import decode_stored

__all__ = ["RESPONSES", "History", "Item", "decode_items", "message"]

History = partial(history.History, format=RESPONSES)
decode_items = partial(decode_stored, format=RESPONSES)
