"""Put items together as the messages of a request.

Invariants: neighbours of one role are one message; a message that stands whole and alone keeps the client's bytes;
and a system message follows a user message, and precedes an assistant message or ends the request.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_object
from foldline.formats.items import Item, Kind, by_source
from foldline.formats.messages.items import SETTINGS, MessagesItem, of_messages


class _Piece(NamedTuple):
    """A whole message of the client's, or a single item."""

    role: str
    items: Sequence[Item]
    raw: bytes


def messages_of(items: Sequence[Item]) -> list[bytes]:
    pieces = [_Piece(of_messages(run[0]).role, run, raw) for run, raw in by_source(items)]
    messages = []
    for role, neighbours in groupby(_in_order(pieces), lambda piece: piece.role):
        group = list(neighbours)
        if role and len(group) > 1:
            messages.append(_joined(role, [of_messages(item) for piece in group for item in piece.items]))
        else:
            messages += [piece.raw for piece in group]
    return messages


def _in_order(pieces: list[_Piece]) -> Iterator[_Piece]:
    """A system message waits for the first place where it may stand, so it stays there as the history grows."""
    waiting: list[_Piece] = []
    last: _Piece | None = None
    for piece in pieces:
        if piece.role == "system":
            waiting.append(piece)
            continue
        if waiting and piece.role == "assistant" and last and _may_precede_system(last):
            yield from waiting
            waiting = []
        yield piece
        last = piece
    yield from waiting


def _may_precede_system(piece: _Piece) -> bool:
    item = piece.items[-1]
    return piece.role == "user" or item.kind is Kind.COMPACTION or item.type.endswith("_tool_result")


def _joined(role: str, items: list[MessagesItem]) -> bytes:
    opening, settings = b'{"role":"%b","content":[' % role.encode(), Json()
    blocks = []
    for item in _results_first(items):
        if item.type == SETTINGS:
            settings |= as_object(item.value["output_config"])
        else:
            blocks.append(item.encoded_blocks)
    closing = b'],"output_config":%b}' % jsonio.dumps(settings) if settings else b"]}"
    return opening + b",".join(blocks) + closing


def _results_first(items: list[MessagesItem]) -> list[MessagesItem]:
    """A message may hold one result for a call, so a running call's later one takes the place of its earlier."""
    results = {item.call_id: item for item in items if item.kind is Kind.RESULT}
    return [*results.values(), *(item for item in items if item.kind is not Kind.RESULT)]
