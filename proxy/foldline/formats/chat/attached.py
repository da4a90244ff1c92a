"""Send the images and files that recall brings back, although a result can hold only text.

Within Foldline they stay in their result, so they are counted, stored and folded with it. As a request is written,
they move to a user message after the step's last result.
"""

from collections.abc import Sequence
from itertools import zip_longest

from foldline.codec.jsonio import Json
from foldline.formats.chat.items import AFTER_RESULTS, ATTACHED, BETWEEN_TEXTS, ChatItem
from foldline.formats.items import Item, Kind, part_text

_START = b'{"%b"' % ATTACHED.encode()
_FOLLOW = "[Its images and files follow in a message.]"
_LABEL = "[Foldline: the images and files that you recalled. This is not a new request; carry on.]"


def moved_out(items: Sequence[Item], *, adds_reasoning_field: bool) -> Sequence[Item]:
    if not any(map(_is_marked, items)):
        return items
    sent: list[Item] = []
    waiting: list[Json] = []
    for item, after in zip_longest(items, items[1:]):
        if _is_marked(item):
            waiting += (parts := item.attachments())
            texts = [*filter(None, map(part_text, item.parts())), *[_FOLLOW] * bool(parts)]
            sent.append(item.answered(BETWEEN_TEXTS.join(texts)))
        else:
            sent.append(item)
        if waiting and not (after and after.kind is Kind.RESULT):
            # Mistral takes no user message straight after a result.
            between: Json = {"role": "assistant", "content": AFTER_RESULTS}
            sent.append(ChatItem.of(between | {"reasoning_content": ""} if adds_reasoning_field else between))
            sent.append(ChatItem.of({"role": "user", "content": [{"type": "text", "text": _LABEL}, *waiting]}))
            waiting = []
    return sent


def _is_marked(item: Item) -> bool:
    return item.kind is Kind.RESULT and item.raw.startswith(_START)
