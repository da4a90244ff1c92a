"""Real `foldline serve` processes in milliseconds: each is forked from one that has the imports and the vocabulary."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.proxies import clean_environment, eventually


@dataclass
class Server:
    pid: int
    stderr: Path
    url: str = ""
    ended: bool = False  # from then on, its id may be another process's

    @property
    def is_running(self):
        return Path(f"/proc/{self.pid}").exists()

    def workers(self):
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        return [int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    def limit(self, kind, value):
        for pid in (self.pid, *self.workers()):
            resource.prlimit(pid, kind, (value, resource.RLIM_INFINITY))

    async def signal(self, number):
        """Returns once the process has ended. One that hangs is killed, and fails the test."""
        if not self.ended and self.is_running:
            os.kill(self.pid, number)
            try:
                await eventually(lambda: not self.is_running)
            except TimeoutError:
                os.kill(self.pid, signal.SIGKILL)
                raise
        self.ended = True


class Nursery:
    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command, root = [sys.executable, "-m", "tests.faults.nursery"], Path(__file__).parents[2]
        self._parent = subprocess.Popen(command, cwd=root, env=clean_environment(), **pipes)
        return self

    def __exit__(self, *exception):
        self._parent.communicate()

    async def serve(self, arguments, stdout, stderr):
        stdout.touch()
        print(json.dumps([str(each) for each in (stdout, stderr, *arguments)]), file=self._parent.stdin)
        server = Server(int(self._parent.stdout.readline()), stderr)
        await eventually(lambda: stdout.read_text().endswith("\n") or not server.is_running, 60)
        assert server.is_running, stderr.is_file() and stderr.read_text()
        server.url = re.search(r"http://\S+", stdout.read_text())[0]
        return server


def _fork_on_request():
    import foldline.server.process  # noqa: F401
    from foldline.cli.main import main
    from foldline.codec import tokens

    tokens.encoding()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none lingers as a zombie
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        stdout, stderr, *arguments = json.loads(line)
        for number, path in ((1, stdout), (2, stderr)):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY), number)
        sys.argv = ["foldline", "serve", *arguments]
        main()


if __name__ == "__main__":
    _fork_on_request()
