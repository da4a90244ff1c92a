"""The hashes by which a store's rows are found. If one changes, what was stored under it is lost."""

import json

import aiohttp

from tests.faults.checks import command
from tests.support.responses import History, Item
from tests.support.upstream import MODEL

GATEWAY = 'account_header = "x-team"'
_BEARER = {"authorization": "Bearer sk-made-up"}
CALLERS = [
    {"headers": {}},
    {"headers": _BEARER},
    {"headers": _BEARER | {"user-agent": "agent/1.0", "x-request-id": "7", "x-stainless-lang": "python"}},
    {"headers": _BEARER | {"openai-organization": "org-1"}},
    {"headers": _BEARER | {"openai-organization": "org-1", "openai-project": "proj_1"}},
    {"headers": _BEARER | {"x-team": "blue"}},
    {"headers": _BEARER | {"api-key": "sk-made-up"}},
    {"headers": {"api-key": "made-up-2"}},
    {"headers": {"x-api-key": "made-up-3"}},
    {"headers": {}, "query": "?api-key=made-up-4"},
    {"headers": {}, "query": "?subscription-key=made-up-5&api-version=preview"},
]
# As text, since spelling is part of what is frozen: key order, escapes and numbers.
ITEMS = r"""
{"role":"system","content":"It is noon."}
{"type":"additional_tools","role":"developer","tools":[{"type":"function","name":"shell"}]}
{"role":"user","content":"Hello."}
{"content":[{"text":"Hello.","type":"input_text"}],"id":"msg_1","role":"user","status":"completed","type":"message"}
{"role":"user","content":"請求書 \u00e9 \ud83d\ude00 \u0000 \/"}
{"role":"user","content":"half a pair: \ud800"}
{"role":"user","content":[{"type":"input_text","text":"See."},{"type":"input_image","file_id":"f1","detail":"auto"}]}
{"role":"user","content":[{"type":"input_file","filename":"a.txt","file_data":"data:text/plain;base64,YQ=="}]}
{"role":"developer","content":"Be brief."}
{"type":"reasoning","id":"rs_1","summary":[],"encrypted_content":"opaque"}
{"role":"assistant","phase":"commentary","content":[{"type":"output_text","text":"Hi.","annotations":[],"logprobs":[]}]}
{"type":"message","role":"assistant","content":[{"type":"refusal","refusal":"No."}]}
{"type":"function_call","id":"fc_1","call_id":"c1","name":"shell","arguments":"{\"a\": 1}","parsed_arguments":{"a":1}}
{"type":"function_call_output","call_id":"c1","output":"ok","status":null}
{"type":"function_call_output","call_id":"c1","output":[{"type":"input_text","text":"ok"}]}
{"type":"custom_tool_call","call_id":"c2","name":"patch","input":"+ a"}
{"type":"custom_tool_call_output","call_id":"c2","output":""}
{"type":"computer_call","id":"cu_1","call_id":"c3","action":{"type":"click","x":1,"y":2},"pending_safety_checks":[]}
{"type":"computer_call_output","call_id":"c3","output":{"type":"computer_screenshot","file_id":"f2"}}
{"type":"local_shell_call","call_id":"c4","action":{"type":"exec","command":["ls"],"env":{}}}
{"type":"local_shell_call_output","id":"c4","output":"a"}
{"type":"shell_call","call_id":"c5","action":{"commands":["ls"]}}
{"type":"shell_call_output","call_id":"c5","output":[{"stdout":"a","outcome":{"type":"exit","exit_code":0}}]}
{"type":"apply_patch_call","call_id":"c6","operation":{"type":"delete_file","path":"a"}}
{"type":"apply_patch_call_output","call_id":"c6","status":"completed"}
{"type":"tool_search_call","call_id":"c7","execution":"client","arguments":{"query":"mail"}}
{"type":"tool_search_output","call_id":"c7","tools":[{"type":"function","name":"mail"}]}
{"type":"web_search_call","id":"ws_1","action":{"type":"search","query":"tides"}}
{"type":"mcp_list_tools","id":"mcpl_1","server_label":"wiki","tools":[]}
{"type":"mcp_approval_request","id":"mcpr_1","server_label":"wiki","name":"read","arguments":"{}"}
{"type":"mcp_approval_response","approval_request_id":"mcpr_1","approve":true}
{"type":"mcp_call","id":"mcp_1","approval_request_id":"mcpr_1","name":"read","arguments":"{}","output":"a"}
{"type":"item_reference","id":"ws_1"}
{"id":"msg_2"}
{"type":"compaction","id":"cmp_1","encrypted_content":"opaque"}
{"type":"configuration_update","reasoning":{"effort":"low"}}
{"type":"not_yet_invented","numbers":[1.0,1e3,-0.0,0.1,123456789012345678901234567890],"inner":{"id":1,"b":null}}
""".strip().splitlines()


def hashed(account, texts):
    """Each item with its fingerprint, and the digest of the history that ends with it."""
    history, rows = History(account), []
    for text in texts:
        history = history.extended([item := Item(text.encode())])
        rows.append({"item": text, "fingerprint": item.fingerprint.hex(), "digest": history.head.hex()})
    return rows


async def conversation_opened_by(url, caller):
    target, body = f"{url}/responses{caller.get('query', '')}", {"model": MODEL, "input": str(caller), "store": False}
    async with aiohttp.request("POST", target, json=body, headers=caller["headers"], raise_for_status=True) as answer:
        await answer.read()
        return answer.headers["x-foldline-conversation"]


def report(store, *arguments):
    return json.loads(command(*arguments, "--json", "--store", store).stdout)


def accounts_of(store, conversations):
    listed = {each["id"]: each["account"] for each in report(store, "list", "--limit", 100)}
    return [listed[conversation] for conversation in conversations]
