"""The folder that `fedtide certs` keeps.

authority/       the CA's key, and a copy of every certificate that it has signed
server/          for the server's machine
clients/NAME/    each for one client process
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from filelock import FileLock

from fedtide.certs.groups import ClientGroup, folded
from fedtide.certs.signing import Key, Signer, host_name
from fedtide.experiment.ids import parse_ids, split_ids
from fedtide_proto.errors import InputError, listing
from fedtide_proto.wire.tls import (
    AUTHORITY,
    WITHDRAWN,
    Role,
    client_name,
    clients_of,
    hosts_of,
    read,
    read_withdrawn,
    withdrawn_ids,
)

_PEM = serialization.Encoding.PEM
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CA_KEY = "ca.key"


@dataclass(frozen=True)
class Issued:
    folder: Path
    certificate: x509.Certificate

    @property
    def clients(self) -> list[str]:
        return clients_of(self.certificate)

    def __str__(self) -> str:
        if self.clients:
            return f"{self.folder}: client {listing(self.clients)}"
        return f"{self.folder}: the server at {', '.join(hosts_of(self.certificate))}"


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._ca = root / "authority"
        self._copies = self._ca / "issued"
        key = read(self._ca / _CA_KEY, lambda data: serialization.load_pem_private_key(data, None))
        assert isinstance(key, Key)
        self._signer = Signer(key, read(self._ca / AUTHORITY, x509.load_pem_x509_certificate))
        self.issued = [self._read_copy(path) for path in sorted(self._copies.glob("*.crt"))]
        """Oldest first."""
        revocation_list = read_withdrawn(self._ca / WITHDRAWN, self._signer.certificate)
        self.revoked = {entry.serial_number for entry in revocation_list}
        self.withdrawn = withdrawn_ids(revocation_list)
        """These ids are shut out by name too, since the CA's key may have signed certificates elsewhere."""

    @staticmethod
    def exists(root: Path) -> bool:
        return (root / "authority" / _CA_KEY).exists()

    @classmethod
    @contextmanager
    def open(cls, root: Path, *, create: bool = False) -> Iterator[Self]:
        if not (create or cls.exists(root)):
            raise InputError(
                f"There is no certificate authority in {root}. Run this where `fedtide certs init` was run, "
                "or name that folder with --dir."
            )
        ca = root / "authority"
        try:
            _make_private(ca)
            with FileLock(ca / ".lock", mode=0o600):
                if not cls.exists(root):
                    signer = Signer.new()
                    _write_new(ca / AUTHORITY, signer.certificate.public_bytes(_PEM))
                    _write_new(ca / WITHDRAWN, signer.revocation_list([], {}).public_bytes(_PEM))
                    _write_new(ca / _CA_KEY, _key_bytes(signer.key))
                yield cls(root)
        except OSError as error:
            raise InputError(
                f"Cannot write {error.filename or root}: {error.strerror}. Check --dir."
            ) from None

    @property
    def current(self) -> dict[Path, Issued]:
        """The latest certificate of each folder."""
        return {issued.folder: issued for issued in self.issued}

    @property
    def _generation(self) -> int:
        return max(self.withdrawn.values(), default=0)

    @property
    def server(self) -> Issued | None:
        return self.current.get(self._root / "server")

    def issue_server(self, hosts: Iterable[str], days: float) -> Issued:
        """Issue a certificate for these hosts, loopback, and the hosts of the certificate that it renews."""
        earlier = hosts_of(self.server.certificate) if self.server else []
        names = list(dict.fromkeys(map(host_name, (*hosts, *earlier, *_LOOPBACK))))
        issued = self._issue("server", self._root / "server", names, days, renewing=bool(earlier))
        self._write_revocation_list()
        return issued

    def serves(self, hosts: Iterable[str]) -> bool:
        return self.server is not None and set(hosts) <= set(hosts_of(self.server.certificate))

    def add(self, groups: Sequence[ClientGroup], days: float, *, keep: bool = False) -> list[Issued]:
        """With `keep`, a group that already has a certificate is skipped, and so is a withdrawn id."""
        held = {frozenset(issued.clients): issued.folder for issued in self.issued}
        taken = {folded(folder.name) for folder in self.current}
        wanted = {frozenset(group.ids): group for group in groups}
        if not keep and (twice := next((ids for ids in wanted if ids in held), None)):
            raise InputError(
                f"Client {listing(wanted[twice].ids)} already has a certificate, in {held[twice]}. "
                "To replace it, use `fedtide certs renew`."
            )
        made, known = [], {id for ids in held for id in ids}
        for ids, group in wanted.items():
            if group.block:
                made += self._issue_block(group, days)
            elif ids not in held and not (keep and ids & self.withdrawn.keys() - known):
                folder = self._root / "clients" / group.folder_name(taken)
                taken.add(folded(folder.name))
                made.append(self._issue("client", folder, [client_name(group.ids)], days))
        return made

    def renew(self, ids: str, days: float) -> list[Issued]:
        """A revoked certificate is renewed only if all its clients are named."""
        named = self._named(ids)
        chosen = [
            issued
            for issued in self.current.values()
            if named.intersection(issued.clients)
            and (issued.certificate.serial_number not in self.revoked or named.issuperset(issued.clients))
        ]
        if left := sorted(named.difference(*(issued.clients for issued in chosen))):
            raise InputError(
                f"Client {listing(left)} shared a revoked certificate with others. Name them all to admit "
                "them all again, or make a certificate without them with `fedtide certs add`."
            )
        return [
            self._issue("client", old.folder, [client_name(old.clients)], days, renewing=True)
            for old in chosen
        ]

    def revoke(self, ids: str, *, unlisted: bool = False) -> list[Issued]:
        """Revoke every certificate so far that names one of these clients, and return those that are known.

        An id that has no certificate here is taken for a typing error, unless it is said to be `unlisted`.
        """
        try:
            named = set(split_ids(ids, "--id")) if unlisted else self._named(ids)
        except InputError as unknown:
            hint = "" if unlisted else " If its certificate was signed by hand, add --unlisted."
            raise InputError(f"{unknown}{hint}") from None
        self.withdrawn |= dict.fromkeys(sorted(named), self._generation + 1)
        chosen = [issued for issued in self.issued if named.intersection(issued.clients)]
        self.revoked |= {issued.certificate.serial_number for issued in chosen}
        self._write_revocation_list()
        return chosen

    def _issue_block(self, block: ClientGroup, days: float) -> list[Issued]:
        """A block keeps its folder when the roster or the number of blocks changes."""
        folder = self._root / "clients" / block.label
        old = self.current.get(folder)
        if old and old.clients == list(block.ids):
            return []
        latest = {id: issued.certificate.serial_number for issued in self.issued for id in issued.clients}
        if revoked := [
            id for id in block.ids if (latest[id] in self.revoked if id in latest else id in self.withdrawn)
        ]:
            raise InputError(
                f"Client {listing(revoked)} has been revoked, and a new {folder} would admit it again. "
                "Take it off the roster, or admit it again with `fedtide certs renew`."
            )
        return [self._issue("client", folder, [client_name(block.ids)], days, renewing=old is not None)]

    def _named(self, ids: str) -> set[str]:
        known = list(dict.fromkeys(id for issued in self.issued for id in issued.clients))
        return set(parse_ids(ids, known or ["none"], "--id"))

    def _issue(
        self, role: Role, folder: Path, names: Sequence[x509.GeneralName], days: float, renewing: bool = False
    ) -> Issued:
        key, certificate = self._signer.issue(role, names, days, self._generation)
        files = {
            AUTHORITY: self._signer.certificate.public_bytes(_PEM),
            f"{role}.key": _key_bytes(key),
            f"{role}.crt": certificate.public_bytes(_PEM),
        }
        present = [folder / name for name in files if (folder / name).exists()]
        if present and not renewing:
            raise InputError(f"{present[0]} exists, and is never overwritten. Move it away, or change --dir.")
        for private in folder, self._copies:
            _make_private(private)
        stamp = time.time_ns()
        previous = folder / f"previous-{stamp}"
        for path in present:
            _make_private(previous)
            path.rename(previous / path.name)
        # The CA's copy is written first, so that no certificate exists that cannot be revoked.
        _write_new(self._copies / f"{stamp}.{folder.name}.crt", files[f"{role}.crt"])
        for name, data in files.items():
            _write_new(folder / name, data)
        self.issued.append(Issued(folder, certificate))
        return self.issued[-1]

    def _read_copy(self, path: Path) -> Issued:
        certificate = read(path, x509.load_pem_x509_certificate)
        parent = self._root / "clients" if clients_of(certificate) else self._root
        return Issued(parent / path.stem.partition(".")[2], certificate)

    def _write_revocation_list(self) -> None:
        data = self._signer.revocation_list(self.revoked, self.withdrawn).public_bytes(_PEM)
        for folder in filter(Path.is_dir, (self._ca, self._root / "server")):
            # A running server reads this file, and must never see half of it.
            scratch = folder / f".{WITHDRAWN}"
            scratch.unlink(missing_ok=True)
            _write_new(scratch, data)
            scratch.replace(folder / WITHDRAWN)


def _key_bytes(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


def _write_new(path: Path, data: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
