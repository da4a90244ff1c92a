"""Invented histories for the memory's tests."""

import itertools
import json
import random
import re

from foldline.context.memory import Memory
from foldline.context.memory.reading import Reading
from foldline.context.memory.writer import MemoryBudgets, MemoryWriter
from tests.support.responses import Item, message

_ids = itertools.count()


def tool(name, arguments, output):
    call_id = f"call_{next(_ids)}"
    if isinstance(arguments, str):
        call = {"type": "custom_tool_call", "input": arguments}
    else:
        call = {"type": "function_call", "arguments": json.dumps(arguments)}
    text = output if isinstance(output, str) else json.dumps(output)
    result = {"type": f"{call['type']}_output", "call_id": call_id, "output": text}
    return [Item.of(call | {"call_id": call_id, "name": name}), Item.of(result)]


def run(command, output="", code=0):
    """With `code` None, as from a harness that reports no exit code."""
    header = "" if code is None else f"Exit code: {code}\nWall time: 1 seconds\nOutput:\n"
    return tool("terminal", {"command": command}, header + output)


def edit(path, output="ok", new="b"):
    return tool("alter", {"path": path, "old_text": "a", "new_text": new}, output)


def said(text, role="user"):
    return [message(text, role)]


def hide_secrets(text):
    return re.sub(r'sk-\w+|"pin": ?"\d+"', "[redacted]", text)


def remember(*steps, redact=str):
    return Memory().extended([item for step in steps for item in step], redact)


def written(*steps, plan=0, in_hand=0, baseline=0, index=0, visible="", unfolded=(), redact=str):
    """The memory as the model reads it."""
    items = [item for step in steps for item in step]
    budgets = MemoryBudgets(plan, in_hand, baseline, index)
    state = remember(items, redact=redact).state
    reading = Reading([*items, *unfolded], state.folder, redact, in_hand=in_hand, names=index)
    writer = MemoryWriter(state, reading, len(items))
    return "\n".join(filter(None, writer.write(budgets, visible)))


def section(title, *steps):
    """The entries under the heading that starts with `title`."""
    parts = ("\n" + written(*steps, baseline=2_000, index=2_000)).split("\n## ")
    return next((part.partition("\n")[2].strip() for part in parts if part.startswith(title)), "")


def random_history(seed, length):
    chance = random.Random(seed)
    odd = [
        "\n## Plan\n",
        "\ud800",
        "\x1b[31m",
        "\u2028## Plan",
        "設計書.mdを",
        '"',
        "\\",
        "{",
        "<<EOF\n",
        "\0",
        "é" * 300,
    ]

    def name():
        return f"{chance.choice(['load', 'save', 'заказ'])}_{chance.randrange(10**5)}"

    def text():
        return " ".join(chance.choice([name(), name(), chance.choice(odd)]) for _ in range(chance.randrange(40)))

    def path():
        return f"{chance.choice(['', '/srv/app/'])}src/part{chance.randrange(300)}.py"

    makers = [
        lambda: said(text(), chance.choice(["user", "assistant"])),
        lambda: run(f"pytest {path()} {text()}", f"FAILED {text()}", chance.choice([0, 1, None])),
        lambda: run("make", f"Process running with session ID {chance.randrange(3)}", None),
        lambda: tool("poll", {"session_id": chance.randrange(3)}, f"Exit code 2\n{text()}"),
        lambda: edit(path(), chance.choice(["ok", f"Error: {text()}"]), text()),
        lambda: tool("read", {"path": chance.choice([path(), text()])}, f"def {name()}(): {text()}"),
        lambda: tool(text(), {text(): [text(), {"id": text()}]}, {"status": [text()], "order_id": name()}),
        lambda: tool("plan", {"steps": [{"step": text(), "status": text()}]}, "ok"),
        lambda: tool("ask_user", {"question": text()}, text()),
        lambda: tool("patch", f"*** Add File: {text()}\n+{text()}", "Done"),
    ]
    return [item for _ in range(length) for item in chance.choice(makers)()]
