"""The fields of a request to create a message, and what Foldline changes in them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from foldline.codec import jsonio
from foldline.codec.claude import claude_version
from foldline.codec.jsonio import Json, as_count, as_list, as_object, as_text
from foldline.formats.envelope import Changes, Envelope
from foldline.formats.items import Item, Kind, part_text
from foldline.formats.join_cache import JoinCache
from foldline.formats.messages import compaction, grouping, markers
from foldline.formats.messages.items import MARKER, markers_in

CONTEXT_MANAGEMENT = "context_management"

_SESSION_SUFFIX = re.compile(r"_session_[0-9a-f-]{36}$")  # how older releases of Claude Code name their session
_LARGE_IMAGES_FROM = (4, 7)


class MessagesEnvelope(Envelope):
    """Every field of a create body but `messages`."""

    history_key = "messages"
    read_fields = ("system", "output_config")
    context_fields = ("model", "system", "tools", "max_tokens")

    @cached_property
    def end_user(self) -> bytes:
        """Without Claude Code's session, since a resumed or forked conversation may get another."""
        user = as_text(as_object(self.values.get("metadata")).get("user_id"))
        if "session_id" in (parts := jsonio.load_object(user.encode(errors="replace")) if user[:1] == "{" else {}):
            return jsonio.dumps([parts.get("device_id"), parts.get("account_uuid")])
        return jsonio.dumps(_SESSION_SUFFIX.sub("", user))

    @cached_property
    def output_cap(self) -> int:
        return as_count(self.values.get("max_tokens"))

    @cached_property
    def is_delta(self) -> bool:
        return as_object(self.values.get("thread")).get("type") == "continue"

    @cached_property
    def scales_images(self) -> bool:
        return claude_version(self.model) < _LARGE_IMAGES_FROM

    @property
    def takes_hidden_tool(self) -> bool:
        """A thread goes on in deltas, which Foldline doesn't watch."""
        return not self.values.get("thread")

    @cached_property
    def tool_secrets(self) -> list[tuple[str, str]]:
        servers = map(as_object, as_list(self.values.get("mcp_servers")))
        return [("authorization", as_text(server.get("authorization_token"))) for server in servers]

    def with_rules(self, text: str, preamble: list[Item]) -> tuple[list[Item], Changes]:
        """They come last, because the API knows Claude Code's first block by its position."""
        given, rules = self.values.get("system"), jsonio.dumps({"type": "text", "text": text})
        if self.is_delta and not given:  # the thread has them already
            return preamble, {}
        if as_text(given).strip():
            opening = b'[{"type":"text","text":%b},' % self.encoded["system"]
        else:
            opening = self.encoded["system"][:-1] + b"," if as_list(given) else b"["
        return preamble, {"system": opening + rules + b"]"}

    def without_forgetting(self, is_locked: Callable[[str], bool]) -> Changes:
        """Clearing old thinking loses nothing that the model was told, so that stays."""
        if not (self.values.get(CONTEXT_MANAGEMENT) and is_locked(CONTEXT_MANAGEMENT)):
            return {}
        return self.with_edits(lambda name: name.startswith("clear_thinking"))

    def with_edits(self, is_kept: Callable[[str], bool]) -> Changes:
        """Keeps only some of the edits that the client asks the upstream to make, by their type."""
        given = as_object(self.values.get(CONTEXT_MANAGEMENT))
        edits = as_list(given.get("edits"))
        kept = [edit for edit in edits if is_kept(as_text(as_object(edit).get("type")))]
        return {} if kept == edits else {CONTEXT_MANAGEMENT: jsonio.dumps(given | {"edits": kept}) if kept else None}

    def headers_for(self, items: Sequence[Item], changes: Changes, seen: Mapping[str, str]) -> Mapping[str, str]:
        is_signed = any(item.kind is Kind.COMPACTION and b'"signature"' in item.raw for item in items)
        return compaction.with_beta(seen) if is_signed or changes.get(compaction.FIELD) else {}

    def without_format(self) -> Changes:
        return {"output_format": None, **self._without("output_config", "format")}

    @cached_property
    def _leading_markers(self) -> list[Json]:
        return markers_in(self.values.get("tools")) + markers_in(self.values.get("system"))

    def _elements(self, items: Sequence[Item], cache: JoinCache) -> list[bytes]:
        after = [marker] if (marker := as_object(self.values.get(MARKER))) else []
        return cache.joined(markers.within_rules(items, self._leading_markers, after), grouping.messages_of)

    def _field_text(self, name: str) -> str:
        if name == "tools":  # a deferred tool costs nothing until a search loads it
            return jsonio.dumps([tool for tool in self.tools if not tool.get("defer_loading")]).decode()
        blocks: list[Json] = list(map(as_object, as_list(self.values[name])))
        return "\n".join(map(part_text, blocks)) or super()._field_text(name)


def of_messages(envelope: Envelope) -> MessagesEnvelope:
    """For code that only Messages requests reach."""
    assert isinstance(envelope, MessagesEnvelope)
    return envelope
