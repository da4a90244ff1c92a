"""A hook as a policy states it. `compaction/hooks` runs it."""

import base64
import os
import re
import shutil
from pathlib import Path
from typing import Self

from pydantic import Field, HttpUrl, PrivateAttr, ValidationInfo, field_validator, model_validator

from foldline.policy.table import BadKeyError, Table
from foldline.policy.values import EventChoice, FailureChoice

_ENCODED_KEY = "whsec_"  # how Standard Webhooks marks a key in base64


class Hook(Table):
    """A command or a webhook that runs around each compaction."""

    event: EventChoice = Field(description="When it runs.")
    command: tuple[str, ...] = Field(
        default=(), description="A program and its arguments, run without a shell in the policy file's folder."
    )
    url: str | None = Field(default=None, description="A webhook to POST to, in place of a command.")
    secret_env: str | None = Field(
        default=None, description="The environment variable that holds the webhook's signing key."
    )
    timeout: float = Field(default=10, gt=0, le=600, strict=True, description="Seconds before it counts as failed.")
    on_failure: FailureChoice = Field(default="continue", description="What a failure or timeout does.")

    _folder: Path = PrivateAttr(Path())

    @property
    def folder(self) -> Path:
        return self._folder.absolute()

    @property
    def program(self) -> str:
        """A bare name is left for PATH to find."""
        name = self.command[0]
        return name if Path(name).name == name else str(self.folder / name)

    def signing_key(self) -> bytes:
        secret = os.environ.get(self.secret_env or "", "").strip()
        try:
            encoded = secret.removeprefix(_ENCODED_KEY)
            key = os.fsencode(secret) if encoded == secret else base64.b64decode(encoded, validate=True)
        except ValueError:
            raise BadKeyError("secret_env", f"{self.secret_env} is not base64 after {_ENCODED_KEY}") from None
        if not key:
            raise BadKeyError("secret_env", f"the environment variable {self.secret_env} is not set, or empty")
        return key

    @field_validator("url")
    @classmethod
    def _web_address(cls, url: str) -> str:
        try:
            address = HttpUrl(url)
        except ValueError:
            raise ValueError("should be an http:// or https:// address") from None
        if address.username or address.password:
            raise ValueError("holds a credential; a webhook proves itself by its signature")
        return str(address)

    @field_validator("secret_env")
    @classmethod
    def _variable_name(cls, name: str) -> str:
        if name.startswith(_ENCODED_KEY) or not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("should be the name of an environment variable, not the key itself")
        return name

    @model_validator(mode="after")
    def _runnable(self, info: ValidationInfo) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either a command or a url")
        if bool(self.url) != bool(self.secret_env):
            raise BadKeyError("secret_env", "is required for a webhook" if self.url else "is only for a webhook")
        if any("\0" in word for word in self.command):
            raise BadKeyError("command", "holds a NUL character")
        loading = info.context or {}
        self._folder = loading.get("folder", self._folder)
        if not loading.get("check_hooks"):
            return self
        if self.url:
            self.signing_key()
        elif not shutil.which(self.program):
            raise BadKeyError("command", "its first word is not a program that can be run here; there is no shell")
        return self
