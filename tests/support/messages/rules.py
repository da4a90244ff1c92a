"""Which Messages requests are refused, and in which words."""

import itertools
import re

from tests.support.messages import shapes
from tests.support.native import objects, require

COMPACT_BETA, BINDING_BETA = "compact-2026-09-04", "thinking-binding-controls-2026-08-01"
CONTEXT_BETA = "context-management-2025-06-27"
_COUNTED = "model messages system tools tool_choice thinking cache_control compaction context_management mcp_servers"
_COUNTED += " output_config speed"
_CREATED = f"{_COUNTED} max_tokens stream metadata stop_sequences temperature top_k top_p service_tier container"
_TOOL = "type description cache_control defer_loading strict input_examples allowed_callers eager_input_streaming"
# For each type of block: the roles that may hold it, its required fields and its optional ones.
_BLOCKS = {
    "text": ("user assistant system result", "text", "citations cache_control"),
    "image": ("user result", "source", "transformations cache_control"),
    "document": ("user result", "source", "citations context title cache_control"),
    "tool_use": ("assistant", "id name input", "caller toolset_name cache_control"),
    "tool_result": ("user", "tool_use_id", "content is_error status toolset_name cache_control"),
    "tool_reference": ("result", "tool_name", "cache_control"),
    "thinking": ("assistant", "thinking signature", ""),
    "redacted_thinking": ("assistant", "data", ""),
    "server_tool_use": ("assistant", "id name input", "caller cache_control"),
    "server_result": ("assistant", "tool_use_id content", "caller cache_control"),
    "compaction": ("assistant user", "content", "signature encrypted_content tool_changes cache_control"),
    "tool_addition": ("system", "tool", "cache_control"),
    "tool_removal": ("system", "tool", "cache_control"),
}


def check_request(body, betas, *, counting, system_messages):
    _check_fields("", body, "" if counting else "max_tokens", _COUNTED if counting else _CREATED)
    require(counting or (type(body["max_tokens"]) is int and body["max_tokens"] > 0), "max_tokens: must be positive")
    _check_betas(body, betas)
    _check_tools(body)
    if body.get("system"):
        _check_content("system", "system", body["system"])
    given = body["messages"]
    for at, each in enumerate(given):
        role = each.get("role")
        require(role in ("user", "assistant", "system"), f"messages.{at}.role: Unexpected role {role!r}")
        require(system_messages or role != "system", "role 'system' is not supported on this model")
        _check_fields(f"messages.{at}.", each, "role content", "output_config" * (role == "system"))
        if not _only_settings(each):
            require(each["content"], f"messages.{at}: all messages must have non-empty content")
            _check_content(f"messages.{at}.content", role, each["content"])
    turns = _merged(given)
    _check_system_messages(turns)
    _check_pairs(turns)
    _check_server_pairs(turns)
    role, blocks = turns[-1] if turns else ("assistant", [{"type": "text"}])
    paused = blocks[-1]["type"] == "server_tool_use" or shapes.is_server_result(blocks[-1])
    ends_well = role != "assistant" or paused or counting or body.get("compaction")
    require(ends_well, "This model does not support assistant message prefill.")
    declared = [tool.get("name") for tool in body.get("tools") or []]
    for name in shapes.references(given):
        require(name in declared, f"Tool reference '{name}' not found in available tools")
    _check_markers(body)


def _check_fields(where, value, required, optional):
    for name in required.split():
        require(name in value, f"{where}{name}: Field required")
    for name in value:
        require(name in f"{required} {optional}".split(), f"{where}{name}: Extra inputs are not permitted")


def _check_betas(body, betas):
    thinking = body.get("thinking") or {}
    needs = (body, "compaction", COMPACT_BETA), (thinking, "block_binding", BINDING_BETA)
    for holder, name, beta in (*needs, (body, "context_management", CONTEXT_BETA)):
        require(name not in holder or beta in betas, f"{name}: Extra inputs are not permitted")
    if "compaction" in body:
        _check_fields("compaction.", body["compaction"], "type", "instructions")
        require(body["compaction"]["type"] == "summarize", "compaction.type: Input should be 'summarize'")
        require("context_management" not in body, "compaction: cannot be combined with context_management")
    if thinking.get("type") == "enabled":
        budget = thinking.get("budget_tokens", 0)
        require(budget >= 1_024, "thinking.budget_tokens: Input should be greater than or equal to 1024")
        require(
            body.get("max_tokens", budget + 1) > budget, "`max_tokens` must be greater than `thinking.budget_tokens`"
        )


def _check_tools(body):
    tools, choice = body.get("tools", []), body.get("tool_choice", {"type": "auto"})
    require(objects(tools), "tools: Input should be a valid list")
    for at, tool in enumerate(tools):
        require(tool.get("type") != "function", f"tools.{at}: Input tag 'function' does not match any expected tag")
        if tool.get("type") in (None, "custom"):
            _check_fields(f"tools.{at}.", tool, "name input_schema", _TOOL)
    require(len({tool.get("name") for tool in tools}) == len(tools), "tools: Tool names must be unique.")
    known = isinstance(choice, dict) and choice.get("type") in ("auto", "any", "tool", "none")
    require(known, "tool_choice: Input should be an object of a known type")


def _check_content(where, role, content):
    require(isinstance(content, str) or objects(content), f"{where}: Input should be a valid list")
    for at, block in enumerate(shapes.blocks_in(content)):
        kind = str(block.get("type"))
        roles, required, optional = _BLOCKS.get("server_result" if kind.endswith("_tool_result") else kind, [""] * 3)
        require(role in roles.split(), f"{where}.{at}: Input tag '{kind}' does not match any expected tag")
        _check_fields(f"{where}.{at}.", block, f"type {required}", optional)
        if kind == "text":
            require(block["text"], f"{where}.{at}: text content blocks must be non-empty")
            require(block["text"].strip(), f"{where}.{at}: text content blocks must contain non-whitespace text")
        elif kind == "tool_use":
            require(isinstance(block["input"], dict), f"{where}.{at}.input: Input should be a valid dictionary")
            require(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), f"{where}.{at}.id: String should match pattern")
        elif kind == "tool_result" and not isinstance(block.get("content", ""), str):
            _check_content(f"{where}.{at}.content", "result", block["content"])


def _only_settings(each):
    return each["content"] == [] and each.get("output_config")


def _merged(given):
    """Each turn's role and blocks. Neighbours of one role are one turn."""
    runs = itertools.groupby(itertools.filterfalse(_only_settings, given), lambda each: each["role"])
    return [(role, [block for each in run for block in shapes.blocks_in(each["content"])]) for role, run in runs]


def _check_system_messages(turns):
    padded = [(None, []), *turns, ("assistant", [])]
    for (before, blocks), (role, _), (after, _) in zip(padded, turns, padded[2:], strict=False):
        if role == "system":
            follows = before == "user" or (blocks and (shapes.is_server_result(blocks[-1]) or _summary(blocks)))
            require(follows, "role 'system' must follow a 'user' message")
            require(after == "assistant", "role 'system' must precede an 'assistant' message or end the array")


def _summary(blocks):
    return blocks[-1]["type"] == "compaction"


def _check_pairs(turns):
    waiting, running, used = [], set(), set()
    for _, blocks in [*turns, (None, [])]:
        answered = set()
        for block in (block for block in blocks if block["type"] == "tool_result"):
            call_id = block["tool_use_id"]
            require(call_id not in answered, f"each tool_use must have a single result: {call_id}")
            require(
                call_id in (*waiting, *running), f"unexpected `tool_use_id` found in `tool_result` blocks: {call_id}"
            )
            answered.add(call_id)
            (running.add if block.get("status") == "running" else running.discard)(call_id)
        leading = itertools.takewhile(lambda block: block["type"] == "tool_result", blocks)
        missing = ", ".join(sorted(set(waiting) - {block["tool_use_id"] for block in leading}))
        require(not missing, f"`tool_use` ids were found without `tool_result` blocks immediately after: {missing}")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        require(len(used | set(waiting)) == len(used) + len(waiting), "`tool_use` ids must be unique")
        used.update(waiting)


def _check_server_pairs(turns):
    """A server's result may come in the next assistant message. Until then, the user gives only results."""
    waiting = set()
    for role, blocks in turns:
        overdue = set(waiting)
        for block in blocks:
            if block["type"] == "server_tool_use":
                waiting.add(block["id"])
            elif shapes.is_server_result(block):
                call_id = block["tool_use_id"]
                require(call_id in waiting, f"unexpected `tool_use_id` found in `{block['type']}` blocks: {call_id}")
                waiting.remove(call_id)
        late = overdue & waiting if role == "assistant" else any(block["type"] != "tool_result" for block in blocks)
        require(not (waiting and late), f"`server_tool_use` {sorted(waiting)} was found without its result block")


def _check_markers(body):
    blocks = [block for _, _, block in shapes.located(body["messages"])]
    holders = [*body.get("tools", []), *shapes.blocks_in(body.get("system")), *shapes.within(blocks), body]
    markers = [holder["cache_control"] for holder in holders if holder.get("cache_control")]
    for marker in markers:
        _check_fields("cache_control.", marker, "type", "ttl")
        require(marker["type"] == "ephemeral" and marker.get("ttl", "5m") in ("5m", "1h"), "cache_control: Invalid")
    require(len(markers) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(markers)}.")
    lives = [marker.get("ttl", "5m") for marker in markers]
    require(lives == sorted(lives), "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block")


def turn_opens_with_thinking(given):
    """Whether the turn in progress does. One that hasn't begun can."""
    opening = None
    for role, blocks in _merged(given):
        if role == "user" and all(block["type"] != "tool_result" for block in blocks):
            opening = None
        elif role == "assistant":
            opening = opening or blocks[0]
    return not opening or opening["type"] in shapes.THINKING
