"""A client's own changes to its settings: `x-foldline-policy: compact_at=0.6; budgets.index=2000`.

A client may tune how its own history is compacted, but not the operator's controls, such as quotas or redaction. A key
is adjustable only if it is listed here, so a new setting starts out locked.
"""

import tomllib
from typing import NoReturn

from pydantic import ValidationError

from foldline.errors import ApiError
from foldline.policy.settings import Settings
from foldline.policy.table import complaint, unknown

HEADER = "x-foldline-policy"
ADJUSTABLE = (
    "compact_at",
    "compact_after",
    "background",
    "producer",
    "summary_model",
    "budgets",
    "recall",
    "recall_rounds",
)
_KEYS = tuple(Settings.dotted_keys())
_LONGEST = 1_000


def adjust(settings: Settings, header: str) -> tuple[Settings, tuple[str, ...]]:
    """The settings as the header asks, and the keys that were ignored because they are locked."""
    if len(header) > _LONGEST:
        _refuse(f"is longer than {_LONGEST} characters")
    ignored = []
    for part in filter(str.strip, header.split(";")):
        written, _, text = part.partition("=")
        key = written.strip().lower()
        if key not in _KEYS:
            _refuse(f"{key[:100]!a}: {unknown('key', key, _KEYS)}")
        if key.partition(".")[0] in ADJUSTABLE and not settings.locks(key):
            settings = settings.under(_stating(key, text.strip()))
        else:
            ignored.append(key)
    return settings, tuple(ignored)


def _stating(key: str, text: str) -> Settings:
    value = _value(text)
    if not text or isinstance(value, dict):  # a whole table would slip past a lock on one of its keys
        _refuse(f"{key}: needs one value, as in compact_at=0.6; budgets.index=2000")
    table, _, inner = key.partition(".")
    try:
        return Settings.model_validate({table: {inner: value} if inner else value})
    except ValidationError as error:
        _refuse(complaint(error))


def _value(text: str) -> object:
    """As in a file, except that a word needs no quotes."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _refuse(cause: str) -> NoReturn:
    raise ApiError(400, "invalid_policy_header", f"{HEADER}: {cause}")
