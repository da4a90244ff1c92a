"""Keep the texts that govern the work whole: the plan, skills, instruction files, and tasks that tools gave."""

import re

from foldline.codec import tokens
from foldline.context.memory.outcomes import CallResult
from foldline.context.memory.state import LONGEST_DOCUMENT, GoverningText, Intent, State, put

TO_DO, REPLY = "To-do list", "The user's reply to: "
_APPROVED, _PROPOSED = "The plan that the user approved", "The plan that you last proposed"
_MOST, _MOST_CHARACTERS = 16, 60_000
_SHORTEST = 200  # characters: a shorter result only says that something was loaded
_SHORTEST_CUT = 100  # tokens
_INSTRUCTION_FILE = re.compile(r"(?:^|/)(?:(?:SKILL|AGENTS|CLAUDE|GEMINI|QWEN|copilot-instructions)\.md|\.\w+rules)$")
_GIVES_TASK = re.compile(
    r"\b(?:get|next|fetch|receive|claim|read|wait|await)\b.{0,60}"
    r"\b(?:task|assignment|instructions?|(?:user|human)(?: \w+)? (?:message|input|request|feedback)s?|for user)$"
)
_PROPOSAL = re.compile(r"<proposed_plan>(.*?)(?:</proposed_plan>|\Z)", re.S)


def loaded_by(verbs: str, intent: Intent) -> str:
    """The title of the document that a call's result will be, if it will be one."""
    if len(intent.files) == 1 and not intent.checks:
        [(path, effect)] = intent.files.items()
        return f"Instructions in {path}" if effect == "read" and _INSTRUCTION_FILE.search(path) else ""
    if intent.purpose not in ("look", "act"):
        return ""
    if re.search(r"\bskill\b", verbs):
        return f"Skill loaded by {intent.label}"
    return f"Task returned by {intent.label}" if _GIVES_TASK.search(verbs) else ""


def note_result(state: State, intent: Intent, outcome: CallResult) -> None:
    if intent.document:
        state.documents.pop(_PROPOSED, None)
        if outcome.verdict == "approved":
            keep(state, _APPROVED, intent.document)
        elif not (outcome.verdict or outcome.error):
            keep(state, _PROPOSED, intent.document)
    if outcome.error or outcome.exit_code or outcome.verdict == "refused":
        return
    if intent.loads and (len(outcome.text) >= _SHORTEST or intent.loads.startswith("Task")):
        keep(state, intent.loads, outcome.text, "" if intent.loads.startswith("Task") else intent.label)
    for path, effect in intent.files.items():
        if effect != "read" and (old := state.documents.get(title := f"Instructions in {path}")):
            state.documents[title] = old._replace(text="")


def note_statement(state: State, text: str) -> None:
    if proposal := _PROPOSAL.search(text):
        keep(state, _PROPOSED, proposal[1])


def keep(state: State, title: str, text: str, source: str = "") -> None:
    """Past the limit on all of them together, the oldest that can be loaded again keep only their titles."""
    if len(text := text.strip()) > LONGEST_DOCUMENT:
        text = f"{text[:LONGEST_DOCUMENT]}\n[… the rest is cut by Foldline …]"
    put(state.documents, title, GoverningText(text.encode(errors="replace").decode(), source), _MOST)
    for name, old in sorted(state.documents.items(), key=lambda entry: not entry[1].source):
        if sum(len(each.text) for each in state.documents.values()) > _MOST_CHARACTERS:
            state.documents[name] = old._replace(text="")


def render(state: State, budget: int, visible: str) -> tuple[str, set[str]]:
    """The text, and the titles of those that it has whole. What can't be loaded again is the last to give way."""
    wanted = {title: each for title, each in state.documents.items() if not each.text or each.text not in visible}
    if to_do := _to_do(state):
        wanted[TO_DO] = GoverningText(to_do, "")
    newest_first = list(reversed(wanted))
    order = sorted(newest_first, key=lambda title: (bool(wanted[title].source), title not in (TO_DO, _APPROVED)))
    notes = {title: _left_out(title, wanted[title]) for title in order}
    room = budget - sum(tokens.count(note) + 1 for note in notes.values())
    whole = set()
    for title in order:
        text, source = wanted[title]
        free = room + tokens.count(notes[title])
        if text and tokens.count(section := f"=== {title}\n{text}") <= free:
            whole.add(title)
        elif text and not source and free >= _SHORTEST_CUT:
            section = tokens.cut_middle(section, free)
        else:
            continue
        notes[title], room = section, free - tokens.count(section)
    return tokens.head("\n".join(notes[title] for title in wanted), budget), whole


def _left_out(title: str, document: GoverningText) -> str:
    return f"=== {title}: left out" + ". Load it again before you rely on it." * bool(document.source)


def _to_do(state: State) -> str:
    """A plan that came as a document is in `plan` only as an outline."""
    steps = [step for step in state.plan.values() if step.status not in ("proposed", "approved", "refused", "deleted")]
    is_open = any(step.status.lower() not in ("completed", "done", "cancelled") for step in steps)
    return "\n".join(f"- [{step.status}] {step.text}" for step in steps) if is_open else ""
