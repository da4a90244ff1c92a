"""Prometheus metrics. Every label comes from a fixed set, so none can hold content or grow without bound."""

from prometheus_client import Counter, Histogram

REQUESTS = Counter("foldline_requests", "Requests for a response.", ["door", "status"])
RELAYED = Counter("foldline_relayed_requests", "Other requests, which passed through unchanged.")
TOKENS = Counter("foldline_tokens", "Tokens billed by the upstream.", ["purpose", "kind"])
SAVED = Counter("foldline_saved_tokens", "Input tokens that compaction kept from being sent.")
COMPACTIONS = Counter("foldline_compactions", "Attempts at compaction.", ["status", "reason", "implementation"])
COMPACTION_SECONDS = Histogram(
    "foldline_compaction_seconds", "Time to make a checkpoint.", buckets=(0.05, 0.25, 1, 5, 15, 60, 240)
)
STALLS = Counter("foldline_stalls", "Requests that waited for a producer.")
OVERFLOWS = Counter("foldline_overflows", "Overflow errors from the upstream.")
RECALLS = Counter("foldline_recalls", "Recall queries served.")
FAULTS = Counter("foldline_faults", "Faults that cost quality rather than a request.", ["part"])
