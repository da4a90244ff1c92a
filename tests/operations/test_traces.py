"""Traces, as an OTLP receiver on loopback decodes them."""

import os
import sys
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from structlog.testing import capture_logs

from foldline.policy import load_policy
from foldline.replay.local_proxy import proxy_for
from foldline.server.otlp import exporting
from tests.behaviour.helpers import RECALL, recall_call, until_compacted
from tests.operations.helpers import IN_ORDER
from tests.support.agent import TASK
from tests.support.proxies import eventually
from tests.support.upstream import MODEL, SUMMARY, error_answer

TRACE, PARENT = "ab" * 16, "cd" * 8
TRACED = {"Traceparent": f"00-{TRACE}-{PARENT}-01"}
INTERNAL, SERVER, CLIENT, ERROR = 1, 2, 3, 2


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Receiver:
    def __init__(self):
        self.spans, self.raw, self.headers, self.url = [], b"", {}, ""

    async def take(self, request):
        self.raw, self.headers = self.raw + (body := await request.read()), request.headers
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = {"id": span.span_id.hex(), "trace": span.trace_id.hex(), "parent": span.parent_span_id.hex()}
                facts = values(span.attributes) | values(batch.resource.attributes)
                times = {"start": span.start_time_unix_nano, "end": span.end_time_unix_nano}
                self.spans.append(
                    SimpleNamespace(name=span.name, kind=span.kind, status=span.status.code, facts=facts, **ids | times)
                )
        return web.Response(content_type="application/x-protobuf")

    async def requests(self, count):
        await eventually(lambda: sum(span.kind == SERVER for span in self.spans) >= count)
        return sorted((span for span in self.spans if span.kind == SERVER), key=lambda span: span.start)


@pytest.fixture
async def receiver(stack, monkeypatch):
    app, found = web.Application(), Receiver()
    app.router.add_post("/v1/traces", found.take)
    server = await stack.enter_async_context(TestServer(app, host="127.0.0.1"))
    found.url = str(server.make_url(""))
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", found.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    return found


@pytest.mark.parametrize("transport", ["history", "websocket", "chat", "messages"])
async def test_a_request_has_children_for_its_compaction_summary_and_recall(
    receiver, proxy, agent, upstream, transport
):
    running = await proxy(policy=IN_ORDER)
    client = await agent(running.url, transport, headers=TRACED | {"x-foldline-conversation": "marmalade label"})
    await client.step()
    await client.step(output="the vault opens with marmalade")
    await until_compacted(client, upstream)
    upstream.queue([recall_call("vault")])
    await client.step(20)

    requests = await receiver.requests(len(client.replies))
    assert {(span.name, span.parent, span.status) for span in requests} == {(f"chat {MODEL}", PARENT, 0)}
    assert {(span.trace, span.facts["service.name"]) for span in receiver.spans} == {(TRACE, "foldline")}
    summary, compaction, recall = children = [span for span in receiver.spans if span.kind != SERVER]
    assert [(span.name, span.kind, span.parent) for span in children] == [
        (f"chat {MODEL}", CLIENT, requests[-2].id),
        ("compaction", INTERNAL, requests[-2].id),
        (f"execute_tool {RECALL}", INTERNAL, requests[-1].id),
    ]
    assert requests[-2].start <= summary.start <= summary.end <= compaction.end <= requests[-2].end
    assert (summary.facts["foldline.purpose"], recall.facts["gen_ai.tool.name"]) == ("summary", RECALL)
    assert compaction.facts["foldline.compaction.tokens_before"] > compaction.facts["foldline.compaction.tokens_after"]
    assert compaction.facts["foldline.window"] == requests[-1].facts["foldline.window"]
    assert requests[0].facts["gen_ai.provider.name"] == ("anthropic" if transport == "messages" else "openai")
    if usage := client.replies[0].response["usage"]:  # a chat stream has none unless it asks
        assert requests[0].facts["gen_ai.usage.input_tokens"] == usage["input_tokens"]

    await running.engine.flush()
    [(conversation, *billed)] = running.store.database.rows(
        "SELECT conversation, SUM(input_tokens), SUM(cached_tokens), SUM(output_tokens) FROM turns GROUP BY 1"
    )
    counts = ("input_tokens", "cache_read.input_tokens", "output_tokens")
    assert [sum(span.facts.get(f"gen_ai.usage.{name}", 0) for span in receiver.spans) for name in counts] == billed
    assert {span.facts["gen_ai.conversation.id"] for span in receiver.spans} == {conversation}
    assert not [
        text for text in ("marmalade", "vault", TASK[:20], SUMMARY[:20], "sk-test") if text.encode() in receiver.raw
    ]


async def test_a_summary_made_ahead_of_need_belongs_to_the_request_that_began_it(receiver, proxy, agent, upstream):
    client = await agent((await proxy()).url)
    await until_compacted(client, upstream, 300)
    requests = await receiver.requests(len(client.replies))
    assert len({span.trace for span in requests}) == len(requests)
    summary, compaction = (span for span in receiver.spans if span.kind != SERVER)
    assert summary.parent in [span.id for span in requests[:-1]]
    assert (compaction.parent, compaction.start >= requests[-1].start) == (requests[-1].id, True)


async def test_a_failure_is_marked_without_its_message(receiver, proxy, agent, upstream):
    client = await agent((await proxy()).url, headers={"traceparent": "not one"})
    upstream.intercept = lambda call: error_answer(429, "too much marmalade", "rate_limit_exceeded")
    assert (await client.ask("Hello.", check=False)).status == 429
    [span] = await receiver.requests(1)
    assert (span.status, span.parent, span.facts["error.type"]) == (ERROR, "", "429 rate_limit_exceeded")
    assert b"marmalade" not in receiver.raw


async def test_the_standard_variables_hold_and_the_last_spans_are_sent_at_exit(receiver, serve, agent):
    variables = {"OTEL_SERVICE_NAME": "edge", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue"}
    server = await serve(env=variables | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    await (await agent(server.url, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})).step()  # not sampled
    await (await agent(server.url, headers=TRACED)).step()
    assert await server.stop() == 0
    assert ([span.facts["service.name"] for span in receiver.spans], receiver.headers["x-team"]) == (["edge"], "blue")


async def test_nothing_is_imported_while_traces_are_off(serve, agent, upstream, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    server = await serve("--window", 8000, env={"PYTHONPROFILEIMPORTTIME": "1"})
    await until_compacted(await agent(server.url), upstream)
    await server.stop()
    assert "foldline.server.otlp" in (imported := server.stderr.read_text())
    assert "opentelemetry" not in imported


async def test_a_simulation_sends_no_traces(receiver, upstream, agent):
    async with proxy_for(upstream, load_policy("default")) as running:
        assert (await (await agent(running.url)).step()).ok
    assert not receiver.spans


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_EXPORTER", "zipkin", "OTLP alone"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "not valid"),
        ("OTEL_SERVICE_NAME", "without the extra", "pip install '.[otel]'"),
    ],
)
async def test_traces_are_off_when_they_are_unwanted_or_impossible(receiver, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    if "otel" in cause:
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with capture_logs() as logged:
        async with exporting() as tracer:
            assert tracer is None
    assert [cause in line["cause"] for line in logged if line["event"] == "traces_off"] == [True] * bool(cause)
