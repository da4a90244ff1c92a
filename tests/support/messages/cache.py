"""Anthropic's prompt cache: only a marker writes, and a marker finds only what was written shortly before it."""

from tests.support.messages import shapes
from tests.support.messages.binding import digest

_LOOKBACK = 20


class MarkerCache:
    """The prefixes that were written. `entries.clear()` is their expiry."""

    def __init__(self, meter):
        self.meter, self.entries = meter, {}

    def use(self, call, blocks, floor):
        """The tokens that a request reads, and those that it writes. `blocks` are its messages', with their roles."""
        points, prefix, size, position, last = [], digest(call.key, call.model), 0, 0, None
        for context, block, item in self._parts(call, blocks):
            kind = block.get("type")
            position += not (kind == last and kind in ("tool_use", "tool_result"))
            prefix, last = digest(prefix, context, shapes.meaning(block)), kind
            size += self.meter.tokens({}, item)
            points.append((prefix, size, position, any(inner.get("cache_control") for inner in shapes.within(block))))
        marks = [at for at, point in enumerate(points) if point[3]]
        marks += [len(points) - 1] * bool(call.body.get("cache_control"))
        near = (point for at in marks for point in points[: at + 1] if points[at][2] - point[2] < _LOOKBACK)
        read = min(max((self.entries.get(point[0], 0) for point in near), default=0), call.tokens)
        reach = read
        for at in marks:
            # Sizes are shares of the request's, so that the three counts add up under any tokenizer.
            if (tokens := call.tokens * points[at][1] // size) >= floor:
                reach = max(reach, min(self.entries.setdefault(points[at][0], tokens), call.tokens))
        return read, reach - read

    def _parts(self, call, blocks):
        """Each block in order, with the settings that it is cached under, and as items."""
        body = call.body
        for tool in shapes.loaded_tools(body):
            yield None, tool, [{"tools": [shapes.from_tool(tool)]}]
        for block in shapes.system_of(body):
            yield body.get("speed"), block, [shapes.from_block(block)]
        thinking = [call.thinks and body["thinking"].get(name) for name in ("type", "budget_tokens")]
        effort = (body.get("output_config") or {}).get("effort")
        choice = body.get("tool_choice") or {"type": "auto"}
        settings = digest(body.get("speed"), choice, thinking, effort, bool(call.images))
        for role, block in blocks:
            yield [settings, role], block, shapes.to_items([{"role": role, "content": [block]}])
