"""How servers differ: their overflow errors, their lists of models and what they don't accept."""

import re

from foldline.simulator import events, rules
from foldline.simulator.rules import OverflowRefusal, Refusal
from foldline.simulator.shapes import type_of

DIALECTS = ("openai", "vllm", "llamacpp", "openrouter", "ollama")
IN_STREAM = ("stream", "stream_error", "stream_flat", "stream_failed")
OVERFLOW_FORMS = ("http", *IN_STREAM, "vllm", "llamacpp", "openrouter", "ollama")
USUAL_OVERFLOW = {"openai": "http", "ollama": "silent"}
UNLISTED = "This deployment could not take the job. Reference 7f3a."  # the overflow form "unlisted"
LITE_HEADER = "x-openai-internal-codex-responses-lite"
LITE_MARK = "ws_request_header_x_openai_internal_codex_responses_lite"  # in a frame's `client_metadata`
_LITE_MODELS = re.compile(r"gpt-(5\.[6-9]|[6-9])")


def overflow(form, tokens, window):
    match form:
        case "vllm":
            message = f"The engine prompt length {tokens} exceeds the max_model_len {window}. Please reduce prompt."
            return OverflowRefusal(message, code=400)
        case "llamacpp":
            message = f"request ({tokens} tokens) exceeds the available context size ({window} tokens)"
            return OverflowRefusal(
                message, code=400, type="exceed_context_size_error", n_prompt_tokens=tokens, n_ctx=window
            )
        case "openrouter":
            message = (
                f"This endpoint's maximum context length is {window} tokens. However, you requested about {tokens}."
            )
            return OverflowRefusal(message, code="invalid_prompt", param=None)
        case "ollama":
            return OverflowRefusal("the prompt is longer than the context length currently available", param=None)
        case "unlisted":
            return OverflowRefusal(UNLISTED, param=None)
    return rules.overflow()


def too_many_bytes():
    return Refusal("Request exceeds the maximum size.", param=None, status=413, type="request_too_large")


def too_many_images(most):
    return Refusal(f"Exceeded maximum number of images ({most}) allowed in the request.")


def over_a_minutes_tokens(model, tokens, most):
    message = (
        f"Request too large for {model} in organization org-test on tokens per min (TPM): Limit {most}, "
        f"Requested {tokens}. The input or output tokens must be reduced in order to run successfully."
    )
    return Refusal(message, code="rate_limit_exceeded", param=None, status=429, type="tokens")


def conversation_locked():
    message = "Another process is currently operating on this conversation. Please retry in a few seconds."
    return Refusal(message, code="conversation_locked", param="conversation")


def is_image(part):
    return isinstance(part, dict) and part.get("type") in ("input_image", "computer_screenshot")


def images_in(items):
    held = [item.get(name) for item in items for name in ("content", "output")]
    return [part for value in held for part in (value if isinstance(value, list) else [value]) if is_image(part)]


def check_images(items):
    if not all(part.get("image_url") or part.get("file_id") for part in images_in(items)):
        message = "Missing mutually exclusive parameters. Provide exactly one of: 'file_id' or 'image_url'."
        raise Refusal(message, code="missing_mutually_exclusive_parameters")


def check_lite(body):
    """The rules for a request that is marked as Responses Lite."""
    if not _LITE_MODELS.match(body["model"]):
        raise Refusal("This model is not supported with Responses Lite.", code="unsupported_value", param="model")
    if (body.get("reasoning") or {}).get("context") != "all_turns":
        message = "Responses Lite requires `reasoning.context` to be `all_turns`."
        raise Refusal(message, code="unsupported_value", param="reasoning.context")
    if body.get("parallel_tool_calls") is not False:
        message = "Responses Lite requires `parallel_tool_calls` to be false."
        raise Refusal(message, code="unsupported_value", param="parallel_tool_calls")


def check_tool_choice(choice, tool_names, accepted):
    """`accepted` lists the kinds of choice that the server takes, or is None for all."""
    if choice in (None, "auto"):
        return
    kind = choice if isinstance(choice, str) else choice.get("type")
    if not tool_names:
        raise Refusal("A tool_choice was set on the request but no tools were specified.", param=None)
    if accepted is not None and kind not in accepted:
        raise Refusal(f"Unsupported value: 'tool_choice' does not support '{kind}'.", param="tool_choice")
    if kind == "allowed_tools" and (choice.get("mode") not in ("auto", "required") or not choice.get("tools")):
        raise Refusal("Invalid 'tool_choice': allowed_tools needs a mode and tools.", param="tool_choice")
    if unknown := [name for name in chosen_tools(choice, tool_names) if name not in tool_names]:
        raise Refusal(f"Tool choice '{unknown[0]}' not found in 'tools' parameter.", param="tool_choice")


def chosen_tools(choice, tool_names):
    """The tools that a `tool_choice` lets the model call."""
    if not isinstance(choice, dict):
        return [] if choice == "none" else tool_names
    named = choice["tools"] if choice.get("type") == "allowed_tools" else [choice]
    return [tool.get("name") or tool.get("type") for tool in named]


def overflow_events(form, response, error):
    nested, failed = events.failure_events(response, error)
    opening = [events.status_event(name, response) for name in ("created", "in_progress")]
    return {
        "stream": [*opening, nested, failed],
        "stream_error": [*opening, nested],
        "stream_flat": [opening[0], error | {"type": "error"}],
        "stream_failed": [opening[0], failed],
    }[form]


def model_entry(dialect, model, window):
    sizes = {
        "vllm": {"max_model_len": window},
        "llamacpp": {"meta": {"n_ctx": window, "n_ctx_train": 131_072}},
        "openrouter": {"context_length": window},
    }
    name, owner = (tagged(model), "library") if dialect == "ollama" else (model, dialect)
    return {"id": name, "object": "model", "created": 0, "owned_by": owner, **sizes.get(dialect, {})}


def tagged(model):
    """As Ollama names it."""
    return model if ":" in model else f"{model}:latest"


def check_dialect(dialect, body, items):
    if dialect == "openrouter" and body.get("store"):
        raise Refusal("Stored responses are not supported.", param="store")
    if dialect == "llamacpp" and not all(map(_llamacpp_reads, items)):
        raise Refusal("Cannot determine type of 'item'", code=400)


def _llamacpp_reads(item):
    if type_of(item) == "reasoning":
        return bool(item.get("content"))
    if item.get("role") == "assistant":
        return item.get("type") == "message"
    return type_of(item) in ("message", "function_call", "function_call_output")
