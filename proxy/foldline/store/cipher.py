"""Encryption of single values at rest. Imported only for a store that has a key."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_NONCE, _KEY = 12, 32


class Cipher:
    """AES-256-GCM, under a key derived from the operator's and a salt. A value opens only in the `place` it had."""

    def __init__(self, key: bytes, salt: bytes) -> None:
        derived = HKDF(SHA256(), _KEY + 4, salt, b"foldline store").derive(key)
        self._aead = AESGCM(derived[:_KEY])
        # Checksums start here, so that a process with another key, or none, takes no row for sound.
        self.checksum_start = int.from_bytes(derived[_KEY:]) | 1

    def encrypt(self, data: bytes, place: bytes) -> bytes:
        nonce = os.urandom(_NONCE)
        return nonce + self._aead.encrypt(nonce, data, place)

    def decrypt(self, data: bytes, place: bytes) -> bytes:
        """Raises ValueError if `data` is damaged, was moved, or was encrypted under another key."""
        try:
            return self._aead.decrypt(data[:_NONCE], memoryview(data)[_NONCE:], place)
        except InvalidTag:
            raise ValueError("it does not decrypt") from None
