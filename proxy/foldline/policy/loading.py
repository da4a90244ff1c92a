"""From a preset's name or a file to a Policy. `serve`, a reload and `policy check` all come through here."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from foldline.errors import ConfigError
from foldline.policy.document import ACCOUNT_ID, Document
from foldline.policy.policy import Policy
from foldline.policy.presets import PRESETS
from foldline.policy.table import complaint, one_line, unknown

_LARGEST_FILE = 1 << 20
_LONGEST_CHAIN = 16


def load_policy(
    name_or_path: str, *, check_hooks: bool = True, before_reading: Callable[[Path], None] = lambda path: None
) -> Policy:
    """Raises ConfigError. Without `check_hooks`, the hooks' programs and keys need not be on this machine."""
    if name_or_path.lower() in PRESETS:
        return Policy(name_or_path.lower(), _preset(name_or_path))
    path = Path(name_or_path)
    document = _load(path, (), check_hooks, before_reading)
    _check_account_names(path, document)
    return Policy(path.stem, document)


def _preset(name: str) -> Document:
    return Document.model_validate({"defaults": PRESETS[name.lower()]})


def _error(where: object, cause: object) -> ConfigError:
    return ConfigError(one_line(f"{where}: {cause}"))


def _load(
    path: Path, extended_by: tuple[Path, ...], check_hooks: bool, before_reading: Callable[[Path], None]
) -> Document:
    where = f"{extended_by[-1]}: extends: {path}" if extended_by else path
    if path in extended_by or len(extended_by) > _LONGEST_CHAIN:
        raise _error(where, f"the files extend each other in a circle, or more than {_LONGEST_CHAIN} deep")
    before_reading(path)
    context = {"folder": path.absolute().parent, "check_hooks": check_hooks}
    try:
        document = Document.model_validate(_read(path, where), context=context)
        base = document.extends or "default"
        if base.lower() in PRESETS:
            return document.extending(_preset(base))
        return document.extending(_load(path.parent / base, (*extended_by, path), check_hooks, before_reading))
    except ValidationError as error:
        raise _error(where, complaint(error)) from None


def _read(path: Path, where: object) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise _error(where, "is larger than 1 MiB")
        tables = tomllib.loads(data.decode("utf-8-sig"))
    except FileNotFoundError:
        hint = "" if path.suffix else f", and an {unknown('preset', path.name, PRESETS)} (of {', '.join(PRESETS)})"
        raise _error(where, f"no such file{hint}") from None
    except OSError as error:
        raise _error(where, error.strerror) from None
    except UnicodeDecodeError as error:
        raise _error(where, f"is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise _error(where, f"is not valid TOML: {error}") from None
    if not tables:  # an editor may empty the file while saving, and loading that would drop every safeguard
        raise _error(where, 'is empty; for the default policy, write extends = "default"')
    return tables


def _check_account_names(path: Path, document: Document) -> None:
    """Refuses a rule for an unknown account. With a misspelt name, the rule would silently never apply."""
    if document.account_header:
        return
    names = [name.lower() for name in document.accounts]
    for rule in document.rules:
        for name in rule.match.account:
            if name.lower() not in names and not ACCOUNT_ID.fullmatch(name) and not re.search(r"[*?[]", name):
                cause = unknown("account", name, document.accounts) if names else "unknown account"
                raise _error(path, f"rule {rule.name!r}: match.account: {cause} (names come from [accounts])")
