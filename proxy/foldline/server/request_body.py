"""Read a request's body within the size limit, before and after decompression."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Iterator

from aiohttp import web

from foldline.codec.compression import zstd
from foldline.codec.jsonio import MAX_BODY_BYTES
from foldline.errors import ApiError

_PIECE = 1 << 20


def _too_large() -> ApiError:
    return ApiError(413, "request_too_large", f"The request is over {MAX_BODY_BYTES >> 20} MiB, Foldline's limit.")


async def read(request: web.Request) -> tuple[bytes, bytes]:
    """The body as received, and decoded. The latter is empty where it can't be, which is for the upstream to judge."""
    try:
        received = await _receive(request)
        return received, await _decoded(received, request.headers.get("content-encoding", "").strip().lower())
    except MemoryError:
        raise ApiError(413, "request_too_large", "Holding this body would pass Foldline's memory limit.") from None


async def _receive(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    chunk = await request.content.readany()
    if request.content.at_eof():
        return chunk
    # Each chunk is copied while the next is on its way, and the result is not copied again.
    with io.BytesIO() as body:  # closed, so that a refusal's traceback doesn't hold it
        body.write(chunk)
        while chunk := await request.content.readany():
            body.write(chunk)
            if body.tell() > MAX_BODY_BYTES:
                raise _too_large()
        return body.getvalue()


async def _decoded(data: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return data
    if encoding not in ("deflate", "zstd", "gzip", "x-gzip"):
        return b""
    try:
        return await asyncio.to_thread(_decompress, data, encoding)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        return b""


def _decompress(data: bytes, encoding: str) -> bytes:
    with io.BytesIO() as plain:
        for piece in _inflated(data) if encoding == "deflate" else _unpacked(data, encoding):
            plain.write(piece)
            if plain.tell() > MAX_BODY_BYTES:
                raise _too_large()
        return plain.getvalue()


def _inflated(data: bytes) -> Iterator[bytes]:
    inflater, step = zlib.decompressobj(), _PIECE >> 6  # deflate packs about a thousand to one at most
    for at in range(0, len(data), step):
        if not inflater.eof:
            yield inflater.decompress(data[at : at + step])


def _unpacked(data: bytes, encoding: str) -> Iterator[bytes]:
    source = io.BytesIO(data)
    with zstd.ZstdFile(source) if encoding == "zstd" else gzip.GzipFile(fileobj=source) as stream:
        while piece := stream.read(_PIECE):
            yield piece
