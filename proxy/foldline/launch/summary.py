"""What this process's proxies did, in a line or two. The store is shared, so the figures come from the metrics."""

from prometheus_client import Counter

from foldline import metrics
from foldline.console.wording import amount, counted


def closing_lines(advice: str) -> list[str]:
    """`advice` is for when the command went round the proxy."""
    requests, relayed = _total(metrics.REQUESTS), _total(metrics.RELAYED)
    if relayed and not requests:
        formats = "Responses, Chat Completions and Messages"
        return [f"{counted(relayed, 'request')} passed through unchanged. Only {formats} are compacted."]
    if not requests:
        return [f"no request for a model came through the proxy. {advice}"]
    sent, cached, received = (_total(metrics.TOKENS, kind=kind) for kind in ("input", "cached", "output"))
    line = f"{counted(requests, 'request')}, {amount(sent)} tokens in ({amount(cached)} cached), {amount(received)} out"
    line += f"; {counted(compactions := _total(metrics.COMPACTIONS, status='installed'), 'compaction')}"
    if compactions or _total(metrics.SAVED):
        own = sent + received - sum(_total(metrics.TOKENS, purpose="turn", kind=kind) for kind in ("input", "output"))
        line += f", {amount(_total(metrics.SAVED) - own)} tokens saved net of Foldline's own calls"
    failed = _total(metrics.REQUESTS, status="4xx") + _total(metrics.REQUESTS, status="5xx")
    troubles = [
        counted(count, noun) for count, noun in ((failed, "failed request"), (_total(metrics.FAULTS), "fault")) if count
    ]
    return [line, f"{' and '.join(troubles)}; --log FILE records why"] if troubles else [line]


def _total(counter: Counter, **labels: str) -> int:
    samples = [sample for family in counter.collect() for sample in family.samples if sample.name.endswith("_total")]
    return round(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))
