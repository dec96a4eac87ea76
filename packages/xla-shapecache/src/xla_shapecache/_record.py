"""The format of a file in the disk tier: magic, SHA-256 of the rest, the key's length, the key, the data."""

import hashlib
import struct
from typing import BinaryIO

_MAGIC = b"xlashc01"
_HEADER = struct.Struct(f"<{len(_MAGIC)}s32sI")
_LONGEST_KEY = 1 << 20


def encode_key(key: str) -> bytes:
    encoded = key.encode(errors="surrogatepass")
    if len(encoded) > _LONGEST_KEY:
        raise ValueError(f"A key of {len(encoded)} bytes is too long. Shorten it with fingerprint().")
    return encoded


def header(key: str, data: bytes) -> bytes:
    """What goes before `data` in its file."""
    encoded = encode_key(key)
    return _HEADER.pack(_MAGIC, _checksum(encoded, data), len(encoded)) + encoded


def read_key(file: BinaryIO) -> str:
    """The key that a file claims to hold, unchecked. Raises ValueError if it is no record."""
    return _read_header(file)[1].decode(errors="surrogatepass")


def read_data(file: BinaryIO, key: str) -> bytes:
    """Raises ValueError unless the file is an intact record of `key`."""
    checksum, stored_key = _read_header(file)
    if stored_key != encode_key(key):
        raise ValueError("the entry belongs to another key")
    data = file.read()
    if checksum != _checksum(stored_key, data):
        raise ValueError("the entry is truncated or corrupt")
    return data


def _read_header(file: BinaryIO) -> tuple[bytes, bytes]:
    fixed = file.read(_HEADER.size)
    if len(fixed) < _HEADER.size or not fixed.startswith(_MAGIC):
        raise ValueError("the entry is not in this version's format")
    _, checksum, key_length = _HEADER.unpack(fixed)
    return checksum, file.read(min(key_length, _LONGEST_KEY))


def _checksum(key: bytes, data: bytes) -> bytes:
    digest = hashlib.sha256(key)
    digest.update(data)
    return digest.digest()
