"""In every format, a body that is joined with the cache of the step before is the body that is joined afresh."""

import json
import random

import pytest

from foldline.formats.chat import joining
from foldline.formats.join_cache import JoinCache
from foldline.formats.messages import markers
from foldline.formats.registry import FORMATS

TEXT = {"type": "text", "text": "Words."}
MARKED = TEXT | {"cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": "t", "name": "shell", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
CALL = {"id": "c", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
PLAIN = [{"role": role, "content": "Words."} for role in ("user", "user", "assistant", "assistant", "system")]
ELEMENTS = {
    "responses": [*PLAIN, {"type": "function_call_output", "call_id": "c", "output": "ok"}],
    "chat": [
        *PLAIN,
        {"role": "assistant", "content": "Words.", "tool_calls": [CALL, CALL]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        *[{"role": "tool", "tool_call_id": "c", "content": "ok"}] * 3,
    ],
    "messages": [
        *PLAIN,
        *({"role": "assistant", "content": blocks} for blocks in ([USE], [TEXT, USE])),
        *({"role": "user", "content": blocks} for blocks in ([RESULT], [RESULT, TEXT], [MARKED])),
        {"role": "system", "content": [TEXT], "output_config": {"effort": "low"}},
    ],
}
THOUGHT = {"role": "assistant", "content": "Words.", "reasoning_content": "Hm."}


def some(dice, name, count):
    values = [THOUGHT if name == "chat" and dice.random() < 0.02 else dice.choice(ELEMENTS[name]) for _ in range(count)]
    return [item for value in values for item in FORMATS[name].split(json.dumps(value).encode(), value)]


def replacement(dice, name):
    kept = [item for item in some(dice, name, dice.randint(0, 8)) if dice.random() < 0.8]
    if name == "messages":
        return markers.marked(kept, len(kept), markers.BRIEF)
    return joining.arranged(kept, []) if name == "chat" else kept


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("seed", range(20))
def test_a_history_that_grows_is_cut_and_is_compacted_is_joined_alike(name, seed):
    dice, cache, items = random.Random(seed), JoinCache(), []
    envelope = FORMATS[name].envelope({"model": b'"m"'}, {"model": "m"}, 1)
    for _ in range(60):
        if (move := dice.random()) < 0.1:
            items = replacement(dice, name) + items[-dice.randint(1, 4) :]
        elif move < 0.25:
            items = items[: -dice.randint(1, 4)]
        items = items + some(dice, name, dice.randint(0, 3))
        plain = envelope.body(items, {}, Uncached())
        assert envelope.body(items, {}, cache) == plain


class Uncached:
    def joined(self, items, join, keep_together=0):
        return join(items)


def test_only_the_newest_step_is_joined_again():
    chat, cache, items, counts = FORMATS["chat"], JoinCache(), [], []

    def join(run):
        counts[-1] += len(run)
        return [item.raw for item in run]

    for _ in range(10):
        items = [*items, chat.message("Go on."), chat.message("Done.", "assistant")]
        counts.append(0)
        assert cache.joined(items, join) == [item.raw for item in items]
    assert max(counts) == 3


def test_a_join_that_fails_costs_the_next_request_nothing():
    chat, cache = FORMATS["chat"], JoinCache()
    items, other = ([chat.message(text), chat.message("Done.", "assistant")] for text in ("Go on.", "Too large."))

    def join(run):
        if other[0] in run:
            raise MemoryError
        return [item.raw for item in run]

    cache.joined(items, join)
    with pytest.raises(MemoryError):
        cache.joined(other, join)
    assert cache.joined(items, join) == [item.raw for item in items]
