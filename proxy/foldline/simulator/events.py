"""A response, and the events by which the API streams it."""

import time
from collections.abc import Iterator

from foldline.codec import jsonio
from foldline.codec.jsonio import Json
from foldline.simulator.shapes import new_id

_ECHOED: Json = {
    "model": None,
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "max_output_tokens": None,
    "metadata": {},
    "background": False,
    "store": True,
    "truncation": "disabled",
}
_STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


def conversation_id(body: Json) -> str | None:
    named = body.get("conversation")
    return named.get("id") if isinstance(named, dict) else named


def new_response(body: Json) -> Json:
    response = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "status": "in_progress"}
    response |= {"error": None, "incomplete_details": None, "output": [], "usage": None}
    response |= {name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()}
    if conversation := conversation_id(body):
        response["conversation"] = {"id": conversation}
    return response


def usage(input_tokens: int, cached_tokens: int, output_tokens: int, reasoning_tokens: int) -> Json:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    }


def status_event(name: str, response: Json) -> Json:
    return {"type": f"response.{name}", "response": dict(response)}


def failure_events(response: Json, error: Json) -> list[Json]:
    failed = response | {"status": "failed", "error": {"code": error["code"], "message": error["message"]}}
    return [{"type": "error", "error": error}, status_event("failed", failed)]


def item_events(index: int, item: Json) -> Iterator[Json]:
    where = {"item_id": item.get("id"), "output_index": index}
    yield {"type": "response.output_item.added", "output_index": index, "item": _begun(item)}
    if item["type"] == "message":
        for at, part in enumerate(item["content"]):
            yield from _part_events(where | {"content_index": at}, part)
    elif item["type"] in _STREAMED_FIELDS:
        field, event = _STREAMED_FIELDS[item["type"]]
        yield from ({"type": f"{event}.delta", **where, "delta": delta} for delta in _deltas(item[field]))
        yield {"type": f"{event}.done", **where, field: item[field]}
    elif item["type"] == "compaction":
        yield {"type": "response.compaction.compacting", **where}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def sse(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), jsonio.dumps(event))


def _begun(item: Json) -> Json:
    begun = item | {"status": "in_progress"} if "status" in item else dict(item)
    if item["type"] == "message":
        begun["content"] = []
    elif item["type"] in _STREAMED_FIELDS:
        begun[_STREAMED_FIELDS[item["type"]][0]] = ""
    elif item.get("encrypted_content"):
        begun["encrypted_content"] = item["encrypted_content"][:64]  # only the finished item's is whole
    return begun


def _part_events(where: Json, part: Json) -> Iterator[Json]:
    is_text = part["type"] == "output_text"
    yield {"type": "response.content_part.added", **where, "part": part | {"text": ""} if is_text else part}
    if is_text:
        for delta in _deltas(part["text"]):
            yield {"type": "response.output_text.delta", **where, "delta": delta, "logprobs": []}
        yield {"type": "response.output_text.done", **where, "text": part["text"], "logprobs": []}
    yield {"type": "response.content_part.done", **where, "part": part}


def _deltas(text: str) -> list[str]:
    size = len(text) // 3 + 1
    return [text[at : at + size] for at in range(0, len(text), size)]
