"""Make one or more upstream answers, with hidden calls among them, look like the one that the client asked for."""

from dataclasses import dataclass, field

from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.chat import deltas, joining
from foldline.formats.chat.items import BETWEEN_TEXTS, REASONING_TEXTS, name_of


class CallFilter:
    """Takes the deltas of hidden calls out of one streamed round, and numbers the other calls without gaps."""

    def __init__(self, hidden_tool: str) -> None:
        self._hidden_tool, self._streamed = hidden_tool, deltas.StreamedCalls()
        self._waiting: dict[int, list[Json]] = {}  # the deltas of calls whose names aren't known yet
        self._shown: dict[int, int] = {}  # the client's index for each visible call
        self._hidden: set[int] = set()

    @property
    def has_hidden(self) -> bool:
        return bool(self._hidden)

    @property
    def has_shown(self) -> bool:
        return bool(self._shown)

    @property
    def is_idle(self) -> bool:
        """More arguments can only belong to calls that the client sees, under their own indexes."""
        return not (self._hidden or self._waiting)

    def visible(self, entries: list[Json], *, is_last: bool) -> list[Json]:
        shown = []
        for entry in entries:
            at = self._streamed.add(entry)
            if at not in self._hidden:
                self._waiting.setdefault(at, []).append(entry)
                shown += self._released(at, is_last=False)
        return shown + [entry for at in list(self._waiting) if is_last for entry in self._released(at, is_last=True)]

    def _released(self, at: int, *, is_last: bool) -> list[Json]:
        name = name_of(self._streamed.calls[at])
        if at not in self._shown and name == self._hidden_tool:
            self._hidden.add(at)
            del self._waiting[at]
            return []
        if at not in self._shown and self._hidden_tool.startswith(name) and not is_last:
            return []
        index, entries = self._shown.setdefault(at, len(self._shown)), self._waiting.pop(at)
        return [entry | {"index": index} if self._hidden and "index" in entry else entry for entry in entries]


@dataclass
class ChatRounds:
    """What the rounds before the latest add to it."""

    hidden_tool: str = ""
    messages: list[Json] = field(default_factory=list)
    counts: list[Json] = field(default_factory=list)
    _owes_break: bool = False  # between their text and this round's

    def next_round(self, message: Json, counts: Json) -> None:
        self.messages.append(message)
        self.counts.append(counts)
        self._owes_break = any(each.get("content") for each in self.messages)

    def hides(self, call: object) -> bool:
        return bool(self.hidden_tool) and name_of(as_object(call)) == self.hidden_tool

    def continued(self, delta: Json) -> Json:
        """A delta of a later round, for a client that has seen the start of the message."""
        delta = {name: value for name, value in delta.items() if name != "role"}
        if self._owes_break and (text := as_text(delta.get("content"))):
            delta["content"], self._owes_break = BETWEEN_TEXTS + text, False
        if details := as_list(delta.get("reasoning_details")):
            delta["reasoning_details"] = self._shifted(details, self.messages)
        return delta

    def completion(self, last: Json) -> Json:
        """The plain answer, made from the last round's."""
        choice = deltas.first_choice(last)
        said = as_object(choice.get("message"))
        if not (self.messages or any(map(self.hides, as_list(said.get("tool_calls"))))):
            return last
        calls = [call for call in as_list(said.get("tool_calls")) if not self.hides(call)]
        calls = [call | {"index": at} if "index" in as_object(call) else call for at, call in enumerate(calls)]
        merged = {name: value for name, value in said.items() if name != "tool_calls"} | self._texts(
            [*self.messages, said]
        )
        merged |= {"tool_calls": calls} if calls else {"content": merged.get("content") or ""}
        shown = choice | {"message": merged, "finish_reason": finish_reason(choice, has_calls=bool(calls))}
        return self.with_usage(last | {"choices": [shown]})

    def with_usage(self, chunk: Json) -> Json:
        """Clients read usage as their context's size, so the input is the last round's alone."""
        if not (self.counts and (last := as_object(chunk.get("usage")))):
            return chunk
        rounds = [*self.counts, last]
        output = sum(as_count(each.get("completion_tokens")) for each in rounds)
        usage = last | {"completion_tokens": output, "total_tokens": as_count(last.get("prompt_tokens")) + output}
        details = [as_object(each.get("completion_tokens_details")) for each in rounds]
        if reasoning := sum(as_count(each.get("reasoning_tokens")) for each in details):
            usage["completion_tokens_details"] = details[-1] | {"reasoning_tokens": reasoning}
        return chunk | {"usage": usage}

    def _texts(self, rounds: list[Json]) -> Json:
        texts: Json = {
            name: text for name in REASONING_TEXTS if (text := "".join(as_text(m.get(name)) for m in rounds))
        }
        if contents := [said["content"] for said in rounds if said.get("content")]:
            texts["content"] = joining.joined_content(contents)
        shifted = (self._shifted(as_list(said.get("reasoning_details")), rounds[:at]) for at, said in enumerate(rounds))
        details = [detail for each in shifted for detail in each]
        return texts | {"reasoning_details": details} if details else texts

    @staticmethod
    def _shifted(details: list[object], earlier: list[Json]) -> list[object]:
        """Clients join blocks of reasoning that share an index, which would spoil their signatures."""
        shift = sum(len(as_list(said.get("reasoning_details"))) for said in earlier)
        return [
            each | {"index": each["index"] + shift}
            if isinstance(each, dict) and type(each.get("index")) is int
            else each
            for each in details
        ]


def finish_reason(choice: Json, *, has_calls: bool) -> object:
    """An answer whose only calls were hidden has simply stopped."""
    given = choice.get("finish_reason")
    return "stop" if given == "tool_calls" and not has_calls else given
