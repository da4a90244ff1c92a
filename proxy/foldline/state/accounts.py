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

from cachetools import TTLCache

from foldline.context.history import digest
from foldline.errors import ApiError
from foldline.formats.protocols import Format
from foldline.policy import Policy
from foldline.upstream.caller import Caller

_CREDENTIAL_HEADERS = ("authorization", "api-key", "x-api-key", "ocp-apim-subscription-key", "x-goog-api-key")
_CREDENTIAL_PARAMETERS = ("api-key", "api_key", "key", "subscription-key")
_SCOPE_HEADERS = ("openai-organization", "openai-project")
_WORD = re.compile(r"[a-z0-9]+")
_SECRET_WORD = re.compile(r"key|token|secret|auth|authorization|credentials?|password|jwt|assertion|bearer")
# Words in the names of headers that describe a request or its client, and authenticate nobody.
_HARMLESS_WORD = re.compile(
    "accept|content|agent|cache|pragma|priority|range|if|origin|referer|originator|title|version|beta|sec|dnt"
    "|stainless|codex|openai|anthropic|claude|opencode|dashscope|fern|amz|amzn|envoy|ms|cdn|cf"
    "|forwarded|real|via|ip|trace|traceparent|tracestate|baggage|b3|span|parent|sampled|datadog|newrelic"
    "|request|correlation|idempotency|session|thread|conversation|turn|task|interaction|initiator|affinity"
    "|date|time|timestamp|timeout|deadline|nonce|retry|attempt|platform|upgrade|raw"
)
# A gateway that has checked the caller passes on who it is under such names.
_IDENTITY_WORD = re.compile("principal|cert|oidc|identity|email|username")
_PLACEHOLDER = re.compile(r"[a-z]{1,12}(?:[-_ ][a-z]{1,12}){1,6}", re.IGNORECASE)  # such as sk-no-key-required
_ROUTING_COOKIE = re.compile(r"awsalb|awselb|__cf|_cf|arraffinity|bigip|gclb|ingresscookie|route|serverid", re.I)
_NOT_SECRET = ("idempotency", "cache", "routing", "partition", "sentry", "xsrf", "csrf")


class Identity(NamedTuple):
    """Who a request is from."""

    account: str
    payer: str
    secrets: tuple[str, ...]  # the request's credentials, to be kept out of the store
    realm: str  # only within one may a new credential carry on a conversation

    def outline_key(self, end_user: bytes, format: Format) -> bytes:
        """Where the outlines of this caller's histories start, whatever its credential."""
        return digest(self.realm.encode(), format.name.encode(), end_user)


class Accounts:
    """Tells callers apart, and remembers for an hour what the upstream has shown about each."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.accepted: TTLCache[str, bool] = TTLCache(65_536, 3_600)  # the upstream took the credential
        self.unsupported: TTLCache[tuple[str, str], bool] = TTLCache(65_536, 3_600)  # it lacks this kind of compaction

    def identify(self, caller: Caller, policy: Policy) -> Identity:
        return _identify(self._secret, caller, policy)

    def tenant(self, account: str, end_user: bytes) -> str:
        return _keyed(self._secret, "tenant", account, end_user.decode())


def _identify(secret: bytes, caller: Caller, policy: Policy) -> Identity:
    upstream, seen, gateway_header = caller.upstream.name, caller.seen, policy.account_header
    parameters = parse_qsl(caller.query) if caller.query else []
    known = [seen[name].rpartition(" ")[2] for name in _CREDENTIAL_HEADERS if seen.get(name)]
    known = list(dict.fromkeys(known + [value for name, value in parameters if name in _CREDENTIAL_PARAMETERS]))
    # SDKs insist on a key, so behind another way of authenticating it is a placeholder.
    others = sorted(_other_credentials(caller, parameters, policy, doubtful=not any(map(_is_real_key, known))))
    chosen = seen.get(policy.credential_header, "").rpartition(" ")[2] if policy.credential_header else ""
    secrets = (*filter(_is_secret, [*known, chosen]), *secrets_among(others))
    if gateway_header and seen.get(gateway_header):
        account = _keyed(secret, "gateway", upstream, seen[gateway_header])
        return Identity(account, account, secrets, account)
    if policy.governs_accounts and len(known) > 1 and not chosen:  # a made-up second one would buy a fresh quota
        text = "This request has two credentials, so Foldline's policy can't tell its account."
        raise ApiError(400, "ambiguous_credential", f"{text} Send one, or set the policy's credential_header.")
    scope, rest = [seen.get(name, "") for name in _SCOPE_HEADERS], [f"{name}: {value}" for name, value in others]
    account = _keyed(secret, "credential", upstream, *scope, *known, *rest)
    paying = [chosen] if chosen else known or rest
    is_plain = paying == known + rest and not any(scope)
    payer = account if is_plain else _keyed(secret, "credential", upstream, "", "", *paying)
    return Identity(account, payer, secrets, _realm(secret, upstream, *scope))


@lru_cache(1_024)
def _realm(secret: bytes, *parts: str) -> str:
    return _keyed(secret, "realm", *parts)


def secrets_among(headers: Iterable[tuple[str, str]]) -> list[str]:
    """Under a name that doesn't say so, only what looks random is a secret. The rest may be the user's words."""
    found = ((_role(name), value.rpartition(" ")[2]) for name, value in headers)
    return [
        value
        for role, value in found
        if _is_secret(value) and (role == "secret" or (role == "unknown" and len(value) >= 16 and _is_real_key(value)))
    ]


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
    if not is_secret and (words[-1:] == ["user"] or any(map(_IDENTITY_WORD.fullmatch, words))):
        return "unknown"
    return "secret" if is_secret else "harmless" if any(map(_HARMLESS_WORD.fullmatch, words)) else "unknown"


def _is_secret(value: str) -> bool:
    """Placeholders such as "ollama" or "not-needed" are ordinary words, which must not be redacted."""
    return len(value) >= 16 or (len(value) >= 8 and any(map(str.isdigit, value)))


def _is_real_key(value: str) -> bool:
    return _is_secret(value) and not _PLACEHOLDER.fullmatch(value)


def _keyed(secret: bytes, *parts: str) -> str:
    return hashlib.blake2b("\n".join(parts).encode(errors="surrogatepass"), key=secret, digest_size=8).hexdigest()
