"""The readers of requests, against the standard library's JSON and against each other."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foldline.codec import jsonio
from foldline.context import body_cache, body_reader
from foldline.errors import ApiError
from foldline.formats import steps
from foldline.formats.body import read_envelope, read_items
from foldline.formats.items import encode_items
from foldline.formats.responses import compaction_items
from foldline.responses.sealed_items import Seals
from tests.faults.effort import fuzz
from tests.faults.strategies import objects, styles, texts, typed_objects, values, wounded, wounds, written
from tests.support.responses import RESPONSES, History, Item, decode_items, message

SEALS = Seals(b"secret")
maybe_wounds = st.none() | wounds


def strict_object(data):
    """None unless `data` is a JSON object."""
    try:
        value = json.loads(data.decode(), parse_constant=lambda name: int(name))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


@fuzz(150)
@given(objects, styles, maybe_wounds)
def test_an_object_is_read_as_the_standard_library_reads_it(value, style, wound):
    data = wounded(written(value, style), wound)
    if (expected := strict_object(data)) is None:
        assert jsonio.load_object(data) == {}
        with pytest.raises(ValueError):
            jsonio.encoded_members(data)
    else:
        assert jsonio.load_object(data) == expected
        assert json.loads(jsonio.join_object(jsonio.encoded_members(data))) == expected


@fuzz()
@given(values, st.booleans())
def test_what_is_written_reads_back(value, sort):
    value = json.loads(json.dumps(value))  # two lone surrogates may make a pair
    assert jsonio.loads(jsonio.dumps(value, sort=sort)) == value


def values_within(value):
    """An empty array or object counts as one."""
    if not isinstance(value, dict | list):
        return 0
    return max(len(value), 1) + sum(map(values_within, value.values() if isinstance(value, dict) else value))


@fuzz()
@given(st.lists(values | st.text(',[{"\\'), max_size=4), styles)
def test_punctuation_in_text_does_not_count_against_the_limit_on_values(value, style):
    data, count = written(value, style), values_within(value)
    with patch.object(jsonio, "MAX_VALUES", count):
        assert jsonio.check_values(data) == data
    with patch.object(jsonio, "MAX_VALUES", count - 1), pytest.raises(ApiError, match="limit"):
        jsonio.check_values(data)


@fuzz(150)
@given(objects, st.lists(typed_objects | values, max_size=4), styles, maybe_wounds)
def test_a_body_is_put_together_again_from_its_envelope_and_items(fields, given_items, style, wound):
    data = wounded(written({"model": "m", "input": given_items} | fields, style), wound)
    if (expected := strict_object(data)) is None:
        with pytest.raises(ValueError):
            body_reader.read_plain(data, History("account"), SEALS.absorb)
        return
    envelope = read_envelope(data, RESPONSES)
    spans = list(read_items(data, RESPONSES, envelope.history_at)) if envelope.history_at else []
    assert all(data[: span.end].endswith(span.item.raw) for span in spans)
    rebuilt = json.loads(envelope.body([span.item for span in spans], {}))
    assert rebuilt == (expected if envelope.history_at else expected | {"input": []})
    assert envelope.tokens > 0
    assert json.loads(envelope.body([], envelope.own_call("other")))["store"] is False


@fuzz(200)
@given(st.lists(typed_objects | values, min_size=1, max_size=3), styles, styles)
def test_any_json_is_an_item_that_can_be_counted_cut_and_stored(given_items, style, other_style):
    items = [Item(written(value, style)) for value in given_items]
    for item, value in zip(items, given_items, strict=True):
        reordered = dict(reversed(value.items())) if isinstance(value, dict) else value
        assert Item(written(reordered, other_style)).fingerprint == item.fingerprint
        assert item.tokens > 0 and isinstance(item.text, str)
        assert item.shortened(5).call_id == item.redacted(str.upper).call_id == item.call_id
    assert [item.raw for item in decode_items(encode_items(items))] == [item.raw for item in items]
    assert set(steps.cuts(items)) <= set(range(len(items) + 1))


def sealed(*contents):
    made = [message(text) for text in contents]
    return SEALS.seal(made, History("account").extended(made), "conversation", b"", b"")


@fuzz()
@given(st.lists(texts, min_size=1, max_size=3), maybe_wounds)
def test_a_seal_opens_as_what_was_sealed_or_is_refused(contents, wound):
    blob = compaction_items.encrypted_content(sealed(*contents)).encode()
    prefix, dot, rest = blob.partition(b".")
    item = compaction_items.compaction_item((prefix + dot + wounded(rest, wound)).decode(errors="surrogateescape"))
    for seals in (SEALS, Seals(b"another secret")):
        try:
            opened = seals.absorb(History("account"), [item])
        except ApiError as error:
            assert error.code == "invalid_encrypted_content" and (wound or seals is not SEALS)
        else:
            assert seals is SEALS
            assert [each.raw for each in opened.items] == [message(text).raw for text in contents]


# The cache in front of the plain path

SEALED = [sealed("First.").value, sealed("Second.").value]
spoken = st.builds(lambda role, text: {"role": role, "content": text}, st.sampled_from(["user", "developer"]), texts)
input_items = st.one_of(
    spoken, spoken, typed_objects, st.sampled_from([*SEALED, compaction_items.TRIGGER.value, 12, "}", None])
)
FIELDS = [{}, {"model": "é"}, {"metadata": {"input": [{"a": 1}]}}, {'a"input': []}, {"previous_response_id": "resp_1"}]
TAILS = [b"}", b',"input":"later"}', b',"input":[{}]}', b"} x", b',"conversation":"conv_1"}']
moves = st.one_of(
    *[st.tuples(st.just("grow"), st.lists(input_items, max_size=3))] * 3,
    st.tuples(st.just("edit"), st.tuples(st.integers(0, 4), st.lists(input_items, max_size=1))),
    st.tuples(st.just("clock"), texts),
    st.tuples(st.just("style"), styles),
    st.tuples(st.sampled_from(["before", "after"]), st.sampled_from(FIELDS)),
    st.tuples(st.just("tail"), st.sampled_from(TAILS)),
    st.tuples(st.just("mirror"), st.none()),
    st.tuples(st.just("wound"), wounds),
)


def sequence(planned):
    """The bodies that a client sends as it makes these moves."""
    items = [{"role": "developer", "content": "noon"}, {"role": "user", "content": "Hello."}]
    now = {"style": {}, "before": {}, "after": {}}
    for move, how in [("grow", []), *planned]:
        if move == "grow":
            items += how
        elif move == "edit":
            items[how[0] : how[0] + 1] = how[1]
        elif move == "clock":
            items[:1] = [{"role": "developer", "content": how}]
        elif move in now:
            now[move] = how
        fields = {"metadata": {"input": items}, "input": []} if move == "mirror" else {"input": items}
        data = written(now["before"] | fields | now["after"], now["style"])
        yield data[:-1] + how if move == "tail" else wounded(data, how if move == "wound" else None)


def meaning(read, *arguments):
    try:
        body = read(*arguments)
    except (ValueError, ApiError) as error:
        return None, "unreadable" if isinstance(error, ValueError) else error.code
    history = body.history
    facts = {name: value for name, value in vars(history).items() if name not in ("items", "preamble", "weight")}
    raws = [[item.raw for item in part] for part in (history.preamble, history.items)]
    return body, (body.envelope, raws, facts, body.asks_compaction, body.start, body.end)


def hits_while_agreeing(sent):
    cache, hits = body_cache.BodyCache(1 << 20), 0
    for data in sent:
        match = cache.match(data, History("account"))
        body, fast = meaning(body_reader.read, data, History("account"), SEALS.absorb, match)
        assert fast == meaning(body_reader.read_plain, data, History("account"), SEALS.absorb)[1], data
        assert cache.match(data, History("another account")) is None
        if body:
            hits += match is not None and len(body.added) < len(body.history)
            cache.remember(body, match and match.known)
    return hits


@fuzz(250)
@given(st.lists(moves, min_size=2, max_size=8))
def test_the_fast_path_gives_the_request_that_the_plain_path_gives(planned):
    hits_while_agreeing(sequence(planned))


def test_the_fast_path_is_taken_as_a_history_grows_and_its_clock_ticks():
    grow = ("grow", [{"role": "user", "content": "語"}])
    assert hits_while_agreeing(sequence([grow, ("clock", "one"), grow, ("after", {"model": "é"})])) == 4


def test_a_second_seal_is_read_alike_on_both_paths():
    hits_while_agreeing(sequence([("grow", [seal]) for seal in SEALED]))
