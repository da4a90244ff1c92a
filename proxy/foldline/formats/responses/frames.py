"""WebSocket mode's own frames: lanes, steering and errors."""

import re
from contextlib import suppress
from dataclasses import dataclass

from foldline.codec import jsonio
from foldline.codec.jsonio import Json, as_list, as_object, as_text
from foldline.errors import ApiError
from foldline.formats.body import read_envelope
from foldline.formats.items import Item
from foldline.formats.responses.envelope import SOCKET_ONLY, ResponsesEnvelope, of_responses
from foldline.formats.responses.format import RESPONSES
from foldline.formats.responses.items import ResponsesItem, message
from foldline.formats.responses.reply import FINAL_EVENTS

CREATE, STEER = "response.create", "response.steer"
STEER_ACCEPTED, STEER_FAILED = "response.steer.accepted", "response.steer.failed"
CREATED, ERROR = "response.created", "error"

_LEADING_TYPE = re.compile(rb'\{\s*"type"\s*:\s*"([\w.]+)"')
_ASIDE = ("response.steer", "content_part_buffer", "response.content_part_buffer")


@dataclass(frozen=True, slots=True)
class Frame:
    """One WebSocket message, in either direction."""

    data: bytes
    type: str
    lane: str
    fields: Json  # empty where the frame was not worth parsing

    @classmethod
    def read(cls, data: bytes, *, trusted: bool = True) -> "Frame":
        """Most frames are deltas on the default lane, which need no parsing. A client's may repeat its `type`."""
        kind = match[1].decode() if (match := _LEADING_TYPE.match(data)) else ""
        if (kind == CREATE or (trusted and kind.endswith(".delta"))) and b'"stream_id"' not in data:
            return cls(data, kind, "", {})
        fields = jsonio.load_object(data)
        return cls(data, as_text(fields.get("type")), as_text(fields.get("stream_id")), fields)

    @property
    def is_aside(self) -> bool:
        """It belongs to the connection rather than to a response."""
        return self.type.startswith(_ASIDE)

    @property
    def is_final(self) -> bool:
        return self.type in FINAL_EVENTS

    @property
    def is_failure(self) -> bool:
        return self.type in (ERROR, "response.failed")

    @property
    def refuses_request(self) -> bool:
        """An error in place of a response, so no final event follows."""
        return self.type == ERROR and "status" in self.fields

    @property
    def response_id(self) -> str:
        return as_text(as_object(self.fields.get("response")).get("id"))

    @property
    def steered(self) -> str:
        """The response that a steering frame is about."""
        return as_text((as_object(self.fields.get("steer")) or self.fields).get("previous_response_id"))

    @property
    def steering_input(self) -> list[Item]:
        given = (as_object(self.fields.get("steer")) or self.fields).get("input")
        return (
            [message(given)]
            if isinstance(given, str)
            else [ResponsesItem.of(as_object(value)) for value in as_list(given)]
        )

    def steering(self, response_id: str) -> bytes:
        """This steering frame, about another id."""
        if as_object(self.fields.get("steer")):
            return jsonio.dumps(self.fields | {"steer": self.fields["steer"] | {"previous_response_id": response_id}})
        return jsonio.dumps(self.fields | {"previous_response_id": response_id})


def on_lane(data: bytes, lane: str) -> bytes:
    """Events made by Foldline, or fetched over HTTP, name their lane like the upstream's own."""
    if not lane or "stream_id" in (event := jsonio.load_object(data)):
        return data
    return jsonio.dumps(event | {"stream_id": lane})


def error_frame(status: int, error: Json) -> bytes:
    return jsonio.dumps({"type": ERROR, "status": status, "error": error})


def successor_request(create: bytes, previous: str) -> bytes:
    """What the upstream in effect does when steering starts a response: the last settings, and no input."""
    fields = jsonio.encoded_members(create)
    return jsonio.join_object(fields | {"previous_response_id": jsonio.dumps(previous), "input": b"[]"})


def envelope_if(frame: bytes, mark: bytes) -> ResponsesEnvelope | None:
    """The envelope of a frame that holds `mark`. Most frames are told apart without parsing."""
    if mark in frame:
        with suppress(ValueError, RecursionError, ApiError):
            return of_responses(read_envelope(frame, RESPONSES))
    return None


def warm_up_in(frame: bytes) -> ResponsesEnvelope | None:
    """The frame's envelope, if it asks for no output."""
    envelope = envelope_if(frame, b'"generate"')
    return envelope if envelope and envelope.warms_up else None


def over_http(frame: bytes) -> bytes:
    """A `response.create` as the body of a streamed request."""
    fields = {name: value for name, value in jsonio.encoded_members(frame).items() if name not in SOCKET_ONLY}
    return jsonio.join_object(fields | {"stream": b"true"})
