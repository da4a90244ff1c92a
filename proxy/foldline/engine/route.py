"""Which bytes go upstream: the client's own, its delta with small changes, or the whole view."""

from foldline.formats.items import Kind
from foldline.formats.responses import request, tools
from foldline.formats.responses.rounds import Disguise
from foldline.responses.sealed_items import is_sealed
from foldline.state.request import Situation


class Route:
    def __init__(self, s: Situation) -> None:
        self._s = s
        self.in_full = False  # the upstream can't be relied on to have the rest
        self.sent_recall = False
        self.limited_tools = False  # the last body held `allowed_tools`
        self.may_limit_tools = True
        self.outside = False  # of the conversation that the upstream holds

    def body(self, disguise: Disguise, *, recall: bool, closed: bool) -> bytes | None:
        """None where the client's own bytes will do. Tells `disguise` what it will have to put back."""
        s, chain = self._s, self._s.chain
        # At the very edge of the window, the tool's own definition must not be what overflows.
        self.sent_recall = recall and s.offers_recall and s.tokens <= (s.limit or s.tokens)
        changes, items = dict(s.changes(recall=self.sent_recall)), None
        if self.sent_recall and closed and self.may_limit_tools:
            has_more_tools = any(item.kind is Kind.SETUP for item in s.view.items())
            changes |= {} if has_more_tools else s.envelope.own_tools_only()
        self.limited_tools = "tool_choice" in changes
        if self._needs_whole():
            changes |= request.UNCHAINED
            self.outside = bool(s.envelope.conversation)
        else:
            owed = chain.owed if chain else []
            if chain and chain.upstream_id != s.envelope.previous:
                changes |= request.chained_to(chain.upstream_id)
            if not (changes or owed):
                return None
            items = owed + s.body.added if s.envelope.is_delta else None
        if items is None:
            whole = s.history.preamble + s.history.items if s.settings.shadow else s.view.items()
            items = whole + s.extra
            if s.body.asks_compaction:
                items.append(tools.TRIGGER)
        disguise.hidden_tool = tools.RECALL if s.offers_recall else ""
        disguise.echo(s.envelope, list(changes))
        return s.envelope.body(items, changes)

    def _needs_whole(self) -> bool:
        """Whether the upstream, given only what the client sent, would see something other than the view."""
        s, chain = self._s, self._s.chain
        if s.blind:
            return False
        window = s.sent_window
        if not chain:
            return bool(window or s.history.unsealed or (s.view.exchanges and not s.settings.shadow))
        held = chain.upstream_id and s.incoming.line.holds(chain.upstream_id, chain.stored)
        changed = (chain.window != window and not s.settings.shadow) or any(map(is_sealed, s.body.added))
        return bool(changed or s.extra or self.in_full or not held)
