"""A fault of Foldline's own is logged for what it is, and stops neither its chores nor a request."""

import asyncio

import aiohttp
import pytest
import structlog

from foldline.policy import PolicySource
from foldline.store import Store
from tests.behaviour.helpers import checkpoint_in, policy, until_compacted
from tests.behaviour.operating import Operator
from tests.support.proxies import eventually
from tests.support.upstream import SUMMARY, error_answer


@pytest.fixture
def logged():
    with structlog.testing.capture_logs() as lines:
        yield lines


def errors(logged):
    return [line for line in logged if line["log_level"] == "error" and "ZeroDivisionError" in str(line)]


def statuses(logged):
    return [line["status"] for line in logged if line["event"] == "request"]


def fail_once(monkeypatch, owner, name):
    """Gives the list of the calls so far."""
    calls, original = [], getattr(owner, name)

    def failing(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 1:
            raise ZeroDivisionError
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    return calls


@pytest.mark.expects_fault("foldline")
class TestWithAFaultOfItsOwn:
    async def test_housekeeping_goes_on_after_a_failed_pass(self, start, logged, monkeypatch, tmp_path):
        _, client = await start()
        passes = fail_once(monkeypatch, PolicySource, "refresh")
        await eventually(lambda: passes)
        await client.step()
        await eventually(lambda: len(passes) > 3, 10)
        assert len(errors(logged)) == 1
        assert (await Operator(tmp_path).usage())["turns"] == 1

    async def test_a_failed_expiry_is_logged(self, start, logged, monkeypatch):
        fail_once(monkeypatch, Store, "expire")
        _, client = await start()
        assert len(await eventually(lambda: errors(logged), 10)) == 1
        await client.step()

    @pytest.mark.parametrize("transport", ["history", "history_plain", "bridged"])
    async def test_its_own_500_is_logged_as_500(self, start, upstream, logged, monkeypatch, transport):
        connect = aiohttp.TCPConnector.connect

        def failing(connector, request, *arguments, **options):
            if request.url.port == upstream.port:
                raise ZeroDivisionError
            return connect(connector, request, *arguments, **options)

        running, client = await start(transport)
        await client.step()
        monkeypatch.setattr(aiohttp.TCPConnector, "connect", failing)
        reply = await client.step(check=False)
        assert (reply.status, reply.error["code"]) == (500, "foldline_error")
        await running.flush()
        assert statuses(logged) == [200, 500]


async def test_a_client_that_leaves_is_logged_as_499(start, upstream, logged):
    upstream.script = lambda call: asyncio.Event().wait()
    _, client = await start("history_plain")
    step = asyncio.create_task(client.step())
    await eventually(lambda: upstream.turns)
    step.cancel()
    assert await eventually(lambda: statuses(logged)) == [499]


@pytest.mark.parametrize(("longest_wait", "is_summarised"), [(0.5, False), (60, True)])
async def test_the_producers_of_a_request_share_one_deadline(start, upstream, monkeypatch, longest_wait, is_summarised):
    """Each of the three takes less than the shorter wait, and only the last one works."""

    async def slowly(call):
        if call.body and call.purpose != "turn":
            await asyncio.sleep(0.2)
            return None if call.purpose == "summary" else error_answer(400)
        return None

    monkeypatch.setattr("foldline.compaction.fallback.LONGEST_WAIT", longest_wait)
    upstream.intercept = slowly
    _, client = await start(policy=policy('producer = "auto"'))
    await until_compacted(client, upstream)
    assert checkpoint_in(upstream.turns[-1])
    assert (SUMMARY in checkpoint_in(upstream.turns[-1])) == is_summarised
