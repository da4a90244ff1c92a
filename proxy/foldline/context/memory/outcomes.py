"""Tell how a call ended, from the shape of its result.

A status is believed only where harnesses put one: in a field, a header, or the first or last line. The same words
inside the output are just output.
"""

import re
from dataclasses import dataclass

from foldline.codec.jsonio import Json, as_object, as_text
from foldline.context.memory.short_json import short_json
from foldline.context.memory.state import Purpose, one_line, plain_lines
from foldline.formats.calls import Redact, Result, decoded

MOST_ERROR_LINES = 6
_EDGE = 400
_SCANNED = 100_000
_EXIT = re.compile(
    r"^\W{0,2}(?:(?:the )?(?:process|command) )?(?:exit(?:ed)?|finished|failed|return)(?: with)?(?: exit)?[ _]?"
    r"(?:code|status)[:=> ]{1,3}(-?\d{1,10})\b",
    re.I | re.M,
)
_RUNNING = re.compile(r"^(?:\w+ ){0,3}(?:running|started) [\w ]{0,30}?\b(?:id|pid):? ([\w-]{1,60})", re.I | re.M)
_ENVELOPE_KEY = re.compile(r"\b(?:output|stdout|stderr|exit_?code|return_?code)\b", re.I)
_OUTPUT_MARKS = ("Output:", "<output>", "<stdout>")
_OUTPUT_STARTS = re.compile(rf"^(?:{'|'.join(_OUTPUT_MARKS)})\r?$", re.M)
_REFUSAL = re.compile(
    r"\W{0,3}(?:\w+\W{1,3}){0,2}?user (?:has )?(?:rejected|denied|declined|refused|cancell?ed|does(?:n't| not) want)"
    r"|[^\n]{0,80}\b(?:rejected|denied|declined|aborted|cancell?ed|interrupted) by (?:the )?user",
    re.I,
)
# Tells a refusal of this call from news of an order that some user cancelled.
_ABOUT_THE_CALL = re.compile(
    r"\b(?:tool|exec\w*|command|patch|call|action|permission|edit|proceed|plan|operation)\b|^\w+ by user|^user \w+\W*$",
    re.I,
)
_APPROVAL = re.compile(r"(?:the )?user (?:has )?(?:approved|accepted|confirmed)|approved by (?:the )?user", re.I)
_TOOL_ERROR = re.compile(
    r"<\w*error>|\W{0,3}(?:(?:an? )?(?:\w*error|\w*exception)(?::| (?:occurred|executing|calling|while)\b)"
    r"|(?:failed|unable) to |could(?: not|n't) |cannot |permission denied|no such file|E[A-Z]{4,}:|エラー|错误|ошибка"
    r"|(?:file|path) (?:not found|does not exist)|(?:[\w-]+ ){1,3}(?:failed(?::| for)|timed out))",
    re.I,
)
# Lines that mean failure even when the exit code is hidden.
_FAILURE_LINE = re.compile(
    r"(?:\[[\w:-]+\] )?(?:--- FAIL|FAIL(?:ED)?\b|not ok \d|panic:|fatal(?: error)?:|[Ee]rror(?:\[\w+\]| TS\d+)?:"
    r"|E {3}\S|npm (?:ERR!|error)|[\w.]*[a-z](?:Error|Exception)(?::| \[|$)|make.{0,40}\*\*\*|thread .{0,80}panicked"
    r"|[✗✖×] (?!\d+ problems? \(0 errors)"
    r"|\S+[:(]\d+(?:[:,]\d+)?\)?(?::| -) (?:fatal )?error\b|\S+\.go:\d+:\d+: |\S+: (?:line \d+: |\d+: )?(?:\S+: )?"
    r"command not found|\d+:\d+ +error |=* ?[1-9]\d* (?:failed|failing)\b|ERROR (?:task|collecting) |CONFLICT \()"
)
_DETAIL_LINE = re.compile(r'\S+\.\w+:\d+: \S|File ".+", line \d|--> \S')
_SUSPECT_LINE = re.compile(r"error|fail|fatal|denied|not found|no such|cannot|invalid|timed out|エラー|失敗", re.I)
_EMPTY_LINE = re.compile(r"FAIL|.{0,30}ERROR task failed|npm (?:ERR!|error)(?: (?:code|path|command|workspace|loc).*)?")


@dataclass
class CallResult:
    """How a tool call ended, as far as its output shows."""

    text: str  # the output without its envelope
    data: object = None  # the same decoded, if it is JSON
    exit_code: int | None = None
    job: str = ""  # the id of a process that still runs
    error: str = ""  # the tool's own complaint
    verdict: str = ""  # the user's: approved or refused

    def summary(self, limit: int) -> str:
        return short_json(self.data, limit) if self.data else one_line(self.text, limit)


def outcome_of(result: Result, purpose: Purpose, redact: Redact) -> CallResult:
    outcome = CallResult(result.text, decoded(result.text, redact), result.exit_code)
    if purpose == "run" and outcome.data is not None and not _ENVELOPE_KEY.search(" ".join(as_object(outcome.data))):
        outcome.data = None  # JSON that the command printed
    if purpose == "read":
        pass  # the output is the file's content, so a status in it is not this call's
    elif fields := as_object(outcome.data):
        _read_fields(outcome, fields, purpose)
    elif result.exit_code is None:
        _read_edges(outcome)
    start = outcome.text[:_EDGE].lstrip()
    names_user = "user" in start.lower()
    if result.approved is not None:
        outcome.verdict = "approved" if result.approved else "refused"
    elif names_user and outcome.exit_code != 0 and _REFUSAL.match(start) and _ABOUT_THE_CALL.search(start[:160]):
        outcome.verdict = "refused"
    elif names_user and _APPROVAL.match(start):
        outcome.verdict = "approved"
    is_content = purpose in ("read", "run") and len(outcome.text) > _EDGE  # a log may well start with an error
    if result.failed or (outcome.exit_code is None and not is_content and _TOOL_ERROR.match(start)):
        outcome.error = one_line(re.sub(r"</?\w*error>", "", start), 240) or "failed"
    return outcome


def error_lines(text: str, *, failed: bool) -> list[str]:
    """The lines that say what went wrong. Unless the command is known to have `failed`, only unmistakable ones."""
    lines = [line.strip()[:_EDGE] for line in plain_lines(ends(text, _SCANNED)) if line.strip()]
    found = [at for at, line in enumerate(lines) if _FAILURE_LINE.match(line)]
    found += [
        near for at in found for near in (at - 1, at + 1) if 0 <= near < len(lines) and _DETAIL_LINE.match(lines[near])
    ]
    chosen = [lines[at] for at in sorted(found)]
    telling = [line for line in chosen if not _EMPTY_LINE.fullmatch(line)]
    if failed and not telling:
        telling = [line for line in lines if _SUSPECT_LINE.search(line)][-3:] or lines[-3:]
    distinct = list(dict.fromkeys(one_line(line, 300) for line in (telling or chosen)[:200]))
    if len(distinct) > MOST_ERROR_LINES:
        return [*distinct[: MOST_ERROR_LINES - 2], f"(and {len(distinct) - MOST_ERROR_LINES + 1} more)", distinct[-1]]
    return distinct


def ends(text: str, size: int) -> str:
    """The start and the end of a long text: where a tool says what matters."""
    return text if len(text) <= 2 * size else f"{text[:size]}\n{text[-size:]}"


def _read_fields(outcome: CallResult, given: Json, purpose: Purpose) -> None:
    fields = {key.lower().replace("_", ""): value for key, value in (as_object(given.get("metadata")) | given).items()}
    codes = [fields.get(key) for key in ("exitcode", "returncode", "exitstatus", "exit", "rc")]
    outcome.exit_code = next((code for code in codes if type(code) is int and abs(code) < 1 << 32), outcome.exit_code)
    streams = [as_text(fields[key]) for key in ("output", "stdout", "stderr") if isinstance(fields.get(key), str)]
    if streams:
        outcome.text = "\n".join(streams)
        outcome.data = given if outcome.exit_code is None else None  # other fields may hold ids
    job = next((fields[key] for key in ("sessionid", "jobid", "pid") if fields.get(key)), "")
    if outcome.exit_code is None and not {"output", "stdout"}.isdisjoint(fields):
        outcome.job = one_line(str(job), 80)
    bad = ("error",) if purpose == "look" else ("error", "failed")  # looking up a failed payment is a success
    failed = fields.get("success") is False or fields.get("ok") is False or fields.get("status") in bad
    if failed or fields.get("error") or fields.get("errors") or fields.get("iserror"):
        outcome.error = short_json(given, 240)


def _read_edges(outcome: CallResult) -> None:
    text = outcome.text.strip()
    is_marked = any(each in text for each in _OUTPUT_MARKS)  # many times quicker than the pattern
    mark = _OUTPUT_STARTS.search(text, 0, _SCANNED) if is_marked else None
    first, _, rest = text.partition("\n")
    body, _, last = text.rpartition("\n")
    places = [(first, rest), (last, body)]
    if mark:
        places.insert(0, (text[max(mark.start() - _EDGE, 0) : mark.start()], text[mark.end() + 1 :]))
    for status, output in places:
        if code := _EXIT.search(status[:_EDGE]):
            outcome.exit_code, outcome.text = int(code[1]), output
            return
        if job := _RUNNING.search(status[:_EDGE]):
            outcome.job, outcome.text = job[1], output
            return
