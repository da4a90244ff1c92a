"""Write the world-state baseline within a budget.

Sections take turns to add their most important entry, so a small budget holds a little of each. Every line starts
with a mark of ours, so no quoted text can pass for a heading.
"""

from collections.abc import Set
from dataclasses import dataclass, field

from foldline.codec import tokens
from foldline.context.memory import documents
from foldline.context.memory.failures import is_stale
from foldline.context.memory.folders import relative, spelled
from foldline.context.memory.state import Failure, State, one_line

_DONE = ("completed", "done", "cancelled", "deleted")
_SHORTEST_CUT = 16


@dataclass
class Section:
    """One heading of the baseline while it is being filled. `shown` takes `entries` from the end, while they fit."""

    title: str
    entries: list[str]  # formatted; the last matters most
    share: float  # of the budget, at most
    pace: int = 1  # how fast it fills, beside the others
    shown: list[str] = field(default_factory=list)
    spent: int = 0

    def text(self) -> str:
        left_out = len(self.entries) - len(self.shown)
        heading = f"## {self.title}" + f" ({left_out} more not shown)" * bool(left_out)
        return "".join(f"{line}\n" for line in [heading, *reversed(self.shown)]) if self.shown else ""


def render(state: State, budget: int, visible: str, shown: Set[str]) -> str:
    """It skips what is in `visible`, and the files and lookups that are `shown` in full."""
    sections = _sections(state, visible, shown)
    growing = [section for section in sections if section.entries]
    room = budget
    while growing:
        section = min(growing, key=lambda section: (section.spent + _SHORTEST_CUT) / section.pace)
        heading = 0 if section.shown else tokens.count(f"## {section.title} (100 more not shown)\n")
        entry = section.entries[-1 - len(section.shown)]
        if not section.shown:
            entry = _cut(entry, min(room - heading, max(budget // 3, 2 * _SHORTEST_CUT)))
        cost = heading + tokens.count(f"{entry}\n")
        fits = bool(entry) and cost <= room and (not section.shown or section.spent + cost <= section.share * budget)
        if fits:
            section.shown.append(entry)
            section.spent += cost
            room -= cost
        if not fits or len(section.shown) == len(section.entries):
            growing.remove(section)
    return tokens.head("".join(section.text() for section in sections), budget)


def _cut(entry: str, room: int) -> str:
    if tokens.count(entry) < room:
        return entry
    return tokens.head(entry, room - 2).rstrip() + "…" if room >= _SHORTEST_CUT else ""


def _sections(state: State, visible: str, shown: Set[str]) -> list[Section]:
    codes = bool(state.changed or state.commands)  # otherwise, actions and lookups are the work
    stale = [failure for failure in state.failures.values() if is_stale(failure, state.clock)]
    errors = [_failure(failure, failure.lines) for failure in state.failures.values() if failure not in stale]
    changed = [
        f"- {(relative if path in shown else spelled)(state, path)}" + f" ({how})" * (how != "edited")
        for path, how in state.changed.items()
    ]
    read = [f"- {spelled(state, path)}" for path in state.read if path not in state.changed and path not in shown]
    actions = [f"- {action}" + f" ({times} times)" * (times > 1) for action, times in state.actions.items()]
    said = " ".join(visible.split())
    statements = [f"- {text}" for text in state.statements if text.rstrip("…") not in said]
    decisions = {asked: answer for asked, answer in state.decisions.items() if documents.REPLY + asked not in shown}
    folder = "Working directory" if state.folder_stated else "Working directory, judging by the calls"
    return [
        Section(folder, [f"- {state.folder}"] * bool(state.folder), 1, 4),
        Section("Unresolved errors", errors, 0.3, 4),
        Section("User's answers and approvals, as tools reported them", _pairs(decisions), 0.3, 4),
        Section("Plan", [] if documents.TO_DO in shown else _plan(state), 0.4, 3),
        Section("Files changed", changed, 0.3, 3),
        Section("Commands, oldest first", _pairs(state.commands), 0.15, 2),
        Section("Actions, oldest first", actions, 0.12 if codes else 1, 3),
        Section("You last said", statements, 0.15, 2),
        Section(
            "Older errors, never retried: may no longer apply", [_failure(old, old.lines[:1]) for old in stale], 0.12
        ),
        Section("Files read", read, 0.08),
        Section("Commands that only looked", _pairs(state.views), 0.04 if codes else 0.2),
        Section("Looked up", _lookups(state, shown), 0.06 if codes else 0.6, 2 - codes),
    ]


def _pairs(entries: dict[str, str]) -> list[str]:
    return [f"- {key} → {value}" for key, value in entries.items()]


def _lookups(state: State, shown: Set[str]) -> list[str]:
    """Each tool's latest results matter most, so that one busy tool doesn't crowd out the rest."""
    entries = _pairs({label: found for label, found in state.lookups.items() if label not in shown})
    tools = [entry.partition("(")[0] for entry in entries]
    newer = {entry: tools[at + 1 :].count(tools[at]) for at, entry in enumerate(entries)}
    return sorted(entries, key=newer.__getitem__, reverse=True)


def _failure(failure: Failure, lines: list[str]) -> str:
    note = f" [{failure.since}]" * bool(failure.since)
    return f"- {failure.label}{note}" + "".join(f"\n  > {line}" for line in lines)


def _plan(state: State) -> list[str]:
    """What is done in one line, then each open step."""
    done = [
        step.text.partition(": ")[0] if step.text[:1] == "#" else step.text
        for step in state.plan.values()
        if step.status.lower() in _DONE[:2]
    ]
    to_do = [f"- [{step.status}] {step.text}" for step in state.plan.values() if step.status.lower() not in _DONE]
    return [f"- [completed] {one_line('; '.join(done), 500)}"] * bool(done) + ["\n".join(to_do)] * bool(to_do)
