"""Recognise a history whose digests no longer match, after a change of credential or the client's housekeeping.

A history's *outline* is a second chain of hashes, over what no client tidies away: the model's words and calls, which
calls have results, and the user's typed words. It doesn't depend on the account. Each answered request leaves a *mark*
for each new item, which holds hashes and a size. Marks give a tidied history back the digests that it had.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from foldline.codec import jsonio
from foldline.context.history import History, digest
from foldline.formats import steps
from foldline.formats.items import BULKY_BYTES, Item, Kind, part_text

_MARK = struct.Struct("<8s16s8sI?")
_REMINDER_TAG = re.compile(r"<(/?)(?:system[-_]reminder|environment_details)>")
_TIDIED = re.compile(r"(?:clear|remov|omitt|truncat|prun|elid|compact|mask|stripp|dropp|attach|expir)ed", re.IGNORECASE)
_MEDIA = re.compile(r"image|screenshot|attach|media|document|file|pdf", re.IGNORECASE)
_LONGEST_PLACEHOLDER = 300  # characters
_SHORTENED = 0.75  # of its size: an output that keeps more, and doesn't say that it was cut, was edited
_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_MESSAGES = (Kind.USER, Kind.INSTRUCTION)


class TracePoint(NamedTuple):
    """How far a conversation's marks reach."""

    conversation: str
    position: int
    digest: bytes
    state: bytes  # of the outline there; it is never stored


class Mark(NamedTuple):
    """What is remembered of one item."""

    key: bytes  # of the outline up to it
    digest: bytes  # of the history up to it
    content: bytes  # a hash of a result or message, reminders aside
    size: int  # a result's bytes, or the number of a message's images and files
    is_aside: bool  # it holds no typed words, so the outline passes over it


class Traced(NamedTuple):
    """The marks of a request's new items."""

    marks: bytes
    settled: TracePoint  # ahead of the unanswered input, which the next request may lack
    state: bytes  # at the request's end


class Alignment(NamedTuple):
    """The digests that the start of a history had. It ends with something that the model wrote."""

    digests: list[bytes]
    removed: dict[bytes, int]  # the digests of items that have gone, and where they stood


def trace(history: History, start: TracePoint) -> Traced:
    marks, state, settled, end = [], start.state, start, steps.settled(history.items)
    gone = defaultdict(list)
    for each, position in history.removed.items():
        gone[position].append(each)
    for at in range(start.position, len(history)):
        if (item := history.items[at]).kind is not Kind.REASONING:
            state, mark = _marked(state, item, history.digests[at])
            marks.append(mark)
        marks += [_MARK.pack(state[:8], each, b"", 0, True) for each in gone.get(at + 1, ())]
        if at + 1 == end:
            settled = TracePoint(start.conversation, end, history.digests[at], state)
    return Traced(b"".join(marks), settled, state)


def with_answer(traced: Traced, history: History, output: Sequence[Item]) -> tuple[bytes, bytes]:
    """All of a turn's marks, and the key by which the next request finds them."""
    marks, state = [traced.marks], traced.state
    for count, item in enumerate(output, 1):
        if item.kind is not Kind.REASONING:
            state, mark = _marked(state, item, history.head_after(output[:count]))
            marks.append(mark)
    return b"".join(marks), (traced.settled.state if traced.settled.position else state)[:8]


def effort(item: Item) -> int:
    """The work of marking it, as a number of bytes to parse."""
    is_parsed = item.kind in _MESSAGES or (item.kind is Kind.RESULT and item.size <= BULKY_BYTES)
    return item.size + 100 if is_parsed else 100


def states(items: Iterable[Item], state: bytes) -> list[bytes]:
    """The outline after each item."""
    return [state := _advanced(state, item) for item in items]


def aligned(history: History, outline: Sequence[bytes], packed: Iterable[bytes]) -> Alignment:
    """Follows one conversation's marks, oldest first, until an item differs by more than housekeeping."""
    own, asides = defaultdict[bytes, list[Mark]](list), defaultdict[bytes, list[Mark]](list)
    for mark in (Mark(*fields) for marks in packed for fields in _MARK.iter_unpack(marks)):
        (asides if mark.is_aside else own)[mark.key].append(mark)
    digests: list[bytes] = []
    removed, reach = dict[bytes, int](), 0
    for at, (item, state) in enumerate(zip(history.items, outline, strict=True)):
        key, head = state[:8], digests[-1] if digests else history.seed
        if item.kind is Kind.REASONING:
            digests.append(head)
        elif item.kind in _MESSAGES and not _typed(item):
            is_reminder = all("text" in part and not _without_reminders(part_text(part)) for part in item.parts())
            if not (is_reminder or _fitting(item, state, asides[key])):
                break
            digests.append(digest(head, item.fingerprint))
            removed |= {mark.digest: at + 1 for mark in asides[key]}
        else:
            is_same = history.digests[at] == (own[key][-1].digest if own[key] else None)
            if not (fitting := own[key][-1:] if is_same else _fitting(item, state, own[key])):
                break
            digests.append(fitting[-1].digest)
            removed |= {mark.digest: at + 1 for mark in asides[key]}
            reach = at + 1 if item.from_model else reach
    held = set(digests)
    return Alignment(digests[:reach], {each: at for each, at in removed.items() if at <= reach and each not in held})


def random_length(name: str) -> int:
    """How many characters of an id look random. A counter, a time or a word has none."""
    runs = [run for run in _RUN.findall(name[:200]) if len(set(run)) >= min(len(run) // 2 + 1, 8)]
    return sum(len(run) for run in runs if not (run.isdigit() or (run.isalpha() and run[1:] == run[1:].lower())))


def random_ids(items: Sequence[Item]) -> Iterator[tuple[int, str]]:
    """The model's items that have an id that can't be guessed: the position of each, and that id."""
    for at, item in enumerate(items):
        if item.from_model and item.kind is not Kind.REASONING and random_length(name := item.call_id or item.id):
            yield at, name


def _marked(before: bytes, item: Item, head: bytes) -> tuple[bytes, bytes]:
    state = _advanced(before, item)
    return state, _MARK.pack(state[:8], head, *_content(item, state), state == before)


def _advanced(state: bytes, item: Item) -> bytes:
    if item.kind is Kind.RESULT:
        return digest(state, b"result", _encoded(item.call_id))
    if item.kind in _MESSAGES:
        return digest(state, item.kind.name.encode(), _encoded(typed)) if (typed := _typed(item)) else state
    return state if item.kind is Kind.REASONING else digest(state, item.fingerprint)


def _content(item: Item, state: bytes) -> tuple[bytes, int]:
    """The hash is salted with the outline, so that the store alone can't confirm a guess at an item."""
    if item.kind is Kind.RESULT:
        text = item.text if item.size <= BULKY_BYTES else ""
        text = _without_reminders(text) if text and not any(item.media) else ""
        return digest(state, _encoded(text) or item.fingerprint)[:8], item.size
    if item.kind not in _MESSAGES:
        return bytes(8), 0
    parts = item.parts()
    media = [part.get(name) for part in parts if "text" not in part for name in sorted(part) if "cache" not in name]
    text = " ".join(filter(None, (_without_reminders(part_text(part)) for part in parts)))
    return digest(state, _encoded(text), jsonio.dumps(media))[:8], sum("text" not in part for part in parts)


def _fitting(item: Item, state: bytes, marks: list[Mark]) -> list[Mark]:
    """The marks of what `item` is, or is a tidied copy of."""
    if not marks or item.kind not in (Kind.RESULT, *_MESSAGES):
        return marks
    content, size = _content(item, state)
    if same := [mark for mark in marks if mark.content == content]:
        return same
    if item.kind in _MESSAGES:
        return [mark for mark in marks if size < mark.size]
    text = item.result(str).text.strip()
    if _is_placeholder(text):
        return marks
    if not random_length(item.call_id):  # another conversation may have made the very same call
        return []
    says_so = "truncat" in text or "omitted" in text
    return [mark for mark in marks if not text or size < mark.size * (1 if says_so else _SHORTENED)]


def _typed(message: Item) -> str:
    texts = [_without_reminders(part_text(part)) for part in message.parts()]
    return " ".join(text for text in texts if text and not (_is_placeholder(text) and _MEDIA.search(text)))


def _is_placeholder(text: str) -> bool:
    is_enclosed = text[:1] + text[-1:] in ("[]", "()", "<>")
    return is_enclosed and len(text) <= _LONGEST_PLACEHOLDER and bool(_TIDIED.search(text))


def _without_reminders(text: str) -> str:
    kept, done, opened = [], 0, None
    for tag in _REMINDER_TAG.finditer(text):
        if not tag[1]:
            opened = tag.start() if opened is None else opened
        elif opened is not None:
            kept.append(text[done:opened])
            done, opened = tag.end(), None
    return " ".join(filter(None, map(str.strip, [*kept, text[done:]])))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
