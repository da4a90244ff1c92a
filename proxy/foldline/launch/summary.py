"""What this process's proxies did, in a line or two. The store is shared, so the figures come from the metrics."""

from prometheus_client import Counter, Gauge

from foldline import metrics
from foldline.console.wording import amount, counted, money
from foldline.store.records import DOLLAR

_OWN = ("summary", "compact", "recall")  # the purposes of Foldline's own calls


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
    cost, unpriced = _billionths(metrics.COST), _total(metrics.UNPRICED)
    is_priced = bool(cost or not unpriced)
    line += f", {money(cost)}{'+' * bool(unpriced)}" if is_priced else ", cost unknown"
    line += f"; {counted(compactions := _total(metrics.COMPACTIONS, status='installed'), 'compaction')}"
    if compactions or _total(metrics.SAVED):
        own = sum(_total(metrics.TOKENS, purpose=each, kind=kind) for each in _OWN for kind in ("input", "output"))
        own_cost = sum(_billionths(metrics.COST, purpose=each) for each in _OWN)
        in_money = f"{money(_billionths(metrics.SAVED_COST) - own_cost)} and " * is_priced
        line += f", {in_money}{amount(_total(metrics.SAVED) - own)} tokens saved net of Foldline's own calls"
    if oversize := _total(metrics.OVERSIZE):
        line += f"; {counted(oversize, 'request')} would not have fitted"
    failed = _total(metrics.REQUESTS, status="4xx") + _total(metrics.REQUESTS, status="5xx")
    troubles = [
        counted(count, noun) for count, noun in ((failed, "failed request"), (_total(metrics.FAULTS), "fault")) if count
    ]
    return [line, f"{' and '.join(troubles)}; --log FILE records why"] if troubles else [line]


def _total(counter: Counter, **labels: str) -> int:
    return round(_sum(counter, labels))


def _billionths(dollars: Counter | Gauge, **labels: str) -> int:
    return round(_sum(dollars, labels) * DOLLAR)


def _sum(metric: Counter | Gauge, labels: dict[str, str]) -> float:
    samples = [each for family in metric.collect() for each in family.samples if not each.name.endswith("_created")]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
