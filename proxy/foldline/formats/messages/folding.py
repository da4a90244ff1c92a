"""What the Messages API asks of a history whose older steps are folded."""

from collections.abc import Sequence

from foldline.codec.jsonio import Json, as_object, as_text
from foldline.formats import steps
from foldline.formats.items import Item, Kind, total_tokens
from foldline.formats.messages import markers
from foldline.formats.messages.items import SETTINGS, MessagesItem, message, of_messages

_DEFINITION_TOKENS = 400  # a guess: a search result names its tools, and their definitions are in the request
_CARRIED = "[Foldline: the next calls are from folded steps. They loaded tools, or are still running.]"
_UNLOADED = "[Foldline: some tools that earlier searches loaded were unloaded. Search again for any that you need.]"


def carried(folded: Sequence[Item], tool_budget: int) -> list[Item]:
    """The provider's own summary, the state in system messages, and the calls that still have an effect."""
    items = list(map(of_messages, folded))
    summary = [item for item in items if item.kind is Kind.COMPACTION][-1:]
    return [*summary, *_calls_in_force(items, tool_budget), *_system_state(items)]


def arranged(replacement: list[Item], unanswered: Sequence[Item]) -> list[Item]:
    """Thinking is bound to the history before it, so none survives. `grouping` places the system messages."""
    given = list(map(of_messages, replacement))
    stale = [marker for item in given for marker in item.markers]
    summary = [item for item in given if item.kind is Kind.COMPACTION][-1:]  # the API wants it first
    rest = [item for item in _without_repeats(given) if item.kind not in (Kind.REASONING, Kind.COMPACTION)]
    items = [item.with_marker(None).without_citations() for item in summary + rest]
    # Recent steps that need no change stay the client's, so the marker goes ahead of them.
    own_end = max((at + 1 for at, item in enumerate(items) if item.is_own), default=0)
    recent = items[own_end:]
    has_thinking = any(item.kind is Kind.REASONING for item in given)
    end = own_end if given[len(given) - len(recent) :] == recent and not has_thinking else len(items)
    return markers.marked(items, end, stale[-1] if stale else markers.BRIEF)


def _system_state(items: list[MessagesItem]) -> list[Item]:
    settings, tools = Json(), dict[str, Item]()
    for item in items:
        if item.type == SETTINGS:
            settings |= as_object(item.value["output_config"])
        elif item.kind is Kind.SETUP:
            tool = as_object(item.block.get("tool"))
            name = as_text(tool.get("name") or tool.get("tool_name")) or item.fingerprint.hex()
            tools.pop(key := f"{item.type} {name}", None)
            tools[key] = item
    kept = [MessagesItem.of({"role": "system", "content": [], "output_config": settings})] if settings else []
    return [*tools.values(), *kept]


def _calls_in_force(items: list[MessagesItem], budget: int) -> list[Item]:
    """Each with its last result. Searches get `budget` tokens, newest first."""
    calls = {item.call_id: item for item in items if item.kind is Kind.CALL or item.expects_more}
    results = {item.call_id: item for item in items if item.call_id in calls and item is not calls[item.call_id]}
    kept, loaded, is_short = list[Item](), set[str](), False
    for call_id, result in reversed(results.items()):
        pair, new = [calls[call_id], result], set(result.loaded_tools) - loaded
        cost = total_tokens(pair) + _DEFINITION_TOKENS * len(new) if new else 0
        if _is_running(result) or (new and cost <= budget):
            kept[:0], budget = steps.detached(pair), budget - cost
            loaded |= new
        else:
            is_short |= bool(new)
    return [*([message(_CARRIED)] if kept else []), *kept, *([message(_UNLOADED)] if is_short else [])]


def _is_running(item: MessagesItem) -> bool:
    return item.kind is Kind.RESULT and b'"running"' in item.raw and item.block.get("status") == "running"


def _without_repeats(items: list[MessagesItem]) -> list[MessagesItem]:
    """A call that is carried may also be among the last few that are kept of a very wide step."""
    carried_ids = {item.call_id for item in items if item.loaded_tools or _is_running(item)}
    seen, repeated, kept = set[str](), set[str](), []
    for item in items:
        if item.kind is Kind.CALL and item.call_id in carried_ids:
            (repeated if item.call_id in seen else seen).add(item.call_id)
        if item.call_id not in repeated:
            kept.append(item)
    return kept
