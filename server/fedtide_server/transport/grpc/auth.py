"""Who may join: the holder of a certificate that TLS has verified, or without TLS this same user."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self
from urllib.parse import unquote

from cryptography import x509

from fedtide_proto.errors import InputError, listing
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.local_peers import is_own_client
from fedtide_proto.wire.tls import (
    WITHDRAWN,
    Identity,
    clients_of,
    generation_of,
    moment,
    read_withdrawn,
    withdrawn_ids,
)

log = logging.getLogger("fedtide")


def check_own_user(peer: str, port: int) -> None:
    """`peer` is as gRPC writes it, such as ipv4:127.0.0.1:50000."""
    if not is_own_client(Address.parse(unquote(peer.partition(":")[2])), port):
        raise InputError(
            "The server has no certificates, so it admits only processes of its own user. Run both as one "
            "user, give both --certs, or start both with --insecure if you trust every user of this machine."
        )


@dataclass(frozen=True)
class PeerCertificate:
    serial: int
    expires: datetime
    clients: list[str]
    generation: int

    @classmethod
    def of(cls, pem: bytes) -> Self:
        certificate = x509.load_pem_x509_certificate(pem)
        return cls(
            certificate.serial_number,
            certificate.not_valid_after_utc,
            clients_of(certificate),
            generation_of(certificate),
        )

    @property
    def label(self) -> str:
        """What a checkpoint keeps, to tell later whether it has been revoked."""
        return f"{self.serial}/{self.generation}"


class RevocationList:
    """The revoked certificates and ids. They only grow, so an old or damaged list lets nobody back in."""

    def __init__(self, server: Identity) -> None:
        self._path = server.folder / WITHDRAWN
        self._authority = server.authority
        self._serials: set[int] = set()
        self._ids: dict[str, int] = {}
        """For each id that was withdrawn, the first generation of certificates that may name it again."""
        self._read()
        self._last_error = ""

    def refresh(self) -> None:
        try:
            self._read()
            self._last_error = ""
        except InputError as error:
            if str(error) != self._last_error:
                self._last_error = str(error)
                log.warning("%s Until then no new revocation takes effect.", error)

    def check(self, certificate: PeerCertificate) -> None:
        if any(
            self._is_revoked(id, certificate.serial, certificate.generation)
            for id in certificate.clients or [""]
        ):
            fate = "has been withdrawn"
        elif certificate.expires < datetime.now(UTC):
            fate = f"expired on {moment(certificate.expires)}"
        else:
            return
        raise InputError(
            f"The certificate of client {listing(certificate.clients)} {fate}. "
            "Whoever runs the server can make a new one with `fedtide certs renew` or `sign`."
        )

    def revoked_among(self, labels: Mapping[str, str]) -> list[str]:
        """The clients whose certificate, given by its `label`, is revoked."""
        if not (self._serials or self._ids):
            return []
        parts = {id: label.partition("/") for id, label in labels.items()}
        return [id for id, own in parts.items() if self._is_revoked(id, int(own[0]), int(own[2] or 0))]

    def _is_revoked(self, id: str, serial: int, generation: int) -> bool:
        return serial in self._serials or generation < self._ids.get(id, 0)

    def _read(self) -> None:
        withdrawn = read_withdrawn(self._path, self._authority)
        self._serials = self._serials | {entry.serial_number for entry in withdrawn}
        self._ids = self._ids | {
            id: max(n, self._ids.get(id, 0)) for id, n in withdrawn_ids(withdrawn).items()
        }
