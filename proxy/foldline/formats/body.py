"""Read a request's body into its envelope and its items, within Foldline's limits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.codec.reader import Reader
from foldline.errors import ApiError
from foldline.formats.envelope import Envelope
from foldline.formats.items import Item, Sketch
from foldline.formats.protocols import Format

MAX_ITEMS = 1_000_000
_MANY_ITEMS = 100_000


@dataclass(slots=True)
class ItemSpan:
    """An item, and the byte of the body at which the element that holds it ends."""

    item: Item
    end: int


def read_request(body: bytes, format: Format, sketches: Sequence[Sketch] = ()) -> tuple[Envelope, list[ItemSpan]]:
    """Raises ValueError if `body` isn't a JSON object. An item isn't parsed if the sketch in its place is of it."""
    spans: list[ItemSpan] = []

    def read_history(reader: Reader) -> None:
        spans.clear()
        for count, _ in enumerate(reader.entries(b"]")):
            if count == _MANY_ITEMS:  # so that too many are refused at little cost
                _skip_elements(Reader(body, reader.at), count)
            if count < len(sketches) and (item := sketches[count].item_at(body, reader.at)):
                reader.skip(item.size)
                spans.append(ItemSpan(item, reader.at))
            else:
                spans.extend(_read_element(reader, format))

    envelope = _read_fields(body, format, read_history)
    return envelope, spans if envelope.history_at else []


def read_envelope(body: bytes, format: Format, before: Envelope | None = None) -> Envelope:
    """A field isn't parsed if it has the same bytes in `before`, as tools and instructions mostly have."""
    return _read_fields(body, format, _skip_elements, before)


def _read_element(reader: Reader, format: Format) -> list[ItemSpan]:
    value, raw = reader.value()
    return [ItemSpan(item, reader.at) for item in format.split(raw, jsonio.check_depth(value, raw))]


def _skip_elements(reader: Reader, before: int = 0) -> None:
    for count, _ in enumerate(reader.entries(b"]"), before + 1):
        check_count(count)
        reader.value()


def _read_fields(
    body: bytes, format: Format, read_history: Callable[[Reader], None], before: Envelope | None = None
) -> Envelope:
    """As in most parsers, the last of a repeated key counts."""
    reader, encoded, values, history_at = Reader(body), dict[str, bytes](), Json(), 0
    reader.expect(b"{")
    for _ in reader.entries(b"}"):
        if not isinstance(name := reader.value()[0], str):
            raise ValueError(f"expected a key before byte {reader.at}")
        reader.expect(b":")
        reader.skip_space()
        if name == format.history_key and reader.takes(b"["):
            history_at, encoded[name] = reader.at, b"[]"
            values.pop(name, None)
            read_history(reader)
        else:
            history_at = 0 if name == format.history_key else history_at
            # Unlike a number, these values show by their last byte that they have ended.
            known = before.encoded[name] if before and name in before.values else b""
            if before and known.endswith((b'"', b"]", b"}")) and body.startswith(known, reader.at):
                values[name], encoded[name] = before.values[name], known
                reader.skip(len(known))
            else:
                values[name], encoded[name] = reader.value()
    reader.skip_space()
    if reader.at != len(body):
        raise ValueError(f"extra data at byte {reader.at}")
    return format.envelope(encoded, jsonio.check_depth(values, body), history_at)


def read_items(body: bytes, format: Format, at: int, *, resumed: bool = False) -> Iterator[ItemSpan]:
    """The history's items from byte `at`, which is just inside its bracket or, if `resumed`, just past an element."""
    reader = Reader(body, at)
    for count, _ in enumerate(reader.entries(b"]", resumed=resumed)):
        check_count(count)
        yield from _read_element(reader, format)


def check_count(items: int) -> None:
    if items > MAX_ITEMS:
        raise ApiError(413, "too_many_items", f"The input has over {MAX_ITEMS:,} items, Foldline's limit.", "input")
