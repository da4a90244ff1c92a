"""Read agents' settings files. A missing file is an empty one, and none is ever written."""

import json
import re
from functools import reduce
from pathlib import Path
from typing import Any

from foldline.errors import ConfigError

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|//.*')
_ASSIGNMENT = re.compile(r"""^[ \t]*+(?:export |- )?([\w-]++)[ \t]*+[=:][ \t]*+["']?([^\s"']++)""", re.MULTILINE)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):  # `.env` is often a virtual environment
        return b""
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def json_file(path: Path) -> dict[str, Any]:
    return json_text(read(path).decode("utf-8-sig", "replace"), str(path))


def json_text(text: str, source: str) -> dict[str, Any]:
    """A JSON object, in which agents allow `//` comments."""
    try:
        return table(json.loads(_STRING_OR_COMMENT.sub(r"\1", text).strip() or "{}"))
    except ValueError as error:
        raise ConfigError(f"cannot read the settings in {source}: {error}") from None


def assignments(*paths: Path) -> dict[str, str]:
    """The one-word values in `.env` files or flat YAML. The first file that has a name wins."""
    texts = [read(path).decode("utf-8-sig", "replace") for path in reversed(paths)]
    return {name: value for text in texts for name, value in _ASSIGNMENT.findall(text)}


def table(value: object, *names: str) -> dict[str, Any]:
    """The table at that path of names, or an empty one."""
    found = reduce(_member, names, value)
    return found if isinstance(found, dict) else {}


def text(value: object, *names: str) -> str:
    """The string at that path of names, or an empty one."""
    found = reduce(_member, names, value)
    return found.strip() if isinstance(found, str) else ""


def _member(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None
