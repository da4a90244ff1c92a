"""Enter a very long run of items into a memory, reading closely only those that can still be shown.

Hundreds of calls later, a shell command matters only if it changed a file, loaded instructions, set the folder, left a
job running or was refused. The others are told by their bytes, and passed over. In doubt a command is read.
"""

import re
from collections.abc import Sequence

from foldline.context.memory import update
from foldline.context.memory.state import State
from foldline.formats.calls import Redact
from foldline.formats.items import Item, Kind

CLOSELY_READ = 300  # calls: five times as many commands as a memory holds
_RESULT_START = 800  # bytes: where a refusal or a job's id would be
_ARGUMENTS = re.compile(rb'"(?:arguments|input|action)": ?')
# A command among the arguments themselves, not nested or quoted in one. They are an object, or a string that holds one.
_COMMAND = re.compile(
    rb'\{[^{\[]*?(?<!\\)"c(?:md|ommand)": ?\[? ?"[^"]|"\{[^{\[]*?(?<!\\)\\"c(?:md|ommand)\\": ?\[? ?\\"(?!\\")'
)
# Each choice starts with a fixed letter, which makes the search several times quicker.
_LASTING = re.compile(
    rb">|\\u003[eE]|rm\W|mv\W|cp\W|tee\W|touch\W|-p?i|\*\*\* |\+\+\+ "  # it may change a file
    rb"|\.md|rules|pwd"
    rb'|aths?\\?"|ile(?:_?[nN]ame)?s?\\?"|rogress|approval'  # another tool, or a to-do list that rides along
)
_FOLDER = re.compile(rb"ork_?(?:[dD]ir|ing)|wd")
# Looser than `outcomes`' own test, which reads the text once it has been parsed.
_MAY_REFUSE = re.compile(rb"user(?: (?:has|re|de|cancel|does)|(?<=by user)|(?<=by the user))")
_NAMES_JOB = re.compile(rb'id(?:(?<=\Wid)|(?<=\Wpid))(?::? |\\")|id(?:(?<=_id)|(?<=sessionid)|(?<=jobid))\\"')


def record_all(state: State, items: Sequence[Item], redact: Redact) -> None:
    calls = [at for at, item in enumerate(items) if item.kind is Kind.CALL]
    start = calls[-CLOSELY_READ] if len(calls) > 2 * CLOSELY_READ else 0
    _skim(state, items[:start], redact)
    for item in items[start:]:
        update.record(state, item, redact)


def _skim(state: State, items: Sequence[Item], redact: Redact) -> None:
    results = _results(items)
    passed: set[int] = set()
    for at, item in enumerate(items):
        if at in results and _is_passing(state, item, items[results[at]]):
            passed.add(results[at])
            state.clock, state.action = state.clock + 1, ""
        elif at in passed:
            # That command may have mended an error, or ended otherwise than it did the last time.
            state.failures, state.commands, state.views = {}, {}, {}
        else:
            update.record(state, item, redact)


def _results(items: Sequence[Item]) -> dict[int, int]:
    """The position of each call's result, by the call's. Some servers use an id again at each step."""
    calls: dict[str, int] = {}
    results = {}
    for at, item in enumerate(items):
        if item.kind is Kind.CALL and item.call_id:
            calls[item.call_id] = at
        elif item.kind is Kind.RESULT and item.call_id in calls:
            results[calls.pop(item.call_id)] = at
    return results


def _is_passing(state: State, call: Item, result: Item) -> bool:
    arguments = _ARGUMENTS.search(call.raw)
    if not (arguments and _COMMAND.match(call.raw, arguments.end())) or _LASTING.search(call.raw):
        return False
    if not state.folder_stated and _FOLDER.search(call.raw):
        return False
    start = result.raw[:_RESULT_START].lower()
    return not (_MAY_REFUSE.search(start) or _NAMES_JOB.search(start))
