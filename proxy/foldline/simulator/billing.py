"""What a request costs: its input tokens, and how many of them the prefix cache already holds."""

import base64
import hashlib
import io
import math
import re
from collections.abc import Iterator

from PIL import Image

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.codec.tokens import count
from foldline.simulator.shapes import BLOB_BASE, BLOB_RATE, type_of

_REQUEST, _MESSAGE, _TOOLS, _TOOL_ITEM = 3, 4, 16, 11
_CACHE_FLOOR, _CACHE_BLOCK = 1_024, 128
_REMOTE_MEDIA = 1_000  # an image or a file that the simulator can't open
_UNREAD = frozenset(
    {"type", "role", "id", "call_id", "status", "phase", "annotations", "logprobs", "caller", "fingerprint"}
    | {"approval_request_id", "created_by", "prompt_cache_breakpoint", "internal_chat_message_metadata_passthrough"}
)


def _reads_original(model: object) -> bool:
    """From gpt-5.6 on, `auto` means `original`, which also goes further."""
    version = re.search(r"gpt-(\d(?:\.\d+)?)\b", str(model))
    return version is not None and [int(number) for number in version[1].split(".")] >= [5, 6]


def _image_tokens(part: Json, original: bool) -> int:
    if part.get("detail") == "low":
        return 85
    try:
        width, height = Image.open(io.BytesIO(base64.b64decode(str(part.get("image_url")).partition(",")[2]))).size
    except (OSError, ValueError, Image.DecompressionBombError):
        return _REMOTE_MEDIA
    detail = part.get("detail") or "auto"
    cap = ({"auto": 30_000, "original": 30_000} if original else {"original": 10_000}).get(str(detail), 2_500)
    return math.ceil(min(math.ceil(width / 32) * math.ceil(height / 32), cap) * 1.2)


def _pieces(value: object, original: bool = False) -> Iterator[str | int]:
    """What the model reads in `value`: each text, and the size of whatever isn't text."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for element in value:
            yield from _pieces(element, original)
    elif isinstance(value, dict):
        if value.get("type") in ("input_image", "computer_screenshot"):
            yield _image_tokens(value, original)
        elif value.get("type") in ("input_file", "input_audio", "input_video", "image_generation_call"):
            yield _REMOTE_MEDIA
        else:
            for name, field in value.items():
                yield from _field_pieces(name, field, original)


def _field_pieces(name: str, field: object, original: bool) -> Iterator[str | int]:
    if name == "encrypted_content" and isinstance(field, str):
        yield max(round((len(field) - BLOB_BASE) / BLOB_RATE), 0)
    elif name == "tools":
        yield jsonio.dumps(field).decode()
    elif name not in _UNREAD:
        yield from _pieces(field, original)


def text_of(value: object) -> str:
    """All that the model can read in an item, or in a list of them."""
    return "\n".join(piece for piece in _pieces(value) if isinstance(piece, str))


def item_tokens(item: Json, *, original: bool = False) -> int:
    overhead = _TOOL_ITEM if "call_id" in item else _MESSAGE
    return overhead + sum(count(piece) if isinstance(piece, str) else piece for piece in _pieces(item, original))


def cacheable(prefix_tokens: int) -> int:
    return prefix_tokens - prefix_tokens % _CACHE_BLOCK if prefix_tokens >= _CACHE_FLOOR else 0


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


class Meter:
    """Counts each distinct item once, since every request repeats the one before."""

    def __init__(self) -> None:
        self._items: dict[tuple[bytes, bool], tuple[int, bytes]] = {}
        self._prefixes: set[bytes] = set()

    def tokens(self, body: Json, items: list[Json]) -> int:
        return _REQUEST + sum(size for size, _ in self._parts(body, items))

    def cached(self, account: str, body: Json, items: list[Json]) -> int:
        """Tokens that an earlier request had at its start too. From now on, this one's are cached."""
        settings = [body.get(name) for name in ("model", "prompt_cache_key", "service_tier", "reasoning", "text")]
        prefix, size, hit = _digest(jsonio.dumps([account, settings], sort=True)), _REQUEST, 0
        for tokens, meaning in self._parts(body, items):
            prefix, size = _digest(prefix + meaning), size + tokens
            if prefix in self._prefixes:
                hit = size
            self._prefixes.add(prefix)
        return cacheable(hit)

    def _parts(self, body: Json, items: list[Json]) -> Iterator[tuple[int, bytes]]:
        if body.get("tools"):
            size, meaning = self._measure({"tools": body["tools"]})
            yield size - _MESSAGE + _TOOLS, meaning
        if body.get("instructions"):
            yield self._measure({"role": "system", "content": body["instructions"]})
        original = _reads_original(body.get("model"))
        yield from (self._measure(item, original) for item in items)

    def _measure(self, item: Json, original: bool = False) -> tuple[int, bytes]:
        key = _digest(jsonio.dumps(item)), original
        if key not in self._items:
            meaning = [type_of(item), item.get("role"), item.get("call_id"), sorted(map(str, _pieces(item)))]
            self._items[key] = item_tokens(item, original=original), _digest(jsonio.dumps(meaning))
        return self._items[key]
