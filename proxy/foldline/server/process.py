"""The proxy as a process: its event loop, signals and workers."""

import asyncio
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import structlog

from foldline import logs
from foldline.errors import ConfigError
from foldline.policy import PolicySource
from foldline.server.app import Options, dashboard_link, listen, origin_of, serving, token_for
from foldline.store import open_store
from foldline.upstream.client import parse_base
from foldline.upstream.router import ANTHROPIC, OPENAI, anthropic_base

log = structlog.get_logger()
T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RESTART_SECONDS = 0.5


def run(main: Coroutine[Any, Any, T]) -> T:
    # While a thread parses a large history, the loop should get its turn often.
    sys.setswitchinterval(0.0005)
    # glibc maps fresh pages for any block larger than the largest yet freed, and a growing history is always that.
    # Freeing one of its greatest such size now, untouched, halves the time to receive a 10 MB body.
    bytes(31 << 20)
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def allow_many_files() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1,024 files or fewer."""
    if sys.platform != "win32":
        import resource

        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if most == resource.RLIM_INFINITY else min(most, 1 << 20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, wanted), most))


async def until_stopped(ready: Callable[[], object] = lambda: None) -> None:
    """Calls `ready`, and returns at the first signal to stop. A second Ctrl-C ends the process at once."""
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopped.set))
    gc.set_threshold(20_000)  # a step leaves few cycles, and a collection walks the cached histories
    gc.freeze()  # the vocabulary and the modules need never be scanned again
    ready()
    await stopped.wait()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log.info("stopping")


def announce(url: str, upstream: str, lines: list[str], dashboard: str) -> None:
    """Standard output gets only what a shell can read."""
    log.info("listening", url=url, upstream=upstream)
    secret = [f"# Dashboard: {dashboard}"] if sys.stdout.isatty() else []  # the token stays out of collected logs
    print("\n".join([*lines, *secret]), flush=True)


def serve(options: Options, workers: int, log_level: str) -> None:
    logs.configure(log_level)
    upstream = str(parse_base(options.upstream or OPENAI).with_query(None))
    anthropic_base(options.anthropic_upstream or ANTHROPIC)
    PolicySource(options.policy)
    allow_many_files()
    with listen(options.host, options.port) as listener:
        origin = origin_of(listener)
        with closing(open_store(options.store)) as store:
            link = dashboard_link(origin, token_for(options, store))
        exports = [f"export OPENAI_BASE_URL={origin}/v1"]
        # With --upstream alone, pasting this line would send an Anthropic key to whatever that is.
        if options.anthropic_upstream or not options.upstream:
            exports.append(f"export ANTHROPIC_BASE_URL={origin}")
        ready = partial(announce, f"{origin}/v1", upstream, exports, link)
        if workers == 1:
            run(_serve(options, listener, ready))
        else:
            _Supervisor(options, listener, log_level).keep(workers, ready)


async def _serve(options: Options, listener: socket.socket, ready: Callable[[], object]) -> None:
    async with serving(options, listener):
        await until_stopped(ready)


def _worker(options: Options, listener: socket.socket, log_level: str, parent: Connection) -> None:
    def ready() -> None:
        with suppress(OSError):  # a parent that is gone is noticed below
            parent.send_bytes(b"")
        loop = asyncio.get_running_loop()

        def orphaned() -> None:
            loop.remove_reader(parent.fileno())
            signal.raise_signal(signal.SIGTERM)

        loop.add_reader(parent.fileno(), orphaned)

    logs.configure(log_level)
    try:
        run(_serve(options, listener, ready))
    except ConfigError as error:
        log.error("worker_not_started", cause=str(error))
        sys.exit(2)


class _Supervisor:
    """Replaces a worker that dies. Workers stop when their pipe closes, so none outlives this process."""

    def __init__(self, options: Options, listener: socket.socket, log_level: str) -> None:
        self._listener, self._arguments = listener, (options, listener, log_level)
        self._workers: dict[BaseProcess, Connection] = {}

    def keep(self, count: int, ready: Callable[[], None]) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        with tempfile.TemporaryDirectory(prefix="foldline-metrics-") as counters:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = counters
            try:
                with suppress(KeyboardInterrupt):
                    self._start_all(count)
                    ready()
                    self._replace_the_dead()
            finally:
                self._stop_all()

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with theirs:
            worker = context.Process(target=_worker, args=(*self._arguments, theirs))
            worker.start()
        self._workers[worker] = ours
        return ours

    def _start_all(self, count: int) -> None:
        for pipe in [self._start() for _ in range(count)]:
            try:
                pipe.recv_bytes()
            except EOFError:
                raise ConfigError("a worker could not start; the log says why") from None

    def _replace_the_dead(self) -> None:
        while wait([worker.sentinel for worker in self._workers]):
            time.sleep(_RESTART_SECONDS)
            for dead in [worker for worker in self._workers if not worker.is_alive()]:
                log.error("worker_died", exit_code=dead.exitcode)
                self._workers.pop(dead).close()
                self._start()

    def _stop_all(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a repeated one must not cut the streams' grace short
        self._listener.close()
        for pipe in self._workers.values():
            pipe.close()
        try:
            for worker in self._workers:
                worker.join()
        finally:  # a second Ctrl-C
            for worker in self._workers:
                worker.kill()
