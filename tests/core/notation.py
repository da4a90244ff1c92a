"""Histories written as words, so that a test shows its input and what it expects.

    U  the user's message      A   the model's message      T   its reasoning      D  a developer's message
    c1 a call with id 1        r1  the result of that call  a1  an async call      H  a call that the upstream ran

`U:300` holds about 300 tokens. A `|` marks a position, and is not an item.
"""

from foldline.context.budgets import TokenBudget
from foldline.context.history import History
from foldline.context.view import View
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.items import ResponsesItem
from foldline.policy import Budgets
from tests.support import items


def parse(text):
    return [_item(word, at) for at, word in enumerate(_words(text))]


def view_of(text):
    return View(History("account", RESPONSES).extended(parse(text)))


def marked(text, positions):
    """`text` with a bar at each of these positions, and nowhere else."""
    words = _words(text)
    for at in sorted(positions, reverse=True):
        words.insert(at, "|")
    return " ".join(words)


def room(limit, fixed=0, **budgets):
    return TokenBudget(limit, fixed, Budgets(**budgets), limit)


def _words(text):
    return text.replace("|", " ").split()


def _item(word, at):
    name, _, size = word.partition(":")
    text = f"{name} at {at}. {items.filler(int(size or 0), at)}"
    call = items.function_call("shell", command=f"cat part_{name[1:]}.py") | {"call_id": name[1:]}
    made = {
        "U": items.user(text),
        "D": items.developer(text),
        "A": items.assistant(text),
        "T": items.reasoning(),
        "H": {"type": "web_search_call", "id": items.new_id("ws")},
        "c": call,
        "a": call | {"async": True},
        "r": items.function_output(call, text),
    }
    return ResponsesItem.of(made[name[0]])
