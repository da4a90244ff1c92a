"""Read the size of an image, or the pages of a PDF, from base64 without decoding all of it at once."""

import binascii
import io

UNSEEN_IMAGE, UNSEEN_FILE = 1_100, 2_000  # tokens, behind a URL or an id; usage corrects the guess a step later
_HEADER_CHARACTERS = 200_000  # a JPEG may put thumbnails and colour profiles ahead of its size
_FILE_PIECE = 1 << 22  # characters of base64


def image_size(data: str) -> tuple[int, int] | None:
    """`data` is base64, bare or in a data URL."""
    from PIL import Image  # only histories with images pay for the import

    header = _decoded(data[_start(data) : _HEADER_CHARACTERS])
    try:
        return Image.open(io.BytesIO(header), formats=("PNG", "JPEG", "GIF", "WEBP")).size
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def pdf_pages(data: str) -> int:
    """0 where none are found."""
    pages, tail = 0, b""
    for at in range(_start(data), len(data), _FILE_PIECE):
        piece = tail + _decoded(data[at : at + _FILE_PIECE])
        pages += _pages(piece) - _pages(tail)
        tail = piece[-len(b"/Type /Pages") :]
    return pages


def _start(data: str) -> int:
    return data.find(",", 0, 200) + 1


def _decoded(encoded: str) -> bytes:
    try:
        return binascii.a2b_base64(encoded[: len(encoded) // 4 * 4])
    except ValueError:
        return b""


def _pages(pdf: bytes) -> int:
    return sum(pdf.count(mark) - pdf.count(mark + b"s") for mark in (b"/Type /Page", b"/Type/Page"))
