import random

import pytest

from foldline.context.sampling import likely_tokens
from foldline.formats.items import total_tokens, uncounted_bytes
from foldline.formats.responses.items import ResponsesItem, message

TEXTS = ["plain words go here ", "x=f(a[1],b);", "日本語の文章です。", "9f8e7d6c5b4a ", " " * 30]


def results(dice, size, longest):
    items = []
    while size > 0:
        text = dice.choice(TEXTS) * dice.randrange(1, longest)
        items.append(ResponsesItem.of({"type": "function_call_output", "call_id": f"c{size}", "output": text}))
        size -= items[-1].size
    return items


def test_a_short_history_is_counted_exactly():
    items = results(random.Random(0), 200_000, 200)
    assert likely_tokens(items) == total_tokens(items)


@pytest.mark.parametrize("longest", [30, 300])
def test_a_long_history_is_sized_from_a_few_of_its_items(longest):
    items = [message("Do it. " * 5_000), *results(random.Random(longest), 1_500_000, longest)]
    likely = likely_tokens(items)
    assert sum(not uncounted_bytes([item]) for item in items) <= 130
    assert likely == pytest.approx(total_tokens(items), rel=0.2)
    assert likely_tokens(items) == likely


def test_large_items_and_what_lies_between_them_are_never_missed():
    large = ResponsesItem.of({"type": "function_call_output", "call_id": "c", "output": "a word " * 200_000})
    items = [*results(random.Random(1), 2_000, 30), large]
    assert likely_tokens(items) == total_tokens(items)
