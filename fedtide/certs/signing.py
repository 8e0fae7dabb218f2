"""Makes and signs keys, certificates and revocation lists, in memory."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedtide_proto.errors import InputError
from fedtide_proto.wire.tls import WITHDRAWN_IDS, Role

Key = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

_CA_DAYS = 7_305
_BACKDATING = timedelta(days=1)
"""For devices whose clock is behind, or set to the wrong time zone."""
# The server shows its own certificate to itself in a health check. It names no client.
_PURPOSES = {
    "server": [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH],
    "client": [ExtendedKeyUsageOID.CLIENT_AUTH],
}


def host_name(host: str) -> x509.GeneralName:
    with suppress(ValueError):
        if (address := ip_address(host.strip("[]"))).is_unspecified:
            raise InputError(
                f"--host {host} is where a server listens. Give the name that clients will connect to."
            )
        return x509.IPAddress(address)
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
        raise InputError(f"--host {host!r} is not a host name or an IP address. Write one without a port.")
    return x509.DNSName(host.lower())


@dataclass(frozen=True)
class Signer:
    key: Key
    certificate: x509.Certificate

    @classmethod
    def new(cls) -> Self:
        key, name = new_key(), common_name(f"Fedtide CA {secrets.token_hex(4)}")
        builder = _builder(name, key.public_key(), name, key, _CA_DAYS, is_ca=True)
        return cls(key, builder.sign(key, hashes.SHA256()))

    def issue(
        self, role: Role, key: PublicKey, names: Sequence[x509.GeneralName], days: float, generation: int
    ) -> x509.Certificate:
        qualifier = x509.NameAttribute(NameOID.GENERATION_QUALIFIER, str(generation))
        subject = x509.Name([*common_name(f"Fedtide {role}"), qualifier])
        builder = (
            _builder(subject, key, self.certificate.subject, self.key, days, is_ca=False)
            .add_extension(x509.ExtendedKeyUsage(_PURPOSES[role]), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
        )
        return builder.sign(self.key, hashes.SHA256())

    def revocation_list(
        self, serials: Iterable[int], ids: Mapping[str, int]
    ) -> x509.CertificateRevocationList:
        now = datetime.now(UTC)
        entries = [x509.RevokedCertificateBuilder(serial, now).build() for serial in sorted(serials)]
        builder = x509.CertificateRevocationListBuilder(
            self.certificate.subject, now, self.certificate.not_valid_after_utc, revoked_certificates=entries
        )
        named = x509.UnrecognizedExtension(WITHDRAWN_IDS, json.dumps(ids).encode())
        return builder.add_extension(named, critical=False).sign(self.key, hashes.SHA256())


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, key: PublicKey, issuer: x509.Name, issuer_key: Key, days: float, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .issuer_name(issuer)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    )
