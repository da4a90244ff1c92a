"""Recognise a refusal that a smaller request would cure, in every server's words.

Gateways pass on the wording of the server behind them, so one table serves every upstream and every API.
"""

import re
from dataclasses import dataclass
from typing import Literal

from foldline.codec.jsonio import Json, as_count, as_object, as_text

Measure = Literal["tokens", "bytes", "images"]


@dataclass(frozen=True, slots=True)
class Overflow:
    """What a refusal tells of the limit that a request went over. Each figure is 0 where it names none."""

    window: int = 0  # the stated limit, in `measure`
    shared: bool = False  # the request's output cap counts against it too
    input_tokens: int = 0
    measure: Measure = "tokens"
    certain: bool = True  # false where the cause is inferred and not stated


class _Wording:
    """One way of saying that a request is too large. In its pattern, <limit> and <size> stand for the figures."""

    def __init__(self, pattern: str, measure: Measure = "tokens", *, shared: bool = False, limit: int = 0) -> None:
        figures = re.sub(r"<(limit|size)>", r"(?P<\1>\\d{1,12}(?:,\\d{3}){0,3})", pattern)
        self._pattern = re.compile(figures, re.IGNORECASE)
        self._measure, self._shared, self._limit = measure, shared, limit

    def read(self, text: str) -> Overflow | None:
        if not (match := self._pattern.search(text)):
            return None
        figures = {name: int(digits.replace(",", "")) for name, digits in match.groupdict().items() if digits}
        return Overflow(figures.get("limit", self._limit), self._shared, figures.get("size", 0), self._measure)


# The first match counts, so the wordings that state figures come before those that state none.
_WORDINGS = (
    # A window that input and output share.
    _Wording(
        r"maximum context length is <limit>(?:.{0,80}?(?:\(|resulted in |request has |prompt contains )<size>"
        r" (?:in the messages|input tokens|tokens))?",
        shared=True,
    ),  # OpenAI, DeepSeek, OpenRouter, vLLM
    _Wording(r"(?:prompt length <size> )?exceeds the max_model_len <limit>", shared=True),  # vLLM
    _Wording(r"context length is only <limit>", shared=True),  # vLLM
    _Wording(r"maximum (?:model|context) length of <limit>", shared=True),  # vLLM, SGLang
    _Wording(r"(?:\(<size> tokens\) )?is longer than the model.{0,2}s context length \(<limit>", shared=True),  # SGLang
    _Wording(r"too large for model with <limit> maximum context length", shared=True),  # Mistral
    _Wording(r"exceeded model token limit: <limit>", shared=True),  # Kimi
    _Wording(r"exceed context limit: <size> \+ \d{1,12} > <limit>", shared=True),  # Claude
    _Wording(r"context length of only <limit>", shared=True),  # LM Studio
    # A limit on the input alone.
    _Wording(r"tokens exceed the configured limit of <limit>"),  # OpenAI
    _Wording(r"prompt tokens \(<size>\) exceed model maximum \(<limit>\)"),  # Bedrock
    _Wording(r"Max Input Tokens=<limit>, Got=<size>"),  # LiteLLM
    _Wording(r"prompt is too long: <size> tokens > <limit>"),  # Claude
    _Wording(r"input token count (?:\(<size>\) )?exceeds the maximum number of tokens allowed \(?<limit>"),  # Gemini
    _Wording(r"maximum prompt length is <limit>(?: but the request contains <size>)?"),  # xAI
    _Wording(r"Range of input length should be \[1, <limit>\]"),  # DashScope
    _Wording(r"prompt token count of <size> exceeds the limit of <limit>"),  # Copilot
    # Too many tokens, with no figure.
    _Wording(r"exceeds the (?:context window|max_model_len|available context)"),  # OpenAI, vLLM, llama.cpp
    _Wording(r"maximum context length|tokens exceed the configured limit"),  # OpenAI
    _Wording(r"(?:longer|greater) than the (?:context|maximum model) length"),  # Ollama, LM Studio, vLLM
    _Wording(r"Input token exceed the limit"),  # DeepSeek
    _Wording(r"reduce the length of the messages"),  # Groq
    _Wording(r"prompt (?:is )?too long"),  # Z.ai, Claude
    _Wording(r"context window exceeds limit"),  # MiniMax
    _Wording(r"ContextWindowExceededError"),  # LiteLLM
    _Wording(r"Input is too long for requested model"),  # Bedrock
    _Wording(r"Invalid '(?:input|messages)': array too long"),  # OpenAI counts items, which fewer tokens cure too
    # Too many images.
    _Wording(r"maximum number of images \(<limit>\)", "images"),  # OpenAI
    _Wording(r"too many images(?:.{0,60}?(?:maximum allowed:|up to|max is) <limit>)?", "images"),  # Azure, Groq
    _Wording(r"At most (?!0 )<limit> image\(s\) may be provided", "images"),  # vLLM
    _Wording(r"number of images exceeds the maximum(?: allowed of <limit>)?", "images"),  # Mistral
    _Wording(r"too much media: .{0,60}? > <limit>", "images"),  # Claude
    _Wording(r"max allowed size for many-image requests", "images", limit=20),  # Claude takes larger ones up to 20
    # Too many bytes.
    _Wording(r"payload size exceeds the limit: <limit> bytes", "bytes"),  # Gemini
    _Wording(r"Total image size is .{0,20} exceeds", "bytes"),  # OpenAI
)
_TOKEN_CODES = ("context_length_exceeded", "exceed_context_size_error", "1261")
_RATE = re.compile(r"tokens per \w{1,9} \(\w{1,9}\): Limit (\d{1,12}), Requested (\d{1,12})")
_ONE_ATTACHMENT = re.compile(r"\b(?:image|file)(?: size)? (?:exceeds|is too (?:large|big)|too large)", re.IGNORECASE)

_HISTORY_PARAMS = ("", "input", "messages", "prompt")
_VAGUE_CODE = re.compile(
    r"(?:4\d\d|(?:invalid_?(?:request|argument)|bad_?request|validation|upstream|provider|api)?_?(?:error|exception)?)",
    re.IGNORECASE,
)
_OTHER_CAUSE = re.compile(
    r"tool[ _](?:call|output|use|result|choice)|function[ _]call|call_id|without its required|duplicate|not found"
    r"|\b(?:input|messages|tools)(?:\[|\.)\d|invalid (?:'|type|value|schema|json|image|model)|validation errors? for"
    r"|unknown|unrecogni[sz]ed|unsupported|not supported|not permitted|required|missing|must be|cannot determine"
    r"|max_(?:output_|completion_)?tokens|signature|encrypted|does not exist"
    r"|policy|safety|moderation|flagged|content.filter|api.key|authenticat|authori[sz]|credit|billing|quota|rate.limit",
    re.IGNORECASE,
)


def overflow_in(status: int, error: Json) -> Overflow | None:
    """The limit that `error` says the request went over, or None if it tells of something else."""
    text = _text_of(error)
    if (rate := _RATE.search(text)) and int(rate[2]) > int(rate[1]):
        # No wait helps a request that is larger than the whole allowance.
        return Overflow(int(rate[1]), shared=True)
    if status == 429 or "rate_limit_exceeded" in _codes_of(error):
        return None
    if window := as_count(error.get("n_ctx")):
        return Overflow(window, shared=True, input_tokens=as_count(error.get("n_prompt_tokens")))
    if stated := next(filter(None, (wording.read(text) for wording in _WORDINGS)), None):
        return stated
    if any(code in _TOKEN_CODES for code in _codes_of(error)) or any(code in text for code in _TOKEN_CODES[:2]):
        return Overflow()
    too_large = status == 413 or "request_too_large" in _codes_of(error)
    return Overflow(measure="bytes") if too_large and not _ONE_ATTACHMENT.search(text) else None


def could_be_overflow(status: int, error: Json) -> bool:
    """Whether a refusal in words that the table lacks names no other cause, so that size may be the reason."""
    text = _text_of(error)
    return (
        status in (400, 422)
        and overflow_in(status, error) is None
        and (error.get("param") or "") in _HISTORY_PARAMS
        and all(_VAGUE_CODE.fullmatch(code) for code in _codes_of(error))
        and not (_OTHER_CAUSE.search(text) or _ONE_ATTACHMENT.search(text))
    )


def _text_of(error: Json) -> str:
    """The message, and the cause that OpenRouter nests. Only their starts, since the rest may quote the request."""
    raw = as_object(error.get("metadata")).get("raw") or ""
    return f"{as_text(error.get('message'))[:2_000]}\n{str(raw)[:2_000]}".replace("\\u003e", ">")


def _codes_of(error: Json) -> list[str]:
    return [str(code) for code in (error.get("code"), error.get("type")) if isinstance(code, str | int)]
