"""Seeded histories, as encoded items. No two steps are alike, so no cache of Foldline's is flattered."""

import base64
import io
import random

import orjson
from PIL import Image

_WORDS = "cache size timeout user value parse line file result index token read write error config path open"
_JAPANESE = "設定 ファイル を 読み込み ました 。 テスト が 失敗 し 、 原因 は 値 の 型 です 修正 確認 ください"


def code(rng, size=2_000):
    def line():
        a, b, c, d = rng.choices(_WORDS.split(), k=4)
        return f'    {a}_{b} = {c}("{d}", {rng.randrange(1_000)})  # the {b} of each {c}\n'

    return "".join(line() for _ in range(size // 56 + 1))


def japanese(rng):
    return "\n".join("".join(rng.choices(_JAPANESE.split(), k=24)) for _ in range(12))


def image(rng):
    png = io.BytesIO()
    Image.frombytes("L", (256, 256), rng.randbytes(256 * 256)).save(png, "PNG", compress_level=0)
    return [{"type": "input_image", "image_url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}]


def screenshot_step(rng):
    """A click, and the screen after it: a PNG of 375 KB."""
    png, call_id = io.BytesIO(), f"call_{rng.getrandbits(64):x}"
    Image.frombytes("L", (750, 500), rng.randbytes(750 * 500)).save(png, "PNG", compress_level=0)
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    screen = {"type": "computer_screenshot", "image_url": url}
    call = {"type": "computer_call", "call_id": call_id, "action": {"type": "click", "x": rng.randrange(750), "y": 9}}
    return [orjson.dumps(call), orjson.dumps({"type": "computer_call_output", "call_id": call_id, "output": screen})]


def tiny(rng):
    return str(rng.randrange(1_000))


def result(call_id, output):
    return orjson.dumps({"type": "function_call_output", "call_id": call_id, "output": output})


def history(seed, *, size=float("inf"), count=float("inf"), output=code):
    """A task, then tool steps up to `size` bytes or `count` items."""
    rng = random.Random(seed)
    items, total = [orjson.dumps({"role": "user", "content": f"Fix the failing test, number {seed}."})], 0
    while total < size and len(items) < count:
        call_id, arguments = f"call_{rng.getrandbits(64):x}", f'{{"command":"cat src/part_{len(items)}.py"}}'
        call = orjson.dumps({"type": "function_call", "call_id": call_id, "name": "shell", "arguments": arguments})
        items += [call, result(call_id, output(rng))]
        total += len(items[-2]) + len(items[-1])
    return items
