"""Read the calls of agents that act in plain text, and the observations that come back in the user's role."""

import ast
import re
from collections.abc import Callable

from foldline.codec.jsonio import as_list, as_object, as_text
from foldline.context import clients
from foldline.formats.calls import Call, Result, decoded

_LONGEST, _MOST_CALLS = 200_000, 20
_SHELL = re.compile(r"^```(?:bash|sh|shell|zsh|mswea_bash_command) *\n(.*?)(?:\n```|\Z)", re.S | re.M)
_CODE = re.compile(r"(?:<code>|^```(?:py|python) *\n)(.*?)(?:</code>|\n```|\Z)", re.S | re.M)
_LISTED = "Calling tools:\n"
_REACT = re.compile(r"^Action: *(\w{1,80})\s*\nAction Input: *(.*)", re.S | re.M)
_JSON_CALL = re.compile(r"(?:<tool_call>|^Action:)\s*(\{.*?)(?:</tool_call>|\Z)", re.S | re.M)
_XML_CALL = re.compile(r"^<([a-z]+(?:_[a-z]+)+)>\s*(?=<\w+>)", re.M)
_XML_ARGUMENT = re.compile(r"<(\w{1,40})>\n?(.*?)\n?(?:</\1>|\Z)", re.S)
_REPLACEMENT = re.compile(r"^[<-]{5,9} SEARCH *\n(.*?)(?:^={5,9} *\n(.*?)(?:^[>+]{5,9} REPLACE|\Z)|\Z)", re.S | re.M)
_OWN_COMMAND = re.compile(
    r"I ran this command:\n\n(.{1,2000}?)\n\nAnd got this output:\n\n|Output from ([^\n]+)\n", re.S
)
_EDIT_REPORT = re.compile(r"I committed the changes|I updated the files|# Fix any errors below|# \d+ SEARCH/REPLACE")
_HEADER = re.compile(
    r"\A(?:Call id: \S+\n)?(?:Observation: ?\n?(?:Execution logs:\n)?|\[[^\n]{1,2100}\] Result:\s*)?", re.I
)
_RETURN_CODE = re.compile(r"<returncode>(-?\d{1,10})</returncode>\s*(?:<output>\n?)?")


def is_observation(text: str, action: Callable[[], str]) -> bool:
    """`action` gives the model's message just before `text`."""
    if clients.OBSERVATION.match(text):
        return True
    return bool(clients.LIKELY_OBSERVATION.match(text) and calls_in(action()))


def exchanges(action: str, observation: str) -> list[tuple[Call, Result]]:
    """The calls that an observation reports on. Of several, it tells how the last one ended."""
    if own := _OWN_COMMAND.match(observation):
        return [(Call("shell", {"command": own[1] or own[2]}), Result(observation[own.end() :]))]
    if _EDIT_REPORT.match(observation):
        failed = "SEARCH/REPLACE" in observation[:40]
        return [(call, Result(observation[:200], failed=failed)) for call in _edits(action)]
    if not (calls := calls_in(action)) or observation.startswith("I added these files"):
        return []
    return [(calls[-1], _result(observation))]


def calls_in(text: str) -> list[Call]:
    text = text[:_LONGEST]
    if _LISTED in text and (listed := _listed(text.rpartition(_LISTED)[2])):
        return listed
    if tagged := _XML_CALL.search(text):
        body = text[tagged.end() :].partition(f"</{tagged[1]}>")[0]
        return [Call(tagged[1], dict(_XML_ARGUMENT.findall(body)))]
    if step := _REACT.search(text):
        return [Call(step[1], as_object(decoded(step[2].strip(), str)) or {"input": step[2].strip()})]
    if (given := _JSON_CALL.search(text)) and (fields := as_object(decoded(given[1].strip(), str))):
        return [Call(as_text(fields.get("name")), as_object(fields.get("arguments")))]
    commands = [Call("shell", {"command": command}) for command in _SHELL.findall(text)]
    return (commands or [Call("python", {"code": code.strip()}) for code in _CODE.findall(text)])[-_MOST_CALLS:]


def replacements(text: str) -> list[tuple[str, str]]:
    """The old and the new text of each SEARCH/REPLACE block."""
    return [(old, new) for old, new in _REPLACEMENT.findall(text)]


def _listed(text: str) -> list[Call]:
    """smolagents writes its calls as a Python list."""
    try:
        entries = as_list(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    calls = []
    for function in (as_object(as_object(entry).get("function")) for entry in entries[-_MOST_CALLS:]):
        given = function.get("arguments")
        arguments = given.items() if isinstance(given, dict) else [("code", given)]
        plain = {str(key): value if type(value) in (int, bool) else str(value) for key, value in arguments}
        calls.append(Call(as_text(function.get("name")), plain))
    return calls


def _edits(action: str) -> list[Call]:
    """Each block follows its file's name, or else is in the same file as the block before it."""
    calls, path = [], ""
    for block in _REPLACEMENT.finditer(action[:_LONGEST]):
        lines = action[max(block.start() - 400, 0) : block.start()].splitlines()[-2:]
        named = [line.strip("*`#: ") for line in lines if line.strip() and not line.startswith(("```", ">>>"))]
        if path := named[-1] if named and " " not in named[-1] else path:
            calls.append(Call("edit", {"path": path, "old_text": block[1], "new_text": block[2] or ""}))
    return calls[:_MOST_CALLS]


def _result(observation: str) -> Result:
    text = _HEADER.sub("", observation.partition("\n<environment_details>")[0], count=1)
    if code := _RETURN_CODE.search(text, 0, 2_000):
        return Result(text[code.end() :].rstrip().removesuffix("</output>"), exit_code=int(code[1]))
    return Result(text, failed=text.startswith(("Error:\n", "Format error:", "Tool call error:", "Please always")))
