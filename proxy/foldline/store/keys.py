"""The operator's key, and the store's secret under it.

A store is encrypted whole or not at all, and the form of its stored secret says which: the secret itself, or a mark,
a salt and the encrypted secret. That form changes with every change of key.
"""

import os
from typing import TYPE_CHECKING, NamedTuple

from foldline.errors import ConfigError, StoreError

if TYPE_CHECKING:
    from foldline.store.cipher import Cipher

KEY, OLD_KEY = "FOLDLINE_STORE_KEY", "FOLDLINE_OLD_STORE_KEY"

_SHORTEST_KEY, _SALT = 32, 16
_MARK, _PLACE = b"aes-gcm:", b"secret"


class Keyring(NamedTuple):
    """What a key opens."""

    secret: bytes
    stored: bytes  # the secret as the store holds it
    cipher: "Cipher | None"  # None for a store that is not encrypted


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
    cipher = _cipher(key, salt := os.urandom(_SALT))
    return Keyring(secret, _MARK + salt + cipher.encrypt(secret, _PLACE), cipher)


def unlock(stored: bytes, key: bytes | None) -> Keyring:
    if key is None:
        if is_encrypted(stored):
            raise StoreError(f"it is encrypted, and {KEY} is not set")
        return Keyring(stored, stored, None)
    if not is_encrypted(stored):
        raise StoreError(f"{KEY} is set, but it is not encrypted; run `foldline encrypt`, or unset the key")
    body = stored.removeprefix(_MARK)
    cipher = _cipher(key, body[:_SALT])
    try:
        return Keyring(cipher.decrypt(body[_SALT:], _PLACE), stored, cipher)
    except ValueError:
        raise StoreError(f"{KEY} is not the key that it is encrypted with") from None


def _cipher(key: bytes, salt: bytes) -> "Cipher":
    from foldline.store.cipher import Cipher

    return Cipher(key, salt)
