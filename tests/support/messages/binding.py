"""Signatures. Each holds what it was bound to, so the fake needs no memory to judge one.

Thinking is bound to the system prompt, the loaded tools and every earlier block that isn't thinking. It also names
the thinking before it, and how much there was: some may go from the start or the end, but no gap may open, and none
may come back. A compaction block carries on the digest of the messages that it stands for.
"""

import hashlib

from foldline.codec import jsonio
from tests.support.messages import shapes
from tests.support.native import without


def digest(*values):
    return hashlib.sha256(jsonio.dumps(values, sort=True)).hexdigest()[:16]


def _seal(text, *claims, length=0):
    body = ".".join(map(str, claims)).ljust(length - 17, "=")
    return f"{digest(text, body)}.{body}"


def claims_of(block):
    """What a block's signature says, or None if it or the block's text is damaged."""
    check, _, body = str(block.get("signature") or block.get("data")).partition(".")
    text = block.get("thinking") or block.get("content") or ""
    return body.rstrip("=").split(".") if check == digest(text, body) else None


class Binding:
    """A walk through one request's blocks, which knows at each point what a signature there must say."""

    def __init__(self, body):
        self._tools = body.get("tools") or []
        self._head = digest(*([*map(shapes.meaning, part(body))] for part in (shapes.system_of, shapes.loaded_tools)))
        self._messages, self._thoughts = "", []

    def add(self, role, block):
        if block["type"] in shapes.THINKING:
            self._thoughts.append((claims_of(block) or [""])[0])
        elif block["type"] == "compaction" and (claims := claims_of(block)):
            self._messages = claims[0]
        else:
            referenced = shapes.references(block)
            loaded = [shapes.meaning(tool) for tool in self._tools if tool.get("name") in referenced]
            self._messages = digest(self._messages, role, shapes.meaning(block), loaded)

    def holds(self, block):
        _, head, messages, before, depth = claims_of(block)
        in_line = not self._thoughts or (self._thoughts[-1] == before and len(self._thoughts) <= int(depth))
        return (head, messages) == (self._head, self._messages) and in_line

    def signed(self, block):
        """`block` with a signature for this point, if it lacks one. It is as long as the item's encrypted content."""
        claims = self._head, self._messages, "".join(self._thoughts[-1:]), len(self._thoughts)
        if item := block.get("unsigned"):
            length = len(item.get("encrypted_content") or "")
            return without(block, "unsigned") | {
                "signature": _seal(block["thinking"], digest(item["id"]), *claims, length=length)
            }
        if block["type"] == "redacted_thinking" and "data" not in block:
            return block | {"data": _seal("", digest(claims), *claims)}
        if block["type"] == "compaction" and "signature" not in block:
            return block | {"signature": _seal(block["content"], self._messages)}
        return block

    def sign(self, message):
        """Sign a message's blocks in place, and move past them."""
        for at, block in enumerate(message["content"]):
            message["content"][at] = self.signed(block)
            self.add(message["role"], message["content"][at])
