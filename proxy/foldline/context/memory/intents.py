"""Tell what a call sets out to do, from the shape of its arguments and the verbs in its name."""

import re
import shlex
from collections.abc import Iterable
from functools import lru_cache

from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.context.memory import documents, shell
from foldline.context.memory.short_json import ID_KEY, short_json
from foldline.context.memory.state import LONGEST_DOCUMENT, Intent, PlanStep, Purpose, one_line
from foldline.formats.calls import Call, leaves

PATCHED_FILE = re.compile(r"^(?:\*\*\* (Add|Update|Delete|Move)(?: File| to): |\+\+\+ b/)([^\t\r\n]+)", re.M)
MOST_STEPS = 100
_LONGEST_STEP, _LONGEST_LIST = 500, 50_000
_CHECKBOX = re.compile(r"^[ \t]{0,12}(?:[-*] |\d{1,3}\. )?\[([ xX~>-])\] +(\S.*)", re.M)
_BOXES = {" ": "pending", "x": "completed", "X": "completed"}
_MOST_FILES = 60
_PATCH_EFFECTS = {"Add": "written", "Move": "written", "Delete": "deleted"}
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PATH_KEY = re.compile(r"(?:target|absolute|relative|notebook|source)?(?:file|path|filepath|filename)s?")
_CONTENT_KEY = re.compile(r"(?:old|new).*|contents?|(?:file)?text|diff|patch|edits?|codeedit|replace(?:ment)?")
_CHANGING = re.compile(
    r"\b(?:write|edit|replace|insert|append|save|create|update|patch|delete|remove|move|rename|set|add|send|post|put"
    r"|cancel|book|submit|pay|refund)\b"
)
_LOOKING = re.compile(r"\b(?:get|list|ls|search|find|read|view|cat|open|show|fetch|webfetch|lookup|query|wait|think)\b")
_STEP_TEXT = ("step", "content", "title", "subject", "task", "text", "description", "name")


def intent_of(call: Call, folder: str) -> Intent:
    arguments = plain_keys(call.arguments)
    verbs = _verbs(call.name[:200])
    intent = _generic(call, verbs)
    intent.steps = checklist(as_text(arguments.get("taskprogress")))  # Cline adds its list to any call
    if where := _first(arguments, ("workdir", "cwd", "workingdirectory")):
        intent.folder = folder = shell.resolve(folder, where)
    if call.asks_approval:
        intent.purpose = "ask"
    elif files := _patched_files(call, arguments, folder):
        _on_files(intent, call, "change", files)
        intent.is_patch = True
    elif command := command_of(arguments):
        line = shell.parse(command, folder)
        intent.purpose, intent.label, intent.files, intent.checks = "run", _abridged(command), line.files, line.checks
        intent.masked, intent.ends_in_search = line.masked, line.ends_in_search
    elif steps := _steps(arguments, verbs):
        intent.purpose, intent.steps = "plan", steps
        intent.document = as_text(arguments.get("plan"))[: LONGEST_DOCUMENT + 1].encode(errors="replace").decode()
    elif re.search(r"\b(?:task|todo)\b", verbs) and (step := _task(arguments, verbs)):
        intent.purpose, intent.steps = "task", [step]
    elif re.search(r"\b(?:ask|user|human|confirm|approval)\b", verbs) and (question := _question(call, verbs)):
        intent.purpose, intent.label = "ask", one_line(question, 160)
    elif arguments.keys() & {"pattern", "regex", "glob"} and intent.purpose != "change":
        intent.purpose = "search"
    elif (paths := _paths(arguments)) and (effect := _effect(arguments, verbs)):
        files = {shell.resolve(folder, path): effect for path in paths}
        _on_files(intent, call, "read" if effect == "read" else "change", files)
    intent.label = intent.label or f"{one_line(call.name, 80)}({short_json(call.arguments, 220)})"
    intent.loads = documents.loaded_by(verbs, intent)
    return intent


def plain_keys(arguments: Json) -> Json:
    return {key.lower().replace("_", ""): value for key, value in arguments.items()}


def checklist(text: str) -> list[PlanStep]:
    """The steps of a to-do list in Markdown."""
    boxes = _CHECKBOX.findall(text[:_LONGEST_LIST])[:MOST_STEPS] if "] " in text else []
    steps = [PlanStep(_BOXES.get(mark, "in progress"), one_line(step, _LONGEST_STEP)) for mark, step in boxes]
    return steps if len(steps) > 1 else []


@lru_cache(1_024)
def _verbs(name: str) -> str:
    return " ".join(_NAME_WORD.findall(name)).lower()


def _generic(call: Call, verbs: str) -> Intent:
    """It has no label yet: most calls get a better one than their arguments."""
    ids = {key: value for key, value in call.arguments.items() if ID_KEY.search(key)}
    looks = _LOOKING.search(verbs) and not _CHANGING.search(verbs)
    return Intent(
        "look" if looks else "act",
        label="",
        subject=f"{one_line(call.name, 80)} {short_json(list(ids.values())[:1], 100) if ids else '[]'}",
        handles=[one_line(str(value), 80) for _, value in leaves(ids)][:4] if ids else [],
    )


def _on_files(intent: Intent, call: Call, purpose: Purpose, files: dict[str, str]) -> None:
    intent.purpose, intent.files = purpose, dict(list(files.items())[:_MOST_FILES])
    intent.subject = one_line(call.name, 80)
    intent.label = one_line(f"{intent.subject} {' '.join(intent.files)}", 240)


def _first(arguments: Json, keys: Iterable[str]) -> str:
    for key in keys:
        if key in arguments and (text := as_text(arguments[key])):
            return text
    return ""


def _patched_files(call: Call, arguments: Json, folder: str) -> dict[str, str]:
    texts = [text for _, text in leaves(call.arguments) if isinstance(text, str) and ("*** " in text or "+++ " in text)]
    if not texts or _paths(arguments):  # with a path, it is a patch that is being saved, not applied
        return {}
    found = (match for text in texts for match in PATCHED_FILE.findall(text))
    return {shell.resolve(folder, path.strip()): _PATCH_EFFECTS.get(verb, "edited") for verb, path in found}


def command_of(arguments: Json) -> str:
    if commands := as_list(arguments.get("commands")):
        return "\n".join(map(str, commands))
    given = next(
        (arguments[key] for key in ("command", "cmd", "commandline", "script", "argv") if key in arguments), ""
    )
    if isinstance(given, list):
        words = [str(word) for word in given]
        return words[2] if len(words) == 3 and words[1].lower() in ("-c", "-lc", "-command") else shlex.join(words)
    is_editor_verb = " " not in as_text(given) and _paths(arguments)
    return "" if is_editor_verb else as_text(given)


def _abridged(command: str) -> str:
    """Both ends of a long command: the last is often the one that counts."""
    line = one_line(command, 4_000)
    return line if len(line) <= 160 else f"{line[:105]}…{one_line(command[-200:], 200)[-54:]}"


def _steps(arguments: Json, verbs: str) -> list[PlanStep]:
    """A whole plan: a list of things with a status, or a document."""
    for key, value in arguments.items():
        if not re.search(r"plan|todo|task|step|checklist", f"{key} {verbs}"):
            continue
        if key != "plan" and not _paths(arguments) and (boxes := checklist(as_text(value))):
            return boxes
        entries = [as_object(entry) for entry in as_list(value)[:MOST_STEPS]]
        if entries and all(_first(entry, _STEP_TEXT) and _status(entry) for entry in entries):
            return [PlanStep(_status(entry), one_line(_first(entry, _STEP_TEXT), _LONGEST_STEP)) for entry in entries]
    document = as_text(arguments.get("plan"))
    if "\n" not in document:
        return []  # a one-line "plan" is more likely a subscription than a plan of work
    outline = re.findall(r"^(?:#{1,3}|\d+\.) +(.+)", re.sub(r"```.*?```", "", document, flags=re.S), re.M)
    return [PlanStep("proposed", one_line("; ".join(outline) if len(outline) > 1 else document, 900))]


def _status(entry: Json) -> str:
    done = next((entry[key] for key in ("done", "completed") if isinstance(entry.get(key), bool)), None)
    return one_line(_first(entry, ("status", "state")), 20) if done is None else ("pending", "completed")[done]


def _task(arguments: Json, verbs: str) -> PlanStep | None:
    """One step of a plan, added or updated by itself."""
    if not _CHANGING.search(verbs):
        return None
    step = PlanStep(_status(arguments), one_line(_first(arguments, ("subject", "title", "content")), 200))
    if step.text and (detail := as_text(arguments.get("description"))) and detail != step.text:
        step = step._replace(text=one_line(f"{step.text}: {detail}", _LONGEST_STEP))
    return step if any(step) else None


def _question(call: Call, verbs: str) -> str:
    keys = ("question", "prompt", "message") if re.search("ask|confirm|approval", verbs) else ("question",)
    return " ".join(as_text(value) for key, value in leaves(call.arguments) if key in keys)


def _paths(arguments: Json) -> list[str]:
    given = {key: value for key, value in arguments.items() if _PATH_KEY.fullmatch(key)}
    if not given:
        return []
    return [path for key, path in leaves(given) if isinstance(path, str) and path and _PATH_KEY.fullmatch(key)]


def _effect(arguments: Json, verbs: str) -> str:
    """What a call does to the files that it names, or nothing if it is no file tool."""
    verbs += " " + _first(arguments, ("command", "type", "operation", "action"))[:40].replace("_", " ")
    if re.search(r"\b(?:delete|remove)\b", verbs):
        return "deleted"
    if any(_CONTENT_KEY.fullmatch(key) for key in arguments):
        return "written" if re.search(r"\b(?:write|create|save)\b", verbs) else "edited"
    if arguments.keys() & {"method", "query", "url"} or re.search(r"\b(?:list|ls|dir|directory)\b", verbs):
        return ""
    only_place = all(_PATH_KEY.fullmatch(key) or isinstance(value, int) for key, value in arguments.items())
    reads = _LOOKING.search(verbs) or (only_place and "upload" not in verbs)
    return "read" if reads and not _CHANGING.search(verbs) else ""
