"""The variables by which a client finds the intercepting proxy and trusts it. No system trust store is touched."""

import hashlib
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path

import certifi

from foldline.server.intercept.routes import ApiBase

# OpenSSL, httpx, Go and Rust's native roots; requests; curl; Codex. Each replaces the client's roots.
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "CODEX_CA_CERTIFICATE")
_EXTRAS = "NODE_EXTRA_CA_CERTS"  # adds to them


def trust_variables(certificate: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Each names a file with all that its clients trusted before, for the hosts that are tunnelled, and the CA."""
    roots = ssl.get_default_verify_paths().cafile or certifi.where()
    usual = {**dict.fromkeys(_BUNDLES, roots), _EXTRAS: str(certificate)}
    before = {name: Path(environment.get(name, "")) for name in usual}
    return {
        name: str(_bundle(certificate, old if old.is_file() else Path(usual[name]))) for name, old in before.items()
    }


def _bundle(certificate: Path, roots: Path) -> Path:
    """Named by its content, so that proxies started from different environments don't overwrite each other's."""
    own, others = certificate.read_bytes(), roots.read_bytes()
    if own in others:
        return roots
    path = certificate.with_name(f"bundle-{hashlib.sha256(own + others).hexdigest()[:12]}.pem")
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(own + others)
        Path(draft.name).replace(path)
    return path


def proxy_variables(origin: str, routes: list[ApiBase], environment: Mapping[str, str]) -> dict[str, str]:
    variables = {f"{route.base.scheme}_proxy": origin for route in routes}
    exempt = [entry.strip() for name in ("no_proxy", "NO_PROXY") for entry in environment.get(name, "").split(",")]
    remaining = [entry for entry in exempt if not any(_exempts(entry, route) for route in routes)]
    if remaining != exempt:
        variables["no_proxy"] = ",".join(dict.fromkeys(filter(None, remaining)))
    # Node's own clients read the proxy variables only when asked to.
    return {name.upper(): value for name, value in variables.items()} | variables | {"NODE_USE_ENV_PROXY": "1"}


def _exempts(entry: str, route: ApiBase) -> bool:
    domain = entry.lower().removesuffix(f":{route.base.port}").lstrip("*.")
    return entry == "*" or f".{route.host}".endswith(f".{domain}")
