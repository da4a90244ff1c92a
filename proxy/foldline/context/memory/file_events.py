"""Tell what an exchange shows of files, and how it changed them. A change that can't be followed is an `Unknown`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.context.memory import shell, text_actions
from foldline.context.memory.intents import PATCHED_FILE, command_of, plain_keys
from foldline.context.memory.recent import Exchange
from foldline.formats.calls import leaves


class Seen(NamedTuple):
    """Consecutive lines that were read or written. `start` counts from 1."""

    path: str
    lines: list[str]
    start: int | None
    whole: bool = False
    written: bool = False


class Replaced(NamedTuple):
    """An edit. That of a patch quotes whole lines."""

    path: str
    old: str
    new: str
    everywhere: bool = False
    by_lines: bool = False


class Unknown(NamedTuple):
    """A change to the file or folder at `path`, to the files named in `mentions`, or with neither, to any."""

    path: str = ""
    mentions: str = ""


Event = Seen | Replaced | Unknown

_NUMBERED = re.compile(r" {0,12}(\d{1,7})(?:→|\t|: | \| ?|\||:$|$)(.*)")
_NUMBERED_BY_SPACES = re.compile(r" {0,12}(\d{1,7})(?:  | ?$)(.*)"), re.compile(r" {0,12}(\d{1,7})(?: (?!\|)|$)(.*)")
_NOTICE = re.compile(
    r"\n{0,2}(?:<system-reminder>.*"
    r"|\n(?:\.\.\. )?[(\[](?:\d+ more lines|Showing lines|End of file|File has more)[^\n]{0,200}+\s{0,9})\Z",
    re.S,
)
_NO_CONTENT = re.compile(
    r"[^\n]{0,100}\b(?:unchanged|not changed|already read|content cleared|is empty)\b[^\n]*+\s*", re.I
)
_TRUNCATION = re.compile(
    r"(?:…|\.\.\.) ?\[?\(?(?:\d+ \w+ (?:truncated|omitted)|truncated|omitted \d+)|\[truncated", re.I
)
_TOTAL_LINES = re.compile(r"\ATotal output lines: \d+\n\n")
_AMBIGUOUS = re.compile(r"Found (?:\d+|multiple) (?:occurrences|matches)|No (?:changes|replacement) ", re.I)
_OLD, _NEW = re.compile(r"old(?:str|string|text)?|search|find"), re.compile(r"new(?:str|string|text)?|replace(?:ment)?")
_CONTENT = ("content", "contents", "filetext", "text")
_FIRST_LINE = ("offset", "startline", "linestart", "start", "viewrange")
_PATH = r"""('[^']+'|"[^"$`]+"|[^\s'"$`|;&<>*?()-][^\s'"$`|;&<>*?()]*)"""
_RANGE = r"""sed -n ['"]?(\d{1,7}),(\d{1,7})p['"]?"""
_PRINT_RANGE = re.compile(rf"{_RANGE} {_PATH}")
_PRINT_NUMBERED = re.compile(rf"(?:nl -ba|cat -n) {_PATH}(?: *\| *(?:sed -n|head|tail) [^|]*)?")
_PRINT = re.compile(rf"(cat|head|tail)(?: -n? ?\d+)? {_PATH}( *\| *head [^|]*)?")
_HEREDOC_FILE = re.compile(rf"cat (?:> ?{_PATH} )?<< ?(['\"]?)(\w+)\2(?: ?> ?{_PATH})?\n(.*?)\n\3(?:\n|\Z)", re.S)
_CHANGES_TREE = re.compile(
    r"\bgit (?:-C \S+ )?(?:checkout(?! -[bB] )|switch(?! -[cC] )|restore(?! --staged)|reset --hard|stash(?! list| show)"
    r"|pull|merge(?!-)|rebase|revert|cherry-pick|apply|am )|\bpatch -p"
)
_RESTORES = re.compile(r"\bgit (checkout|restore) ([\w ./@~^-]{1,1000}+)(?=[;&|\n]|\Z)")
_PATHS_UPDATED = re.compile(r"^Updated \d+ paths? from ", re.M)
_COMMENT = re.compile(r"^[ \t]*#.*", re.M)
_QUOTED = re.compile(r"""'[^']{0,4000}'|"[^"]{0,4000}\"""")
_REMOVES_FOLDERS = re.compile(r"\brm -[a-qs-z]{0,4}r\w{0,4} ([^;&|\n]{1,1000})")
_MANY_FILES = re.compile(r"[*$]|xargs|-exec")
_WORKING_DIFF = re.compile(r"git (?:--no-pager )?diff(?: HEAD)?(?: -- [^|;&<>]+| [\w./-]+\.\w{1,9})?")
_HUNK = re.compile(r"^@@ -\d{1,7}(?:,\d{1,7})? \+(\d{1,7})(?:,\d{1,7})? @@.*\n", re.M)
_EDITS_IN_PLACE = re.compile(r"\b(?:sed|perl) (?:-\w+ )*-\w*i")
_SCRIPT_WRITES = re.compile(r"""\.write|write_?[fF]ile|open\([^)\n]{0,200}['"][wa]|\bgit (?:mv|rm)\b""")


def events_of(exchange: Exchange) -> list[Event]:
    intent, outcome = exchange.intent, exchange.outcome
    arguments = plain_keys(exchange.call.arguments)
    if outcome.verdict == "refused":
        return []
    if intent.purpose == "run":
        return _of_command(exchange, command_of(arguments))
    if intent.purpose == "act" and _SCRIPT_WRITES.search(script := exchange.call.text):
        return [Unknown(mentions=script)]
    if exchange.failed or _AMBIGUOUS.match(outcome.text):
        # A patch of several files may have been applied in part.
        return [Unknown(path) for path in intent.files] if intent.purpose == "change" and len(intent.files) > 1 else []
    if intent.purpose == "change":
        return _of_change(exchange, arguments)
    if intent.purpose == "read" and len(intent.files) == 1:
        return _of_read(next(iter(intent.files)), arguments, outcome.text)
    return []


def _of_read(path: str, arguments: Json, output: str) -> list[Event]:
    if _NO_CONTENT.fullmatch(output) or "<type>directory</type>" in output[:500]:
        return []
    text = _NOTICE.sub("", output)
    first = next((value for key, value in leaves(arguments) if key in _FIRST_LINE and type(value) is int), None)
    whole = not any(type(value) is int for _, value in leaves(arguments))
    if numbered := _numbered(path, text, max(first or 1, 1)):
        return numbered
    return _plain(path, text, first or 1, whole=whole and text == output)


def _numbered(path: str, text: str, first: int | None) -> list[Event]:
    """Nothing unless the lines are counted up from about `first`. A few lines around them may be the tool's own."""
    runs: list[Seen] = []
    lines = text.split("\n")
    spaced = (each for each in _NUMBERED_BY_SPACES if all(map(each.fullmatch, filter(None, lines))))
    numbering = next(spaced, _NUMBERED)
    for line in lines:
        if (match := numbering.fullmatch(line)) and not _TRUNCATION.search(line):
            if not runs or int(match[1]) != (runs[-1].start or 0) + len(runs[-1].lines):
                runs.append(Seen(path, [], int(match[1])))
            runs[-1].lines.append(match[2])
    count = sum(len(run.lines) for run in runs)
    if not runs or count < len(lines) - 8 - count // 10 or len(runs) > count // 3 + 1:
        return []
    return list(runs) if first is None or abs((runs[0].start or 0) - first) <= 1 else []


def _plain(path: str, text: str, start: int | None, *, whole: bool) -> list[Event]:
    lines = _TOTAL_LINES.sub("", text).removesuffix("\n").split("\n")
    cuts = [at for at, line in enumerate(lines) if _TRUNCATION.search(line)] if _TRUNCATION.search(text) else []
    if not cuts:
        return [Seen(path, lines, start, whole)] if text.strip() else []
    return [Seen(path, lines[: cuts[0]], start), Seen(path, lines[cuts[-1] + 1 :], None)]


def _of_change(exchange: Exchange, arguments: Json) -> list[Event]:
    files = exchange.intent.files
    patch = next((text for _, value in leaves(arguments) if PATCHED_FILE.search(text := as_text(value))), "")
    if patch and exchange.intent.is_patch:
        return list(_of_patch(patch, exchange.intent.folder or exchange.folder))
    if len(files) != 1:
        return [Unknown(path) for path in files]
    [(path, effect)] = files.items()
    content = next((arguments[key] for key in _CONTENT if isinstance(arguments.get(key), str)), None)
    if effect == "written" and content is not None and not arguments.get("append"):
        return [Seen(path, content.removesuffix("\n").split("\n"), 1, whole=True, written=True)]
    edits: list[Event] = [Replaced(path, *pair) for pair in text_actions.replacements(as_text(arguments.get("diff")))]
    for edit in [arguments, *(plain_keys(as_object(each)) for each in as_list(arguments.get("edits")))]:
        old, new = ([value for key, value in edit.items() if side.fullmatch(key)] for side in (_OLD, _NEW))
        if old and new and isinstance(old[0], str) and isinstance(new[0], str):
            edits.append(Replaced(path, old[0], new[0], everywhere=edit.get("replaceall") is True))
    return edits or [Unknown(path)]


def _of_patch(patch: str, folder: str) -> Iterator[Event]:
    _, *sections = PATCHED_FILE.split(patch)
    path = ""
    for verb, name, body in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        if verb in ("Delete", "Move"):
            yield Unknown(path if verb == "Move" else shell.resolve(folder, name.strip()))
        path = shell.resolve(folder, name.strip())
        body = re.split(r"^(?:\*\*\* End Patch|diff --git |--- a/)", body, maxsplit=1, flags=re.M)[0]
        for hunk in re.split(r"^@@.*\n?", body.strip("\n"), flags=re.M):
            lines = [line for line in hunk.removesuffix("\n").split("\n") if line[:1] in ("", " ", "+", "-")]
            old, new = ([line[1:] for line in lines if line[:1] != other] for other in "+-")
            if verb == "Add":
                yield Seen(path, new, 1, whole=True, written=True)
            elif old != new:
                yield Replaced(path, "\n".join(old), "\n".join(new), by_lines=True)


def _of_command(exchange: Exchange, command: str) -> list[Event]:
    intent = exchange.intent
    events: list[Event] = [Unknown(path) for path, effect in intent.files.items() if effect != "read"]
    bare = _QUOTED.sub("''", _COMMENT.sub("", shell.without_heredocs(command)))
    folder = intent.folder or exchange.folder
    for match in _RESTORES.finditer(bare):
        if restored := _restored(match[1], match[2].split(), exchange.outcome.text):
            events += [Unknown(shell.resolve(folder, word)) for word in restored]
            bare = bare.replace(match[0], "", 1)
    for removed in _REMOVES_FOLDERS.findall(bare):
        events += [Unknown(shell.resolve(folder, word)) for word in removed.split()]
    if _CHANGES_TREE.search(bare) or (_EDITS_IN_PLACE.search(bare) and _MANY_FILES.search(bare)):
        return [Unknown()]
    if _SCRIPT_WRITES.search(command) or _EDITS_IN_PLACE.search(bare):
        events.append(Unknown(mentions=command))
    if exchange.failed or exchange.outcome.job:
        return events
    if moved := re.match(rf"cd {_PATH} *&& *", command):
        folder, command = shell.resolve(folder, _unquoted(moved[1])), command[moved.end() :]
    if (saved := _HEREDOC_FILE.match(command)) and (name := saved[1] or saved[4]):
        is_literal = (saved[2] or not re.search(r"[$`\\]", saved[5])) and not _EDITS_IN_PLACE.search(bare)
        path = shell.resolve(folder, _unquoted(name))
        return [*events, Seen(path, saved[5].split("\n"), 1, whole=True, written=True)] if is_literal else events
    return events or _printed(command.strip(), folder, exchange.outcome.text)


def _restored(verb: str, words: list[str], output: str) -> list[str]:
    """The paths that git put back. Empty if it may have switched branches, or restored the whole tree."""
    if "--" in words:
        words = words[words.index("--") + 1 :]
    elif verb == "checkout" and (not _PATHS_UPDATED.search(output) or len(words) > 1):
        return []
    return words if all(word[0].isalnum() for word in words) else []


def _printed(command: str, folder: str, output: str) -> list[Event]:
    """What a command shows of files, if it does nothing else."""
    if listed := _PRINT_NUMBERED.fullmatch(command):
        return _numbered(shell.resolve(folder, _unquoted(listed[1])), output, None)
    if shown := _PRINT.fullmatch(command):
        start = None if shown[1] == "tail" else 1
        return _plain(
            shell.resolve(folder, _unquoted(shown[2])), output, start, whole=shown[1] == "cat" and not shown[3]
        )
    if _WORKING_DIFF.fullmatch(command) and ".." not in command:
        return list(_of_diff(output, folder))
    parts = [part.strip() for part in re.split(r"&&|;|\n", command)]
    ranges = [match for part in parts if (match := _PRINT_RANGE.fullmatch(part))]
    if len(parts) == len(ranges) == 1:
        return _plain(shell.resolve(folder, _unquoted(ranges[0][3])), output, int(ranges[0][1]), whole=False)
    lines, sizes = output.removesuffix("\n").split("\n"), [int(each[2]) - int(each[1]) + 1 for each in ranges]
    if len(ranges) < len(parts) or sum(sizes) != len(lines):
        return []  # nothing tells where one part ends
    events: list[Event] = []
    for each, size in zip(ranges, sizes, strict=True):
        events.append(Seen(shell.resolve(folder, _unquoted(each[3])), lines[:size], int(each[1])))
        del lines[:size]
    return events


def _of_diff(diff: str, folder: str) -> Iterator[Event]:
    """The new side of each hunk, up to where the output was cut."""
    if cut := _TRUNCATION.search(diff):
        diff = diff[: diff.rfind("\n", 0, cut.start()) + 1]
    _, *sections = PATCHED_FILE.split(diff)
    for name, body in zip(sections[1::3], sections[2::3], strict=True):
        _, *hunks = _HUNK.split(body.partition("\ndiff --git ")[0])
        for start, hunk in zip(hunks[::2], hunks[1::2], strict=True):
            lines = [line[1:] for line in hunk.split("\n") if line[:1] in (" ", "+")]
            yield Seen(shell.resolve(folder, name.strip()), lines, int(start))


def _unquoted(word: str) -> str:
    return word.strip("'\"")
