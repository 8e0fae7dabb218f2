"""Keys, masks and signatures. Every primitive is that of `cryptography`."""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedtide_proto.errors import MismatchError
from fedtide_proto.secure_aggregation.encoding import Words
from fedtide_proto.wire.tls import KEYS_STATEMENT, Identity, clients_of

SEED_BYTES = 16
"""The only size of secret that pycryptodome shares."""
BOX_BYTES = 2 * SEED_BYTES + 16
"""Two shares, and the tag that authenticates them."""
_NONCE = bytes(12)
"""Each key encrypts one message, so the nonce need not vary."""
_BLOCK_WORDS = 2**13
"""Masks are made a block at a time, which stays in the processor's cache."""


class Member(NamedTuple):
    """A client's public part in one sum."""

    id: bytes
    cipher_key: bytes
    """For encrypting shares. It is apart from `mask_key`, whose private half a drop-out's peers give away."""
    mask_key: bytes
    certificate: bytes = b""
    signature: bytes = b""

    @property
    def statement(self) -> bytes:
        return KEYS_STATEMENT + self.cipher_key + self.mask_key + self.id


def threshold(members: int, smallest: int) -> int:
    """How many clients must stay to the end: over two thirds, and at least the smallest cohort."""
    return max(2 * members // 3 + 1, smallest)


def session_of(members: Sequence[Member]) -> bytes:
    """Names a sum. Shares are bound to it, so clients that were shown different keys cannot go on."""
    return hashlib.sha256(b"".join(hashlib.sha256(member.statement).digest() for member in members)).digest()


def private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, b"private key"))


def public_key(seed: bytes) -> bytes:
    return private_key(seed).public_key().public_bytes_raw()


def agree(own: X25519PrivateKey, peer: bytes) -> bytes:
    return own.exchange(X25519PublicKey.from_public_bytes(peer))


def seal(secret: bytes, session: bytes, sender: int, shares: bytes) -> bytes:
    return _box_cipher(secret, session, sender).encrypt(_NONCE, shares, None)


def unseal(secret: bytes, session: bytes, sender: int, box: bytes) -> bytes:
    return _box_cipher(secret, session, sender).decrypt(_NONCE, box, None)


def add_masks(words: Words, masks: Iterable[tuple[bytes, bool]]) -> None:
    """For each secret, add its AES-CTR stream modulo 2⁶⁴ if the flag is true, or else subtract it."""
    streams = [
        (Cipher(algorithms.AES(_derive(secret, b"mask")), modes.CTR(bytes(16))).encryptor(), positive)
        for secret, positive in masks
    ]
    zeros, scratch = memoryview(bytes(8 * _BLOCK_WORDS)), bytearray(8 * _BLOCK_WORDS + 16)
    for start in range(0, len(words), _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        mask = np.frombuffer(scratch, "<i8", len(block))
        for stream, positive in streams:
            stream.update_into(zeros[: block.nbytes], scratch)
            (np.add if positive else np.subtract)(block, mask, out=block)


def signed(member: Member, identity: Identity) -> Member:
    return member._replace(
        certificate=identity.certificate.public_bytes(serialization.Encoding.DER),
        signature=identity.sign(member.statement),
    )


def check_signature(member: Member, authority: x509.Certificate) -> None:
    """Raise unless a current certificate from `authority`, for the member's id, has signed its keys."""
    id = member.id.decode(errors="replace")
    try:
        certificate = x509.load_der_x509_certificate(member.certificate)
        certificate.verify_directly_issued_by(authority)
        key, now = certificate.public_key(), datetime.now(UTC)
        current = certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc
        if not (current and id in clients_of(certificate) and isinstance(key, ec.EllipticCurvePublicKey)):
            raise InvalidSignature
        key.verify(member.signature, member.statement, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, TypeError, UnsupportedAlgorithm, ValueError):
        raise MismatchError(f"The keys of its peer {id!r:.140} are not signed by that client.") from None


def _box_cipher(secret: bytes, session: bytes, sender: int) -> AESGCM:
    return AESGCM(_derive(secret, b"shares" + session + sender.to_bytes(4)))


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, b"fedtide " + purpose).derive(secret)
