"""Read JSON from bytes one value at a time, so that a large body is never decoded or parsed as a whole."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from foldline.codec import jsonio

_SPACE, _COMMA = re.compile(rb"[ \t\r\n]*"), re.compile(rb"[ \t\r\n]*+,[ \t\r\n]*")
_FIRST_WINDOW, _USUAL_WINDOW, _GROWTH = 1 << 12, 1 << 22, 4
_NUMBER_TAIL = 2  # a window that ends in `1e+` would read as 1


class Reader:
    """A position in a JSON document, and a decoded window of what follows. Raises ValueError at what isn't JSON."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.at = at
        self._data, self._window = data, _USUAL_WINDOW
        self._text, self._is_last = "", False
        self._shift = 0  # how far the byte position is ahead of the position in the text
        self._start, self._counted_to, self._most_values = at, at, 0
        self._is_checked = len(data) - at <= jsonio.MAX_VALUES

    def takes(self, mark: bytes) -> bool:
        """Steps over any space, and over `mark` if that comes next."""
        if not self._data.startswith(mark, self.at):
            self.skip_space()
            if not self._data.startswith(mark, self.at):
                return False
        self.at += 1
        return True

    def expect(self, mark: bytes) -> None:
        if not self.takes(mark):
            raise ValueError(f"expected {mark!r} at byte {self.at}")

    def skip_space(self) -> None:
        if match := _SPACE.match(self._data, self.at):
            self.at = match.end()

    def entries(self, closing: bytes, *, resumed: bool = False) -> Iterator[None]:
        """Stops at the start of each entry of an array or object, for the caller to read it.

        It begins just inside the bracket or, if `resumed`, just past an entry.
        """
        if not resumed:
            if self.takes(closing):
                return
            yield
        while comma := _COMMA.match(self._data, self.at):
            self.at = comma.end()
            yield
        self.expect(closing)

    def skip(self, size: int) -> None:
        """Steps over a value that the caller knows already."""
        self.at += size
        self._counted_to = max(self._counted_to, self.at)
        self._text, self._is_last, self._window = "", False, _FIRST_WINDOW

    def value(self) -> tuple[Any, bytes]:
        """The value that starts here, and its bytes."""
        if not self._text:
            self._decode()
        while True:
            start = self.at - self._shift
            try:
                value, end = jsonio.decoder.raw_decode(self._text, start)
                if self._is_last or end + _NUMBER_TAIL < len(self._text):
                    break
            except ValueError:
                if self._is_last:
                    raise
            if start == 0 or self._window < _USUAL_WINDOW:
                self._window *= _GROWTH
            self._decode()
        raw = self._text[start:end].encode()
        self.at += len(raw)
        self._shift = self.at - end
        if self._window > _USUAL_WINDOW:  # it was widened for this value alone
            self._text, self._window = "", _USUAL_WINDOW
        return value, raw

    def _decode(self) -> None:
        self._text, self._shift = "", self.at
        self._is_last = self.at + self._window >= len(self._data)
        window = memoryview(self._data)[self.at : self.at + self._window]
        self._text = codecs.utf_8_decode(window, "strict", False)[0]  # a character cut in two is left out
        if not self._is_checked:
            self._most_values += jsonio.most_values(self._data, self._counted_to, self.at + self._window)
            self._counted_to = max(self._counted_to, self.at + self._window)
            if self._most_values > jsonio.MAX_VALUES:
                jsonio.check_values(self._data, self._start)
            # The rest needs no counting if it couldn't pass the limit with a value in every byte.
            rest = len(self._data) - self._counted_to
            room = jsonio.MAX_VALUES - self._most_values
            self._is_checked = room < 0 or rest <= room
