"""What images, files and encrypted content cost, which has little to do with their size in bytes."""

import binascii
import io
import math
import re

from foldline.codec.jsonio import Json, as_object, as_text

IMAGE_PARTS = frozenset({"input_image", "computer_screenshot"})
MEDIA_PARTS = IMAGE_PARTS | {"input_file", "input_audio", "input_video"}
UNSEEN_IMAGE = 1_100  # behind a URL or a file id; the upstream's usage corrects it a step later
_UNSEEN_FILE = 2_000
_TOKENS_A_PAGE = 1_200
_HEADER_CHARACTERS = 200_000  # a JPEG may put thumbnails and colour profiles ahead of its size
_FILE_PIECE = 1 << 22  # characters of base64
_HIGH_PATCHES, _OLDER_ORIGINAL_PATCHES, _ORIGINAL_PATCHES = 2_500, 10_000, 30_000
_GPT_VERSION = re.compile(r"gpt-(\d)(?:\.(\d{1,2}))?(?!\d)", re.IGNORECASE)  # Azure spells 3.5 as 35


def encrypted_tokens(blob: str) -> int:
    return max(int((len(blob) - 1115) / 6.2), 0)


def keeps_image_size(model: str) -> bool:
    """From gpt-5.6 on, an image is read at its own size unless its `detail` says otherwise."""
    version = _GPT_VERSION.search(model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def media_tokens(part: Json, *, scaled_down: bool = False) -> int:
    """By the newest models' rule or, if `scaled_down`, by that of the models before them."""
    if part["type"] == "input_file":
        return _file_tokens(as_text(part.get("file_data")))
    if part.get("detail") == "low":
        return 85
    if not (size := _image_size(as_text(part.get("image_url")))):
        return UNSEEN_IMAGE
    patches = math.ceil(size[0] / 32) * math.ceil(size[1] / 32)
    if scaled_down:
        most = _OLDER_ORIGINAL_PATCHES if part.get("detail") == "original" else _HIGH_PATCHES
    else:
        most = _HIGH_PATCHES if part.get("detail") == "high" else _ORIGINAL_PATCHES
    return math.ceil(1.2 * min(patches, most))


def inline_bytes(part: Json) -> int:
    """How much of a request the part's own data takes up. That of a URL or a file id is elsewhere."""
    fields = part | as_object(part.get("input_audio"))
    return sum(
        len(value)
        for name, value in fields.items()
        if isinstance(value, str) and (name in ("file_data", "data") or value.startswith("data:"))
    )


def is_unseen(part: Json) -> bool:
    return not as_text(part.get("image_url")).startswith("data:")


def _data_start(data_url: str) -> int:
    return data_url.find(",", 0, 200) + 1


def _decoded(encoded: str) -> bytes:
    try:
        return binascii.a2b_base64(encoded[: len(encoded) // 4 * 4])
    except ValueError:
        return b""


def _image_size(url: str) -> tuple[int, int] | None:
    from PIL import Image  # only histories with images pay for the import

    if not url.startswith("data:"):
        return None
    header = _decoded(url[_data_start(url) : _HEADER_CHARACTERS])
    try:
        return Image.open(io.BytesIO(header), formats=("PNG", "JPEG", "GIF", "WEBP")).size
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def _file_tokens(data_url: str) -> int:
    """A file is decoded a piece at a time, since it may be most of the memory there is."""
    pages, tail = 0, b""
    for at in range(_data_start(data_url), len(data_url), _FILE_PIECE):
        data = tail + _decoded(data_url[at : at + _FILE_PIECE])
        pages += _pages(data) - _pages(tail)
        tail = data[-len(b"/Type /Pages") :]
    return pages * _TOKENS_A_PAGE or _UNSEEN_FILE


def _pages(pdf: bytes) -> int:
    return sum(pdf.count(mark) - pdf.count(mark + b"s") for mark in (b"/Type /Page", b"/Type/Page"))
