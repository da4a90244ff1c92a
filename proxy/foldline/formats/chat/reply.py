"""The client's one completion, made from the upstream's chunks as they come.

Invariants: frames that need no change pass as the bytes received, and most are never parsed. The opening chunks are
held until there is something to show, so that an overflow can be healed unseen. The finish, the usage and `[DONE]` are
held until `finish`, because another round may follow.
"""

import re

from foldline.codec import jsonio, sse
from foldline.codec.jsonio import Json, as_list, as_object
from foldline.formats import errors
from foldline.formats.chat import deltas
from foldline.formats.chat.outcome import ChatOutcome
from foldline.formats.chat.rounds import CallFilter, ChatRounds, finish_reason
from foldline.formats.envelope import Changes, Envelope

_DONE = b"[DONE]"
_NO_USAGE = b',"usage":null'  # on every chunk, once usage is asked for
# A frame matters if it has a finish reason, usage or, while a tool is hidden, a call's start. The three keys are
# searched for from their underscores, which are rare, in one pass.
_ENDING = rb'reason"\s*:\s*"[^"]|tokens"'
_MORE_ARGUMENTS = rb'\{"index": ?\d+, ?"function": ?\{"arguments": ?"%b"\}\}\]' % deltas.STRING
_MARKED = re.compile(rb"_(?:%b)" % _ENDING)
_MARKED_OR_CALL = re.compile(rb'_(?:%b|calls"\s*:\s*\[(?!\]|%b))' % (_ENDING, _MORE_ARGUMENTS))


class ChatReply:
    """A `Reply` for Chat Completions, streamed or not."""

    def __init__(self, *, hold: bool = True) -> None:
        self.started = False
        self._hold, self._rounds = hold, ChatRounds()
        self._id = ""  # the one that the client has seen
        self._hides_usage = False
        self.begin(0)

    def begin(self, status: int) -> None:
        self.outcome = ChatOutcome(status)
        self.has_output = self.over = False
        self._calls = CallFilter(self._rounds.hidden_tool)
        self._is_resumed = self.started
        self._opening: list[bytes] = []
        self._ending: list[bytes] = []
        self._body = b""

    @property
    def called_hidden_tool(self) -> bool:
        if self._body and self._rounds.hidden_tool:
            return any(map(self._rounds.hides, as_list(self.outcome.message.get("tool_calls"))))
        return self._calls.has_hidden

    def expect(self, envelope: Envelope, changes: Changes, hidden_tool: str) -> None:
        self._rounds.hidden_tool, self._hides_usage = hidden_tool, "stream_options" in changes

    def next_round(self) -> None:
        self._rounds.next_round(self.outcome.message, self.outcome.counts)

    def feed(self, frames: bytes) -> bytes:
        shown, at, stop = [], 0, -1
        while at < len(frames) and not self.over:
            if self.has_output and self._calls.is_idle and not (self._is_resumed or self._ending):
                stop = stop if stop >= at else _first_of(frames, at, b'"error"', _DONE)
                start = self._next_marked(frames, at, stop)
                if unread := frames[at:start]:
                    self.outcome.pieces.append(unread)
                    shown.append(unread)
                at = start
            if at < len(frames):
                shown.append(self._take(frames[at : (at := sse.frame_end(frames, at))]))
        self._ending += filter(None, [frames[at:]])
        return self._without_trace(b"".join(shown))

    def take_body(self, status: int, body: bytes) -> None:
        self.begin(status)
        self.outcome, self._body = ChatOutcome.of_body(status, errors.load_answer(status, body)), body
        self.over = True

    def body(self) -> bytes:
        given = self.outcome.completion
        shown = given if self.outcome.error or not given else self._rounds.completion(given)
        return self._body if shown is given else jsonio.dumps(shown)

    def finish(self) -> bytes:
        return self._without_trace(self._release())

    def failure(self, error: Json) -> bytes:
        return sse.wrap(jsonio.dumps({"error": error}))

    def _next_marked(self, frames: bytes, at: int, stop: int) -> int:
        """Where the next frame that matters starts. One at `stop` is known to."""
        found = (_MARKED_OR_CALL if self._rounds.hidden_tool else _MARKED).search(frames, at, stop)
        nearest = found.start() if found else stop
        return nearest if nearest == len(frames) else max(sse.frame_start(frames, nearest, at), at)

    def _take(self, frame: bytes) -> bytes:
        outcome, data = self.outcome, sse.data_of(frame)
        if chunk := jsonio.load_object(data):
            outcome.note(chunk)
            outcome.pieces.append(chunk)
        if outcome.error or data.strip() == _DONE:
            self.over, outcome.ended = True, not outcome.error
            self._ending.append(frame)
            return b""
        if not (choices := deltas.choices_in(chunk)):
            return self._without_choice(frame, chunk)
        shown = self._rounds.with_usage(chunk | {"choices": list(map(self._visible, choices))})
        shown |= {"id": self._id} if self._is_resumed and "id" in shown else {}
        says, finishes = _says_something(shown), any(choice.get("finish_reason") for choice in choices)
        if finishes or (outcome.ended and not says):
            is_extra = outcome.ended and not says and self._hides_usage and chunk.get("usage")
            outcome.ended = True  # some servers send no [DONE]
            return b"" if is_extra else self._at_end(frame, chunk, shown)
        if not says:
            is_spent = shown != chunk and not (shown.get("usage") or any(c.get("delta") for c in shown["choices"]))
            return b"" if is_spent else self._when_started(_framed(frame, chunk, shown))
        self.has_output, outcome.ended = True, False  # another choice may go on after the first has finished
        return self._release() + _framed(frame, chunk, shown)

    def _without_choice(self, frame: bytes, chunk: Json) -> bytes:
        """A comment, the usage, or Azure's opening chunk."""
        if chunk.get("usage") and self._hides_usage:
            return b""
        if chunk.get("usage") or self.outcome.ended:
            shown = self._rounds.with_usage(chunk | {"id": self._id} if self._is_resumed and chunk else chunk)
            self._ending.append(_framed(frame, chunk, shown))
            return b""
        return b"" if chunk and self._is_resumed else self._when_started(frame)

    def _at_end(self, frame: bytes, chunk: Json, shown: Json) -> bytes:
        """The finish is dropped if another round follows, so what rides on it goes ahead."""
        if not (self._calls.has_hidden and _says_something(shown)):
            self._ending.append(_framed(frame, chunk, shown))
            return b""
        self.has_output = True
        said = {name: value for name, value in shown.items() if name != "usage"}
        said["choices"] = [choice | {"finish_reason": None} for choice in shown["choices"]]
        ahead = self._release() + sse.wrap(jsonio.dumps(said))
        ending = shown | {"choices": [choice | {"delta": {}} for choice in shown["choices"]]}
        self._ending.append(sse.wrap(jsonio.dumps(ending)))
        return ahead

    def _visible(self, choice: Json) -> Json:
        given = delta = as_object(choice.get("delta"))
        is_last = bool(choice.get("finish_reason"))
        entries = list(map(as_object, as_list(delta.get("tool_calls"))))
        if self._rounds.hidden_tool and (shown := self._calls.visible(entries, is_last=is_last)) != entries:
            delta = {name: value for name, value in delta.items() if name != "tool_calls"}
            delta |= {"tool_calls": shown} if shown else {}
        if self._is_resumed:
            delta = self._rounds.continued(delta)
        if is_last and self._calls.has_hidden:
            choice = choice | {"finish_reason": finish_reason(choice, has_calls=self._calls.has_shown)}
        return choice if delta is given else choice | {"delta": delta}

    def _when_started(self, frame: bytes) -> bytes:
        if self._hold and not self.started:
            self._opening.append(frame)
            return b""
        self._start()
        return frame

    def _release(self) -> bytes:
        self._start()
        held, self._opening, self._ending = b"".join(self._opening + self._ending), [], []
        return held

    def _start(self) -> None:
        self.started, self._id = True, self._id or self.outcome.id

    def _without_trace(self, frames: bytes) -> bytes:
        return frames.replace(_NO_USAGE, b"") if self._hides_usage else frames


def _first_of(frames: bytes, at: int, *marks: bytes) -> int:
    return min([found for mark in marks if (found := frames.find(mark, at)) >= 0], default=len(frames))


def _says_something(chunk: Json) -> bool:
    given = (as_object(choice.get("delta")) for choice in chunk["choices"])
    return any(value for delta in given for name, value in delta.items() if name != "role")


def _framed(frame: bytes, chunk: Json, shown: Json) -> bytes:
    return frame if shown == chunk else sse.wrap(jsonio.dumps(shown))
