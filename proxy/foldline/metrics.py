"""Prometheus metrics. Every label comes from a fixed set, so none can hold content or grow without bound."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("foldline_requests", "Requests for a response.", ["door", "status"])
RELAYED = Counter("foldline_relayed_requests", "Other requests, which passed through unchanged.")
TOKENS = Counter("foldline_tokens", "Tokens billed by the upstream.", ["purpose", "kind"])
SAVED = Counter("foldline_saved_tokens", "Input tokens that compaction kept from being sent.")
COST = Counter("foldline_cost_usd", "What the tokens cost, where the price is known.", ["purpose", "kind"])
# A gauge, since it falls when a checkpoint is written to the cache.
SAVED_COST = Gauge(
    "foldline_saved_usd", "What compaction took off the bill, before Foldline's own calls.", multiprocess_mode="sum"
)
UNPRICED = Counter("foldline_unpriced_calls", "Calls to a model whose price is unknown.")
OVERSIZE = Counter("foldline_oversize_requests", "Requests that would not have fitted without compaction.")
SHADOW_OVER_QUOTA = Counter("foldline_shadow_over_quota", "Requests in shadow mode that a quota would have refused.")
COMPACTIONS = Counter("foldline_compactions", "Attempts at compaction.", ["status", "reason", "implementation"])
COMPACTION_SECONDS = Histogram(
    "foldline_compaction_seconds", "Time to make a checkpoint.", buckets=(0.05, 0.25, 1, 5, 15, 60, 240)
)
STALLS = Counter("foldline_stalls", "Requests that waited for a producer.")
OVERFLOWS = Counter("foldline_overflows", "Overflow errors from the upstream.")
RECALLS = Counter("foldline_recalls", "Recall queries served.")
FAULTS = Counter("foldline_faults", "Faults that cost quality rather than a request.", ["part"])
