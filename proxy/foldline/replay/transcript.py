"""What a transcript would have cost under each policy: the real engine, against a model that repeats the transcript.

The agent is assumed to do the same whatever it is shown, and the cache never to expire. Hooks and quotas never fire.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from foldline.codec.jsonio import Json, dumps
from foldline.formats.outcome import Usage
from foldline.formats.responses.items import ResponsesItem
from foldline.formats.transcripts.reading import Transcript
from foldline.policy import Policy
from foldline.policy.catalogue import known_model
from foldline.replay.local_proxy import client_of, proxy_for
from foldline.replay.retention import Judge, Retention
from foldline.simulator import shapes
from foldline.simulator.billing import Meter, cacheable, item_tokens
from foldline.simulator.server import SimulatedCall, Simulator, own_input
from foldline.upstream.pricing import PriceList

SUMMARY_TOKENS = 1_000  # or a twentieth of a small window
_USUAL_WINDOW, _SMALLEST_WINDOW = 128_000, 256
_UNNAMED_MODEL = "replayed-model"


@dataclass
class Bill:
    """What one replay cost under one policy. The totals include Foldline's own calls."""

    policy: str | None  # None: with no proxy, each request cut to the window
    steps: int = 0
    failed: int = 0  # steps
    compactions: int = 0
    own_calls: int = 0
    peak_tokens: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0  # dollars
    retention: Retention = field(default_factory=Retention)

    def charge(self, prices: PriceList, tokens: int, cached: int, output: int) -> None:
        """Whatever the cache didn't hold is written to it."""
        self.input_tokens += tokens
        self.cached_tokens += cached
        self.output_tokens += output
        self.peak_tokens = max(self.peak_tokens, tokens)
        self.cost += sum(prices.cost(Usage(tokens, cached, output, cache_write=tokens - cached))) / 1e9


class _Repeater(Simulator):
    """A simulated model that bills each call. It keeps no log, since every call holds the whole history."""

    def __init__(self, window: int, bill: Bill, prices: PriceList) -> None:
        self._prices, self.output_tokens = prices, 0  # of the step under way
        self._bill, self._summary_tokens = bill, min(SUMMARY_TOKENS, window // 20)
        self.given: list[Json] = []  # the items of the last turn
        self._texts: dict[bytes, str] = {}
        super().__init__(lambda call: "ok", lambda call: "summary " * self._summary_tokens, window)

    def context(self, call: SimulatedCall) -> list[Json]:
        """Skips validation, because saved transcripts lack ids and outputs that the real requests had."""
        return own_input(call.body)

    def admit(self, call: SimulatedCall) -> None:
        self.calls.clear()
        super().admit(call)
        if call.purpose == "turn":
            self.given, output = call.items, self.output_tokens
        else:
            self._bill.own_calls += 1
            output = self._summary_tokens
        self._bill.charge(self._prices, call.tokens, call.cached, output)

    def last_request(self) -> str:
        """Its text. Each item is read once, since a request mostly repeats the one before."""
        known, raws = self._texts, list(map(dumps, self.given))
        self._texts = {raw: known[raw] if raw in known else ResponsesItem(raw).readable(str) for raw in raws}
        return "\n".join(self._texts.values())

    def compaction(self, call: SimulatedCall) -> Json:
        return shapes.compaction(self._summary_tokens)


class Replay:
    """A transcript prepared for replay. Each run has its own proxy and store, so runs don't affect each other."""

    def __init__(self, transcript: Transcript, window: int | None) -> None:
        self.model = transcript.model or _UNNAMED_MODEL
        known = known_model(self.model)
        usual = transcript.window or (known and known.window) or _USUAL_WINDOW
        self.window = window or max(usual, _SMALLEST_WINDOW)
        self.steps = list(transcript.steps())
        self._fields = transcript.fields | {"model": self.model}
        self._items = transcript.items
        self._encoded = [item.raw for item in transcript.items]
        sizes = (item_tokens(item.value) for item in transcript.items)
        self._size_at = list(accumulate(sizes, initial=Meter().tokens(self._fields, [])))

    def without_proxy(self, prices: PriceList) -> Bill:
        bill, before = Bill(None, len(self.steps)), 0
        for end, output_end in self.steps:
            # A request past the window couldn't have been sent, so no more than the window counts as spent.
            size = min(self._size_at[end], self.window)
            cached = cacheable(max(size - (self._size_at[end] - before), 0))
            bill.charge(prices, size, cached, self._size_at[output_end] - self._size_at[end])
            bill.failed += self._size_at[end] > self.window
            before = bill.peak_tokens = self._size_at[end]
        return bill

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._items)

    async def under(self, policy: Policy, name: str, prices: PriceList, on_step: Callable[[], None]) -> Bill:
        bill = Bill(name, len(self.steps))
        async with (
            _Repeater(self.window, bill, prices) as model,
            proxy_for(model, policy.without_side_effects()) as proxy,
            client_of(proxy.url) as client,
        ):
            for end, output_end in self.steps:
                model.output_tokens = self._size_at[output_end] - self._size_at[end]
                response = await client.respond(self._fields, self._encoded[:end])
                bill.failed += bool(response.get("error"))
                if self._size_at[end] > self.window and not response.get("error"):
                    self._judge.add(bill.retention, model.last_request(), end, output_end)
                on_step()
            bill.compactions = await client.compactions(proxy)
        return bill
