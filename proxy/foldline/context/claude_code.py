"""What Claude Code tells of its requests, and when it compacts by itself."""

from collections.abc import Mapping, Sequence

from foldline.formats.items import Item, Kind

SUBAGENT = " agent "  # in a conversation's label, ahead of the subagent's id

# The windows that it assumes are not the models' own.
_USUAL_WINDOW, _LARGE_WINDOW, _LEGACY_WINDOW, _RESERVE = 200_000, 400_000, 1_000_000, 33_000
_LARGE_MODELS = ("claude-opus-5-6",)
_CLASS_HEADER = "x-claude-code-request-class"  # sent only under CLAUDE_CODE_GATEWAY_HINT_HEADERS=1
_OPENINGS = {
    "compaction": "CRITICAL: Respond with TEXT ONLY",
    "auxiliary": "<system-reminder>This is a side question from the user",
}
_LAST_ITEMS = 4  # reminders may follow the request's own words


def is_claude_code(headers: Mapping[str, str]) -> bool:
    return "x-claude-code-session-id" in headers or headers.get("user-agent", "").startswith("claude-cli/")


def own_limit(headers: Mapping[str, str], model: str) -> int | None:
    if not is_claude_code(headers):
        return None
    if "context-1m" in headers.get("anthropic-beta", ""):
        return _LEGACY_WINDOW - _RESERVE
    return (_LARGE_WINDOW if any(name in model for name in _LARGE_MODELS) else _USUAL_WINDOW) - _RESERVE


def subagent(headers: Mapping[str, str]) -> str:
    return headers.get("x-claude-code-agent-id", "")[:60]


def label(headers: Mapping[str, str], given: str) -> str:
    """`given`, or else its session; and then its subagent, since they all share that session."""
    name, agent = given or headers.get("x-claude-code-session-id", ""), subagent(headers)
    return f"{name[:120]}{SUBAGENT}{agent}" if agent else name


def request_class(headers: Mapping[str, str], items: Sequence[Item]) -> str:
    """ "compaction" for its own summary, "auxiliary" for a request beside the conversation, and else "main"."""
    if not is_claude_code(headers):
        return "main"
    if (stated := headers.get(_CLASS_HEADER)) in _OPENINGS:
        return stated or ""
    for item in reversed(items[-_LAST_ITEMS:]):
        if item.from_model:
            break
        text = item.text.lstrip() if item.kind is Kind.USER else ""
        if found := next((name for name, opening in _OPENINGS.items() if text.startswith(opening)), None):
            return found
    return "main"
