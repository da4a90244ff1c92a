"""Follow the working directory, so that one file has one entry however its path was spelled.

What a message states outranks a call's own folder. With neither, the folder is inferred from a file that was named
both by a relative path and by an absolute one.
"""

import re

from foldline.context.memory.shell import resolve
from foldline.context.memory.state import Intent, State, one_line

_STATED = re.compile(
    r"<cwd>([^<\n]{1,300})</cwd>|^[ \w-]{0,12}working directory: *([/~][^\n]{0,300}|\w:\\.{0,300})", re.I | re.M
)


def from_message(state: State, text: str) -> None:
    for tagged, labelled in _STATED.findall(text):
        if folder := one_line(tagged or labelled, 300):  # after a blank one, every path would be joined afresh
            _move(state, folder)
            state.folder_stated = True


def from_call(state: State, intent: Intent, output: str) -> None:
    if state.folder_stated:
        return
    folder = one_line(output, 300) if intent.label == "pwd" else intent.folder
    if not folder and not state.folder:
        folder = _inferred(state, intent)
    if folder.startswith("/") or folder[1:2] == ":":
        _move(state, folder)


def relative(state: State, path: str) -> str:
    return path.removeprefix(f"{state.folder}/") if state.folder else path


def spelled(state: State, path: str) -> str:
    """As the agent would write it: it copies a path more reliably than it joins one."""
    return path if state.whole_paths else relative(state, path)


def _inferred(state: State, intent: Intent) -> str:
    for new in [*intent.files, *(path for check in intent.checks for path in check.paths)]:
        if "/" not in new:  # it can be neither a whole path nor a telling part of one
            continue
        known = [*state.changed, *state.read]
        # A relative path can only be explained by an absolute one, and most agents never use any.
        for old in known if new.startswith("/") or "\n/" in "\n".join(["", *known]) else ():
            part, whole = (new, old) if old.startswith("/") else (old, new)
            if "/" in part and whole.startswith("/") and f"{whole}/".count(f"/{part}/") == 1:
                return f"{whole}/".partition(f"/{part}/")[0]
    return ""


def _move(state: State, folder: str) -> None:
    if not state.folder:  # so far, relative paths had nothing to be joined to
        state.changed = {resolve(folder, path): how for path, how in state.changed.items()}
        state.read = {resolve(folder, path): how for path, how in state.read.items()}
        intents = [*state.unanswered.values(), *state.jobs.values()]
        for intent in intents:
            intent.files = {resolve(folder, path): how for path, how in intent.files.items()}
        for checks in [entry.checks for entry in intents] + [entry.checks for entry in state.failures.values()]:
            checks[:] = [check._replace(paths=[resolve(folder, path) for path in check.paths]) for check in checks]
    state.folder = folder
