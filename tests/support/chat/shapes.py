"""Chat messages as Responses items, and back.

A reasoning item that was read from a message keeps that message's reasoning fields under "fields".
"""

import hashlib
import itertools

from foldline.formats.chat.joining import BETWEEN_MESSAGES
from foldline.simulator.billing import item_tokens
from foldline.simulator.rules import written_by_model
from foldline.simulator.shapes import type_of
from tests.support import items
from tests.support.native import message, messages, parts_of, without

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
ANY_SIGNATURE = "skip_thought_signature_validator"
_CALLS = {"function": ("function_call", "arguments"), "custom": ("custom_tool_call", "input")}
_CALL_KINDS = {item_type: kind for kind, (item_type, _) in _CALLS.items()}


def short_id(call_id):
    """Nine letters or digits, as Mistral wants."""
    return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def signature_of(call):
    return ((call.get("extra_content") or {}).get("google") or {}).get("thought_signature")


def signed(call, signature):
    return call | {"extra_content": {"google": {"thought_signature": signature}}}


def nested(flat):
    """A tool or a choice of tools, from Responses shape."""
    if not isinstance(flat, dict):
        return flat
    rest = without(flat, "type")
    return {
        "type": flat["type"],
        flat["type"]: rest | {"tools": [*map(nested, rest["tools"])]} if "tools" in rest else rest,
    }


def flattened(native):
    if not isinstance(native, dict):
        return native
    flat = {"type": native["type"], **native[native["type"]]}
    return flat | {"tools": [*map(flattened, flat["tools"])]} if "tools" in flat else flat


def to_items(given):
    made, kinds = [], {}
    for each in given:
        if each["role"] == "assistant":
            made += _from_assistant(each)
            kinds = {item.get("call_id"): item["type"] for item in made[-len(each.get("tool_calls") or [0]) :]}
        elif each["role"] == "tool":
            call_id = each["tool_call_id"]
            made.append({"type": f"{kinds[call_id]}_output", "call_id": call_id, "output": text_in(each["content"])})
        else:
            made += messages(each["role"], [_from_part(part) for part in _unjoined(each["content"])])
    return made


def _unjoined(content):
    """The parts of a message, with the messages that Foldline joined in it apart again."""
    if isinstance(content, str):
        return [{"type": "text", "text": text} for text in content.split(BETWEEN_MESSAGES)]
    return [part for part in content if part.get("text") != BETWEEN_MESSAGES]


def text_in(content):
    return "".join(part.get("text", "") for part in parts_of(content or ""))


def _from_part(part):
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    return {"type": "input_text", "text": part["text"]} if "text" in part else part | {"type": "input_file"}


def _from_assistant(said):
    fields = {name: said[name] for name in REASONING_FIELDS if said.get(name) is not None}
    made = [{"type": "reasoning", "fields": fields}] if fields else []
    if text := text_in(said.get("content")):
        made.append(message("assistant", text))
    for call in said.get("tool_calls") or []:
        rest = without(call, "id", "type", "index", call["type"])
        made.append({"type": _CALLS[call["type"]][0], "call_id": call["id"], **call[call["type"]], **rest})
    return made


def to_messages(given, dialect=None):
    """Reasoning that a test made up takes the form of `dialect`. With none, it is left out."""
    made = []
    for by_model, run in itertools.groupby(given, written_by_model):
        group = list(run)
        made += [to_assistant(group, dialect)] if by_model else map(_to_message, group)
    return made


def to_assistant(output, dialect):
    said, calls, texts = {"role": "assistant"}, [], []
    for item in output:
        if type_of(item) == "reasoning":
            said |= item.get("fields") or _reasoning_fields(item, dialect)
        elif type_of(item) == "message":
            texts.append(text_in(item["content"]))
        else:
            kind = _CALL_KINDS[item["type"]]
            call = {"id": item["call_id"], "type": kind, kind: {name: item[name] for name in ("name", _CALLS[kind][1])}}
            calls.append(call | {name: item[name] for name in item.keys() & {"extra_content"}})
    return said | {"content": "".join(texts) if texts or not calls else None} | ({"tool_calls": calls} if calls else {})


def _reasoning_fields(item, dialect):
    text = f"Thought {short_id(item['id'])}: {items.filler(item_tokens(item), item['id'])}"
    details = [
        {"type": "reasoning.text", "text": text, "signature": f"signed-{item['id']}", "index": 0},
        {"type": "reasoning.encrypted", "data": f"sealed-{item['id']}", "index": 1},
    ]
    forms = {"deepseek": {"reasoning_content": text}, "openrouter": {"reasoning": text, "reasoning_details": details}}
    return forms.get(dialect, {})


def _to_message(item):
    if type_of(item).removesuffix("_output") in _CALL_KINDS:
        return {"role": "tool", "tool_call_id": item["call_id"], "content": text_in(item["output"])}
    assert type_of(item) == "message", f"Chat Completions has no {type_of(item)}"
    parts = [_to_part(part) for part in parts_of(item["content"])]
    lone_text = len(parts) == 1 and "text" in parts[0]
    return {"role": item["role"], "content": parts[0]["text"] if lone_text else parts}


def _to_part(part):
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part.get("detail", "auto")}}
    if part["type"] == "input_file":
        return {"type": "file", "file": without(part, "type")}
    return {"type": "text", "text": part["text"]}
