"""Certificates for keys that never leave their site: the request, and what the site does with the answer."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedtide.certs.files import PEM, key_bytes, read_key, replace_file
from fedtide.certs.groups import ClientGroup
from fedtide.certs.signing import common_name, new_key
from fedtide.experiment.schema import valid_id
from fedtide_proto.errors import InputError
from fedtide_proto.wire.tls import AUTHORITY, REQUEST, client_name, clients_of, moment, read

KEY, NEXT_KEY, CERTIFICATE = "client.key", "next.key", "client.crt"
_MOST_BYTES = 2**16
_CURVES = "secp256r1", "secp384r1"
"""gRPC offers no others, and secure aggregation signs with an elliptic curve."""


@dataclass(frozen=True)
class Request:
    key: ec.EllipticCurvePublicKey
    names: list[str]
    """Nothing else is taken from a request."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            request = x509.load_pem_x509_csr(_read_small(path))
            key, is_signed = request.public_key(), request.is_signature_valid
            common = request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
            names = clients_of(request) or [str(name.value) for name in common]
        except (ValueError, UnsupportedAlgorithm, x509.DuplicateExtension, x509.InvalidVersion):
            raise InputError(
                f"{path} is not a certificate request in PEM form. `fedtide site init` writes one, {REQUEST}."
            ) from None
        if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES):
            kind = key.curve.name if isinstance(key, ec.EllipticCurvePublicKey) else type(key).__name__
            raise InputError(
                f"{path} has a key of the type {kind.removesuffix('PublicKey')}, and Fedtide needs ECDSA "
                "P-256 or P-384. With openssl, use: -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
            )
        if not is_signed:
            raise InputError(f"{path} is not signed by its own key, so it was changed. Have it sent again.")
        return cls(key, names)

    @property
    def ids(self) -> list[str]:
        with suppress(ValueError):
            if ids := list(dict.fromkeys(map(valid_id, self.names))):
                return ids
        raise InputError(f"The request names no valid id, but {self.names!r:.200}. Give one with --id.")


@dataclass(frozen=True)
class Grant:
    """What `fedtide certs sign` writes. It is no secret."""

    certificate: x509.Certificate
    authority: x509.Certificate

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            grant = cls(*x509.load_pem_x509_certificates(_read_small(path)))
            grant.certificate.verify_directly_issued_by(grant.authority)
        except (TypeError, ValueError, InvalidSignature, UnsupportedAlgorithm):
            raise InputError(f"{path} is not a file from `fedtide certs sign`, or is damaged.") from None
        return grant

    def __bytes__(self) -> bytes:
        return self.certificate.public_bytes(PEM) + self.authority.public_bytes(PEM)

    @property
    def fingerprint(self) -> str:
        """It covers the key, the ids and the authority, so one call by phone checks both directions."""
        return _fingerprint(bytes(self))


def key_fingerprint(key: CertificatePublicKeyTypes) -> str:
    return _fingerprint(key.public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo))


def ids_of(folder: Path) -> list[str]:
    """Those that a site has been granted, or else those that it has requested."""
    if (folder / CERTIFICATE).exists():
        return clients_of(read(folder / CERTIFICATE, x509.load_pem_x509_certificate))
    return Request.read(folder / REQUEST).ids


def write_request(folder: Path, ids: Sequence[str], *, change_key: bool = False) -> Request:
    """A key is never overwritten. A new one waits beside the old until its certificate has come."""
    path = folder / (
        NEXT_KEY if (folder / KEY).exists() and (change_key or (folder / NEXT_KEY).exists()) else KEY
    )
    names = x509.SubjectAlternativeName([client_name(ClientGroup("", ids).ids)])
    if not path.exists():
        replace_file(path, key_bytes(new_key()))
    builder = x509.CertificateSigningRequestBuilder(common_name("Fedtide client")).add_extension(names, False)
    replace_file(folder / REQUEST, builder.sign(read_key(path), hashes.SHA256()).public_bytes(PEM))
    return Request.read(folder / REQUEST)


def join(folder: Path, grant: Grant, *, replace_authority: bool) -> None:
    """After a crash, doing it again finishes it."""
    keys = (path for name in (KEY, NEXT_KEY) if (path := folder / name).exists())
    key = next((path for path in keys if read_key(path).public_key() == grant.certificate.public_key()), None)
    if key is None or not clients_of(grant.certificate):
        raise InputError(f"That certificate is for another site's key. Have {folder / REQUEST} signed.")
    if (end := grant.certificate.not_valid_after_utc) < datetime.now(UTC):
        raise InputError(f"That certificate expired on {moment(end)}. Have {folder / REQUEST} signed again.")
    trusted = folder / AUTHORITY
    if (
        trusted.exists()
        and not replace_authority
        and read(trusted, x509.load_pem_x509_certificate) != grant.authority
    ):
        raise InputError(
            f"That certificate is from another certificate authority than {trusted}. If whoever runs the "
            "server confirms that, add --replace."
        )
    replace_file(trusted, grant.authority.public_bytes(PEM))
    replace_file(folder / CERTIFICATE, grant.certificate.public_bytes(PEM))
    key.replace(folder / KEY)


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).digest()[:16].hex("-", 2)


def _read_small(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
