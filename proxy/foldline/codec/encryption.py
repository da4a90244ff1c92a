"""Encrypt bytes: the store's values, and texts under a key derived from the store's secret and a purpose."""

import base64
import hmac
import os
import zlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE = 12


class Cipher:
    """AES-256-GCM. A value opens only in the `place` that it had."""

    def __init__(self, key: bytes) -> None:
        self._aead = AESGCM(key)

    def encrypt(self, data: bytes, place: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE)
        return nonce + self._aead.encrypt(nonce, data, place)

    def decrypt(self, data: bytes, place: bytes = b"") -> bytes:
        """Raises ValueError if `data` is damaged, was moved, or was encrypted under another key."""
        try:
            return self._aead.decrypt(data[:_NONCE], memoryview(data)[_NONCE:], place)
        except InvalidTag:
            raise ValueError("it does not decrypt") from None


def encrypt(data: bytes, secret: bytes, purpose: bytes) -> str:
    return base64.urlsafe_b64encode(_cipher(secret, purpose).encrypt(zlib.compress(data))).decode()


def decrypt(text: str, secret: bytes, purpose: bytes) -> bytes:
    """Raises ValueError if `text` is damaged, or was encrypted under another key."""
    return zlib.decompress(_cipher(secret, purpose).decrypt(base64.b64decode(text, b"-_", validate=True)))


def _cipher(secret: bytes, purpose: bytes) -> Cipher:
    return Cipher(hmac.digest(secret, b"seal " + purpose, "sha256"))
