"""Fit the dialogue into its budgets: the user's messages, and the model's answers between them.

Invariants: the order never changes. An interruption stays with the message that it stopped. Past the opening task, no
message is kept while a later one is dropped, so an order never outlasts its retraction. Each cut and gap is marked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foldline.codec import tokens
from foldline.context.recall import hint
from foldline.context.redaction import Redactor
from foldline.context.user_messages import Utterance, Voice
from foldline.formats.edits import fair_share
from foldline.formats.items import MEDIA_GONE, Item, part_text, total_tokens, with_text
from foldline.formats.protocols import Format

_SHORTEST_CUT = 150  # tokens: less than this says too little of a message to be worth keeping
_SHORTEST_STUB = 70  # but this is better than dropping it, with all before it
_SHORTEST_ANSWER = 90
_WHOLE_ANSWERS = 0.9  # of their budget: the rest is for the two ends of older ones
_TASK_MESSAGES = 4  # a task may come as several messages in a row
_RECENT_MESSAGES = 10  # among these a repeat, such as "yes", is an answer of its own
_GAP = "[Foldline: {} messages of the user's are left out here. They may have changed or withdrawn what is above.]"
_GAP_TOKENS = 32
_PART_OVERHEAD = 6


@dataclass(slots=True)
class Selection:
    """What stays of the user's side of a dialogue, by position in it."""

    kept: dict[int, Item] = field(default_factory=dict)
    shortened: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    gap: int | None = None  # where a run of dropped messages starts


def of_user(dialogue: Sequence[Utterance], budget: int, recall: bool) -> Selection:
    """Attachments come first, then the task and the latest message. Long messages give way to short ones."""
    spoken = {at: entry.item for at, entry in enumerate(dialogue) if entry.voice in (Voice.USER, Voice.INTERRUPTION)}
    if total_tokens(spoken.values()) <= budget:
        return Selection(spoken)
    stops = _interruptions(dialogue)
    if not stops:
        return Selection()
    task = [at for at in range(min(_TASK_MESSAGES, len(dialogue))) if all(n in stops for n in range(at + 1))]
    task, latest = task or [min(stops)], max(stops)
    sizes = {at: _bare(spoken[at]).tokens for at in _without_old_repeats(spoken, list(stops), task)}
    least = sum(min(size, _SHORTEST_CUT) for size in sizes.values())
    attached = _attachments(spoken, sizes, [*task, *reversed(sizes)], budget - min(least, budget // 4))
    extra = {at: total_tokens(spoken[stop] for stop in stops[at]) for at in sizes}
    caps = _caps(sizes, extra, task, latest, budget - sum(attached.values()))

    selection = Selection(dropped=[at for at in stops if at not in caps])
    for at, cap in caps.items():
        selection.kept[at] = _cut(
            spoken[at], cap, hint(dialogue[at].origin or spoken[at], recall), media=at in attached
        )
        selection.kept |= {stop: spoken[stop] for stop in stops[at]}
    selection.shortened = sorted(at for at in caps if selection.kept[at] is not spoken[at])
    selection.gap = next((at for at in selection.dropped if at in sizes and at > min(caps, default=latest)), None)
    return selection


def _interruptions(dialogue: Sequence[Utterance]) -> dict[int, list[int]]:
    """Each message of the user's, with the first interruption that followed it."""
    stops: dict[int, list[int]] = {}
    for at, entry in enumerate(dialogue):
        if entry.voice is Voice.USER:
            stops[at] = []
        elif entry.voice is Voice.INTERRUPTION and stops and not (last := stops[next(reversed(stops))]):
            last.append(at)
    return stops


def _without_old_repeats(spoken: dict[int, Item], typed: list[int], task: list[int]) -> list[int]:
    last = {spoken[at].fingerprint: at for at in typed}
    recent = {at for at in typed[-_RECENT_MESSAGES:] if spoken[at].tokens <= _SHORTEST_CUT}
    return [at for at in typed if last[spoken[at].fingerprint] == at or at in recent or at in task]


def _attachments(spoken: dict[int, Item], sizes: dict[int, int], order: list[int], room: int) -> dict[int, int]:
    """The messages that keep their images and files, with what those cost."""
    attached = {}
    for at in dict.fromkeys(order):
        if _bare(spoken[at]) is not spoken[at] and (cost := spoken[at].tokens - sizes[at]) <= room:
            attached[at] = cost
            room -= cost
    return attached


def _caps(sizes: dict[int, int], extra: dict[int, int], task: list[int], latest: int, room: int) -> dict[int, int]:
    """Tokens for the text of each message that stays. `extra` is what must stay with it."""
    if room - extra[latest] < min(sizes[latest], _SHORTEST_CUT // 3):
        return {}
    spare = room - sum(extra.values())
    least = min(max(fair_share(list(sizes.values()), spare), _SHORTEST_STUB), _SHORTEST_CUT)
    is_crowded = sum(min(size, least) for size in sizes.values()) > spare * 2 // 3
    # The task and the latest message hold on to a third each, but don't cost a few short messages their place.
    is_few = len(sizes) <= _RECENT_MESSAGES * 2
    third = least if is_crowded and is_few else max(room // 3, least)
    caps = {latest: min(sizes[latest], third, room - extra[latest])}
    share = max(fair_share([sizes[at] for at in task], third), least)
    room -= caps[latest] + extra[latest]
    rest = sum(min(size, share if at in task else least) + extra[at] for at, size in sizes.items() if at != latest)
    room -= _GAP_TOKENS * (rest > room)
    for at in dict.fromkeys([*task, *reversed(sizes)]):
        if at in caps:
            continue
        size = min(sizes[at], share if at in task else least)
        if size + extra[at] <= room:
            caps[at] = size
            room -= size + extra[at]
        elif at not in task:
            break
    # The latest is usually the task in hand, so it has first call on what is left.
    more = max(min(sizes[latest] - caps[latest], room // 2), 0)
    caps[latest] += more
    level = fair_share([sizes[at] - cap for at, cap in caps.items()], room - more)
    return {at: min(cap + level, sizes[at]) for at, cap in caps.items()}


def attached_tokens(item: Item) -> int:
    return max(item.tokens - _bare(item).tokens, 0)


def _bare(item: Item) -> Item:
    """With a note in place of each image or file."""
    while (fewer := item.without_first_media()) is not item:
        item = fewer
    return item


def _cut(item: Item, cap: int, how_to_read: str, *, media: bool) -> Item:
    bare = _bare(item)
    if bare.tokens <= cap and (media or bare is item):
        return item
    if bare is item:
        return item.shortened(cap, how_to_read)
    parts = (item if media else bare).parts()
    gone = f"{MEDIA_GONE[:-2]}{how_to_read}.]"
    level = fair_share([tokens.count(part_text(part)) for part in parts], cap - _PART_OVERHEAD * len(parts))
    texts = [
        gone if (text := part_text(part)) == MEDIA_GONE else tokens.cut_middle(text, level, how_to_read)
        for part in parts
    ]
    return item.with_parts([with_text(part, text) if text else part for part, text in zip(parts, texts, strict=True)])


def of_model(
    dialogue: Sequence[Utterance], user: Selection, budget: int, format: Format, redact: Redactor, recall: bool
) -> dict[int, Item]:
    """The newest answers whole, then both ends of older ones. None stays without the message that it answers."""
    dropped, wanted, is_kept = set(user.dropped), [], False
    for at, entry in enumerate(dialogue):
        if entry.voice is Voice.USER:
            is_kept = at in user.kept and at not in dropped
        elif entry.voice is Voice.MODEL and is_kept:
            wanted.append(at)
    kept: dict[int, Item] = {}
    reserve = min(int(budget * (1 - _WHOLE_ANSWERS)), _SHORTEST_ANSWER * max(len(wanted) - 1, 0))
    for older, at in reversed(list(enumerate(wanted))):
        item = dialogue[at].item
        if not (text := redact("\n".join(filter(None, map(part_text, item.parts()))))).strip():
            continue
        answer = format.message(text, "assistant")
        cap = max(budget - min(reserve, _SHORTEST_ANSWER * older), _SHORTEST_ANSWER)
        answer = answer.shortened(cap, hint(item, recall))
        if answer.tokens > budget:
            break
        kept[at] = answer
        budget -= answer.tokens
    return kept


def joined(user: Selection, others: dict[int, Item], format: Format) -> list[Item]:
    entries = user.kept | others
    if user.gap is not None:
        entries[user.gap] = format.message(_GAP.format(len(user.dropped)))
    return [entries[at] for at in sorted(entries)]


def context_within(context: Sequence[Item], budget: int, recall: bool) -> dict[Item, Item]:
    """What stays of each piece of injected context. The newest stay, and the long ones are levelled."""
    chosen, room = [], budget
    for item in reversed(context):
        if (least := min(item.tokens, _SHORTEST_CUT)) <= room:
            chosen.append(item)
            room -= least
    cap = fair_share([item.tokens for item in chosen], budget)
    return {item: item.shortened(cap, hint(item, recall)) for item in reversed(chosen)}
