"""Why a request gets the settings that it gets. The answer comes from the same `resolve` that the proxy calls."""

import json
from collections.abc import Mapping
from typing import Any

from foldline.errors import ApiError, ConfigError
from foldline.policy.catalogue import known_model
from foldline.policy.document import ACCOUNT_ID
from foldline.policy.policy import Policy, RequestFacts
from foldline.policy.settings import Settings
from foldline.policy.table import flattened, one_line, unknown

Facts = dict[str, Any]


def describe(policy: Policy, model: str, account: str, headers: Mapping[str, str]) -> Facts:
    caller = _caller(policy, model, account, headers)
    try:
        resolved = policy.resolve(caller)
    except ApiError as error:
        raise ConfigError(error.message) from None
    limits = policy.limits(model) or known_model(model)
    return {
        "policy": resolved.label,
        "account": resolved.account_name or None,
        "rule": resolved.rule,
        "rules": [
            {"name": name, "wins": name == resolved.rule, "mismatches": mismatches}
            for name, mismatches in policy.mismatches(caller).items()
        ],
        "ignored": list(resolved.ignored),
        "limits": limits and limits.model_dump(),
        "settings": resolved.settings.model_dump(mode="json"),
    }


def _caller(policy: Policy, model: str, account: str, headers: Mapping[str, str]) -> RequestFacts:
    named = {name.lower(): ids[0] for name, ids in policy.document.accounts.items() if ids}
    if not account or ACCOUNT_ID.fullmatch(account):
        account = account.lower()
    elif account.lower() in named:
        account = named[account.lower()]
    elif policy.account_header:
        headers, account = {**headers, policy.account_header: account}, ""
    else:
        cause = unknown("account", account, policy.document.accounts) if named else "the policy names no accounts"
        raise ConfigError(f"--account: {cause} (an id of 16 hex digits also works)")
    return RequestFacts(model, account, headers.get("user-agent", ""), headers)


def as_text(facts: Facts) -> str:
    lines = [f"Policy   {facts['policy']}", f"Rule     {facts['rule'] or 'none matches, so the defaults apply'}"]
    if facts["account"]:
        lines.append(f"Account  {facts['account']}")
    if facts["limits"] and facts["limits"]["window"]:
        lines.append(f"Window   {facts['limits']['window']:,}, unless --window or the upstream says otherwise")
    if facts["ignored"]:
        lines.append(f"Ignored  {', '.join(facts['ignored'])}: not the client's to adjust")
    if facts["rules"]:
        width = max(len(rule["name"]) for rule in facts["rules"])
        lines += ["", "Rules, in order", *(f"  {rule['name']:{width}}  {_outcome(rule)}" for rule in facts["rules"])]
    built_in = dict(flattened(Settings().model_dump(mode="json")))
    lines += ["", "Settings (* differs from the built-in default)"]
    lines += [
        f"{' ' if built_in[key] == value else '*'} {key} = {_shown(value)}"
        for key, value in flattened(facts["settings"])
    ]
    return "\n".join(map(one_line, lines))


def _outcome(rule: Facts) -> str:
    if rule["mismatches"]:
        return f"no: {'; '.join(rule['mismatches'])}"
    return "wins" if rule["wins"] else "matches, but an earlier rule wins"


def _shown(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
