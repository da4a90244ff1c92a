"""Search the raw history for the model, and let it read any one item page by page.

A query is text, never a pattern. Everything is redacted before it is searched, so a secret can't be found by guessing
either. An answer is within its budget, and the pages of an item, joined, are the item's whole text.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from foldline.codec import tokens
from foldline.codec.jsonio import as_text
from foldline.context.memory.names import UNSPACED
from foldline.context.memory.state import one_line
from foldline.formats.calls import Redact, leaves, unescaped
from foldline.formats.items import Item, Kind
from foldline.formats.protocols import Format

NAME = "foldline_recall"
_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
    "additionalProperties": False,
}
DESCRIPTION = (
    "Search this conversation's full history, including messages and tool outputs folded or cut from your context. "
    "Give an exact string (a path, name, id or error) or a few words, in any language; not a regex. Returns ranked "
    "excerpts with handles. To read on, pass a handle alone as the query: h:ab120345 reads that item from its start, "
    "h:ab120345@900 from character 900. Each page names the next."
)

_HANDLE = re.compile(r"(?:foldline_recall\()?\W{0,2}h:([0-9a-f]{1,32})(?: ?@ ?(\d{1,12}))?\W{0,3}", re.I)
_WORD = re.compile(rf"[{UNSPACED}]+|(?:(?![{UNSPACED}])[^\s!-,:-@\[-^`{{-~、。「」])+")
_LETTER = re.compile(r"[a-z\d]")
_LINE_NUMBER = re.compile(r"^\s*\d+[:→\t|]")
_UNSPACED_WORD = re.compile(f"[{UNSPACED}]")
_PIECE = re.compile(r".{1,256}[\W\u1160-\u11ff\uff9e\uff9f]{0,30}", re.S)  # ends after whatever joins its last letter
_LONGEST_QUERY, _MOST_TERMS, _MOST_PLACES, _MOST_HITS, _MOST_SHOWN = 1_000, 24, 40, 100, 8
_SHORTEST_EXCERPT = 60  # tokens
_ID_BYTES = 200  # the most by which the ids of two equal calls make their sizes differ
_CANNOT_ATTACH = "[It also has images or files, which this API can't return here. Ask the user to send them again.]"
_NO_ROOM_TO_ATTACH = "[It also has images or files, for which there is no room now.]"
_OUT_OF_VIEW = 1.5
_NEAR = 200  # characters within which words count as found together
_SPEAKERS = {
    Kind.USER: "user",
    Kind.ASSISTANT: "you",
    Kind.INSTRUCTION: "instructions",
    Kind.REASONING: "your reasoning",
}


@dataclass
class Hit:
    """An item that holds some of a query."""

    position: int  # of the item in the history
    text: str
    folded: str
    terms: list[str]  # those that it holds
    exact: bool


@dataclass
class Place:
    """A spot in a hit that is worth an excerpt."""

    hit: Hit
    at: int  # in the folded text
    weight: float


@cache
def tool(format: Format) -> bytes:
    return format.tool(NAME, DESCRIPTION, _PARAMETERS)


@cache
def tool_tokens(format: Format) -> int:
    return tokens.count(tool(format).decode())


def is_call(item: Item) -> bool:
    return item.kind is Kind.CALL and NAME.encode() in item.raw and item.call(str).name == NAME


def query_of(call: Item) -> str:
    return as_text(call.call(str).arguments.get("query"))


def handle(item: Item) -> str:
    return f"h:{item.fingerprint[:4].hex()}"


def hint(item: Item, is_offered: bool) -> str:
    """For the marker of a cut in `item`."""
    return f'; read them with {NAME}("{handle(item)}")' if is_offered else ""


def search(items: Sequence[Item], folded: int, query: str, budget: int, redact: Redact) -> str:
    """Answer `query` from `items`, of which the first `folded` are out of the model's view."""
    query = query.strip()[:_LONGEST_QUERY]
    if not query:
        answer = "The query is empty. Give an exact string, a few words, or a handle from an earlier result."
    elif match := _HANDLE.fullmatch(query):
        answer = _page(items, f"h:{match[1].lower()}", int(match[2] or 0), budget, redact)
    else:
        answer = _excerpts(items, folded, query, budget, redact)
    return tokens.head(answer, budget)


def result_for(call: Item, items: Sequence[Item], folded: int, budget: int, spare: int, redact: Redact) -> Item:
    """The answer to a call. An item that is read from its start brings its images and files, within `spare` tokens."""
    query = query_of(call).strip()
    result = call.answered(text := search(items, folded, query, budget, redact))
    match = _HANDLE.fullmatch(query[:_LONGEST_QUERY])
    position = _position(items, f"h:{match[1].lower()}") if match and not int(match[2] or 0) else None
    if position is None or not (parts := items[position].redacted(redact).attachments()):
        return result
    if (whole := result.attaching(parts)) is None:
        return call.answered(f"{text}\n{_CANNOT_ATTACH}")
    return whole if whole.tokens - result.tokens <= spare else call.answered(f"{text}\n{_NO_ROOM_TO_ATTACH}")


def _position(items: Sequence[Item], wanted: str) -> int | None:
    return next((at for at, item in enumerate(items) if wanted in (handle(item), handle(item.referent or item))), None)


def _output_of(items: Sequence[Item], position: int) -> int | None:
    """Where a call's output is. Of equal calls, a late one may only have been told that nothing has changed."""
    if (call := items[position]).kind is not Kind.CALL:
        return None
    calls = (item for item in items if item.kind is Kind.CALL and abs(item.size - call.size) < _ID_BYTES)
    same = {item.call_id for item in calls if item.call(str) == call.call(str)}
    outputs = [at for at, item in enumerate(items) if item.kind is Kind.RESULT and item.call_id in same]
    longest = max((len(items[at].text) for at in outputs), default=0)
    return max((at for at in outputs if len(items[at].text) * 2 >= longest), default=None)


def _text(item: Item, redact: Redact) -> str:
    text = (item.referent or item).readable(redact)
    hides_letters = text.startswith(("{", "[")) and "\\u" in text
    return redact(unescaped(text)) if hides_letters else text


def _source(items: Sequence[Item], position: int, redact: Redact) -> str:
    item = items[position].referent or items[position]
    if item.kind in (Kind.CALL, Kind.HOSTED):
        return f"your call to {one_line(item.call(redact).name, 40)}"
    if item.kind is not Kind.RESULT:
        return _SPEAKERS.get(item.kind, "item")
    earlier = (items[at].referent or items[at] for at in reversed(range(position)))
    asked = next((other for other in earlier if other.kind is Kind.CALL and other.call_id == item.call_id), None)
    if asked is None:
        return "a tool's output"
    call = asked.call(redact)
    arguments = ", ".join(value for _, value in leaves(call.arguments) if isinstance(value, str))
    return f"output of {one_line(call.name, 40)}({one_line(arguments, 120)})"


def _page(items: Sequence[Item], wanted: str, start: int, budget: int, redact: Redact) -> str:
    position = _position(items, wanted)
    if position is None:
        return f"No item has the handle {wanted}. Copy a handle exactly, or search by words to get one."
    text = _text(items[position], redact)
    if (output := _output_of(items, position)) is not None:
        ending = f"\n[end; its output is {handle(items[output])}]"
    else:
        ending = "\n[end]"
    if not (text or start):
        return f"{wanted} has no text."
    if start >= len(text):
        return f"{wanted} has {len(text)} characters of text. Pass {wanted} alone to read it from its start."
    source = tokens.head(_source(items, position, redact), budget // 5)
    header = f"[{wanted}@{start}] {source}, {len(text)} characters in all\n"
    room = budget - tokens.count(f"{header}\n[next page: {wanted}@{len(text)}]")
    while True:
        page = tokens.head(text[start : start + budget * 16], room)
        end = start + len(page)
        answer = header + page + (f"\n[next page: {wanted}@{end}]" if end < len(text) else ending)
        if not page or (excess := tokens.count(answer) - budget) <= 0:
            return answer
        room -= excess


def _fold(text: str) -> str:
    """In pieces, because normalising a run of accents takes time by the square of its length."""
    pieces = [text] if text.isascii() else _PIECE.findall(text)
    return "".join(unicodedata.normalize("NFKC", piece) for piece in pieces).casefold()


def _terms(phrase: str) -> list[str]:
    """The words of a query. Where a script has no spaces, each pair of characters stands for a word."""
    terms: list[str] = []
    for word in _WORD.findall(phrase):
        if _UNSPACED_WORD.match(word):
            terms += [word[at : at + 2] for at in range(max(len(word) - 1, 1))]
        elif word := word.strip("./-"):
            terms += [word, word.rpartition("/")[2]]
    return list(dict.fromkeys(terms))[:_MOST_TERMS]


def _excerpts(items: Sequence[Item], folded: int, query: str, budget: int, redact: Redact) -> str:
    phrase = _fold(query[1:-1] if len(query) > 2 and query[0] == query[-1] in "\"'`" else query)
    hits = _hits(items, phrase, redact)
    if not hits:
        return "Nothing in the history matches. Try fewer or other words, or a part of the name."
    places = _distinct(_ranked(hits, len(items), folded))
    exact = sum(hit.exact for hit in hits)
    answer = f"Items with the exact text: {exact}. With only some of its words: {len(hits) - exact}. Best first:\n"
    size = min(max(budget // len(places), 120), 600)
    excerpted = {place.hit.position for place in places}
    for place in places:
        if (room := min(budget - tokens.count(answer), size)) < _SHORTEST_EXCERPT:
            break
        position = place.hit.position
        output = _output_of(items, position)
        if output is not None and output not in excerpted and room >= 2 * _SHORTEST_EXCERPT:
            # A path is in the call, and what the model wants is in the output.
            excerpted.add(output)
            excerpt = _excerpt(place, handle(items[position]), _source(items, position, redact), room // 2)
            text = _text(items[output], redact)
            start = Place(Hit(output, text, text, [], exact=False), 0, 0)
            answer += excerpt + _excerpt(start, handle(items[output]), "its output", room - tokens.count(excerpt))
        else:
            answer += _excerpt(place, handle(items[position]), _source(items, position, redact), room)
    return answer


def _hits(items: Sequence[Item], phrase: str, redact: Redact) -> list[Hit]:
    """Of items with the same text, the oldest stands for all."""
    terms = _terms(phrase)
    hits: dict[str, Hit] = {}
    for position, item in enumerate(items):
        text = _text(item, redact)
        lowered = _fold(text)
        exact = phrase in lowered
        if found := [phrase] if exact else [term for term in terms if term in lowered]:
            hits.setdefault(text, Hit(position, text, lowered, found, exact))
    return list(hits.values())


def _ranked(hits: list[Hit], total: int, folded: int) -> list[Place]:
    """Exact text first, then by the rarity of the words, then newest first. What the model can't see counts more."""
    holders = Counter(term for hit in hits for term in hit.terms)
    weights = {term: math.log(1 + total / count) for term, count in holders.items()}

    def order(hit: Hit, weight: float) -> tuple[bool, float, int]:
        return hit.exact, weight * (_OUT_OF_VIEW if hit.position < folded else 1), hit.position

    best = sorted(hits, key=lambda hit: order(hit, sum(weights[term] for term in hit.terms)), reverse=True)
    places = [place for hit in best[:_MOST_HITS] for place in _places(hit, weights)]
    return sorted(places, key=lambda place: order(place.hit, place.weight), reverse=True)


def _places(hit: Hit, weights: dict[str, float]) -> list[Place]:
    """Where an item's most telling words stand together. Each further place in one item counts for less."""
    found = []
    for term in sorted(hit.terms, key=weights.__getitem__, reverse=True)[:3]:
        at = hit.folded.find(term)
        for _ in range(_MOST_PLACES):
            if at < 0:
                break
            end = at + len(term)
            around = hit.folded[max(at - _NEAR, 0) : end + _NEAR]
            found.append(Place(hit, at, sum(weights[other] * _presence(other, around) for other in hit.terms)))
            at = hit.folded.find(term, end)
    apart: list[Place] = []
    for place in sorted(found, key=lambda place: -place.weight):
        if len(apart) < _MOST_SHOWN and all(abs(place.at - other.at) > 2 * _NEAR for other in apart):
            apart.append(Place(hit, place.at, place.weight / 2 ** len(apart)))
    return apart


def _presence(term: str, around: str) -> float:
    """Most for a whole word, less for a part of one, least for one that is only elsewhere in the item."""
    before, found, after = around.partition(term)
    if not found:
        return 0.2
    return 0.6 if term.isascii() and _LETTER.search(before[-1:] + after[:1]) else 1


def _distinct(places: list[Place]) -> list[Place]:
    """The best few, without repeats of one line, such as from a file that was read twice."""
    lines: dict[str, Place] = {}
    for place in places:
        text, at = place.hit.folded, place.at
        line = text[max(at - 80, 0) : at].rpartition("\n")[2] + text[at : at + _NEAR].partition("\n")[0]
        lines.setdefault(_LINE_NUMBER.sub("", line).strip(), place)
    return list(lines.values())[:_MOST_SHOWN]


def _unfolded(text: str, at: int) -> int:
    """The place in `text` that folding moved to `at`."""
    low, high = (at, at) if text.isascii() else (0, len(text))
    while high - low > 1:
        middle = (low + high) // 2
        if (size := len(_fold(text[low:middle]))) <= at:
            low, at = middle, at - size
        else:
            high = middle
    return low


def _excerpt(place: Place, name: str, source: str, room: int) -> str:
    hit, at = place.hit, _unfolded(place.hit.text, place.at)
    source = tokens.head(source, room // 3)
    room -= tokens.count(f"\n[{name}@{at}] {source}\n……\n") + 2
    before = tokens.tail(hit.text[max(at - 4_000, 0) : at], room // 4)
    if len(before) < at and "\n" in before:
        before = before.partition("\n")[2]
    start = at - len(before)
    body = tokens.head(hit.text[start : at + room * 16], room)
    opening, closing = "…" if start else "", "…" if start + len(body) < len(hit.text) else ""
    return f"\n[{name}@{start}] {source}\n{opening}{body}{closing}\n"
