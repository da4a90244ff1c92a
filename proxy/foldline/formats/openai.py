"""What OpenAI's formats share: the rules that follow from a model's name, and what media cost."""

import math
import re

from foldline.codec import media
from foldline.formats.items import Media

_GPT_VERSION = re.compile(r"gpt-(\d)(?:\.(\d{1,2}))?(?!\d)", re.IGNORECASE)  # Azure spells 3.5 as 35
_HIGH_PATCHES, _OLDER_ORIGINAL_PATCHES, _ORIGINAL_PATCHES = 2_500, 10_000, 30_000
_LOW_DETAIL, _TOKENS_A_PAGE = 85, 1_200


def gpt_version(model: str) -> tuple[int, int]:
    """(0, 0) for any other model."""
    match = _GPT_VERSION.search(model)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)


def scales_images(model: str) -> bool:
    """From gpt-5.6 on, an image is read at its own size unless its `detail` says otherwise."""
    return gpt_version(model) < (5, 6)


def image(url: str, detail: object) -> Media:
    is_inline = url.startswith("data:")
    newest = older = _LOW_DETAIL if detail == "low" else media.UNSEEN_IMAGE
    if is_inline and detail != "low" and (size := media.image_size(url)):
        patches = math.ceil(size[0] / 32) * math.ceil(size[1] / 32)
        newest = math.ceil(1.2 * min(patches, _HIGH_PATCHES if detail == "high" else _ORIGINAL_PATCHES))
        older = math.ceil(1.2 * min(patches, _OLDER_ORIGINAL_PATCHES if detail == "original" else _HIGH_PATCHES))
    return Media(newest, 1, len(url) * is_inline, newest - older, unseen=not is_inline)


def file(data: str) -> Media:
    return Media(media.pdf_pages(data) * _TOKENS_A_PAGE or media.UNSEEN_FILE, inline_bytes=len(data), unseen=1)


def recording(data: str) -> Media:
    """Audio or video, whose cost only the upstream can tell."""
    return Media(media.UNSEEN_IMAGE, inline_bytes=len(data), unseen=1)


def is_inline_data(name: str, value: object) -> bool:
    """Whether a field of a media part holds the media itself."""
    return isinstance(value, str) and (name in ("file_data", "data") or value.startswith("data:"))
