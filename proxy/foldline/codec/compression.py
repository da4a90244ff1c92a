"""Compress the store's large values. Any value that lacks the Zstandard mark is stored as it is."""

import sys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["compressed", "decompressed", "zstd"]

_MARK = b"\x28\xb5\x2f\xfd"
_SMALLEST = 1_024  # bytes: a smaller value shrinks little, and shares its page with others
_LEVEL, _BYTES_A_THREAD = 1, 2 << 20
_Option = zstd.CompressionParameter
_MOST_THREADS = min(_Option.nb_workers.bounds()[1], 4)  # 0 where the library was built without them


def compressed(data: bytes) -> bytes:
    if len(data) < _SMALLEST and not data.startswith(_MARK):
        return data
    threads = min(len(data) // _BYTES_A_THREAD, _MOST_THREADS)
    return zstd.compress(data, options={_Option.compression_level: _LEVEL, _Option.nb_workers: threads})


def decompressed(stored: bytes) -> bytes:
    """Raises ValueError if it is damaged."""
    try:
        return zstd.decompress(stored) if stored.startswith(_MARK) else stored
    except zstd.ZstdError:
        raise ValueError("it does not decompress") from None
