"""What a client's certificate entitles it to, after TLS has verified it."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from cryptography import x509

from fedtide_proto.errors import InputError, listing
from fedtide_proto.wire.tls import WITHDRAWN, Identity, clients_of, moment, read_withdrawn

log = logging.getLogger("fedtide")


@dataclass(frozen=True)
class PeerCertificate:
    serial: int
    expires: datetime
    clients: list[str]

    @classmethod
    def of(cls, pem: bytes) -> Self:
        certificate = x509.load_pem_x509_certificate(pem)
        return cls(certificate.serial_number, certificate.not_valid_after_utc, clients_of(certificate))


class RevocationList:
    """The revoked certificates. The set only grows, so an old or damaged list lets nobody back in."""

    def __init__(self, server: Identity) -> None:
        self._path = server.folder / WITHDRAWN
        self._authority = server.authority
        self.serials = self._read()
        self._last_error = ""

    def refresh(self) -> None:
        try:
            self.serials = self.serials | self._read()
            self._last_error = ""
        except InputError as error:
            if str(error) != self._last_error:
                self._last_error = str(error)
                log.warning("%s Until then no new revocation takes effect.", error)

    def check(self, certificate: PeerCertificate) -> None:
        if certificate.serial in self.serials:
            fate = "has been withdrawn"
        elif certificate.expires < datetime.now(UTC):
            fate = f"expired on {moment(certificate.expires)}"
        else:
            return
        raise InputError(
            f"The certificate of client {listing(certificate.clients)} {fate}. "
            "Whoever runs the server can make a new one with `fedtide certs renew`."
        )

    def _read(self) -> set[int]:
        return {entry.serial_number for entry in read_withdrawn(self._path, self._authority)}
