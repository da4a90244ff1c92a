"""Seeded histories that hold every item type of the API, in sizes from a word to several windows."""

import random

from tests.support import items
from tests.support.items import new_id

_PAIRED = ("custom_tool", "clock", "video_read", "video_metadata", "multi_agent")


class Histories:
    def __init__(self, seed, window, portable=False):
        self.portable = portable  # only what Chat and Messages have too
        self.dice, self.window = random.Random(seed), window
        self.stored = {}  # what the references stand for
        self._waiting = []
        self._settings_changed = 0

    def text(self, huge=0.04):
        roll = self.dice.random()
        size = self.window * 3 if roll < huge else self.window // 4 if roll < 4 * huge else 150
        extra = self.dice.choice(["", "", " 設定ファイル", " \ud83d", " <|endoftext|>", " src/app/main_loop.py"])
        return items.filler(self.dice.randint(2, size), self.dice.random()) + extra

    def opening(self):
        tools = {"type": "additional_tools", "role": "developer", "tools": [items.function_tool("lint", "Lint.")]}
        lead = self.dice.sample(
            [items.developer("<permissions>read only</permissions>"), tools], self.dice.randint(0, 2)
        )
        return [*([] if self.portable else lead), *self.user_turn()]

    def user_turn(self):
        said = f"Request {self.dice.random()}. " + items.filler(self.dice.choice([5, 5, 60, self.window // 3]))
        pictured = {"role": "user", "content": [{"type": "input_text", "text": said}, items.image(300, 200)]}
        context = [
            items.user(f"<environment_context><cwd>/srv/{self.dice.random()}</cwd></environment_context>"),
            items.developer("Keep answers short."),
            {"type": "current_time_reminder", "text": "It is noon."},
            {"type": "something_new", "big": 10**30},
        ]
        context = context[:1] * 2 if self.portable else context
        message = self.dice.choice([items.user(said), {"role": "user", "content": said}, pictured])
        return [*self.dice.sample(context, self.dice.randint(0, 2)), message]

    def step(self):
        """A model's output, and all that the client adds before its next request."""
        if self.portable:
            return self.dice.choice([self._calls] * 4 + [self._answer] * 2 + [self._interleaved, self._wide])()
        make = self.dice.choice(
            [self._calls] * 4
            + [self._answer] * 2
            + [self._interleaved, self._wide, self._other_tool, self._shell, self._computer, self._search]
            + [self._program, self._approval, self._hosted, self._async, self._referenced, self._reconfigured]
        )
        added = make()
        if self._waiting and self.dice.random() < 0.15 and added[-1].get("type") == "function_call_output":
            added.append(items.function_output(self._waiting.pop(0), self.text()))
        return added

    def _thought(self):
        return [items.reasoning(self.dice.choice([10, 10, 300]))] if self.dice.random() < 0.6 else []

    def _batch(self, width):
        calls = [items.function_call("shell", command=self.text(huge=0.01 / width)) for _ in range(width)]
        return calls, [items.function_output(call, self._result()) for call in calls]

    def _result(self):
        parts = [{"type": "input_text", "text": self.text()}, items.image(900, 900)]
        return parts if self.dice.random() < 0.1 else self.text()

    def _calls(self):
        calls, results = self._batch(self.dice.randint(1, 3))
        said = [items.assistant("Looking.") | {"phase": "commentary"}] * self.dice.randint(0, 1)
        return [*self._thought(), *said, *calls, *self.dice.sample(results, len(results))]

    def _interleaved(self):
        return [items.reasoning(), *(item for pair in zip(*self._batch(3), strict=True) for item in pair)]

    def _wide(self):
        calls = [items.function_call("shell", command=f"ls {n}") for n in range(self.dice.choice([12, 150]))]
        return [*self._thought(), *calls, *(items.function_output(call, items.filler(90)) for call in calls)]

    def _answer(self):
        return [*self._thought(), items.assistant(self.text()), *self.user_turn()]

    def _pair(self, kind, call, result):
        call_id = new_id("call")
        prefix = "ctc" if kind == "custom_tool" else "item"
        return [
            {"type": f"{kind}_call", "id": new_id(prefix), "call_id": call_id, **call},
            {"type": f"{kind}_call_output", "call_id": call_id, **result},
        ]

    def _other_tool(self):
        patch = {"operation": {"type": "update_file", "path": "a.py", "diff": self.text()}}
        pairs = [self._pair(kind, {"name": "t", "input": self.text()}, {"output": self.text()}) for kind in _PAIRED]
        return self._thought() + self.dice.choice([*pairs, self._pair("apply_patch", patch, {"status": "completed"})])

    def _shell(self):
        ran = [{"stdout": self.text(), "stderr": "", "outcome": {"type": "exit", "exit_code": 1}}]
        call, result = self._pair("local_shell", {"action": {"command": ["ls"]}}, {"output": self.text()})
        result["id"] = result.pop("call_id")
        return self.dice.choice(
            [[call, result], self._pair("shell", {"action": {"commands": ["ls"]}}, {"output": ran})]
        )

    def _computer(self):
        screen = items.image(640, 480) | {"type": "computer_screenshot"}
        return self._thought() + self._pair("computer", {"action": {"type": "screenshot"}}, {"output": screen})

    def _search(self):
        call_id = self.dice.choice([None, new_id("call")])
        found = [items.function_tool(f"found_{self.dice.randint(0, 1)}", "Found.")]
        return [
            *self._thought(),
            {"type": "tool_search_call", "id": new_id("ts"), "call_id": call_id, "arguments": {"query": "q"}},
            {"type": "tool_search_output", "call_id": call_id, "tools": found},
        ]

    def _program(self):
        call_id = new_id("call")
        caller = {"caller": {"type": "program", "caller_id": call_id}}
        inner = [item | caller for pair in zip(*self._batch(2), strict=True) for item in pair]
        program = {"type": "program", "id": new_id("prog"), "call_id": call_id, "code": "run()"}
        ended = {"type": "program_output", "id": new_id("prog"), "call_id": call_id, "result": "ok"}
        return [program, *inner, ended]

    def _approval(self):
        asked = {"type": "mcp_approval_request", "id": new_id("mcpr"), "name": "pay", "arguments": "{}"}
        named = {"approval_request_id": asked["id"]}
        return [
            {"type": "mcp_list_tools", "id": new_id("mcpl"), "server_label": "shop", "tools": [{"name": "pay"}]},
            asked,
            {"type": "mcp_approval_response", "approve": True, **named},
            {"type": "mcp_call", "id": new_id("mcp"), "name": "pay", "arguments": "{}", "output": self.text(), **named},
            *self._answer(),
        ]

    def _hosted(self):
        hosted = [
            {"type": "web_search_call", "id": new_id("ws"), "action": {"type": "search", "query": "q"}},
            {"type": "file_search_call", "id": new_id("fs"), "results": [{"text": self.text()}]},
            {"type": "code_interpreter_call", "id": new_id("ci"), "code": self.text()},
            {"type": "image_generation_call", "id": new_id("ig"), "result": "A" * 40_000},
        ]
        other = {"type": self.dice.choice(["agent_message", "reasoning_deadline"]), "text": "Soon."}
        return [*self._thought(), self.dice.choice(hosted), items.assistant("Found it."), other, *self.user_turn()]

    def _async(self):
        if len(self._waiting) > 1:
            return self._calls()
        self._waiting.append(items.function_call("shell", command="sleep 60") | {"async": True})
        return [*self._thought(), self._waiting[-1], *self.user_turn()]

    def _referenced(self):
        call = items.function_call("shell", command="ls")
        self.stored[call["id"]] = call
        return [{"type": "item_reference", "id": call["id"]}, items.function_output(call, self.text())]

    def _reconfigured(self):
        self._settings_changed += 1
        changes = [{"reasoning": {"effort": "low"}}, {"tools": {"remove": [{"name": "lint"}]}}]
        update = {"type": "configuration_update", **changes[self._settings_changed in (2, 3)]}
        compaction = [items.compaction(50)] * (self.dice.random() < 0.3)
        return [items.assistant("Done."), *compaction, update, *self.user_turn()]
