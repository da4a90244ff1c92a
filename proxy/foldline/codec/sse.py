"""Server-sent events as bytes. A *frame* is one event with the blank line that ends it."""

import re
from collections.abc import Iterable

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.errors import ApiError

MAX_FRAME_BYTES = 128 << 20

_FRAME_END = re.compile(rb"\n\r?\n")


class Framer:
    """Turns chunks split at any byte into runs of whole frames."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        if not self._partial and chunk.endswith(b"\n\n"):
            return chunk
        searched = max(len(self._partial) - 2, 0)
        self._partial += chunk
        end = frame_start(self._partial, len(self._partial), searched)
        if len(self._partial) - end > MAX_FRAME_BYTES:
            raise ApiError(502, "upstream_event_too_large", "The upstream sent an event past Foldline's size limit.")
        whole = bytes(self._partial[:end])
        del self._partial[:end]
        return whole

    def rest(self, *, raw: bool = False) -> bytes:
        """What is left: as it is, or only if it is a last event that lacks its blank line."""
        partial = bytes(self._partial)
        if raw or not partial:
            return partial
        return partial.rstrip() + b"\n\n" if payload(partial) else b""


def frame_start(data: bytes | bytearray, before: int, lowest: int = 0) -> int:
    """Where the frame that holds offset `before` starts."""
    plain = data.rfind(b"\n\n", lowest, before)
    crlf = data.rfind(b"\n\r\n", max(plain, lowest), before)
    if crlf >= 0:
        return crlf + 3
    return plain + 2 if plain >= 0 else 0


def frame_end(data: bytes, start: int) -> int:
    match = _FRAME_END.search(data, start)
    return match.end() if match else len(data)


class Scanner:
    """Goes through a run of whole frames. It can pass over those that hold none of `marks` without reading them."""

    def __init__(self, frames: bytes, marks: Iterable[bytes]) -> None:
        self._frames, self._at = frames, 0
        self._found = dict.fromkeys(marks, -1)  # where each is next, so that no byte is searched twice

    def unmarked(self) -> bytes:
        """The frames up to the next that has a mark."""
        frames, at, found = self._frames, self._at, self._found
        for mark, place in found.items():
            if place < at:
                found[mark] = place if (place := frames.find(mark, at)) >= 0 else len(frames)
        nearest = min(found.values())
        self._at = nearest if nearest == len(frames) else max(frame_start(frames, nearest, at), at)
        return frames[at : self._at]

    def frame(self) -> bytes:
        """The next one. Empty at the end."""
        start, self._at = self._at, frame_end(self._frames, self._at)
        return self._frames[start : self._at]

    def rest(self) -> bytes:
        return self._frames[self._at :]


def split(data: bytes) -> list[bytes]:
    frames, at = [], 0
    while at < len(data):
        frames.append(data[at : (at := frame_end(data, at))])
    return frames


def data_of(frame: bytes) -> bytes:
    return b"\n".join([line[5:].removeprefix(b" ") for line in frame.splitlines() if line.startswith(b"data:")])


def payload(frame: bytes) -> Json:
    return jsonio.load_object(data_of(frame))


def wrap(data: bytes) -> bytes:
    return b"data: %b\n\n" % data.replace(b"\r", b"").replace(b"\n", b"\ndata: ")


def frame(event: Json) -> bytes:
    name = jsonio.dumps(jsonio.as_text(event.get("type")))[1:-1]
    return b"event: %b\ndata: %b\n\n" % (name, jsonio.dumps(event))
