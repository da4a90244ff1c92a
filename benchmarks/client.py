"""One conversation. Only the exchange is timed: a body is built before the clock starts, and read after it stops."""

import random
import time

import orjson

from benchmarks import histories

_SHELL = {"type": "function", "name": "shell", "parameters": {"type": "object", "properties": {}}}
_FIELDS = {"model": "bench-model", "instructions": "You are a careful engineer.", "tools": [_SHELL]}
_STYLES = {
    "history": {"stream": True, "store": False},
    "stored": {"stream": True},
    "chain": {"stream": True},
    "websocket": {"type": "response.create", "store": False},
}
_FINAL = ('"response.completed"', '"response.failed"', '"error"')


class BenchmarkError(Exception):
    """A target did not do what the case set out to measure."""


class Conversation:
    def __init__(self, target, items, style="history"):
        self._target, self._style, self._rng = target, style, random.Random(items[0])
        self._items, self._previous, self._socket = bytearray(b",".join(items)), {}, None
        self.window = "0"  # the checkpoint that Foldline last used

    def body(self):
        return b'%b,"input":[%b]}' % (orjson.dumps(_FIELDS | _STYLES[self._style] | self._previous)[:-1], self._items)

    def move_to(self, target):
        self._target = target

    def add(self, items):
        self._items += b",".join([b"", *items])

    async def step(self, headers=None, size=600):
        """Milliseconds for one step. The history then grows by the model's call and `size` bytes of result."""
        body = self.body()
        if self._style == "websocket" and self._socket is None:
            self._socket = await self._target.session.ws_connect(f"{self._target.url}/responses", max_msg_size=0)
        started = time.perf_counter()
        final = await (self._post(body, headers) if self._socket is None else self._exchange(body.decode()))
        elapsed = 1_000 * (time.perf_counter() - started)
        self._continue(orjson.loads(final), size)
        return elapsed

    async def open(self, body, headers=None):
        answer = await self._target.session.post(
            f"{self._target.url}/responses", data=memoryview(body), headers=headers
        )
        if answer.status != 200:
            raise BenchmarkError(f"status {answer.status}: {(await answer.text())[:200]}")
        return answer

    async def _post(self, body, headers):
        answer = await self.open(body, headers)
        self.window = answer.headers.get("x-foldline-window")
        if self._target.is_foldline and self.window is None:
            raise BenchmarkError("the request passed Foldline's engine by")
        return (await answer.read()).rpartition(b"\ndata: ")[2]

    async def _exchange(self, frame):
        await self._socket.send_str(frame)
        while not (event := await self._socket.receive_str())[8:].startswith(_FINAL):
            pass
        return event

    def _continue(self, final, size):
        if final["type"] != "response.completed" or (call := final["response"]["output"][-1])["name"] != "shell":
            raise BenchmarkError(f"the response ended in {str(final)[:200]}")
        result = histories.result(call["call_id"], histories.code(self._rng, size))
        if self._style in ("chain", "websocket"):
            self._items, self._previous = result, {"previous_response_id": final["response"]["id"]}
        else:
            self._items += b",%b,%b" % (orjson.dumps(call), result)
