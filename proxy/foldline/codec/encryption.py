"""Compress and encrypt bytes under a key derived from the store's secret and a purpose."""

import base64
import hmac
import os
import zlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE = 12


def encrypt(data: bytes, secret: bytes, purpose: bytes) -> str:
    nonce = os.urandom(_NONCE)
    return base64.urlsafe_b64encode(nonce + _cipher(secret, purpose).encrypt(nonce, zlib.compress(data), None)).decode()


def decrypt(text: str, secret: bytes, purpose: bytes) -> bytes:
    """Raises ValueError if `text` is damaged, or was encrypted under another key."""
    sealed = base64.b64decode(text, b"-_", validate=True)
    try:
        return zlib.decompress(_cipher(secret, purpose).decrypt(sealed[:_NONCE], sealed[_NONCE:], None))
    except InvalidTag:
        raise ValueError("not sealed with this key") from None


def _cipher(secret: bytes, purpose: bytes) -> AESGCM:
    return AESGCM(hmac.digest(secret, b"seal " + purpose, "sha256"))
