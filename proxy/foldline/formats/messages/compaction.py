"""On-demand compaction is a beta, so a request that asks for a block, or replays one, must say so."""

import re
from collections.abc import Mapping

from foldline.codec.jsonio import Json, as_text

FIELD = "compaction"

_HEADER, _BETA = "anthropic-beta", "compact-2026-09-04"
_UNKNOWN_FEATURE = re.compile(rf"^{FIELD}\b|{_BETA}|(?:unknown|unrecogni[sz]ed|unsupported).{{0,40}}{FIELD}", re.I)


def with_beta(seen: Mapping[str, str]) -> dict[str, str]:
    """The header that adds it to the client's own betas, which may be spread over several lines."""
    betas = [beta.strip() for name, line in seen.items() if name.lower() == _HEADER for beta in line.split(",")]
    return {} if _BETA in betas else {_HEADER: ",".join([*filter(None, betas), _BETA])}


def is_lacking(status: int, error: Json) -> bool:
    """Whether a refusal says that the upstream has no such compaction, rather than that this request was bad."""
    return status in (400, 422) and bool(_UNKNOWN_FEATURE.search(as_text(error.get("message"))))
