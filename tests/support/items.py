"""Builders for items and seeded text. Every id is fresh, and every encrypted blob is one that the fake accepts."""

import base64
import io
import random
from itertools import pairwise

from PIL import Image, PngImagePlugin

from foldline.simulator.billing import Meter, text_of
from foldline.simulator.rules import check_items
from foldline.simulator.shapes import (
    DEFAULT_FAMILY,
    assistant,
    compaction,
    function_call,
    function_output,
    function_tool,
    new_id,
    seal,
    type_of,
    user,
)

__all__ = [
    "assistant",
    "compaction",
    "function_call",
    "function_output",
    "function_tool",
    "input_tokens",
    "new_id",
    "text_of",
    "user",
]

SHELL = function_tool("shell", "Run a shell command.", "command")
_PROSE = "the value of each line is read from file and then test passed with one result in cache for this user"


def filler(tokens, seed=0):
    """Seeded text of about that many tokens."""
    words = random.Random(seed).choices(_PROSE.split(), k=tokens * 12 // 13)
    return "\n".join(" ".join(words[at : at + 12]) for at in range(0, len(words), 12))


def developer(text):
    return user(text, "developer")


def reasoning(tokens=20, family=DEFAULT_FAMILY):
    return {"type": "reasoning", "id": new_id("rs"), "summary": [], "encrypted_content": seal(tokens, family)}


def image(width=64, height=64, detail="high"):
    """A content part."""
    png = io.BytesIO()
    Image.new("1", (width, height)).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"type": "input_image", "image_url": url, "detail": detail}


def screenshot(seed, noise=0):
    """A content part of few tokens, unlike any other seed's, that weighs about `noise` bytes more as base64."""
    png, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("note", f"{seed} {random.Random(seed).randbytes(noise * 3 // 8).hex()}")
    Image.new("1", (64, 64)).save(png, "PNG", pnginfo=notes)
    return image() | {"image_url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}


def computer_step(shot):
    """A call to the computer, and the image part `shot` as its output."""
    call = {"type": "computer_call", "id": new_id("cu"), "call_id": new_id("call"), "action": {"type": "screenshot"}}
    output = {"type": "computer_screenshot", "image_url": shot["image_url"]}
    return [call, {"type": "computer_call_output", "call_id": call["call_id"], "output": output}]


def tool_step(output, command="ls", *, reasoned=True):
    """Reasoning, a call to `shell` and its output."""
    call = function_call("shell", command=command)
    return [reasoning()] * reasoned + [call, function_output(call, output)]


def history(steps, tokens=300, seed=0, task="Fix the failing test."):
    """A task and `steps` tool steps, with outputs of about `tokens` each."""
    made = (tool_step(filler(tokens, f"{seed}/{n}"), f"cat src/part_{n}.py") for n in range(steps))
    return [user(task), *(item for step in made for item in step)]


def check_rewrite(rewritten, original):
    """Raise the Refusal that `rewritten` would get from an API that wrote the model's items in `original`."""
    check_items(rewritten, followers=followers_in(original), family=None)


def followers_in(items):
    """For each reasoning item's id, the id of the item that the model wrote next."""
    return {
        item["id"]: after["id"]
        for item, after in pairwise(items)
        if type_of(item) == "reasoning" and item.get("id") and after.get("id")
    }


def input_tokens(body):
    """The size of a request that holds its whole history as a list."""
    return Meter().tokens(body, body["input"])
