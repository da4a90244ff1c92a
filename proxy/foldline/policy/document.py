"""The shape of a policy file, and how one file extends another."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator
from yarl import URL

from foldline.policy.settings import ModelLimits, Settings
from foldline.policy.table import Table
from foldline.policy.values import Text, one_or_many

_OWN_PATHS = ("v1", "ui", "backend-api")
ACCOUNT_ID = re.compile(r"[0-9a-fA-F]{16}")
_CREDENTIAL_HEADERS = ("authorization", "proxy-authorization", "api-key", "x-api-key", "cookie")


def _any_header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("is not a header's name")
    return name.lower()


def _header_name(name: str) -> str:
    if _any_header_name(name) in _CREDENTIAL_HEADERS:
        raise ValueError("is a header that carries a credential, which a policy never holds; use [accounts]")
    return name.lower()


def _path_prefix(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII):
        raise ValueError("should be a name of letters, digits, - and _, since it becomes part of a path")
    if name.lower() in _OWN_PATHS:
        raise ValueError("is a path that Foldline serves itself; choose another name")
    return name.lower()


def _base_url(url: str) -> str:
    base = URL(url)
    if base.scheme not in ("http", "https") or not base.host:
        raise ValueError("should be an http or https URL, such as https://api.openai.com/v1")
    if base.user or base.password:
        raise ValueError("holds a credential, which a policy never does; each client sends its own")
    return url


def _account_id(value: str) -> str:
    if not ACCOUNT_ID.fullmatch(value):
        raise ValueError("should be an account id of 16 hex digits, as `foldline usage` shows; never a credential")
    return value.lower()


def _printable(name: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise ValueError("holds a control character")
    return name


def _repeated(words: Iterable[str]) -> str | None:
    return next((word for word, count in Counter(words).items() if count > 1), None)


Name = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
AccountIds = Annotated[tuple[Annotated[str, AfterValidator(_account_id)], ...], one_or_many(str)]
Globs = Annotated[tuple[Text, ...], one_or_many(str)]


class RuleMatch(Table):
    """Which requests a rule is for. Every condition must hold. Each is a glob or a list of globs, in any case."""

    model: Globs = Field(default=(), description="The request's model.")
    account: Globs = Field(default=(), description="The account's name or id.")
    client: Globs = Field(default=(), description="The `User-Agent` header.")
    header: dict[HeaderName, Globs] = Field(default={}, description="Header names, each with the value it must have.")

    @field_validator("model", "account", "client", "header")
    @classmethod
    def _not_empty(cls, globs: object) -> object:
        if not globs or (isinstance(globs, dict) and not all(globs.values())):
            raise ValueError("is empty; give it a glob, or leave it out")
        return globs


class Rule(Settings):
    """Settings for some requests. Besides these keys, a rule takes every key of `[defaults]`."""

    name: Name = Field(description="Shown by `explain`, and recorded in each checkpoint.")
    match: RuleMatch = Field(description="At least one condition.")

    @field_validator("match")
    @classmethod
    def _has_a_condition(cls, match: RuleMatch) -> RuleMatch:
        if not match.model_fields_set:
            raise ValueError("needs a model, account, client or header; settings for everyone go in [defaults]")
        return match


class Document(Table):
    """A Foldline policy."""

    extends: Annotated[Text, AfterValidator(_printable)] | None = Field(
        default=None, description="A preset, or another policy file by its path from this one."
    )
    account_header: HeaderName | None = Field(
        default=None,
        description="Behind a trusted gateway, the header that names the account in place of the credential.",
    )
    credential_header: Annotated[str, AfterValidator(_any_header_name)] | None = Field(
        default=None,
        description="Where clients send two credentials, the header that the upstream checks. Quotas follow it.",
    )
    upstreams: dict[Annotated[str, AfterValidator(_path_prefix)], Annotated[str, AfterValidator(_base_url)]] = Field(
        default={}, description="More APIs by name, each with its base URL. `NAME` is served under `/NAME/v1`."
    )
    defaults: Settings = Field(default=Settings(), description="Settings for every request.")
    models: dict[Name, ModelLimits] = Field(
        default={}, description="Limits by model glob. The most specific one applies."
    )
    accounts: dict[Name, AccountIds] = Field(
        default={}, description="Names for accounts, each with an id or a list of ids."
    )
    rules: tuple[Rule, ...] = Field(default=(), description="In order. The first that matches overrides the defaults.")

    @field_validator("accounts")
    @classmethod
    def _one_name_each(cls, accounts: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        if account := _repeated(account for ids in accounts.values() for account in set(ids)):
            raise ValueError(f"{account} has two names")
        return accounts

    @field_validator("rules")
    @classmethod
    def _distinct_names(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        if name := _repeated(rule.name for rule in rules):
            raise ValueError(f"two rules are named {name!r}")
        return rules

    def extending(self, base: "Document") -> "Document":
        """Both as one, with this one's rules first. Raises ValidationError where their names clash."""
        models = {glob: base.models.get(glob, limits).under(limits) for glob, limits in self.models.items()}
        accounts = {name: base.accounts.get(name, ()) + ids for name, ids in self.accounts.items()}
        return Document(
            account_header=self.account_header or base.account_header,
            credential_header=self.credential_header or base.credential_header,
            upstreams=base.upstreams | self.upstreams,
            defaults=base.defaults.under(self.defaults),
            models=base.models | models,
            accounts=base.accounts | accounts,
            rules=self.rules + base.rules,
        )
