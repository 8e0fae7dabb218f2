"""Keys and certificates on disk, which only their owner can read."""

import os
from pathlib import Path

from cryptography.hazmat.primitives import serialization

from fedtide.certs.signing import Key
from fedtide_proto.durable import sync
from fedtide_proto.errors import InputError
from fedtide_proto.wire.tls import read

PEM = serialization.Encoding.PEM


def key_bytes(key: Key) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def read_key(path: Path) -> Key:
    if not isinstance(key := read(path, lambda data: serialization.load_pem_private_key(data, None)), Key):
        raise InputError(f"{path} is not an elliptic-curve key. Move it away.")
    return key


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


def write_new(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def replace_file(path: Path, data: bytes) -> None:
    """A running process may read the file, and must never see half of it."""
    scratch = path.with_name(f".{path.name}")
    scratch.unlink(missing_ok=True)
    write_new(scratch, data)
    sync(scratch)
    scratch.replace(path)
