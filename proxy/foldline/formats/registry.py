"""Every wire format, by the name that the store knows it by."""

from foldline.formats.chat.format import CHAT
from foldline.formats.messages.format import MESSAGES
from foldline.formats.protocols import Format
from foldline.formats.responses.format import RESPONSES

FORMATS: dict[str, Format] = {each.name: each for each in (RESPONSES, CHAT, MESSAGES)}
