"""What known clients put in a conversation, and what they do by themselves."""

import math
import re
from collections.abc import Mapping

from foldline.codec import jsonio

# Context in the user's role that stays in force. The match names its kind.
STANDING = re.compile(
    r"# AGENTS\.md instructions[^\n]{0,300}|Base directory for this skill:[^\n]{0,300}"
    r"|<skill>\s*(?:<name>[^<]{0,200})?"
    r"|<(?:environment_context|environment_details|user_instructions|recommended_plugins)>"
    r"|I have \*added these files to the chat\*|Here are summaries of some files present in my git repository"
    r"|Here are some READ ONLY files, provided for your reference"
)
# Context in the user's role that tells of one moment. Other tags may be the user's own, so they count as typed.
PASSING = re.compile(
    r"<(user_shell_command|subagent_notification|codex_internal_context|external_\w{1,60}"
    r"|agent_message_board_notification|system-reminder|task-notification|local-command-\w{1,20}|bash-std\w{3})[ >]"
)
INTERRUPTION = re.compile(r"<turn_aborted>|\[Request interrupted by user[\w ]{0,30}\]\s*\Z|\^C KeyboardInterrupt\s*\Z")
# Developer messages that state a setting, so that a later one takes the place of an earlier.
SETTING = re.compile(
    r"<(?:permissions instructions|collaboration_mode|model_switch|personality_spec|environment_context"
    r"|(?:skills|apps|plugins)_instructions)>"
)
# What an agent that acts in plain text reports back, in the user's role: mini-swe-agent, smolagents, Cline and aider.
OBSERVATION = re.compile(
    r"<(?:returncode|exception|tool_response|tool_result|function_results)>|\{\s*\"returncode\":"
    r"|(?:Format|Tool call) error:\s+<error>|Please always provide EXACTLY ONE action"
    r"|(?:Call id: \S+\n)?(?:Observation:\nExecution logs:|Error:\n(?s:.*)\nNow let's retry)|Call id: \S+\nObservation:"
    r"|\[\w+(?: (?:for|to|in) [^\n]{1,2000})?\] Result:|\[ERROR\] You did not use a tool"
    r"|I ran this command:\n\n(?s:.{1,2000}?)\n\nAnd got this output:|I committed the changes with git hash"
    r"|I updated the files\.\Z|# \d+ SEARCH/REPLACE blocks? failed|# Fix any errors below, if possible"
    r"|I added these files to the chat: "
)
# A person could open a message so too, so these count only straight after an action.
LIKELY_OBSERVATION = re.compile(r"Observation:|OBSERVATION:|Output from [^\n]{1,300}\n")
# Where the user's own words start inside an observation.
USERS_WORDS = re.compile(r"^New task:$|<(?:feedback|answer|user_message)>\n", re.M)
_TAG_NAME = re.compile(r"<([\w-]{1,80})")
CLIENT_SUMMARY = re.compile(
    r"Another language model started to solve|This session is being continued from a previous conversation"
    r"|Here is a summary of the conversation to date|The conversation history before this point was compacted"
)

REASONING_COUNTED = {"x-reasoning-included": "true"}  # stops Codex from adding its own estimate of folded reasoning
CHATGPT_BASE = "/backend-api/codex"  # Codex uses ChatGPT's own features only under a base URL that ends so
_CODEX_WINDOW, _CODEX_LARGE_WINDOW = 272_000, 500_000  # from Codex's own catalogue of models
_CODEX_LARGE_MODELS = ("gpt-6.1-sol", "gpt-6.1-terra", "gpt-6.2-sol")
_LABEL_HEADERS = ("x-foldline-conversation", "thread-id")


def closing_tag(context: str) -> str:
    if context.startswith("# AGENTS.md"):
        return "</INSTRUCTIONS>"
    return f"</{tag[1]}>" if (tag := _TAG_NAME.match(context)) else ""


def opening_tag(closing: str) -> str:
    """Without its end, since attributes may follow."""
    return "<" + closing[2:-1]


def is_codex(headers: Mapping[str, str]) -> bool:
    return "x-codex-window-id" in headers or headers.get("user-agent", "").lower().startswith("codex")


def own_limit(headers: Mapping[str, str], model: str) -> int | None:
    """The size at which the client would compact by itself, unless its user has set another window."""
    if not is_codex(headers):
        return None
    window = _CODEX_LARGE_WINDOW if model.startswith(_CODEX_LARGE_MODELS) else _CODEX_WINDOW
    return window * 9 // 10


def codex_window_for(limit: int) -> int | None:
    """The window to tell Codex of, so that it won't compact below `limit`. None if it wouldn't with any model."""
    window = math.ceil(limit * 10 / 9)
    return window if window > _CODEX_WINDOW else None


def asks_own_summary(headers: Mapping[str, str]) -> bool:
    metadata = headers.get("x-codex-turn-metadata", "")
    if "compact" not in metadata:
        return False
    return jsonio.load_object(metadata.encode(errors="replace")).get("request_kind") == "compaction"


def label(headers: Mapping[str, str]) -> str:
    return next((headers[name] for name in _LABEL_HEADERS if name in headers), "")
