"""The records in hand: the latest results of an agent that looks up and changes records, pages or documents.

A result is left out once a later action names the same id, since that may have changed the record.
"""

from foldline.codec import tokens
from foldline.context.memory.recent import Exchange, Recent

_MOST_EXCHANGES = 60
_SHORTEST = 240  # characters: the baseline holds a shorter result whole
_SHORTEST_CUT = 150  # tokens


def render(recent: Recent, fold: int, budget: int) -> tuple[str, set[str]]:
    """The text, oldest first and within `budget`, and the labels of the calls in it."""
    shown: dict[str, str] = {}
    repeated: set[str] = set()
    changed: set[str] = set()
    room = budget
    for count, exchange in enumerate(each for each in recent if isinstance(each, Exchange)):
        intent, text = exchange.intent, exchange.outcome.text.strip()
        if room < _SHORTEST_CUT or count >= _MOST_EXCHANGES:
            break
        if intent.purpose not in ("look", "act") or intent.loads or exchange.failed or not exchange.call.name:
            continue
        is_current = intent.label not in repeated and changed.isdisjoint(intent.handles[:1])
        repeated.add(intent.label)
        changed.update(intent.handles if intent.purpose == "act" else ())
        if is_current and exchange.position < fold and len(text) >= _SHORTEST and exchange.outcome.exit_code is None:
            heading = f"=== {intent.label}\n"
            size = min(room, max(budget // 2, _SHORTEST_CUT)) - tokens.count(heading) - 1
            if size >= _SHORTEST_CUT // 2:
                shown[intent.label] = heading + tokens.cut_middle(text, size)
                room -= tokens.count(shown[intent.label]) + 1
    return "\n".join(reversed(shown.values())), set(shown)
