"""Read a command line well enough to tell looking from doing. Nothing is run or expanded."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from foldline.context.memory.state import Check, one_line

_LONGEST = 4_000
_MOST_WORDS = 12
_HEREDOC = re.compile(r"(?<!<)<<-?\s*['\"]?(\w{1,40}+)['\"]?([^\n]{0,300}+)\n.*?(?:^\t*\1$|\Z)", re.S | re.M)
_TOKEN = re.compile(r"""\d?>&\d|&&|\|\||[\d&]?>>?|[;|&\n()]|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;|&()>'"\\])+""", re.S)
_SEPARATORS = frozenset({"&&", "||", ";", "|", "&", "\n", "(", ")"})
_PREFIX = re.compile(r"\w+=.*|\d+[sm]?|sudo|time|timeout|env|npx|bunx|xargs|nohup|exec|do|then|else|if|[{}!]", re.S)
_LAUNCHER = re.compile(r"(?:uv|poetry|pipenv) run|(?:bundle|pnpm|npm) exec|python[\d.]* -m")
_VIEWER = re.compile(
    r"(?:cat|head|tail|sed|awk|nl|less|bat|[ef]?grep|rg|ag|find|fd|ls|dir|tree|wc|echo|printf|pwd|which|type|file|stat"
    r"|du|df|diff|cmp|sort|uniq|cut|tr|jq|yq|tee|test|\[\[?|true|sleep|date|ps|pgrep|lsof|od|xxd|command|export|set"
    r"|source|for|while|done|fi|read|printenv|basename|dirname|journalctl|get-\w+|select-\w+|#.*"
    r"|git (?:diff|log|show|status|grep|blame|branch|remote|rev-\w+|ls-\w+|cat-file|merge-base|check-ignore|config)"
    r"|(?:go|cargo) (?:doc|env|list)|(?:docker|kubectl) (?:logs|ps|get|describe)|gh \w+ (?:view|list|diff))(?: |$)",
    re.I,
)
_READERS = frozenset({"cat", "head", "tail", "sed", "nl", "less", "bat", "get-content"})
_FILE = re.compile(r"(?!-)(?:[\w./~@ -]*\.[A-Za-z]\w{0,9}|(?:[\w./~@ -]*[./~@ -])?[^\WA-Z]*[A-Z]\w+file)")
_SUBCOMMAND = re.compile(r"[a-z][a-z\d:_-]*")
_COSMETIC = re.compile(
    r"-+(?:[vqsx]+|noEmit|verbose|quiet|silent|count|timeout|tb|color|no-color|reporter|maxfail)?(?:=.*)?"
)


@dataclass
class CommandLine:
    """What a shell command runs and which files it touches. `masked` and `ends_in_search` are as in `Intent`."""

    folder: str
    checks: list[Check] = field(default_factory=list)  # empty if it only looks
    files: dict[str, str] = field(default_factory=dict)
    masked: bool = False
    ends_in_search: bool = False


def parse(command: str, folder: str) -> CommandLine:
    line = CommandLine(folder)
    words: list[str] = []
    for token in [*_TOKEN.findall(without_heredocs(command)[:_LONGEST]), "&&"]:
        if token not in _SEPARATORS:
            words.append(one_line(token.strip("'\""), 200))
            continue
        if words and len(line.checks) + len(line.files) < 2 * _MOST_WORDS:
            _add(line, words)
        line.masked |= bool(line.checks) and token != "&&"
        words = []
    return line


def without_heredocs(command: str) -> str:
    return _HEREDOC.sub(r"\2", command) if "<<" in command else command


def resolve(folder: str, path: str) -> str:
    whole = path.startswith("~") or path[1:3] in (":\\", ":/")
    return one_line(path if whole else posixpath.normpath(posixpath.join(folder, path)), 300)


def _add(line: CommandLine, words: list[str]) -> None:
    words = list(_without_redirections(line, words))
    while words and _PREFIX.fullmatch(words[0]):
        del words[0]
    while _LAUNCHER.fullmatch(" ".join(words[:2])):
        del words[:2]
    if words[:2] == ["git", "-C"]:
        del words[1:3]
    if not words:
        return
    program, *arguments = posixpath.basename(words[0]), *words[1:_MOST_WORDS]
    line.ends_in_search |= program.endswith("grep") or program in ("rg", "diff")
    if program == "cd":
        line.folder = resolve(line.folder, "".join(arguments[:1]))
        return
    if effect := _effect(program, arguments):
        paths = [word for word in arguments if _FILE.fullmatch(word)]
        line.files |= {resolve(line.folder, path): effect for path in paths}
        if program in ("mv", "cp") and len(paths) == 2:
            line.files[resolve(line.folder, paths[0])] = "deleted" if program == "mv" else "read"
    if not _VIEWER.match(" ".join([program, *arguments[:2]])):
        line.checks.append(_check(program, arguments, line.folder))
        line.ends_in_search = False


def _without_redirections(line: CommandLine, words: list[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        if before in (">", ">>") and _FILE.fullmatch(word):
            line.files[resolve(line.folder, word)] = "written"
        if not before.endswith(">") and ">" not in word[:2]:
            yield word


def _effect(program: str, arguments: list[str]) -> str:
    if program in ("sed", "perl") and any(word.startswith(("-i", "-pi")) for word in arguments):
        return "edited"
    if program in ("tee", "touch", "mv", "cp"):
        return "written"
    return "deleted" if program == "rm" else "read" * (program.lower() in _READERS)


def _check(program: str, arguments: list[str], folder: str) -> Check:
    """The program with its subcommand, such as `go test` or `npm lint`, then the paths and all that narrows it."""
    arguments = [word for word in arguments if not _COSMETIC.fullmatch(word)]
    if arguments[:1] == ["run"] and _SUBCOMMAND.fullmatch("".join(arguments[1:2])):
        del arguments[0]
    if arguments and _SUBCOMMAND.fullmatch(arguments[0]) and not program.endswith("test"):
        program += " " + arguments.pop(0)
    places = [word for word in arguments if not word.startswith("-") and re.search(r"[./]|^tests?$", word)]
    paths = [resolve(folder, word.removesuffix("...").replace("::", "/")) for word in places or ["."]]
    return Check(program, paths, [word for word in arguments if word not in places])
