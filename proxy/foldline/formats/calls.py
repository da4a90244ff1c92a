"""Every type of tool call and result in one shape: a name, arguments and output text.

All text that leaves this module has passed `redact`. JSON passes twice, as sent and decoded, so that neither a
pattern that spans a key and its value nor an escape lets a secret through.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.formats.items import NOT_TEXT, Item, Kind, is_media

Redact = Callable[[str], str]

FREEFORM = "input"  # the one argument of a call that takes plain text
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")
_OUTPUT_FIELDS = ("output", "outputs", "result", "results", "tools", "reason", "error")
_NOT_ARGUMENTS = NOT_TEXT | {"name", "namespace", "server_label", "async", *_OUTPUT_FIELDS}
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"\\/]')
_DEEPEST = 30


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Json
    asks_approval: bool = False

    @property
    def text(self) -> str:
        return "\n".join(f"{key[:200]}: {value}" for key, value in leaves(self.arguments))  # a list repeats its key


@dataclass(frozen=True, slots=True)
class Result:
    text: str
    exit_code: int | None = None  # this and the next two only where the item's own fields say so
    failed: bool = False
    approved: bool | None = None


def call_of(item: Item, redact: Redact) -> Call:
    """The call in a CALL or HOSTED item."""
    fields = item.value
    given = next((fields[name] for name in _ARGUMENT_FIELDS if fields.get(name)), None)
    if given is None:
        given = {name: value for name, value in fields.items() if name not in _NOT_ARGUMENTS}
    text = redact(given if isinstance(given, str) else jsonio.dumps(given).decode())
    arguments = decoded(text, redact)
    if not isinstance(arguments, dict):
        arguments = {FREEFORM: text if "input" in fields else redact(unescaped(text))}
    name = redact(as_text(fields.get("name"))) or item.type.removesuffix("_call")
    return Call(name, arguments, item.type == "mcp_approval_request")


def result_of(item: Item, redact: Redact) -> Result:
    """The result in a RESULT or HOSTED item."""
    fields = item.value
    if item.type == "image_generation_call":
        fields.pop("result", None)  # base64, not text
    if "tools" in fields:
        fields["tools"] = [as_object(tool).get("name") for tool in as_list(fields["tools"])]
    texts = [value for name in _OUTPUT_FIELDS for value in _output_texts(fields.get(name)) if value]
    outcomes = [as_object(as_object(part).get("outcome")) for part in as_list(fields.get("output"))]
    codes = [code for outcome in outcomes if type(code := outcome.get("exit_code")) is int]
    timed_out = any(outcome.get("type") == "timeout" for outcome in outcomes)
    return Result(
        text=redact("\n".join(texts)),
        exit_code=next(filter(None, codes), 0) if codes and not timed_out else None,
        failed=timed_out or fields.get("status") == "failed" or bool(fields.get("error")),
        approved=fields.get("approve") is True if item.type == "mcp_approval_response" else None,
    )


def readable(item: Item, redact: Redact) -> str:
    """All of an item's text, with a call's arguments decoded."""
    if item.kind is Kind.CALL:
        return call_of(item, redact).text
    if item.kind is Kind.HOSTED:
        return f"{call_of(item, redact).text}\n{result_of(item, redact).text}"
    return redact(item.text)


def decoded(text: str, redact: Redact) -> Any:
    """The object or array that `text` spells, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return _redacted(jsonio.loads(text.encode(errors="replace")), redact, _DEEPEST)
    except (ValueError, RecursionError):
        return None


def unescaped(text: str) -> str:
    """`text` with JSON's escapes read, whether or not it is whole JSON."""
    return _ESCAPES.sub(lambda match: jsonio.loads(f'"{match[0]}"'.encode()), text)


def leaves(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Each scalar in a decoded value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, part in value.items():
            yield from leaves(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from leaves(part, key)
    elif value is not None:
        yield key, value


def _redacted(value: object, redact: Redact, depth: int) -> object:
    if isinstance(value, dict | list) and not depth:
        return redact(unescaped(jsonio.dumps(value).decode()))
    if isinstance(value, dict):
        return {redact(key): _redacted(part, redact, depth - 1) for key, part in value.items()}
    if isinstance(value, list):
        return [_redacted(part, redact, depth - 1) for part in value]
    return redact(value) if isinstance(value, str) else value


def _output_texts(output: object) -> Iterator[str]:
    for part in output if isinstance(output, list) else [output]:
        if isinstance(part, str):
            yield part
        elif isinstance(part, dict) and not is_media(part):
            yield from (value for key, value in part.items() if key not in NOT_TEXT and isinstance(value, str))
