"""Images are counted by the rule of the request's model."""

import pytest

from foldline.formats.items import image_surplus
from foldline.formats.openai import scales_images
from tests.support import items
from tests.support.responses import Item


def pictured(width, height, detail):
    part = {name: value for name, value in items.image(width, height, detail).items() if value}
    return {"role": "user", "content": [part]}


@pytest.mark.parametrize(
    ("model", "detail", "patches"),
    [
        *[(model, "auto", 30_000) for model in ("gpt-5.6", "gpt-5.6-sol", "openai/gpt-5.10", "gpt-6")],
        *[(model, "auto", 2_500) for model in ("gpt-5.5", "gpt-5-2025-08-07", "gpt-35-turbo", "test-model")],
        ("gpt-5.6", None, 30_000),
        ("gpt-5.6", "original", 30_000),
        ("gpt-5.6", "high", 2_500),
        ("gpt-5.5", None, 2_500),
        ("gpt-5.5", "original", 10_000),
    ],
)
def test_foldline_and_the_simulator_cap_an_image_as_its_model_does(model, detail, patches):
    message = pictured(6_400, 6_400, detail)
    item = Item.of(message)
    assert item.tokens - image_surplus([item]) * scales_images(model) == 4 + patches * 6 // 5
    assert items.input_tokens({"model": model, "input": [message]}) == 7 + patches * 6 // 5


def test_an_item_knows_its_images_and_its_inline_bytes():
    inline, remote = items.image(), {"type": "input_image", "image_url": "https://example.com/a.png"}
    others = [{"type": "input_file", "file_data": "AAAA"}, {"type": "input_audio", "input_audio": {"data": "AA"}}]
    assert Item.of({"role": "user", "content": [inline, remote, *others]}).media == (2, len(inline["image_url"]) + 6)
    assert Item.of({"type": "image_generation_call", "id": "ig_1", "result": "AAAA"}).media == (1, 4)
    assert Item.of(items.user("What is an input_image?")).media == (0, 0)


@pytest.mark.parametrize(("model", "compacts"), [("gpt-5.6", True), ("gpt-5.5", False)])
async def test_large_screenshots_fill_only_a_newer_models_window(upstream, proxy, agent, model, compacts):
    """Eight of them are 78,000 tokens to the one model, and 24,000 to the other."""
    client = await agent((await proxy(window=60_000)).url, model=model)
    steps = [items.tool_step([items.image(3_840, 2_160, "auto")], reasoned=False) for _ in range(8)]
    reply = await client.send(items.user("Look."), *(item for step in steps for item in step))
    assert (reply.headers["x-foldline-window"] != "0") == compacts
    assert all(items.input_tokens(call.body) <= 60_000 for call in upstream.calls if call.body)
