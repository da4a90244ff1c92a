"""Compress the store's large values. Any value that lacks the Zstandard mark is stored as it is."""

import sys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["compressed", "decompressed", "zstd"]

_MARK = b"\x28\xb5\x2f\xfd"
_SMALLEST = 1_024  # bytes: a smaller value shrinks little, and shares its page with others
_LEVEL = 1


def compressed(data: bytes) -> bytes:
    return zstd.compress(data, _LEVEL) if len(data) >= _SMALLEST or data.startswith(_MARK) else data


def decompressed(stored: bytes) -> bytes:
    """Raises ValueError if it is damaged."""
    try:
        return zstd.decompress(stored) if stored.startswith(_MARK) else stored
    except zstd.ZstdError:
        raise ValueError("it does not decompress") from None
