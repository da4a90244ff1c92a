"""The operator's key, and the store's secret under it.

A store is encrypted whole or not at all, and the form of its stored secret says which: the secret itself, or a mark,
a salt and the encrypted secret. That form changes with every change of key.
"""

import os
from typing import NamedTuple

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from foldline.codec.encryption import Cipher
from foldline.errors import ConfigError, StoreError

KEY, OLD_KEY = "FOLDLINE_STORE_KEY", "FOLDLINE_OLD_STORE_KEY"

_SHORTEST_KEY, _SALT, _AES_KEY = 32, 16, 32
_MARK, _PLACE = b"aes-gcm:", b"secret"


class StoreCipher(Cipher):
    """Under a key derived from the operator's and a salt."""

    def __init__(self, key: bytes, salt: bytes) -> None:
        derived = HKDF(SHA256(), _AES_KEY + 4, salt, b"foldline store").derive(key)
        super().__init__(derived[:_AES_KEY])
        # Checksums start here, so that a process with another key, or none, takes no row for sound.
        self.checksum_start = int.from_bytes(derived[_AES_KEY:]) | 1


class Keyring(NamedTuple):
    """What a key opens."""

    secret: bytes
    stored: bytes  # the secret as the store holds it
    cipher: StoreCipher | None  # None for a store that is not encrypted


def from_environment(variable: str = KEY) -> bytes | None:
    """An empty value is refused: it is usually a secret that failed to load, and must not mean no encryption."""
    if variable not in os.environ:
        return None
    if len(key := os.environ[variable].strip()) < _SHORTEST_KEY:
        raise ConfigError(f"{variable} needs {_SHORTEST_KEY} random characters or more, as from `openssl rand -hex 32`")
    return os.fsencode(key)


def is_encrypted(stored: bytes) -> bool:
    return stored.startswith(_MARK)


def lock(secret: bytes, key: bytes | None) -> Keyring:
    if key is None:
        return Keyring(secret, secret, None)
    cipher = StoreCipher(key, salt := os.urandom(_SALT))
    return Keyring(secret, _MARK + salt + cipher.encrypt(secret, _PLACE), cipher)


def unlock(stored: bytes, key: bytes | None) -> Keyring:
    if key is None:
        if is_encrypted(stored):
            raise StoreError(f"it is encrypted, and {KEY} is not set")
        return Keyring(stored, stored, None)
    if not is_encrypted(stored):
        raise StoreError(f"{KEY} is set, but it is not encrypted; run `foldline encrypt`, or unset the key")
    body = stored.removeprefix(_MARK)
    cipher = StoreCipher(key, body[:_SALT])
    try:
        return Keyring(cipher.decrypt(body[_SALT:], _PLACE), stored, cipher)
    except ValueError:
        raise StoreError(f"{KEY} is not the key that it is encrypted with") from None
