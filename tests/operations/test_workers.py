"""`--workers 2` on one SQLite file. A test picks the worker for a connection by pausing the other."""

import asyncio
import os
import signal
from itertools import pairwise

from tests.operations.helpers import (
    IN_ORDER,
    STEP,
    WINDOW,
    Gate,
    children,
    get,
    is_running,
    policy_file,
    samples,
    total,
    workers,
)
from tests.support.proxies import eventually
from tests.support.upstream import SUMMARY


async def sessions_by_worker(server, agent):
    """For each worker, a session whose one connection it holds."""
    sessions = []
    for other in workers(server):
        client = await agent(server.url)
        os.kill(other, signal.SIGSTOP)
        try:
            await client.request("GET", "/models")
        finally:
            os.kill(other, signal.SIGCONT)
        sessions.append(client.session)
    assert len(sessions) == 2
    return sessions


async def by(session, client, **options):
    own, client.session = client.session, session
    try:
        return await client.step(STEP, **options)
    finally:
        client.session = own


async def test_workers_share_checkpoints_chains_summaries_and_totals(serve, upstream, agent, tmp_path):
    upstream.window = WINDOW
    server = await serve("--workers", 2, "--window", WINDOW, "--policy", policy_file(tmp_path))
    sessions = await sessions_by_worker(server, agent)
    for transport in ("chain", "history"):
        client, paid = await agent(server.url, transport, key=transport), len(upstream.summaries)
        replies = [await by(sessions[step % 2], client) for step in range(24)]
        windows = [reply.headers.get("x-foldline-window") for reply in replies]
        changes = sum(earlier != later for earlier, later in pairwise(windows))
        assert len(upstream.summaries) - paid == len(set(windows)) - 1 == changes >= 3

    upstream.summarise, paid = (gate := Gate(SUMMARY)), len(upstream.summaries)
    twins = [await agent(server.url, key="history") for _ in sessions]
    for twin in twins:
        twin.history = list(client.history)
    stalls = total(await samples(server), "foldline_stalls_total")
    pairs = zip(sessions, twins, strict=True)
    both = asyncio.gather(*(by(*pair, headers={"x-foldline-compact": "now"}) for pair in pairs))
    while total(await samples(server), "foldline_stalls_total") < stalls + 2:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    gate.opened.set()
    # They share the summary. Each sizes the rest by the token ratio that it has seen, so the ids may differ.
    assert {reply.headers["x-foldline-window"] for reply in await both}.isdisjoint(windows)
    assert (len(upstream.summaries), upstream.refusals) == (paid + 1, [])

    for session in sessions:
        await (await session.get(f"{server.url}/models")).read()  # after its last request has been counted
    found = await samples(server)
    assert all(sample.name.startswith("foldline_") for sample in found)
    assert total(found, "foldline_requests_total") == len(upstream.turns) == 50
    assert total(found, "foldline_tokens_total", kind="input") == sum(call.tokens for call in upstream.calls)


async def test_a_quota_holds_across_workers_and_they_live_and_die_with_the_supervisor(serve, upstream, agent, tmp_path):
    server = await serve("--workers", 2, "--policy", policy_file(tmp_path, IN_ORDER + "quota.account = 1"))
    first, second = await sessions_by_worker(server, agent)
    client = await agent(server.url)
    await by(first, client)
    assert (await by(second, client, check=False)).status == 429

    while total(await samples(server), "foldline_requests_total") < 2:
        pass
    lost, kept = workers(server)
    os.kill(lost, signal.SIGKILL)
    assert (await get(server, "/readyz"))[0] == 200
    await eventually(lambda: "worker_died" in server.stderr.read_text() and len({*workers(server)} - {lost, kept}) == 1)
    assert total(await samples(server), "foldline_requests_total") == 2, "a dead worker's counts stay"

    family = children(server)
    await server.kill()
    await eventually(lambda: not any(map(is_running, family)), 60)
    assert "Traceback" not in server.stderr.read_text()
