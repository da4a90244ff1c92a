"""Keep the list of unresolved errors true.

An error leaves when the same thing is tried again, at least as broadly: the new attempt's result replaces it. Weaker
evidence leaves it listed, with a note of why it may be out of date.
"""

import re

from foldline.context.memory.state import Check, Failure, Intent, State, one_line, put

NO_OUTPUT = "(no output)"
_MOST = 16
_STALE_AFTER = 30  # calls
_VERIFIES = re.compile(r"test|jest|spec|check|lint|vet|build|compile|tsc|tsgo|mypy|clippy|make")
_BUILDS = re.compile(r"build|compile")
_FAILED_TEST = re.compile(r"(?:--- FAIL:|FAILED) (?:\S+::)?([^\s:]+)")


def command_ended(state: State, intent: Intent, status: str, lines: list[str], output: str) -> None:
    """`lines` is empty if the command passed."""
    for key, failure in list(state.failures.items()):
        if not failure.checks:
            continue
        if _printed_again(failure, lines) if lines else _tests_passed(failure, intent, output):
            del state.failures[key]
            continue
        left = [
            old for old in failure.checks if not any(_repeats(new, old, not lines, output) for new in intent.checks)
        ]
        if not left:
            del state.failures[key]
        elif not lines:
            if _activities(intent.checks) & _activities(failure.checks):
                failure.since = f"a related command passed later: {one_line(intent.label, 100)}"
            failure.checks = left
    if lines:
        checks = [check for check in intent.checks if _VERIFIES.search(check.program)] or intent.checks[-1:]
        put(state.failures, intent.label, Failure(f"{intent.label} → {status}", lines, state.clock, checks), _MOST)


def call_failed(state: State, intent: Intent, error: str) -> None:
    files = [path for path in intent.files if _end(path) in error] or list(intent.files)
    label = one_line(" ".join([intent.subject, *files]), 240) if files else intent.label
    failure = Failure(label, [error], state.clock, files=files)
    put(state.failures, files[0] if files else intent.subject, failure, _MOST)


def file_changed(state: State, path: str) -> None:
    for key, failure in list(state.failures.items()):
        if _end(path) in map(_end, failure.files):
            del state.failures[key]
        elif failure.checks and not failure.since:
            failure.since = "files changed since, not run again"


def is_stale(failure: Failure, clock: int) -> bool:
    """Whether the work has long moved on without a retry. A failed check never goes stale while no file has changed."""
    still_holds = not failure.since and bool(_activities(failure.checks))
    return clock - failure.clock > _STALE_AFTER and not still_holds


def _end(path: str) -> str:
    """Enough of a path to know it again after a mistyped root."""
    return "/".join(path.split("/")[-3:])


def _activities(checks: list[Check]) -> set[str]:
    return {match[0] for check in checks if (match := _VERIFIES.search(check.program))}


def _printed_again(failure: Failure, lines: list[str]) -> bool:
    return lines != [NO_OUTPUT] and set(failure.lines) <= set(lines)


def _tests_passed(failure: Failure, intent: Intent, output: str) -> bool:
    """A passing run of the same program names every test that had failed."""
    if any(line.startswith("(and ") for line in failure.lines):
        return False
    tests = [match[1] for line in failure.lines if (match := _FAILED_TEST.match(line))]
    reruns = [new for new in intent.checks if any(new.program == old.program for old in failure.checks)]
    asked = set(re.findall(r"\w+", " ".join(word for new in reruns for word in [*new.paths, *new.filters])))
    return bool(tests and reruns) and all(
        test in asked or f"PASS: {test} " in output or f"{test} PASSED" in output for test in tests
    )


def _repeats(new: Check, old: Check, passed: bool, output: str) -> bool:
    if new.program == old.program and " " in old.program and not _activities([old]):
        return new.paths == old.paths or not old.program.endswith(" run")  # a second push supersedes the first
    same_tool = new.program.split()[:1] == old.program.split()[:1]
    builds_too = passed and same_tool and _BUILDS.search(old.program) and _activities([new]) == {"test"}
    wraps = passed and re.search(rf"[>$] {re.escape(old.program)}\b", output[:2_000])  # task runners echo what they run
    inside = all(any(_within(path, place) for place in new.paths) for path in old.paths)
    return bool(new.program == old.program or builds_too or wraps) and inside and set(new.filters) <= set(old.filters)


def _within(path: str, place: str) -> bool:
    return place == "." or f"{path}/".startswith(f"{place}/")
