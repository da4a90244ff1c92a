"""Each server's way of refusing a request for its size, and the refusals that only look like one."""

import json

import pytest

from foldline.context import clients
from foldline.formats.overflow import Overflow, could_be_overflow
from foldline.formats.responses.reply import ResponsesReply as Reply


def said(message, **fields):
    return {"error": {"message": message, **fields}}


def outcome_of(status, body):
    reply = Reply()
    reply.take_body(status, body if isinstance(body, bytes) else json.dumps(body).encode())
    return reply.outcome


MAXIMUM = "This model's maximum context length is 8192 tokens. However, "
GEMINI = said("The input token count (9000) exceeds the maximum number of tokens allowed (8192).", code=400)
CLAUDE = said("prompt is too long: 9000 tokens > 8192 maximum", type="invalid_request_error")
PER_MINUTE = "Request too large for m in organization o on tokens per min (TPM): Limit 8192, Requested 9000."
SHARED, SHARED_SIZED = Overflow(8192, True), Overflow(8192, True, 9000)
INPUT, INPUT_SIZED = Overflow(8192), Overflow(8192, False, 9000)
UNSTATED, BYTES, IMAGES = Overflow(), Overflow(measure="bytes"), Overflow(50, measure="images")

WORDINGS = [
    ("Your input exceeds the context window of this model.", UNSTATED),
    ("Input tokens exceed the configured limit of 8,192 tokens.", INPUT),
    (MAXIMUM + "your messages resulted in 9000 tokens.", SHARED_SIZED),
    (MAXIMUM + "you requested 9500 tokens (9000 in the messages, 500 in the completion).", SHARED_SIZED),
    (MAXIMUM + "you requested 500 output tokens and your prompt contains at least 7693 input tokens", SHARED),
    (MAXIMUM + "your prompt contains 9000 input tokens", SHARED_SIZED),
    (MAXIMUM + "your prompt contains 90000 characters", SHARED),
    ("This endpoint's maximum context length is 8192 tokens. However, you requested about 9500 tokens", SHARED),
    ("Input token exceed the limit", UNSTATED),
    ("The engine prompt length 9000 exceeds the max_model_len 8192.", SHARED_SIZED),
    ("However, the model's context length is only 8192 tokens", SHARED),
    ("The prompt is longer than the maximum model length of 8192.", SHARED),
    ("the request exceeds the available context size", UNSTATED),
    ("the prompt is longer than the context length currently available", UNSTATED),
    ("prompt tokens (9000) exceed model maximum (8192)", INPUT_SIZED),
    ("Input is too long for requested model.", UNSTATED),
    ("litellm.ContextWindowExceededError: no room", UNSTATED),
    ("litellm.ContextWindowExceededError: Max Input Tokens=8192, Got=9000", INPUT_SIZED),
    ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", SHARED_SIZED),
    ("Prompt contains 9000 tokens, too large for model with 8192 maximum context length", SHARED),
    ("This model's maximum prompt length is 8192 but the request contains 9000 tokens.", INPUT_SIZED),
    ("Please reduce the length of the messages or completion.", UNSTATED),
    ("Your request exceeded model token limit: 8192", SHARED),
    ("Range of input length should be [1, 8192]", INPUT),
    ("Prompt too long", UNSTATED),
    ("invalid params, context window exceeds limit", UNSTATED),
    ("The number of tokens to keep from the initial prompt is greater than the context length", UNSTATED),
    ("the model is loaded with context length of only 8192 tokens", SHARED),
    ("prompt token count of 9000 exceeds the limit of 8192", INPUT_SIZED),
    ("input length and `max_tokens` exceed context limit: 9000 + 500 > 8192", SHARED_SIZED),
    ("Invalid 'messages': array too long. Expected an array with maximum length 2048", UNSTATED),
    ("Exceeded maximum number of images (50) allowed in the request.", IMAGES),
    ("Too many images in request: 51, maximum allowed: 50.", IMAGES),
    ("At most 50 image(s) may be provided in one prompt.", IMAGES),
    ("Total number of images exceeds the maximum allowed of 50.", IMAGES),
    ("Too much media: 0 document pages + 51 images > 50", IMAGES),
    ("image dimensions exceed max allowed size for many-image requests: 2000 pixels", Overflow(20, measure="images")),
    ("Request payload size exceeds the limit: 20971520 bytes.", Overflow(20971520, measure="bytes")),
    ("Total image size is 52.10MB, which exceeds the allowed limit of 50MB.", BYTES),
]
FORMS = {
    "a code alone": (400, said("No.", code="context_length_exceeded"), UNSTATED),
    "a numbered code": (400, said("No.", code="1261"), UNSTATED),
    "figures as fields": (400, said("No.", n_ctx=8192, n_prompt_tokens=9000), SHARED_SIZED),
    "claude": (400, {"type": "error", **CLAUDE}, INPUT_SIZED),
    "gemini": (400, GEMINI, INPUT_SIZED),
    "a list": (400, [GEMINI], INPUT_SIZED),
    "a nested cause": (400, said("Provider returned error", metadata={"raw": json.dumps(CLAUDE)}), INPUT_SIZED),
    "a nested object": (400, said("Provider returned error", metadata={"raw": GEMINI}), INPUT_SIZED),
    "a string": (400, {"error": "maximum prompt length is 8192"}, INPUT),
    "flat": (400, {"message": "Input is too long for requested model."}, UNSTATED),
    "a detail": (400, {"detail": "Prompt too long"}, UNSTATED),
    "plain text": (400, b"Prompt too long", UNSTATED),
    "413 for tokens": (413, said("prompt token count of 9000 exceeds the limit of 8192"), INPUT_SIZED),
    "413 for bytes": (413, said("Request exceeds the maximum size", type="request_too_large"), BYTES),
    "413 as a page": (413, b"<html><h1>413 Request Entity Too Large</h1></html>", BYTES),
    "413 with no body": (413, b"", BYTES),
    "429 over a minute's tokens": (429, said(PER_MINUTE, code="rate_limit_exceeded"), SHARED),
    "413 over a minute's tokens": (413, said(PER_MINUTE, code="rate_limit_exceeded"), SHARED),
}
OTHER_CAUSES = [
    (429, said("Rate limit reached on tokens per min (TPM): Limit 8192, Used 8000, Requested 900.")),
    (429, said("Request too large on tokens per min (TPM): Limit 8192, Requested 900.")),
    (429, said("Too many tokens, please wait before trying again.")),
    (429, said("Rate limited. Reduce the length of the messages, or try again later.")),
    (429, b""),
    (400, said("Too many tokens per day", code="rate_limit_exceeded")),
    (400, said("image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes")),
    (413, said("The image is too large.")),
    (400, said("At most 0 image(s) may be provided in one prompt.", param="image")),
    (400, said("max_tokens is too large: 99999. This model supports at most 16384 completion tokens")),
    (400, said("max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens")),
    (400, said("Invalid 'tools': array too long.", code="array_above_max_length", param="tools")),
    (400, said("No tool output found for function call c1.", param="input")),
    (400, said("Item 'rs_1' of type 'reasoning' was provided without its required following item.")),
    (400, said("Your prompt was flagged as violating our usage policy.")),
    (400, said("API key not valid.")),
    (400, said("No.", code="invalid_encrypted_content")),
    (400, said("No.", param="temperature")),
    (422, {"detail": [{"type": "missing", "loc": ["body", "model"], "msg": "Field required"}]}),
    (401, b""),
    (500, said("No.")),
]


@pytest.mark.parametrize(("message", "expected"), WORDINGS)
def test_a_wording_is_read_with_its_figures(message, expected):
    outcome = outcome_of(400, said(message))
    assert outcome.overflow == expected
    assert not could_be_overflow(400, outcome.error)


@pytest.mark.parametrize(("status", "body", "expected"), FORMS.values(), ids=FORMS)
def test_an_overflow_is_found_in_any_form_of_body(status, body, expected):
    assert outcome_of(status, body).overflow == expected


@pytest.mark.parametrize(("status", "body"), OTHER_CAUSES)
def test_another_cause_is_neither_an_overflow_nor_a_suspect(status, body):
    outcome = outcome_of(status, body)
    assert outcome.overflow is None
    assert not could_be_overflow(status, outcome.error)


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize(
    "body",
    [b"", b"Bad Request", said("That is more than fits.", type="invalid_request_error", param="input", code=400)],
)
def test_a_refusal_that_names_no_cause_is_a_suspect(status, body):
    outcome = outcome_of(status, body)
    assert outcome.overflow is None
    assert could_be_overflow(status, outcome.error)


@pytest.mark.parametrize(("model", "limit"), [("gpt-5.5", 244_800), ("gpt-6.1-sol", 450_000), ("local", 244_800)])
def test_the_threshold_of_codex_depends_on_the_model(model, limit):
    assert clients.own_limit({"user-agent": "codex_exec/0.177"}, model) == limit
    assert clients.own_limit({"user-agent": "OpenAI/Python"}, model) is None
