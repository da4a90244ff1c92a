"""What is large is read, hashed and written in pieces, with the very result that one piece would give."""

import base64
import hashlib
import json
import sys
from contextlib import contextmanager
from unittest.mock import patch

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foldline.codec import jsonio, media, reader
from foldline.context import body_cache, body_reader
from foldline.errors import ApiError
from foldline.formats.body import read_request
from tests.faults.effort import fuzz
from tests.faults.strategies import objects, styles, typed_objects, values, wounded, written
from tests.faults.test_fuzz_requests import SEALS, maybe_wounds, meaning, moves, sequence, values_within
from tests.support.responses import RESPONSES, History, Item

small = st.integers(1, 9)


def whole(value, sort):
    """The encoding that stored fingerprints were made from."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort else 0)
    except TypeError:
        return json.dumps(value, separators=(",", ":"), sort_keys=sort, default=str).encode()


@fuzz(200)
@given(values | st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False)), st.booleans(), small)
def test_pieces_add_up_to_the_whole_encoding(value, sort, piece):
    with patch.object(jsonio, "_AT_ONCE", piece):
        assert jsonio.dumps(value, sort=sort) == whole(value, sort)
        assert jsonio.sha256(value, piece + 1) == hashlib.sha256(whole(value, True)).digest()


@fuzz()
@given(typed_objects, styles, small)
def test_a_fingerprint_does_not_depend_on_the_size_of_the_pieces(value, style, piece):
    raw = written(value, style)
    expected = hashlib.sha256(whole(Item(raw)._meaning(jsonio.loads(raw)), True)).digest()[:16]
    with patch.object(jsonio, "_AT_ONCE", piece):
        assert Item(raw).fingerprint == expected


@pytest.mark.parametrize("inmost", [[], {}, ["é"]])
def test_deep_values_change_encoder_and_are_refused_at_the_same_depths_whatever_their_size(inmost):
    for depth in range(250, 260):
        value = inmost
        for _ in range(depth - 1):
            value = [value]
        for text in ("é" * 300, "é" * 300_000):
            outer = {"text": text, "deep": value}
            assert jsonio.dumps(outer) == whole(outer, False)
            if depth < jsonio.MAX_DEPTH:
                jsonio.check_depth(outer, whole(outer, False))
            else:
                with pytest.raises(RecursionError):
                    jsonio.check_depth(outer, whole(outer, False))


def test_orjson_is_never_given_a_large_value():
    text, sizes, dumps = "a line\n" * 300_000, [], orjson.dumps

    def measured(value, **options):
        sizes.append(len(encoded := dumps(value, **options)))
        return encoded

    parts = [{"type": "input_file", "file_data": text}, *[{"type": "input_text", "text": "word " * 200}] * 2_000]
    data = json.dumps({"instructions": text, "input": [{"role": "user", "content": parts, text: 1}]}).encode()
    with patch.object(orjson, "dumps", measured):
        envelope, [span] = read_request(data, RESPONSES)
        assert span.item.with_parts(parts[:1]).value["content"] == parts[:1]
        assert Item.of(span.item.value).fingerprint == span.item.fingerprint
        assert text.upper() in Item.of({"output": text}).redacted(str.upper).text
        assert json.loads(envelope.body([span.item], {})) == json.loads(data)
    assert 0 < max(sizes) < len(text) // 4


def test_pages_are_counted_alike_wherever_a_file_is_cut():
    pdf = b"/Type /Pages x/Type /Page/Type/Page yy/Type/Pages/Type /Page"
    part = {"type": "input_file", "file_data": "data:application/pdf;base64," + base64.b64encode(pdf).decode()}
    for piece in range(4, 100, 4):
        with patch.object(media, "_FILE_PIECE", piece):
            assert media.pdf_pages(part["file_data"]) == 3


@contextmanager
def narrow_windows(size):
    with patch.object(reader, "_FIRST_WINDOW", 1), patch.object(reader, "_USUAL_WINDOW", size):
        yield


@fuzz(200)
@given(objects, st.lists(typed_objects | values, max_size=4), styles, maybe_wounds, st.integers(1, 40))
def test_a_body_reads_alike_wherever_its_windows_end(fields, items, style, wound, window):
    data = wounded(written({"input": items} | fields, style), wound)
    expected = meaning(body_reader.read_plain, data, History("account"), SEALS.absorb)[1]
    with narrow_windows(window):
        assert meaning(body_reader.read_plain, data, History("account"), SEALS.absorb)[1] == expected


@fuzz()
@given(st.lists(values | st.text(',[{"\\'), max_size=4), styles, small)
def test_the_limit_on_values_is_exact_across_pieces(items, style, piece):
    data, count = written({"input": items, "n": 1}, style), values_within({"input": items, "n": 1})
    with narrow_windows(piece), patch.object(jsonio, "_AT_ONCE", piece):
        with patch.object(jsonio, "MAX_VALUES", count):
            assert len(read_request(data, RESPONSES)[1]) == len(items)
        with patch.object(jsonio, "MAX_VALUES", count - 1), pytest.raises(ApiError, match="limit"):
            read_request(data, RESPONSES)


# Sketches


@fuzz(150)
@given(st.lists(moves, min_size=2, max_size=8))
def test_a_sketch_gives_the_request_that_the_plain_path_gives(planned):
    cache = body_cache.BodyCache(1 << 20)
    with patch.multiple(body_cache, _SKETCHED_BYTES=0, BULKY_BODY=0, BULKY_BYTES=0):
        for data in sequence(planned):
            match = cache.match(data, History("account"))
            body, sketched = meaning(body_reader.read, data, History("account"), SEALS.absorb, match)
            assert sketched == meaning(body_reader.read_plain, data, History("account"), SEALS.absorb)[1], data
            assert cache.match(data, History("another account")) is None
            if body:
                cache.remember(body, match and match.known)


def screen(name, number):
    part = {"type": "computer_screenshot", "image_url": "data:," + "A" * 100_000}
    return {"type": "computer_call_output", "call_id": f"{name}{number}", "output": part}


def parsed_in_step(cache, items):
    """How many items had to be parsed, and the cached body that spared the rest."""
    data = json.dumps({"input": items}).encode()
    match = cache.match(data, History("account"))
    with patch.object(RESPONSES, "split", side_effect=RESPONSES.split) as made:
        body = body_reader.read(data, History("account"), SEALS.absorb, match)
    assert [item.value for item in body.history.preamble + body.history.items] == items
    cache.remember(body, match and match.known)
    return made.call_count, match and match.known


@pytest.mark.parametrize("capacity", [100_000, 4_000_000], ids=["too large", "pushed out"])
def test_of_a_body_that_the_cache_cannot_hold_only_what_is_new_is_parsed(capacity):
    cache = body_cache.BodyCache(capacity)
    for count in range(12, 16):
        for name in ("one", "other"):
            parsed, known = parsed_in_step(cache, [screen(name, number) for number in range(count)])
            assert parsed == (12 if count == 12 else 1)
            assert count == 12 or not (known.data or known.history.items)


def test_more_conversations_than_the_cache_holds_whole_are_still_not_parsed_again():
    cache, reply = body_cache.BodyCache(8_000_000), {"role": "assistant", "content": "Seen."}
    parsed = [parsed_in_step(cache, [screen(name, 0), reply][:n]) for n in (1, 2) for name in range(55)]
    assert [count for count, _ in parsed] == [1] * 110
    assert all(known.sketched for _, known in parsed[55:])


def test_a_sketch_notices_a_change_of_one_byte_and_looks_past_a_clock():
    cache, items = body_cache.BodyCache(100_000), [screen("one", number) for number in range(12)]
    parsed_in_step(cache, [{"role": "developer", "content": "noon"}, *items])
    items[3]["output"]["image_url"] = "data:," + "A" * 50_000 + "B" + "A" * 49_999
    assert parsed_in_step(cache, [{"role": "developer", "content": "one o'clock"}, *items])[0] == 2


def test_neither_the_cache_nor_an_item_that_was_read_holds_on_to_a_large_body():
    cache, items = body_cache.BodyCache(100_000), [screen("one", number) for number in range(12)]
    parsed_in_step(cache, items)
    data = json.dumps({"input": items}).encode()
    unheld = sys.getrefcount(data)
    body = body_reader.read(data, History("account"), SEALS.absorb, cache.match(data, History("account")))
    cache.remember(body, None)
    kept = body.history.items[2]
    assert kept.value == items[2] and body.added == []
    del body
    assert sys.getrefcount(data) == unheld
