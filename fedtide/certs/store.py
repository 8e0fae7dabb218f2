"""The folder that `fedtide certs` keeps.

authority/       the CA's key, and a copy of every certificate that it has signed
server/          for the server's machine
clients/NAME/    each for one client process
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from filelock import FileLock

from fedtide.certs.files import PEM, key_bytes, make_private, read_key, replace_file, write_new
from fedtide.certs.groups import ClientGroup, folded
from fedtide.certs.signing import PublicKey, Signer, host_name, new_key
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

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CA_KEY = "ca.key"
_AT_SITE = "(signed)"
"""Stands for the folder of a certificate whose key is at its site. No real folder has such a name."""


@dataclass(frozen=True)
class Issued:
    folder: Path
    certificate: x509.Certificate

    @property
    def clients(self) -> list[str]:
        return clients_of(self.certificate)

    @property
    def is_at_site(self) -> bool:
        return self.folder.name == _AT_SITE

    def __str__(self) -> str:
        if self.is_at_site:
            return f"a site's own key: client {listing(self.clients)}"
        if self.clients:
            return f"{self.folder}: client {listing(self.clients)}"
        return f"{self.folder}: the server at {', '.join(hosts_of(self.certificate))}"


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._ca = root / "authority"
        self._copies = self._ca / "issued"
        key = read_key(self._ca / _CA_KEY)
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
            make_private(ca)
            with FileLock(ca / ".lock", mode=0o600):
                if not cls.exists(root):
                    signer = Signer.new()
                    write_new(ca / AUTHORITY, signer.certificate.public_bytes(PEM))
                    write_new(ca / WITHDRAWN, signer.revocation_list([], {}).public_bytes(PEM))
                    write_new(ca / _CA_KEY, key_bytes(signer.key))
                yield cls(root)
        except OSError as error:
            raise InputError(
                f"Cannot write {error.filename or root}: {error.strerror}. Check --dir."
            ) from None

    @property
    def current(self) -> dict[Path, Issued]:
        """The latest certificate of each folder."""
        return {issued.folder: issued for issued in self.issued if not issued.is_at_site}

    @property
    def _generation(self) -> int:
        return max(self.withdrawn.values(), default=0)

    @property
    def authority(self) -> x509.Certificate:
        return self._signer.certificate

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
        held = {frozenset(issued.clients): issued for issued in self.issued}
        taken = {folded(folder.name) for folder in self.current}
        wanted = {frozenset(group.ids): group for group in groups}
        if not keep and (twice := next((ids for ids in wanted if ids in held), None)):
            raise InputError(
                f"Client {listing(wanted[twice].ids)} already has a certificate ({held[twice]}). "
                f"To replace it, use `fedtide certs {'sign' if held[twice].is_at_site else 'renew'}`."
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
        named, latest = self._named(ids), {id: issued for issued in self.issued for id in issued.clients}
        if at_site := sorted(id for id in named if latest[id].is_at_site):
            raise InputError(
                f"Client {listing(at_site)} keeps its own key. Renew it with `fedtide certs sign`."
            )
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
        return self._revoke(named)

    def issued_to(self, key: PublicKey) -> list[Issued]:
        return [issued for issued in self.issued if issued.certificate.public_key() == key]

    def sign(
        self, key: PublicKey, ids: Sequence[str], days: float, *, replace: bool
    ) -> tuple[Issued, list[Issued]]:
        """Certify a site's own key. Return its certificate, and those that it was told to `replace`."""
        now, named = datetime.now(UTC), set(ClientGroup("", ids).ids)
        own = self.issued_to(key)
        rivals = [
            issued
            for issued in self.issued
            if issued not in own
            and named.intersection(issued.clients)
            and issued.certificate.serial_number not in self.revoked
            and issued.certificate.not_valid_after_utc > now
        ]
        if rivals and not replace:
            raise InputError(
                f"Client {listing(sorted(named.intersection(rivals[-1].clients)))} already has a valid "
                f"certificate for another key ({rivals[-1]}). If that site has changed its key, add "
                "--replace, which withdraws every earlier certificate that names it."
            )
        if own and own[-1].certificate.serial_number in self.revoked and not replace:
            raise InputError(
                "The certificate for this key was withdrawn. If the key may have leaked, have the site run "
                "`fedtide site init DIR --new-key`. To admit the same key again, add --replace."
            )
        replaced = self._revoke({id for issued in rivals for id in issued.clients} & named) if rivals else []
        certificate = self._signer.issue("client", key, [client_name(ids)], days, self._generation)
        return self._keep(Issued(self._root / "clients" / _AT_SITE, certificate)), replaced

    def _revoke(self, named: set[str]) -> list[Issued]:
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
        key = new_key()
        certificate = self._signer.issue(role, key.public_key(), names, days, self._generation)
        files = {
            AUTHORITY: self._signer.certificate.public_bytes(PEM),
            f"{role}.key": key_bytes(key),
            f"{role}.crt": certificate.public_bytes(PEM),
        }
        present = [folder / name for name in files if (folder / name).exists()]
        if present and not renewing:
            raise InputError(f"{present[0]} exists, and is never overwritten. Move it away, or change --dir.")
        make_private(folder)
        previous = folder / f"previous-{time.time_ns()}"
        for path in present:
            make_private(previous)
            path.rename(previous / path.name)
        issued = self._keep(Issued(folder, certificate))
        for name, data in files.items():
            write_new(folder / name, data)
        return issued

    def _keep(self, issued: Issued) -> Issued:
        """The CA's copy is written first, so that no certificate exists that cannot be revoked."""
        make_private(self._copies)
        name = f"{time.time_ns()}.{issued.folder.name}.crt"
        write_new(self._copies / name, issued.certificate.public_bytes(PEM))
        self.issued.append(issued)
        return issued

    def _read_copy(self, path: Path) -> Issued:
        certificate = read(path, x509.load_pem_x509_certificate)
        parent = self._root / "clients" if clients_of(certificate) else self._root
        return Issued(parent / path.stem.partition(".")[2], certificate)

    def _write_revocation_list(self) -> None:
        data = self._signer.revocation_list(self.revoked, self.withdrawn).public_bytes(PEM)
        for folder in filter(Path.is_dir, (self._ca, self._root / "server")):
            replace_file(folder / WITHDRAWN, data)
