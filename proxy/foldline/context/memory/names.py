"""Find the names in a text (paths, symbols, ids and URLs, in any script) and keep score of them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

from foldline.context.memory.intents import PATCHED_FILE
from foldline.context.memory.outcomes import CallResult, ends
from foldline.context.memory.recent import Exchange, Message, Recent
from foldline.context.memory.shell import resolve
from foldline.context.memory.short_json import ID_KEY
from foldline.context.memory.state import Intent, one_line
from foldline.formats.calls import Call, leaves

UNSPACED = "\u0e00-\u0eff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts that set no space around a name
_MARKS = "\u0300-\u036f\u0900-\u0dff\u0e31-\u0e4e\u3099\u309a"
_TOKEN = re.compile(
    r"https?://(?:[!#-&*-;=?-Z_a-z~]+|(?<=[/=#_])\w+)+|[A-Za-z]:\\[\w\\.-]+"
    r"|\\[nrt]|[)\]?]\."  # too short to be kept: these stop an escape or a method's dot from starting a name
    rf"|[\w{_MARKS}./@~-]+"
)
_SPECIFIC = re.compile(
    r"[^\W\d][./_-]\w|\w[./_][^\W\d]|[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[^\W\d]\d|\d[^\W\d]|^\d{6,}$|\d{3}-\d{3}"
)
_NOISE = re.compile(r"[\d.]+(?:[a-zµ]{1,2}|Z)|\d+-\d+-\d+T.*|\d+(?:,\d*)?p|\d{1,3}(?:_\d{3})+")
_MAY_BE_PROSE = re.compile(r"[A-Za-z][a-z]*(?:[-/][A-Za-z][a-z]*)+|[A-Z]+-[a-z-]+")  # and/or, one-shot
_STRAY_START = re.compile(r"^(?:-(?!-[a-z])|\.+(?=[A-Z])|(?:\.{3})+|//)+")
_DIFF_SIDES = re.compile(r"--- a/|\+\+\+ b/|diff --git a/(?:\S{1,200} b/)?|index \w{7,40}\.\.\w{7,40}(?: \d{6})?")
_COLOUR = re.compile(r"\[(?<=[\x1bbB3e]\[)[\d;]{1,24}m")  # after an escape, or its spelling in code
_HAS_UNSPACED = re.compile(f"[{UNSPACED}]")
_UNSPACED_NAME = re.compile(
    rf".*[{UNSPACED}](?:[\w./-]{{0,80}}\.[A-Za-z][A-Za-z\d]{{0,4}}(?![A-Za-z\d])|[_-][A-Za-z\d_-]+|_\w+)"
)
_GLUED_PROSE = re.compile(rf"^[{UNSPACED}]*[\u3040-\u309f](?=[A-Za-z./])")
_ASCII_RUN = re.compile(r"[\w./@~-]+", re.ASCII)
_DEFINITION = re.compile(
    r"(?:def|class|func|fn|function|type|interface|struct|enum|trait) (?:\([^()\n]{0,80}\) )?(?!func\b)(\w{4,80})"
    r"(?= ?[(<{:=\[]| struct| interface| extends)"
)
_WORD_START = re.compile(r"\b")
_FIELD = re.compile(
    r"\n(?:[ \d]{0,8}+[→:+]| {0,7}+\d{1,8}+)?+[ \t]{1,32}+"  # any line number, and the indent
    r"(?:self\.|readonly )?(\w{3,60}+)(?:\??: | = | {1,40}+[\w*\[])"
)
_LINE_RANGE = re.compile(r"\d{3}-\d{3}")
_MEMBER = re.compile(r"\.?[^\W\d]\w*(?:\.[^\W\d]\w*)+")
_FILE_NAME = re.compile(
    r".*\.(?:[chmr]|cc|[ch]pp|cs|go|java|[cm]?[jt]sx?|kt|php|py|rb|rs|sh|sql|swift|vue|s?css|html|md|rst|txt|csv|pdf"
    r"|docx?|xlsx?|png|jpe?g|svg|jsonl?|toml|xml|ya?ml|ini|cfg|conf|env|lock|log|mod|proto|tf|com|org|net|io|dev)"
)
_GREP_HIT = re.compile(r"([\w./@-]{1,200}\.\w{1,9}):")
_SHORTEST, _LONGEST = 5, 200
_SCANNED = 60_000
_MOST_PER_TEXT, _MOST_VALUES = 800, 5_000
_WRITTEN, _SAID, _SEEN, _DEFINED, _DOUBTFUL = 4.0, 2.0, 1.0, 2.0, 0.6
_HALF_LIFE = 100
_AGE_POWER = 0.5
_OWN, _FOREIGN = 2.0, 0.4
_LOCAL_NAME = 2  # characters
# Of Go, JavaScript and Python.
_STANDARD_MODULES = frozenset(
    {"atomic", "bufio", "bytes", "context", "errors", "filepath", "fmt", "http", "httptest", "io", "ioutil", "reflect"}
    | {"regexp", "slices", "sort", "strconv", "strings", "sync", "testing", "Array", "Date", "JSON", "Math", "Object"}
    | {"Promise", "console", "fs", "path", "asyncio", "datetime", "json", "os", "re", "sys", "time", "typing"}
)
_ENTRY_COST = 200  # characters


@dataclass(slots=True)
class Name:
    """The score of one path, symbol or id in the name index."""

    weight: float = 0  # the sum of its mentions, with older ones counting less
    last: int = 0  # the clock at its latest mention
    used: bool = False  # the model or the user wrote it, as opposed to a tool
    home: str = ""  # the file that a symbol belongs to
    defined: bool = False  # it was seen being defined there
    certain: bool = False  # it was an id, a path or a word of a command line


_UNSEEN = Name()


def _names_in(token: str) -> list[str]:
    if len(token) < _SHORTEST or (token.isalpha() and token.islower() and token.isascii()):
        return []
    is_glued = not token.isascii() and _HAS_UNSPACED.search(token) and ":" not in token
    found = (
        _STRAY_START.sub("", each.rstrip(".,:;!?*-/")) for each in (_from_unspaced(token) if is_glued else [token])
    )
    return [name for name in found if _SHORTEST <= len(name) <= _LONGEST and _is_specific(name)]


def find(text: str, names_in: Callable[[str], list[str]] = _names_in) -> Iterator[str]:
    distinct = dict.fromkeys(_COLOUR.sub(" ", _DIFF_SIDES.sub(" ", text)).split())  # this halves the text to search
    words = _TOKEN.findall(" ".join([run for run in distinct if len(run) >= _SHORTEST]))
    return chain.from_iterable(map(names_in, dict.fromkeys(words)))


class Names:
    """The names in the newest items, with their scores. It reads about `characters` of text."""

    def __init__(self, recent: Recent, characters: int) -> None:
        self.folder, self.clock = recent.folder, 0
        self.scores: dict[str, Name] = {}
        self._fields: set[str] = set()  # that were seen being declared
        self._names_in = cache(_names_in)  # most words recur; the cache ends with this history
        newest = []
        for entry in recent:
            newest.append(entry)
            text = entry.text if isinstance(entry, Message) else entry.outcome.text + entry.call.text
            if (characters := characters - min(len(text), 2 * _SCANNED) - _ENTRY_COST) <= 0:
                break
        for entry in reversed(newest):
            self.add(entry)

    def add(self, entry: Exchange | Message) -> None:
        """It is the newest so far."""
        self.clock += 1
        if isinstance(entry, Message):
            self._note(entry.text, _SAID, "")
        else:
            self._note_call(entry.call, entry.intent)
            self._note_result(entry.outcome, entry.intent)

    def forget_words(self) -> None:
        self._names_in.cache_clear()

    def find(self, text: str) -> Iterator[str]:
        return find(text, self._names_in)

    def ranks(self) -> dict[str, float]:
        """What each is worth. A dotted name that anyone could guess, such as `buf.Reset`, is worth nothing."""
        ranks = {}
        for name, entry in self.scores.items():
            if share := self._share(name, entry):
                ranks[name] = share * entry.weight / math.pow(self.clock - entry.last + 10, _AGE_POWER)
        return ranks

    def _share(self, name: str, entry: Name) -> float:
        if entry.weight < _SEEN or (not entry.certain and _is_prose(name, entry)):
            return 0
        if _MEMBER.fullmatch(name) and not _FILE_NAME.fullmatch(name) and not entry.certain:
            member = name.rpartition(".")[2]
            is_own = member in self._fields or self.scores.get(member, _UNSEEN).defined
            is_rare = _is_specific(member) and (entry.used or member in self.scores)
            receiver = name.lstrip(".").partition(".")[0]
            is_telling = receiver not in _STANDARD_MODULES and (entry.used or len(receiver) > _LOCAL_NAME)
            return float(is_telling and (is_own or is_rare))
        if entry.defined or entry.certain:
            return _OWN
        return 1 if entry.used or not name.isidentifier() else _FOREIGN

    def _note_call(self, call: Call, intent: Intent) -> None:
        values = _values(call.arguments)
        text = "\n".join(value for _, value in values)
        # A path may hold spaces, or words that look like prose.
        short = [value for _, value in values if len(value) <= _LONGEST]
        whole = [value for value in short if intent.files and resolve(self.folder, value) in intent.files]
        if intent.purpose in ("run", "search"):
            whole += self.find(text[:_LONGEST].partition("\n")[0])
        preamble, *sections = PATCHED_FILE.split(ends(text, _SCANNED))
        self._note(preamble, _WRITTEN, _home(intent), [*_ids(values), *(one_line(path, _LONGEST) for path in whole)])
        for path, section in zip(sections[1::3], sections[2::3], strict=True):
            self._note(f"{path}\n{section}", _WRITTEN, resolve(self.folder, path.strip()))

    def _note_result(self, outcome: CallResult, intent: Intent) -> None:
        values = _values(outcome.data)
        text = "\n".join(f"{key} {value}" for key, value in values) or outcome.text
        self._note(text, _SEEN, _home(intent), _ids(values))

    def _note(self, text: str, weight: float, home: str, certain: Iterable[str] = ()) -> None:
        text = ends(text, _SCANNED)
        defined = {match[1]: self._file_of(text, match.start()) or home for match in _definitions(text)}
        self._fields.update(_FIELD.findall(f"\n{text}") if home else ())
        sure = dict.fromkeys(islice(certain, _MOST_PER_TEXT))
        found = dict.fromkeys(islice(chain(sure, defined, self.find(text)), _MOST_PER_TEXT))
        members = (name.rpartition(".")[2] for name in found if "." in name and _MEMBER.fullmatch(name))
        for name in found | dict.fromkeys(member for member in members if _is_own_member(member, self.scores)):
            gain = max(weight, _DEFINED) if name in defined else weight
            if name not in sure and ("-" in name or "/" in name) and _MAY_BE_PROSE.fullmatch(name):
                gain = _DOUBTFUL
            entry = self.scores.get(name) or self.scores.setdefault(name, Name())
            entry.weight = gain + entry.weight * 0.5 ** ((self.clock - entry.last) / _HALF_LIFE)
            entry.last, entry.home = self.clock, defined.get(name) or entry.home or home
            entry.used |= gain > _SEEN and weight > _SEEN
            entry.defined |= name in defined
            entry.certain |= name in sure

    def _file_of(self, text: str, at: int) -> str:
        """The file named at the start of the line, as search tools print it."""
        start = max(at - 300, 0)
        hit = _GREP_HIT.match(text, max(text.rfind("\n", start, at) + 1, start))
        return resolve(self.folder, hit[1]) if hit else ""


def _definitions(text: str) -> Iterator[re.Match[str]]:
    """The start of a word is checked here, since a pattern that begins with letters is found twice as fast."""
    return (match for match in _DEFINITION.finditer(text) if _WORD_START.match(text, match.start()))


def _is_prose(name: str, entry: Name) -> bool:
    """Such as "server-side", or a range of lines."""
    return bool(_LINE_RANGE.fullmatch(name) or (not entry.used and _MAY_BE_PROSE.fullmatch(name)))


def _is_own_member(name: str, scores: dict[str, Name]) -> bool:
    """A library's names are reached through it. The project's own are also defined, or stand alone."""
    return name in scores or (len(name) >= _SHORTEST and "_" in name)


def _is_specific(name: str) -> bool:
    if _SPECIFIC.search(name):
        return not _NOISE.fullmatch(name)
    return not name.isascii() and not name[1:].islower() and not name.isupper() and name.lower() != name


def _from_unspaced(token: str) -> list[str]:
    """Part names from the prose that they are glued to."""
    runs: list[str] = _ASCII_RUN.findall(token)
    if len(token) <= 80 and (match := _UNSPACED_NAME.match(_GLUED_PROSE.sub("", token))):
        last = _HAS_UNSPACED.split(match[0])[-1]
        if not last[:1].isalnum() or not "\u3040" <= match[0][-len(last) - 1] <= "\u309f":
            return [match[0], *(run for run in runs if run not in match[0])]
    return runs


def _values(data: object) -> list[tuple[str, str]]:
    """A list repeats its key for each of its values, so only the end of a long key is kept."""
    return [(key[-_LONGEST:], str(value)) for key, value in islice(leaves(data), _MOST_VALUES)]


def _ids(values: Iterable[tuple[str, str]]) -> list[str]:
    """Values whose key says that they identify something, whatever they look like."""
    return [
        one_line(value, 80)
        for key, value in values
        if 4 <= len(value) <= 80 and " " not in value and ID_KEY.search(key)
    ]


def _home(intent: Intent) -> str:
    return next(iter(intent.files)) if len(intent.files) == 1 else ""
