"""Foldline inside someone's own mitmproxy.

The engines have a thread and a loop of their own: mitmproxy's loop starts tasks eagerly, and when it reloads a script
it calls these hooks without awaiting them.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Thread

from mitmproxy import addonmanager, ctx

from foldline import logs
from foldline.errors import ConfigError
from foldline.server import process
from foldline.server.app import Options
from foldline.server.intercept.addon import Redirect
from foldline.server.intercept.routes import bases_for, routes_of


class Foldline(Redirect):
    """The addon as a mitmproxy script. It reads mitmproxy's options, and runs the engines in a thread."""

    def __init__(self) -> None:
        super().__init__([])  # the options aren't known yet
        self._stop: Future[None] = Future()
        self._thread: Thread | None = None

    def load(self, loader: addonmanager.Loader) -> None:
        loader.add_option("foldline_upstream", Sequence[str], bases_for([]), "An API's base URL. Repeat for more.")
        loader.add_option("foldline_window", int, 0, "The most input tokens that the upstream accepts. 0 discovers it.")
        loader.add_option("foldline_store", str, "", "A SQLite file or a postgresql:// URL.")
        loader.add_option("foldline_policy", str, Options.policy, "A preset or a TOML file.")

    def running(self) -> None:
        _configure_logs()
        try:
            self._start()
        except ConfigError as error:
            logging.error("foldline: %s", error)  # at startup, mitmproxy then exits

    def _start(self) -> None:
        given = ctx.options
        if given.foldline_window and given.foldline_window < 256:
            raise ConfigError("foldline_window must be 256 or more")
        self.routes = routes_of(bases_for(given.foldline_upstream))
        hosts = dict.fromkeys([*given.allow_hosts, *(route.pattern for route in self.routes)])
        given.update(**self.settings | {"allow_hosts": list(hosts)})
        options = Options(
            window=given.foldline_window or None, store=given.foldline_store, policy=given.foldline_policy
        )
        ports = [address[1] for address in ctx.master.addons.get("proxyserver").listen_addrs()]
        started: Future[None] = Future()
        self._thread = Thread(target=lambda: process.run(self._serve(options, ports, started)), daemon=True)
        self._thread.start()
        started.result()
        logging.info("Foldline governs %s", ", ".join(str(route.base) for route in self.routes))

    async def _serve(self, options: Options, ports: list[int], started: Future[None]) -> None:
        try:
            async with self.engines(options, ports):
                started.set_result(None)
                await asyncio.wrap_future(self._stop)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    def done(self) -> None:
        if self._thread and self._thread.is_alive():
            self._stop.set_result(None)
            self._thread.join()


def _configure_logs() -> None:
    """Foldline's own; the libraries' stay with mitmproxy."""
    root = logging.getLogger()
    handlers, level = root.handlers.copy(), root.level
    logs.configure()
    root.handlers = handlers
    root.setLevel(level)
