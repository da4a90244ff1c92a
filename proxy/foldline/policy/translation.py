r"""Run a Python regular expression on RE2, which never backtracks, without changing what it means.

The two read the same syntax differently: in RE2 `\b`, `\w` and `\d` know only ASCII, and a lone surrogate is no
character. So RE2 sees neither the pattern nor the text as written. Python parses the pattern and decides which
characters each of its parts takes. Characters that no part tells apart share a byte, and RE2 matches those bytes.

Rewriting a text has a cost, and most texts hold no match. A looser form of the pattern rules those out first.
"""

import functools
import re
import string
from collections.abc import Callable, Iterator
from re import _compiler, _parser  # type: ignore[attr-defined]  # the only parser that is sure to agree with `re`
from typing import Any

Node = tuple[Any, Any]
Part = tuple[str, int]  # a node that takes one character, as text, and the flags in force there

_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
_ASSERTIONS = ("AT", "ASSERT", "ASSERT_NOT")
_TEXT_ENDS = {"AT_BEGINNING_STRING": r"\A", "AT_END_STRING": r"\z"}
_LINE_ENDS = {"AT_BEGINNING": "(?m:^)", "AT_END": "(?m:$)"}
_BOUNDARIES = {"AT_BOUNDARY": r"\b", "AT_NON_BOUNDARY": r"\B"}
_ASCII = "".join(map(chr, range(128)))
_WORD_BYTES = (string.ascii_letters + string.digits + "_").encode()
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in _WORD_BYTES + b"\n")
_COUNTLESS = 10**9


class _UntranslatableError(Exception):
    """RE2 has no way to say this."""


class Translation:
    """One pattern, in the forms that RE2 runs."""

    def __init__(self, pattern: str, flags: int) -> None:
        self._tree = _parser.parse(pattern, flags)
        self._flags: int = self._tree.state.flags
        self._parts: dict[Part, re.Pattern[str]] = {}

    def ways(self, length: int) -> int:
        """At most how many ways backtracking tries from one place in a text of this length."""
        return _ways(self._tree, length)

    def spans(self, text: str, *, anchored: bool) -> Iterator[tuple[int, int]] | None:
        """Where the pattern matches, or None if only `re` can tell."""
        if self._loose and not (self._loose.match if anchored else self._loose.search)(text.encode("ascii", "replace")):
            return iter(())
        try:
            program, data = self._exact(text)
        except _UntranslatableError:
            return None
        return (match.span() for match in ([program.match(data)] if anchored else program.finditer(data)) if match)

    @functools.cached_property
    def _loose(self) -> Any:
        """Matches wherever the pattern does, in text that has `?` for every character outside ASCII."""

        def taken(node: Node, flags: int) -> bytes:
            beyond = b"" if _only_ascii(node) and not flags & re.IGNORECASE else b"?"
            return "".join(self._part(node, flags).findall(_ASCII)).encode() + beyond

        try:
            return _compiled(self._written(self._tree, self._flags, taken, exact=False))
        except _UntranslatableError:
            return None

    @functools.cached_property
    def _distinctions(self) -> list[re.Pattern[str]]:
        """All that the pattern can tell about a character, starting with whether it belongs to a word."""
        if not self._tree.getwidth()[0]:
            raise _UntranslatableError  # the engines go on differently after an empty match
        parts = [re.compile(r"\w", self._flags & re.ASCII)]

        def collect(node: Node, flags: int) -> bytes:
            parts.append(self._part(node, flags))
            return b""

        self._written(self._tree, self._flags, collect, exact=True)
        return list(dict.fromkeys(parts))

    def _exact(self, text: str) -> tuple[Any, bytes]:
        """A program, and `text` with one byte for each character, so that places stay the same."""
        distinctions = self._distinctions
        alphabet = "".join(set(text) - {"\n"})
        members = [set(part.findall(alphabet)) for part in distinctions]
        kinds: dict[tuple[bool, ...], list[str]] = {}
        for character in alphabet:
            kinds.setdefault(tuple(character in each for each in members), []).append(character)
        unused = {True: list(_WORD_BYTES), False: list(_OTHER_BYTES)}
        table, samples = {ord("\n"): ord("\n")}, "\n"
        for kind, characters in sorted(kinds.items()):
            if not unused[kind[0]]:
                raise _UntranslatableError
            table |= dict.fromkeys(map(ord, characters), unused[kind[0]].pop())
            samples += characters[0]

        def taken(node: Node, flags: int) -> bytes:
            return bytes(table[ord(character)] for character in self._part(node, flags).findall(samples))

        program = _compiled(self._written(self._tree, self._flags, taken, exact=True))
        return program, text.translate(table).encode("latin-1")

    def _part(self, node: Node, flags: int) -> re.Pattern[str]:
        if (key := (repr(node), flags)) not in self._parts:
            self._parts[key] = _compiler.compile(_parser.SubPattern(_parser.State(), [node]), flags)
        return self._parts[key]

    def _written(self, tree: Any, flags: int, taken: Callable[[Node, int], bytes], *, exact: bool) -> str:
        """`tree` in RE2's syntax. Unless it must be `exact`, what RE2 lacks is replaced by something looser."""

        def inner(tree: Any, flags: int = flags) -> str:
            return f"(?:{self._written(tree, flags, taken, exact=exact)})"

        def written(kind: str, value: Any, node: Node) -> str:
            if kind in _ONE_CHARACTER:
                members = "".join(rf"\x{byte:02x}" for byte in taken(node, flags))
                return f"[{members}]" if members else r"[^\x00-\xff]"
            if kind == "BRANCH":
                return f"(?:{'|'.join(map(inner, value[1]))})"
            if kind == "SUBPATTERN":
                return inner(value[3], _compiler._combine_flags(flags, value[1], value[2]))
            if kind in _REPEATS:
                least, most, body = value
                # The engines also differ on when to stop repeating something that can be empty.
                if exact and (kind == "POSSESSIVE_REPEAT" or (most > 1 and not body.getwidth()[0])):
                    raise _UntranslatableError
                counts = f"{least}," if most == _parser.MAXREPEAT else f"{least},{most}"
                return f"{inner(body)}{{{counts}}}" + "?" * (kind == "MIN_REPEAT")
            if not exact:
                return "" if kind in _ASSERTIONS else inner(value) if kind == "ATOMIC_GROUP" else "(?s:.*)"
            anchors = _TEXT_ENDS | (_LINE_ENDS if flags & re.MULTILINE else {})
            anchors |= _BOUNDARIES if flags & re.ASCII == self._flags & re.ASCII else {}
            if kind == "AT" and value.name in anchors:
                return anchors[value.name]
            raise _UntranslatableError

        return "".join(written(node[0].name, node[1], node) for node in tree)


def _compiled(source: str) -> Any:
    import re2  # here, so that a process that needs no pattern doesn't wait for it

    options = re2.Options()
    options.encoding, options.log_errors = re2.Options.Encoding.LATIN1, False
    try:
        return re2.compile(source.encode(), options)
    except re2.error:  # such as a count above 1,000
        raise _UntranslatableError from None


def _only_ascii(node: Node) -> bool:
    kind, value = node
    if kind.name == "IN":
        return all(map(_only_ascii, value))
    return bool((kind.name == "LITERAL" and value < 128) or (kind.name == "RANGE" and value[1] < 128))


def _ways(tree: Any, length: int) -> int:
    total = 1
    for kind, value in tree:
        if kind.name == "BRANCH":
            total *= sum(_ways(branch, length) for branch in value[1])
        elif kind.name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT"):
            total *= _ways(value[-1], length)
        elif kind.name in _REPEATS:
            least, most = min(value[0], length), min(value[1], length)
            total *= (most - least + 1) * _ways(value[2], length) ** most
        elif kind.name not in (*_ONE_CHARACTER, "AT"):
            return _COUNTLESS
    return min(total, _COUNTLESS)
