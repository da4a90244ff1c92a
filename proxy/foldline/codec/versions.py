"""Structures that are stored as JSON objects carry a version, so that none is ever read as another shape."""

from foldline.codec import jsonio
from foldline.codec.jsonio import Json

_VERSION = 1


def dump(fields: Json) -> bytes:
    return jsonio.dumps({"version": _VERSION, **fields})


def load(data: bytes, types: dict[str, type]) -> Json:
    """The fields named in `types`. Raises ValueError for another version or shape. Store format 1 wrote no version."""
    fields = jsonio.load_object(data)
    if fields.get("version", 1) != _VERSION:
        raise ValueError("a stored structure has an unknown version")
    if not all(isinstance(fields.get(name), kind) for name, kind in types.items()):
        raise ValueError("a stored structure has an unknown shape")
    return fields
