"""Fixtures. Every proxy that they start has the test's own loopback upstream and a store in its own folder."""

import contextlib
import gc
import itertools
import os
import signal

import pytest

from tests.support import guard
from tests.support.agent import Agent
from tests.support.proxies import served
from tests.support.upstream import FakeUpstream


def pytest_configure(config):
    # A script's `&` starts pytest with SIGINT ignored, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "opt_in(variable): runs only if that environment variable is set")
    config.addinivalue_line("markers", "also_through(way, **parameters): see tests/faults/conftest.py")
    config.addinivalue_line("markers", "expects_fault(*parts): may cause a fault in 'store' or in 'foldline' itself")


def pytest_collection_finish():
    # The SDKs that tests import make millions of objects, which every full collection would walk again.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    unwanted = [item for item in items if any(not os.environ.get(mark.args[0]) for mark in item.iter_markers("opt_in"))]
    config.hook.pytest_deselected(items=unwanted)
    items[:] = [item for item in items if item not in unwanted]


def _forbid_skip(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("FOLDLINE_NO_SKIPS") == "1":
        report.outcome, report.longrepr = "failed", f"FOLDLINE_NO_SKIPS=1 forbids this skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    if report.when == "call":
        guard.watch(report.capstderr)  # from processes that inherit it
    return _forbid_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


@pytest.fixture(autouse=True)
def no_hidden_fault(request):
    """Set up first, so it checks once every proxy has stopped."""
    watching = guard.Guard()
    yield
    expected = [part for mark in request.node.iter_markers("expects_fault") for part in mark.args]
    if found := watching.faults(expected):
        advice = "Foldline met a fault. If the test means to cause it, mark it `expects_fault(part)`."
        pytest.fail("\n".join([advice, *found[:10]]), pytrace=False)


@pytest.fixture
async def upstream():
    """The strict fake API, with no window until the test sets one."""
    async with FakeUpstream() as fake:
        yield fake
    if fake.crashes:
        raise fake.crashes[0]


@pytest.fixture
async def stack(upstream):
    """Closes what a test started, newest first, before the upstream."""
    async with contextlib.AsyncExitStack() as opened:
        yield opened


@pytest.fixture
def proxy(upstream, stack, tmp_path):
    """`await proxy(window=8000, policy=..., **options)` starts Foldline in this process.

    `policy` is a preset's name, a path, a Policy or TOML text. The proxies of one test share a store unless `store`
    names another. The fake gets the same window, unless it has one already.
    """
    numbers = itertools.count()

    async def start(window=8000, policy="default", **options):
        from foldline.server.app import Options, serving

        if isinstance(policy, str) and "=" in policy:
            path = tmp_path / f"policy-{next(numbers)}.toml"
            path.write_text(policy, encoding="utf-8")
            policy = path
        upstream.window = upstream.window or window
        options = {"upstream": upstream.url, "port": 0, "store": str(tmp_path / "store.db")} | options
        policy = os.fspath(policy) if isinstance(policy, os.PathLike) else policy
        return await stack.enter_async_context(serving(Options(window=window, policy=policy, **options)))

    return start


@pytest.fixture
def serve(upstream, stack, tmp_path, tmp_path_factory):
    """`await serve("--window", 8000, env={...})` starts a real `foldline serve`, on the same store as `proxy`."""

    async def start(*arguments, env=None):
        arguments = ("--store", tmp_path / "store.db", *arguments)
        return await stack.enter_async_context(
            served(upstream.url, tmp_path_factory.mktemp("serve"), *arguments, env=env)
        )

    return start


@pytest.fixture
def agent(stack):
    """`await agent(url, transport="history", **options)` makes an `Agent`."""
    return lambda *arguments, **options: stack.enter_async_context(Agent(*arguments, **options))
