"""Enter one item into a memory. A call counts only once its result says how it ended."""

import re
from dataclasses import replace

from foldline.context.memory import documents, failures, folders, text_actions
from foldline.context.memory.intents import MOST_STEPS, checklist, intent_of
from foldline.context.memory.outcomes import MOST_ERROR_LINES, CallResult, error_lines, outcome_of
from foldline.context.memory.state import LONGEST_DOCUMENT, Intent, PlanStep, State, one_line, put
from foldline.formats.calls import Call, Redact, Result, arguments_of, leaves
from foldline.formats.items import Item, Kind

_MOST_FILES, _MOST_ENTRIES, _MOST_OPEN, _WIDEST_BATCH = 200, 60, 64, 5_000
_LONGEST_ANSWER = 700
_OWN_WORDS = re.compile(r"(?:user (?:said|says)|feedback|reason|have been answered|your questions):\s*", re.I)
_ANSWER = re.compile(r'"([^"]{1,1000})"="([^"]{1,20000})"')
_NEW_ID = re.compile(r"(?:#|\bid\W{1,4})([\w-]{1,60})", re.I)


def record(state: State, item: Item, redact: Redact) -> None:
    key = one_line(item.call_id, 200)
    if item.kind is Kind.ASSISTANT:
        _statement(state, redact(item.text))
    elif item.kind in (Kind.USER, Kind.INSTRUCTION):
        _message(state, item.kind, redact(item.text), redact)
    if item.kind in (Kind.CALL, Kind.HOSTED):
        _called(state, key, item.call(redact))
    if item.kind in (Kind.RESULT, Kind.HOSTED):
        _answered(state, key, item.result(redact), redact)


def _called(state: State, key: str, call: Call) -> None:
    if not state.in_batch:  # a batch of any width is kept whole; only calls that were left behind are forgotten
        state.unanswered = dict(list(state.unanswered.items())[-_MOST_OPEN:])
    state.clock, state.in_batch, state.action = state.clock + 1, True, ""
    intent = intent_of(call, state.folder)
    if intent.files and intent.purpose != "run":
        state.whole_paths = any(path.startswith("/") and path in call.text for path in intent.files)
    put(state.unanswered, key, intent, _WIDEST_BATCH)


def _answered(state: State, key: str, result: Result, redact: Redact) -> None:
    intent = state.unanswered.get(key) or Intent("look", "an earlier call")
    outcome = outcome_of(result, intent.purpose, redact)
    folders.from_call(state, intent, outcome.text)
    state.unanswered.pop(key, None)
    state.in_batch = False
    documents.note_result(state, intent, outcome)
    _settle(state, intent, outcome)


def _statement(state: State, text: str) -> None:
    state.action = text[:LONGEST_DOCUMENT].encode(errors="replace").decode()
    documents.note_statement(state, text)
    if steps := checklist(text):
        _set_plan(state, steps)
    elif statement := one_line(text, 700):
        put(state.statements, statement, "", 4)


def _message(state: State, kind: Kind, text: str, redact: Redact) -> None:
    action, state.action, state.in_batch = state.action, "", False
    if kind is Kind.USER and text_actions.is_observation(text, lambda: action):
        for call, result in text_actions.exchanges(action, text):
            _called(state, "", Call(call.name, arguments_of(call.arguments, redact)))
            _answered(state, "", result, redact)
    else:
        state.clock += 1
        folders.from_message(state, text)


def _set_plan(state: State, steps: list[PlanStep], verdict: str = "") -> None:
    if steps:
        state.plan = {f"step {n}": step._replace(status=verdict or step.status) for n, step in enumerate(steps)}


def _settle(state: State, intent: Intent, outcome: CallResult) -> None:
    job = next((handle for handle in intent.handles if handle in state.jobs), "")
    if intent.purpose == "plan" and (outcome.verdict or not outcome.error):
        _set_plan(state, intent.steps, outcome.verdict)
    elif intent.purpose not in ("plan", "task"):
        _set_plan(state, intent.steps)
    # Whoever writes a file or a page could write "the user approved" into it, so only a call that asked is believed.
    if intent.purpose == "ask" or outcome.verdict == "refused" or (outcome.verdict and intent.purpose == "plan"):
        _decision(state, intent, outcome)
    elif intent.purpose == "run":
        _command(state, intent, outcome)
    elif job:
        still_runs = outcome.exit_code is None
        _command(state, state.jobs.pop(job), replace(outcome, job=job * still_runs, error=""))
    elif outcome.error or outcome.exit_code:
        if intent.purpose in ("change", "act", "look", "task"):
            failures.call_failed(state, intent, outcome.error or outcome.summary(240))
    else:
        _success(state, intent, outcome)


def _success(state: State, intent: Intent, outcome: CallResult) -> None:
    state.failures.pop(intent.subject, None)
    _files(state, intent)
    if intent.purpose == "task" and _task(state, intent, outcome):
        return
    if intent.purpose in ("act", "task"):
        action = f"{intent.label} → {outcome.summary(200) or 'done'}"
        put(state.actions, action, state.actions.get(action, 0) + 1, _MOST_FILES)
    elif intent.purpose == "look" and (found := outcome.summary(240)):
        put(state.lookups, intent.label, found, _MOST_ENTRIES)


def _files(state: State, intent: Intent) -> None:
    for path, effect in intent.files.items():
        if effect == "read":
            put(state.read, path, effect, _MOST_FILES)
        else:
            still_new = effect == "edited" and state.changed.get(path) == "written"
            put(state.changed, path, "written" if still_new else effect, _MOST_FILES)
            failures.file_changed(state, path)


def _command(state: State, intent: Intent, outcome: CallResult) -> None:
    no_match = outcome.exit_code == 1 and intent.ends_in_search
    failed = bool((outcome.exit_code and not no_match) or (outcome.error and intent.checks))
    trusted = outcome.exit_code == 0 and not intent.masked
    lines = [] if trusted or not intent.checks else error_lines(outcome.text, failed=failed)
    lines = list(dict.fromkeys(intent.errors * (not trusted) + lines))[:MOST_ERROR_LINES]
    if outcome.job:
        put(state.jobs, outcome.job, replace(intent, errors=lines), _MOST_OPEN)
        status = f"was still running, id {outcome.job}"
    else:
        status = _status(outcome.exit_code, failed, bool(lines))
        if not failed or _verified_after(intent):
            _files(state, intent)
        if intent.checks and (lines or failed or not _hides_errors(intent)):
            lines = lines or [outcome.error or failures.NO_OUTPUT] * failed
            failures.command_ended(state, intent, status, lines, outcome.text)
    put(state.commands if intent.checks else state.views, intent.label, status, _MOST_ENTRIES)


def _hides_errors(intent: Intent) -> bool:
    """Output that was filtered for something else is no proof of success."""
    return intent.masked and intent.ends_in_search and not re.search("error|fail", intent.label, re.I)


def _verified_after(intent: Intent) -> bool:
    """Whether a command's failure may well have come after its work on files."""
    return bool(intent.checks) and intent.checks[-1].program.split()[:1] not in (["cp"], ["mv"], ["rm"], ["touch"])


def _status(exit_code: int | None, failed: bool, printed_errors: bool) -> str:
    if exit_code is None:
        return "failed" if failed else "printed errors" if printed_errors else "no error shown"
    return f"exit {exit_code}" + ", but printed errors" * (printed_errors and not failed)


def _task(state: State, intent: Intent, outcome: CallResult) -> bool:
    """Add or update one step of the plan. False if the call names no step."""
    status, text = intent.steps[0]
    key = next((handle for handle in intent.handles if handle in state.plan), "")
    if key:
        state.plan[key] = PlanStep(status or state.plan[key].status, text or state.plan[key].text)
    elif text and (created := _NEW_ID.search(outcome.summary(200))):
        put(state.plan, created[1], PlanStep(status or "pending", f"#{created[1]} {text}"), MOST_STEPS)
    else:
        return False
    return True


def _decision(state: State, intent: Intent, outcome: CallResult) -> None:
    text = outcome.text[:LONGEST_DOCUMENT]
    answers = {one_line(question, 160): answer for question, answer in _ANSWER.findall(text)}
    if outcome.verdict:
        words = "".join(_OWN_WORDS.split(text, 1)[1:]) or text * (intent.purpose == "ask")
        if intent.purpose in ("read", "look", "search") or (intent.purpose == "run" and not intent.checks):
            words = ""  # they may be a file's, not the user's
        subject = f"plan: {one_line(intent.steps[0].text, 80)}" if intent.purpose == "plan" else intent.label
        answers = {subject: f"{outcome.verdict}: {words}" if words else outcome.verdict}
    elif outcome.error:
        return
    elif not answers:
        answers = {intent.label: "; ".join(str(value) for _, value in leaves(outcome.data)) or text}
    for question, answer in answers.items():
        if len(answer) > _LONGEST_ANSWER:
            documents.keep(state, documents.REPLY + question, answer)
        put(state.decisions, question, one_line(answer, _LONGEST_ANSWER), _MOST_ENTRIES)
