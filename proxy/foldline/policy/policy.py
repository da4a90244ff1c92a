"""Which settings a request gets: the defaults, then the first rule that matches, then the client's adjustments.

A Policy never changes, so what it has resolved once stays true.
"""

import fnmatch
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from foldline.codec.jsonio import dumps, printable
from foldline.policy import adjustments
from foldline.policy.document import Document, RuleMatch
from foldline.policy.settings import ModelLimits, Price, Quota, Settings
from foldline.policy.table import one_line

_CACHED_CALLERS = 2_048
_LONGEST_CACHED_MODEL = 256  # the server bounds headers, but a model's name is as long as the body allows


@dataclass(frozen=True, slots=True)
class RequestFacts:
    """All that a policy's rules can know about a request."""

    model: str
    account: str
    client: str
    headers: Mapping[str, str]  # by lower-case name


@dataclass(frozen=True, slots=True)
class Resolved:
    """The settings that one request gets, and where they came from."""

    settings: Settings
    label: str  # "policy/rule@hash", and "+header" if the client changed anything
    account_name: str  # its id, if it has no name
    rule: str | None = None
    ignored: tuple[str, ...] = ()  # locked keys that the client tried to adjust


Subjects = Mapping[str, tuple[str, ...]]  # what a request has for each thing that a rule can test, such as "model"


@cache
def _any_of(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE)


def _unmet(match: RuleMatch, subjects: Subjects) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each subject that fails its condition, with the globs that it had to match."""
    wanted = {"model": match.model, "account": match.account, "client": match.client}
    wanted |= {f"header {name}": globs for name, globs in match.header.items()}
    for subject, globs in wanted.items():
        if globs and not any(map(_any_of(globs).match, subjects.get(subject, ()))):
            yield subject, globs


def _specific_first(glob: str) -> tuple[int, int]:
    wildcards = glob.count("*") + glob.count("?")
    return wildcards - len(glob), wildcards


class Policy:
    """A loaded policy. It never changes, so its answers are cached; a reload makes a new one."""

    def __init__(self, name: str, document: Document) -> None:
        self.name, self.document = one_line(name), document
        self.account_header, self.credential_header = document.account_header, document.credential_header
        self.hash = hashlib.sha256(dumps(document.model_dump(mode="json"))).hexdigest()[:8]
        self.label = f"{self.name}@{self.hash}"
        has_quota = any(table.quota.limits_account for table in (document.defaults, *document.rules))
        self.governs_accounts = has_quota or any(rule.match.account for rule in document.rules)
        self._models = [
            (_any_of((glob,)), document.models[glob]) for glob in sorted(document.models, key=_specific_first)
        ]
        self._names = {account: name for name, ids in document.accounts.items() for account in ids}
        matched = {name for rule in document.rules for name in rule.match.header}
        self.headers = tuple({adjustments.HEADER, self.account_header or adjustments.HEADER, *matched})
        self._remembered = lru_cache(_CACHED_CALLERS)(self._resolve)

    def resolve(self, caller: RequestFacts) -> Resolved:
        """Raises ApiError if the client's adjustments make no sense."""
        resolve = self._remembered if len(caller.model) <= _LONGEST_CACHED_MODEL else self._resolve
        return resolve(caller.model, caller.account, caller.client, *map(caller.headers.get, self.headers))

    def limits(self, model: str) -> ModelLimits | None:
        """An entry that only gives a price hides no other."""
        entries = (each for pattern, each in self._models if pattern.match(model))
        return next((each for each in entries if each.model_fields_set != {"price"}), None)

    def price(self, model: str) -> Price | None:
        return next((each.price for pattern, each in self._models if each.price and pattern.match(model)), None)

    def mismatches(self, caller: RequestFacts) -> dict[str, list[str]]:
        """For each rule, the reasons why it doesn't match. The list is empty for a rule that does."""
        subjects = self._subjects(caller)

        def why(subject: str, globs: tuple[str, ...]) -> str:
            found = repr(subjects[subject][0]) if subject in subjects else "absent"
            return f"{subject} is {found}, not {' or '.join(map(repr, globs))}"

        return {rule.name: [why(*each) for each in _unmet(rule.match, subjects)] for rule in self.document.rules}

    def without_side_effects(self) -> "Policy":
        """For offline replay: compacts as this one would, with no hooks, refusals or shadow."""
        inert = {"hooks": (), "quota": Quota(), "deny": False, "shadow": False}
        defaults = self.document.defaults.model_copy(update=inert)
        rules = tuple(rule.model_copy(update=inert) for rule in self.document.rules)
        return Policy(self.name, self.document.model_copy(update={"defaults": defaults, "rules": rules}))

    def _subjects(self, caller: RequestFacts) -> Subjects:
        from_gateway = caller.headers.get(self.account_header) if self.account_header else None
        name = printable(from_gateway) if from_gateway else self._names.get(caller.account, caller.account)
        headers = {f"header {header}": (value,) for header, value in caller.headers.items()}
        return {"model": (caller.model,), "account": (name, caller.account), "client": (caller.client,), **headers}

    def _resolve(self, model: str, account: str, client: str, *values: str | None) -> Resolved:
        headers = {name: value for name, value in zip(self.headers, values, strict=True) if value is not None}
        subjects = self._subjects(RequestFacts(model, account, client, headers))
        rule = next((rule for rule in self.document.rules if not any(_unmet(rule.match, subjects))), None)
        granted = self.document.defaults.under(rule) if rule else self.document.defaults
        settings, ignored = adjustments.adjust(granted, headers.get(adjustments.HEADER, ""))
        label = f"{self.name}/{rule.name}@{self.hash}" if rule else self.label
        if settings != granted:
            label += "+header"
        return Resolved(settings, label, subjects["account"][0], rule.name if rule else None, ignored)
