"""Make one or more rewritten upstream responses look like the single one that the client asked for."""

from dataclasses import dataclass, field

from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.responses.envelope import ResponsesEnvelope

_ECHOED = ("previous_response_id", "conversation", "context_management", "tool_choice")


@dataclass
class RoundMerger:
    """What the upstream's latest response lacks, or must not show, to be the one that the client asked for.

    Its fields' names are stored as keys in a link's notes, and so are part of their version.
    """

    hidden_tool: str = ""
    echoes: Json = field(default_factory=dict)  # fields of the request that the upstream didn't get
    id: str = ""  # set once the client has seen one
    earlier: list[Json] = field(default_factory=list)  # visible items that precede this round's
    earlier_ids: list[str] = field(default_factory=list)  # of the responses that they came in
    earlier_usage: list[Json] = field(default_factory=list)

    def dump(self, earlier: list[Json]) -> Json:
        """`earlier` is that field as it may be stored."""
        return vars(self) | {"earlier": earlier}

    def echo(self, envelope: ResponsesEnvelope, changed: list[str]) -> None:
        self.echoes = {name: envelope.values[name] for name in _ECHOED if name in changed and envelope.values.get(name)}
        if "tool_choice" in changed:
            self.echoes.setdefault("tool_choice", "auto")
        if "conversation" in self.echoes:
            self.echoes["conversation"] = {"id": envelope.conversation}

    def hides(self, item: Json) -> bool:
        return bool(self.hidden_tool) and item.get("type") == "function_call" and item.get("name") == self.hidden_tool

    def visible(self, output: list[Json]) -> list[Json]:
        return self.earlier + [item for item in output if not self.hides(item)]

    def next_round(self, response: Json, output: list[Json]) -> None:
        self.earlier = self.visible(output)
        self.earlier_ids.append(as_text(response.get("id")))
        self.earlier_usage.append(as_object(response.get("usage")))

    def response(self, response: Json, output: list[Json] | None = None) -> Json:
        """`output` is given for a final response."""
        shown = response | self.echoes
        if self.id and "id" in shown:
            shown["id"] = self.id
        if self.hidden_tool and (tools := as_list(shown.get("tools"))):
            shown["tools"] = [tool for tool in tools if as_object(tool).get("name") != self.hidden_tool]
        if output is not None and (visible := self.visible(output)) != output:
            shown["output"] = visible
        if self.earlier_usage and (usage := as_object(shown.get("usage"))):
            shown["usage"] = self._usage(usage)
        return shown

    def _usage(self, last: Json) -> Json:
        """Clients read usage as their context's size, so the input is the last round's alone."""
        rounds = [*self.earlier_usage, last]
        output = sum(as_count(usage.get("output_tokens")) for usage in rounds)
        details = [as_object(usage.get("output_tokens_details")) for usage in rounds]
        reasoning = sum(as_count(each.get("reasoning_tokens")) for each in details)
        return last | {
            "output_tokens": output,
            "output_tokens_details": details[-1] | {"reasoning_tokens": reasoning},
            "total_tokens": as_count(last.get("input_tokens")) + output,
        }
