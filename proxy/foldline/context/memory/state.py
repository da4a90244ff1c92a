"""The stored form of a memory. Every text but a document is one clipped line, and every collection has a limit."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from pydantic import ConfigDict

Purpose = Literal["run", "read", "change", "plan", "task", "ask", "search", "look", "act"]
V = TypeVar("V")
LONGEST_DOCUMENT = 40_000  # characters

_COLOURS = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u200b\u202a-\u202e\u2066-\u2069\ufeff]")


class GoverningText(NamedTuple):
    """A text that governs the work: a plan, a skill, an instruction file or a task."""

    text: str
    source: str  # the call that would load it again, if any


class PlanStep(NamedTuple):
    """One entry in the agent's plan or to-do list."""

    status: str
    text: str


class Check(NamedTuple):
    """One program run by a command line, and how much of the project it covered."""

    program: str
    paths: list[str]
    filters: list[str]


@dataclass
class Intent:
    """What a call sets out to do."""

    purpose: Purpose
    label: str  # a short description of the call
    subject: str = ""  # the same for a retry of the same thing
    files: dict[str, str] = field(default_factory=dict)  # path: what happens to it
    handles: list[str] = field(default_factory=list)  # arguments that may name a job or a task
    steps: list[PlanStep] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    folder: str = ""  # where the call says to run
    masked: bool = False  # a pipe or a later command may hide the exit code
    ends_in_search: bool = False  # so exit code 1 may only mean that nothing matched
    errors: list[str] = field(default_factory=list)  # printed so far by a command that still runs
    is_patch: bool = False
    document: str = ""  # a plan that it puts to the user
    loads: str = ""  # the title of the document that its result is


@dataclass
class Failure:
    """An error that no later call has resolved. `clock` is when it happened."""

    label: str
    lines: list[str]
    clock: int
    checks: list[Check] = field(default_factory=list)  # those that have not passed since
    files: list[str] = field(default_factory=list)  # those that an edit failed to change
    since: str = ""  # why it may no longer hold


@dataclass
class State:
    """All that a memory stores. Field names are the stored JSON keys. Dictionaries run from oldest to newest."""

    __pydantic_config__ = ConfigDict(extra="forbid")  # another shape is refused, not read as empty

    version: Literal[2] = 2
    clock: int = 0  # counts calls and user messages
    folder: str = ""
    folder_stated: bool = False
    whole_paths: bool = False  # the agent names files from the root
    in_batch: bool = False  # calls have been made, and none of them has its result yet
    action: str = ""  # the model's last message, if it may be a call in plain text
    plan: dict[str, PlanStep] = field(default_factory=dict)
    decisions: dict[str, str] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)
    read: dict[str, str] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)
    views: dict[str, str] = field(default_factory=dict)  # commands that only look
    actions: dict[str, int] = field(default_factory=dict)  # how often each was taken
    lookups: dict[str, str] = field(default_factory=dict)
    statements: dict[str, str] = field(default_factory=dict)
    unanswered: dict[str, Intent] = field(default_factory=dict)
    jobs: dict[str, Intent] = field(default_factory=dict)
    documents: dict[str, GoverningText] = field(default_factory=dict)  # by title


def put(entries: dict[str, V], key: str, value: V, limit: int) -> None:
    """Make `key` the newest entry, and drop the oldest past `limit`."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]


def one_line(text: str, limit: int) -> str:
    """`text` as at most `limit` characters that can't break a line or hide anything."""
    if len(text) <= limit and text.isprintable() and "  " not in text:  # most words and paths
        return text.strip()
    start = text[: limit * 8]
    line = _UNPRINTABLE.sub("?", " ".join(_COLOURS.sub("", start).split()))
    return line if len(line) <= limit and len(start) == len(text) else line[: limit - 1] + "…"


def plain_lines(text: str) -> list[str]:
    return _COLOURS.sub("", text).splitlines()
