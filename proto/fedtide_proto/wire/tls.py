"""The folder of certificates that one end of a connection holds, and what a certificate says."""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, Self, TypeVar
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedtide_proto.errors import InputError, listing

log = logging.getLogger("fedtide")

AUTHORITY = "ca.crt"
REQUEST = "request.csr"
WITHDRAWN = "withdrawn.crl"
WITHDRAWN_IDS = x509.ObjectIdentifier("2.25.306004516809916874648890521759569992732")
"""The extension of a revocation list that shuts ids out, whatever their certificates' serial numbers."""
_SCHEME = "fedtide:"
_NOTICE = timedelta(days=30)

Role = Literal["server", "client"]
T = TypeVar("T")
KEYS_STATEMENT = b"fedtide secure aggregation\0"
"""Begins all that a client signs outside TLS."""


def client_name(ids: Iterable[str]) -> x509.UniformResourceIdentifier:
    """Ids as a URI, which no TLS library takes for a host's name."""
    return x509.UniformResourceIdentifier(_SCHEME + ",".join(quote(id, safe="") for id in ids))


def clients_of(certificate: x509.Certificate | x509.CertificateSigningRequest) -> list[str]:
    uris = _names(certificate).get_values_for_type(x509.UniformResourceIdentifier)
    lists = (uri.removeprefix(_SCHEME) for uri in uris if uri.startswith(_SCHEME))
    return [unquote(id) for ids in lists for id in ids.split(",")]


def generation_of(certificate: x509.Certificate) -> int:
    """How many withdrawals came before `fedtide certs` made it. 0 for a certificate from anywhere else."""
    found = certificate.subject.get_attributes_for_oid(x509.NameOID.GENERATION_QUALIFIER)
    return int(found[0].value) if found and str(found[0].value).isdecimal() else 0


def withdrawn_ids(withdrawn: x509.CertificateRevocationList) -> dict[str, int]:
    """For each id that has been withdrawn, the first generation of certificates that may name it again."""
    own = (extension.value for extension in withdrawn.extensions if extension.oid == WITHDRAWN_IDS)
    return next((dict(json.loads(extension.value)) for extension in own), {})


def hosts_of(certificate: x509.Certificate) -> list[str]:
    return [
        str(name.value) for name in _names(certificate) if isinstance(name, x509.DNSName | x509.IPAddress)
    ]


def check_speaks_for(allowed: list[str], ids: Iterable[str]) -> None:
    known = set(allowed)
    if others := [id for id in ids if id not in known]:
        raise InputError(
            f"The certificate is for client {listing(allowed) or 'none'} and may not speak for client "
            f"{listing(others)}. Correct --id or --certs. One process with several ids needs a certificate "
            "that names them all: see fedtide certs add --help."
        )


def read(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(data := path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy its folder again, whole.") from None
    except (TypeError, ValueError):
        if b"ENCRYPTED" in data:
            raise InputError(
                f"{path} is encrypted, and Fedtide asks for no passphrase. Decrypt it with `openssl pkey`."
            ) from None
        raise InputError(f"{path} is damaged. Copy it again from where `fedtide certs` wrote it.") from None


def read_withdrawn(path: Path, authority: x509.Certificate) -> x509.CertificateRevocationList:
    withdrawn = read(path, x509.load_pem_x509_crl)
    if not withdrawn.is_signature_valid(authority.public_key()):  # type: ignore[arg-type]
        raise InputError(f"{path} is from another certificate authority. Copy the right one over it.")
    return withdrawn


@dataclass(frozen=True)
class Identity:
    """What one end shows, and the only authority that it trusts."""

    folder: Path
    role: Role
    authority: x509.Certificate
    certificate: x509.Certificate

    @classmethod
    def load(cls, folder: Path, role: Role) -> Self:
        """Whatever can be told from the files is told here, since a failed handshake tells little."""
        own = folder / f"{role}.crt"
        if not own.exists():
            example = "certs/server" if role == "server" else "certs/clients/ID"
            raise InputError(
                f"There is no {own}. Give --certs the {role}'s own folder, such as {example}. "
                "`fedtide certs init` makes those."
            )
        authority = read(folder / AUTHORITY, x509.load_pem_x509_certificate)
        identity = cls(folder, role, authority, read(own, x509.load_pem_x509_certificate))
        key = read(identity.key_file, lambda data: serialization.load_pem_private_key(data, None))
        if key.public_key() != identity.certificate.public_key():
            raise InputError(f"{identity.key_file} is not the key of {own}. Copy the folder again, whole.")
        try:
            identity.certificate.verify_directly_issued_by(authority)
        except (InvalidSignature, TypeError, ValueError):
            raise InputError(
                f"{own} is from another certificate authority than {folder / AUTHORITY}. "
                "Copy the folder again, whole."
            ) from None
        identity.check_dates()
        return identity

    def warn_of_expiry(self) -> None:
        if (end := self.certificate.not_valid_after_utc) < datetime.now(UTC) + _NOTICE:
            log.warning("%s expires on %s. %s", self.certificate_file, moment(end), self._renewal)

    @property
    def _renewal(self) -> str:
        if (self.folder / REQUEST).exists():
            return f"Have {REQUEST} signed again, and give the new certificate to `fedtide site join`."
        return "Replace it with `fedtide certs renew`."

    @property
    def key_file(self) -> Path:
        return self.folder / f"{self.role}.key"

    @property
    def certificate_file(self) -> Path:
        return self.folder / f"{self.role}.crt"

    def pems(self) -> tuple[bytes, bytes, bytes]:
        """The authority, the private key and the certificate."""
        pem = serialization.Encoding.PEM
        return (
            self.authority.public_bytes(pem),
            read(self.key_file, bytes),
            self.certificate.public_bytes(pem),
        )

    def sign(self, statement: bytes) -> bytes:
        key = read(self.key_file, lambda data: serialization.load_pem_private_key(data, None))
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InputError(f"Secure aggregation needs an elliptic-curve key, and {self.key_file} is none.")
        return key.sign(statement, ec.ECDSA(hashes.SHA256()))

    def check_dates(self) -> None:
        start, end = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        if datetime.now(UTC) > end:
            raise InputError(
                f"This {self.role}'s certificate, {self.certificate_file}, expired on {moment(end)}. "
                + self._renewal
            )
        if datetime.now(UTC) < start:
            raise InputError(
                f"{self.certificate_file} is not valid until {moment(start)}. Set this machine's clock."
            )


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def _names(certificate: x509.Certificate | x509.CertificateSigningRequest) -> x509.SubjectAlternativeName:
    try:
        return certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return x509.SubjectAlternativeName([])
