"""Who is calling: keyed hashes, so that no credential is kept or can be guessed from the store.

An *account* keeps callers apart, so anything that may be a credential is part of it. A *payer* is what a quota counts
against, so it holds only what a caller can't change at will.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl

from foldline.errors import ApiError
from foldline.policy import Policy
from foldline.state.ports import Caller

_CREDENTIAL_HEADERS = ("authorization", "api-key", "x-api-key", "ocp-apim-subscription-key", "x-goog-api-key")
_CREDENTIAL_PARAMETERS = ("api-key", "api_key", "key", "subscription-key")
_SCOPE_HEADERS = ("openai-organization", "openai-project")
_WORD = re.compile(r"[a-z0-9]+")
_SECRET_WORD = re.compile(r"key|token|secret|auth|authorization|credentials?|password|jwt|assertion|bearer")
# Words in the names of headers that describe a request or its client, and authenticate nobody.
_HARMLESS_WORD = re.compile(
    "accept|content|agent|cache|pragma|priority|range|if|origin|referer|originator|title|version|beta|app|sec|dnt"
    "|stainless|codex|openai|anthropic|claude|opencode|dashscope|fern|amz|amzn|envoy|ms|cdn|cf"
    "|forwarded|real|via|ip|trace|traceparent|tracestate|baggage|b3|span|parent|sampled|datadog|newrelic"
    "|request|correlation|idempotency|session|thread|conversation|turn|task|interaction|initiator|affinity"
    "|date|time|timestamp|timeout|deadline|nonce|retry|attempt|platform|upgrade|raw"
)
_ROUTING_COOKIE = re.compile(r"awsalb|awselb|__cf|_cf|arraffinity|bigip|gclb|ingresscookie|route|serverid", re.I)
_NOT_SECRET = ("idempotency", "cache", "routing", "partition", "sentry", "xsrf", "csrf")


class Identity(NamedTuple):
    account: str
    payer: str
    secrets: tuple[str, ...]  # the request's credentials, to be kept out of the store


def identify(secret: bytes, upstream: str, caller: Caller, policy: Policy) -> Identity:
    seen, gateway_header = caller.seen, policy.account_header
    parameters = parse_qsl(caller.query) if caller.query else []
    known = [seen[name].rpartition(" ")[2] for name in _CREDENTIAL_HEADERS if seen.get(name)]
    known = list(dict.fromkeys(known + [value for name, value in parameters if name in _CREDENTIAL_PARAMETERS]))
    # SDKs insist on a key, so behind another way of authenticating it is a placeholder.
    others = sorted(_other_credentials(caller, parameters, policy, doubtful=not any(map(_is_secret, known))))
    chosen = seen.get(policy.credential_header, "").rpartition(" ")[2] if policy.credential_header else ""
    named = (value.rpartition(" ")[2] for name, value in others if _role(name) == "secret")
    secrets = tuple(filter(_is_secret, [*known, chosen, *named]))
    if gateway_header and seen.get(gateway_header):
        account = _keyed(secret, "gateway", upstream, seen[gateway_header])
        return Identity(account, account, secrets)
    if policy.governs_accounts and len(known) > 1 and not chosen:  # a made-up second one would buy a fresh quota
        text = "This request has two credentials, so Foldline's policy can't tell its account."
        raise ApiError(400, "ambiguous_credential", f"{text} Send one, or set the policy's credential_header.")
    scope, rest = [seen.get(name, "") for name in _SCOPE_HEADERS], [f"{name}: {value}" for name, value in others]
    account = _keyed(secret, "credential", upstream, *scope, *known, *rest)
    paying = [chosen] if chosen else known or rest
    is_plain = paying == known + rest and not any(scope)
    return Identity(account, account if is_plain else _keyed(secret, "credential", upstream, "", "", *paying), secrets)


def tenant_of(secret: bytes, account: str, end_user: bytes) -> str:
    return _keyed(secret, "tenant", account, end_user.decode())


def secrets_among(headers: Iterable[tuple[str, str]]) -> list[str]:
    values = (value.rpartition(" ")[2] for name, value in headers if _role(name) != "harmless")
    return list(filter(_is_secret, values))


def _other_credentials(
    caller: Caller, parameters: list[tuple[str, str]], policy: Policy, *, doubtful: bool
) -> Iterator[tuple[str, str]]:
    """Whatever is named like a credential and, if `doubtful`, whatever isn't known to be harmless."""
    for name, value in caller.headers.items():
        if (role := _role(name)) == "harmless" or (name := name.lower()) in _CREDENTIAL_HEADERS:
            continue
        if name == "cookie":  # a load balancer's change with each answer
            for key, _, text in (cookie.strip().partition("=") for cookie in value.split(";")):
                if _role(key) == "secret" or (doubtful and not _ROUTING_COOKIE.match(key)):
                    yield key, text
        elif role == "secret" or name == policy.credential_header or (doubtful and name not in policy.headers):
            yield name, value
    for name, value in parameters:
        if name not in _CREDENTIAL_PARAMETERS and (_role(name) == "secret" or name == "code"):
            yield name, value


@lru_cache(1_024)
def _role(name: str) -> Literal["secret", "harmless", "unknown"]:
    words = _WORD.findall(name.lower())
    is_secret = any(_SECRET_WORD.fullmatch(word) or word.endswith(("apikey", "token")) for word in words)
    if any(word in _NOT_SECRET for word in words):
        return "harmless"
    if words[-1:] in (["user"], ["email"]):  # as a gateway that has checked the caller names them
        return "unknown"
    return "secret" if is_secret else "harmless" if any(map(_HARMLESS_WORD.fullmatch, words)) else "unknown"


def _is_secret(value: str) -> bool:
    """Placeholders such as "ollama" or "not-needed" are ordinary words, which must not be redacted."""
    return len(value) >= 16 or (len(value) >= 8 and any(map(str.isdigit, value)))


def _keyed(secret: bytes, *parts: str) -> str:
    return hashlib.blake2b("\n".join(parts).encode(errors="surrogatepass"), key=secret, digest_size=8).hexdigest()
