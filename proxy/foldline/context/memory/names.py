"""Find the names in a text (paths, symbols, ids and URLs, in any script) and keep score of them."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from foldline.context.memory.intents import PATCHED_FILE
from foldline.context.memory.outcomes import CallResult, ends
from foldline.context.memory.shell import resolve
from foldline.context.memory.short_json import ID_KEY
from foldline.context.memory.state import Intent, Name, State, one_line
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
_NOISE = re.compile(r"[\d.]+[a-zµ]{1,2}|\d+-\d+-\d+T.*|\d+(?:,\d*)?p")
_MAY_BE_PROSE = re.compile(r"[A-Za-z][a-z]*(?:[-/][A-Za-z][a-z]*)+|[A-Z]+-[a-z-]+")  # and/or, one-shot
_STRAY_START = re.compile(r"^(?:-(?!-[a-z])|\.+(?=[A-Z])|(?:\.{3})+|//)+")
_DIFF_SIDES = re.compile(r"--- a/|\+\+\+ b/|diff --git a/(?:\S{1,200} b/)?")
_HAS_UNSPACED = re.compile(f"[{UNSPACED}]")
_UNSPACED_NAME = re.compile(
    rf".*[{UNSPACED}](?:[\w./-]{{0,80}}\.[A-Za-z][A-Za-z\d]{{0,4}}(?![A-Za-z\d])|[_-][A-Za-z\d_-]+|_\w+)"
)
_GLUED_PROSE = re.compile(rf"^[{UNSPACED}]*[\u3040-\u309f](?=[A-Za-z./])")
_ASCII_RUN = re.compile(r"[\w./@~-]+", re.ASCII)
_DEFINITION = re.compile(
    r"\b(?:def|class|func|fn|function|type|interface|struct|enum|trait) (?:\([^()\n]{0,80}\) )?(?!func\b)(\w{4,80})"
    r"(?= ?[(<{:=\[]| struct| interface| extends)"
)
_GREP_HIT = re.compile(r"([\w./@-]{1,200}\.\w{1,9}):")
_SHORTEST, _LONGEST = 5, 200
_SCANNED = 60_000
_MOST_PER_TEXT, _MOST_VALUES = 800, 5_000
_MOST_NAMES, _SLACK = 4_000, 1_000
_WRITTEN, _SAID, _SEEN, _DEFINED, _DOUBTFUL = 4.0, 2.0, 1.0, 2.0, 0.6
_HALF_LIFE = 100
_AGE_POWER = 0.5
_UNSEEN = Name(weight=0.0, last=0, used=False, home="", defined=False)


def find(text: str) -> Iterator[str]:
    for token in dict.fromkeys(_TOKEN.findall(_DIFF_SIDES.sub(" ", text))):
        if len(token) < _SHORTEST or (token.isalpha() and token.islower() and token.isascii()):
            continue
        for candidate in _from_unspaced(token) if _HAS_UNSPACED.search(token) and ":" not in token else [token]:
            name = _STRAY_START.sub("", candidate.rstrip(".,:;!?*-/"))
            if _SHORTEST <= len(name) <= _LONGEST and _is_specific(name):
                yield name


def is_doubtful(name: Name) -> bool:
    """It may be prose, and has come up only once."""
    return name.weight < _SEEN


def rank(name: Name, clock: int) -> float:
    return name.weight / math.pow(clock - name.last + 10, _AGE_POWER)


def note_message(state: State, text: str) -> None:
    _note(state, text, _SAID, "")


def note_call(state: State, call: Call, intent: Intent) -> None:
    values = _values(call.arguments)
    text = "\n".join(value for _, value in values)
    # A path may hold spaces, or words that look like prose.
    whole = [value for _, value in values if len(value) <= _LONGEST and resolve(state.folder, value) in intent.files]
    if intent.purpose in ("run", "search"):
        whole += find(text[:_LONGEST].partition("\n")[0])
    preamble, *sections = PATCHED_FILE.split(ends(text, _SCANNED))
    _note(state, preamble, _WRITTEN, _home(intent), [*_ids(values), *(one_line(path, _LONGEST) for path in whole)])
    for path, section in zip(sections[1::3], sections[2::3], strict=True):
        _note(state, f"{path}\n{section}", _WRITTEN, resolve(state.folder, path.strip()))


def note_result(state: State, outcome: CallResult, intent: Intent) -> None:
    values = _values(outcome.data)
    text = "\n".join(f"{key} {value}" for key, value in values) or outcome.text
    _note(state, text, _SEEN, _home(intent), _ids(values))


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


def _note(state: State, text: str, weight: float, home: str, certain: Iterable[str] = ()) -> None:
    text = ends(text, _SCANNED)
    defined = {match[1]: _file_of(state, text, match.start()) or home for match in _DEFINITION.finditer(text)}
    sure = dict.fromkeys(islice(certain, _MOST_PER_TEXT))
    for name in dict.fromkeys(islice(chain(sure, defined, find(text)), _MOST_PER_TEXT)):
        gain = max(weight, _DEFINED) if name in defined else weight
        if name not in sure and _MAY_BE_PROSE.fullmatch(name):
            gain = _DOUBTFUL
        place = defined.get(name, "")
        old = state.names.get(name, _UNSEEN)
        faded = old.weight * 0.5 ** ((state.clock - old.last) / _HALF_LIFE)
        used, is_defined = old.used or weight > _SEEN, old.defined or bool(place)
        state.names[name] = Name(round(gain + faded, 2), state.clock, used, place or old.home or home, is_defined)
    if len(state.names) > _MOST_NAMES + _SLACK:
        state.names = dict(sorted(state.names.items(), key=lambda entry: -rank(entry[1], state.clock))[:_MOST_NAMES])


def _file_of(state: State, text: str, at: int) -> str:
    """The file named at the start of the line, as search tools print it."""
    start = max(at - 300, 0)
    hit = _GREP_HIT.match(text, max(text.rfind("\n", start, at) + 1, start))
    return resolve(state.folder, hit[1]) if hit else ""
