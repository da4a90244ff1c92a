"""Messages as items, and items as messages again."""

import json

import pytest

from foldline.context.body_reader import read_plain
from foldline.context.history import History
from foldline.formats import steps
from foldline.formats.chat.format import CHAT
from foldline.formats.stored import decode_stored, encode_stored
from tests.support import items
from tests.support.chat import rules, shapes

MARKER = {"cache_control": {"type": "ephemeral"}}
CLAUDES = [{"type": "reasoning.text", "text": "Hm.", "signature": "c2ln", "format": "anthropic-claude-v1"}]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def said(content, *calls, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def call(call_id="aaaaaaaaa", arguments='{"a":1,"b":2}'):
    return {"id": call_id, "type": "function", "function": {"name": "shell", "arguments": arguments}}


def result(call_id="aaaaaaaaa", content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def text(words):
    return {"type": "text", "text": words}


def read(*messages, **fields):
    return read_plain(json.dumps({"messages": messages, **fields}).encode(), History("", CHAT), History.extended)


def items_of(*messages):
    return read(*messages).history.items


def written(given, **fields):
    return json.loads(read(**fields).envelope.body(given, {}))["messages"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (user("Hi."), user([text("Hi.") | MARKER])),
        (user("Hi."), user("Hi.", name=None, **MARKER)),
        (result(), result(content=[text("ok") | {"prompt_cache_breakpoint": {}}]) | {"name": "shell"}),
        (said("Hi."), said([text("Hi.\n")], refusal=None, annotations=[], tool_calls=None, reasoning="Hm.")),
        (said("Hi."), said([{"type": "thinking", "thinking": [text("Hm.")]}, text("Hi.")])),
        (said(None, call()), said("", call(arguments='{"b": 2, "a": 1}'), reasoning_content="Hm.")),
        (said(None, call(arguments="{}")), said("\n\n", call(arguments="") | {"index": 0})),
        (said("Hi.", call()), said("Hi.", shapes.signed(call(), "c2ln"), reasoning_details=CLAUDES)),
    ],
)
def test_echoes_of_one_message_are_one_history(one, other):
    assert read(one).history.head == read(other).history.head


def test_different_messages_are_different_histories():
    calls = [said(None, each) for each in (call(), call("b"), call(arguments='{"a":1}'), call(arguments="{"))]
    given = [user("A"), user("B"), user("A", name="ann"), said("A"), said("B"), result(), result("b"), *calls]
    assert len({read(each).history.head for each in given}) == len(given)


def test_the_clients_own_order_and_bytes_are_kept():
    given = [user("A"), user("B"), said("C"), said("D", call(), call("b"), odd=1), result(), result("b"), user("E")]
    body = read(*given, said("F"), said(None, call()), result())
    sent = body.envelope.body(body.history.items, {})
    assert all(json.dumps(each).encode() in sent for each in given) and json.loads(sent) == json.loads(body.data)


def test_a_message_out_of_the_store_is_whole_again():
    given = [user("A"), said("B", shapes.signed(call(), "c2ln"), call("b"), reasoning_content="Hm."), result()]
    stored = decode_stored(encode_stored(items_of(*given), lambda item: item), CHAT)
    assert written(CHAT.restored(stored, [])) == given


@pytest.mark.parametrize("unanswered", [[user("Next.")], [said(None, call()), result()]])
def test_whatever_a_replacement_holds_its_roles_alternate(unanswered):
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    kept = items_of(said("Lost its question."), user([text("A"), picture]), user("B"), said("C"), said("D"))
    following = items_of(*unanswered)
    made = CHAT.arranged([*kept, CHAT.message("Rules.", "developer"), CHAT.message("Checkpoint.")], following)
    sent = written(made + following)
    rules.check_request({"messages": sent})
    rules.check_strict_roles(sent)
    assert picture in sent[2]["content"] and sent[3] == said("C\n\nD")
    stored = decode_stored(encode_stored(made, lambda item: item), CHAT)
    assert written(CHAT.restored(stored, []) + following) == sent


def test_joined_messages_say_who_wrote_them():
    (sent,) = written(CHAT.arranged(items_of(user("Yes.", name="ann"), user("No.", name="bob")), []))
    assert sent == user("ann:\n\nYes.\n\n[Next message]\n\nbob:\n\nNo.")


def test_an_answer_that_foldline_wrote_has_the_reasoning_field_where_the_server_needs_it():
    made = CHAT.arranged([CHAT.message("A"), CHAT.message("B", "assistant"), CHAT.message("Checkpoint.")], [])
    step = items_of(said(None, call(), reasoning_content="Hm."), result())
    assert written(made)[1] == said("B")
    assert written(made + step)[1] == said("B", reasoning_content="")
    assert written(made, model="deepseek-v4-pro", tools=[{}])[1] == said("B", reasoning_content="")


def test_only_claudes_reasoning_is_taken_from_recent_steps():
    claude, other = said(None, call(), reasoning="Hm.", reasoning_details=CLAUDES), said("So.", reasoning="Hm.")
    sent = written(CHAT.arranged(items_of(user("A"), claude, result(), other), []))
    assert sent == [user("A"), said(None, call()), result(), other]


def test_of_geminis_calls_only_the_signed_one_stands_alone():
    step = items_of(said(None, shapes.signed(call(), "c2ln"), call("b")), result(), result("b"))
    assert [each.call_id for each, _ in steps.pairs(step)] == ["aaaaaaaaa"]


def test_long_reasoning_is_counted_and_can_be_cut():
    (item,) = items_of(said(None, shapes.signed(call(), "c2ln"), reasoning_content=items.filler(2_000)))
    short = item.shortened(200)
    assert item.tokens > 2_000 and short.tokens <= 200
    assert short.value["tool_calls"] == item.value["tool_calls"] and short.value["reasoning_content"]


def test_redaction_spares_ids_and_signatures():
    given = said(None, shapes.signed(call("id_tok", '{"id":"tok"}'), "sig_tok"), reasoning_content="tok")
    safe = items_of(given)[0].redacted(lambda words: words.replace("tok", "X"))
    assert safe.value == said(None, shapes.signed(call("id_tok", '{"id":"X"}'), "sig_tok"), reasoning_content="X")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (None, "Rules."),
        ("Be brief.", "Be brief.\n\nRules."),
        ([text("A") | MARKER], [text("A") | MARKER, text("Rules.")]),
    ],
)
def test_rules_end_the_one_system_message(given, wanted):
    body = read(*([{"role": "system", "content": given}] if given else []), user("Hi."))
    preamble, changes = body.envelope.with_rules("Rules.", body.history.preamble)
    assert written(preamble + body.history.items) == [{"role": "system", "content": wanted}, user("Hi.")]
    assert not changes


def test_a_lock_takes_away_the_servers_own_truncation():
    envelope = read(
        truncate_prompt_tokens=9, transforms=["middle-out"], plugins=[{"id": "context-compression"}]
    ).envelope
    assert not envelope.without_forgetting(lambda name: False)
    sent = json.loads(envelope.body([], envelope.without_forgetting(lambda name: name == "truncation")))
    assert sent == {"messages": [], "transforms": [], "plugins": [{"id": "context-compression", "enabled": False}]}
