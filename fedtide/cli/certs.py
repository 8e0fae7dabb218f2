"""`fedtide certs`: the certificates for mutual TLS."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedtide.cli.arguments import Settings
from fedtide.runtime.logs import printable
from fedtide_proto.errors import InputError, listing

if TYPE_CHECKING:
    from fedtide.certs.enrolment import Grant
    from fedtide.certs.groups import ClientGroup
    from fedtide.certs.store import Issued

app = typer.Typer(no_args_is_help=True, help="Make, renew and revoke the certificates for mutual TLS.")

_DIRECTORY = Path("certs")
_DAYS = 730
_MOST_SHOWN = 20

Roster = Annotated[str | None, typer.Argument(metavar="[EXP]", help="An experiment whose roster to use.")]
Directory = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The folder of all certificates.")]
Hosts = Annotated[
    list[str] | None,
    typer.Option("--host", metavar="NAME", help="A name or IP address that clients connect to. Repeatable."),
]
Singles = Annotated[
    str | None, typer.Option("--id", metavar="IDS", help="One certificate each: 3, 0-49 or oslo,lyon.")
]
Shared = Annotated[
    list[str] | None,
    typer.Option("--process", metavar="IDS", help="One certificate for all of these. Repeatable."),
]
Days = Annotated[int, typer.Option(min=1, max=3_653, help="How long the new certificates last.")]


@app.command()
def init(
    experiment: Roster = None,
    hosts: Hosts = None,
    ids: Singles = None,
    shared: Shared = None,
    processes: Annotated[
        int | None, typer.Option(min=1, help="Split the clients into this many blocks, a certificate each.")
    ] = None,
    settings: Settings = None,
    directory: Directory = _DIRECTORY,
    days: Days = _DAYS,
    keep: Annotated[
        bool, typer.Option("--keep", help="Make only what is missing or has changed: for services.")
    ] = False,
) -> None:
    """Make a certificate authority, the server's certificate and one for each client that is named."""
    from fedtide.certs.store import Store

    names = _hosts(hosts)
    for_sites = names and (experiment, ids, shared or None, processes) == (None,) * 4
    groups = [] if for_sites else _groups(experiment, settings, ids, shared, processes)
    if Store.exists(directory) and not keep:
        raise InputError(
            f"{directory} already holds a certificate authority, which is never overwritten. "
            "Use `fedtide certs add` or `renew`, or give another --dir."
        )
    with Store.open(directory, create=True) as store:
        made = [] if store.serves(names) else [store.issue_server(names, days)]
        made += store.add(groups, days, keep=True)
    _report("Wrote", made)
    typer.echo(
        f"Give each machine its own folder only, and name it with --certs. Keep {directory / 'authority'} "
        "to yourself."
        if made
        else f"{directory} is complete."
    )


@app.command()
def add(
    experiment: Roster = None,
    ids: Singles = None,
    shared: Shared = None,
    settings: Settings = None,
    directory: Directory = _DIRECTORY,
    days: Days = _DAYS,
) -> None:
    """Make certificates for more clients. A running server accepts them at once.

    With EXP alone, that is everyone on its roster who has never had one.
    """
    from fedtide.certs.store import Store

    groups = _groups(experiment, settings, ids, shared, None)
    with Store.open(directory) as store:
        if ids is None and not shared:
            known = {id for issued in store.issued for id in issued.clients} | store.withdrawn.keys()
            groups = [group for group in groups if known.isdisjoint(group.ids)]
        _report("Wrote", store.add(groups, days))
    if not groups:
        typer.echo("Every client of the roster has had a certificate.")


@app.command()
def sign(
    request: Annotated[Path, typer.Argument(metavar="REQUEST", help="A site's request.csr.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="For the site. [default: ID.crt]")] = None,
    ids: Annotated[
        str | None, typer.Option("--id", metavar="IDS", help="[default: the key's last, or those requested]")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Withdraw these ids' certificates for other keys.")
    ] = False,
    directory: Directory = _DIRECTORY,
    days: Days = _DAYS,
) -> None:
    """Make or renew the certificate of a site that keeps its own key."""
    from fedtide.certs.enrolment import Grant, Request
    from fedtide.certs.groups import ClientGroup, new_ids
    from fedtide.certs.store import Store

    asked = Request.read(request)
    with Store.open(directory) as store:
        earlier = store.issued_to(asked.key)
        granted = new_ids(ids, "--id") if ids is not None else earlier[-1].clients if earlier else asked.ids
        out = out or Path(f"{ClientGroup(','.join(granted), granted).folder_name(())}.crt")
        try:
            if out.exists() and out.stat().st_size:
                Grant.read(out)
        except InputError:
            raise InputError(f"{out} exists, and is not an earlier certificate. Change --out.") from None
        if not os.access(out if out.exists() else out.parent, os.W_OK):  # Before anything is withdrawn.
            raise InputError(f"Cannot write {out}. Change --out.")
        returning = [id for id in granted if id in store.withdrawn]
        issued, replaced = store.sign(asked.key, granted, days, replace=replace)
        out.write_bytes(bytes(grant := Grant(issued.certificate, store.authority)))
    if replaced:
        _report("Withdrew", replaced)
        _tell_of_withdrawal(directory)
    if ids is None and {*granted} != {*asked.names} and earlier:
        typer.echo("This key keeps the ids that it was last granted. To grant others, give --id.")
    if returning:
        typer.echo(f"Client {listing(returning)} has been withdrawn before, and this certificate admits it.")
    typer.echo(describe_grant(f"Wrote {out}, for", grant))
    typer.echo(f"{out} is no secret. Compare the fingerprints with the site by phone, and send it there.")


def describe_grant(opening: str, grant: "Grant") -> str:
    """Both sides print this."""
    from fedtide.certs.enrolment import key_fingerprint
    from fedtide_proto.wire.tls import clients_of

    certificate, end = grant.certificate, grant.certificate.not_valid_after_utc
    return printable(
        f"{opening} client {', '.join(clients_of(certificate))}, until {end:%Y-%m-%d}.\n"
        f"Key fingerprint: {key_fingerprint(certificate.public_key())}\n"
        f"Certificate fingerprint: {grant.fingerprint}"
    )


@app.command()
def renew(
    ids: Annotated[
        str | None, typer.Option("--id", metavar="IDS", help="These clients' certificates.")
    ] = None,
    server: Annotated[bool, typer.Option("--server", help="The server's, with any further --host.")] = False,
    hosts: Hosts = None,
    directory: Directory = _DIRECTORY,
    days: Days = _DAYS,
) -> None:
    """Make new keys and certificates. The old ones are set aside, and valid unless revoked."""
    from fedtide.certs.store import Store

    if not (server or (ids and not hosts)):
        raise InputError("Say what to renew: --id IDS, or --server with any further --host.")
    names = _hosts(hosts)
    with Store.open(directory) as store:
        made = store.renew(ids, days) if ids else []
        _report("Renewed", [*made, store.issue_server(names, days)] if server else made)
    typer.echo("Copy each folder to its machine, and restart the process there.")


@app.command()
def withdraw(
    ids: Annotated[str, typer.Option("--id", metavar="IDS", help="3, 0-49 or oslo,lyon.")],
    directory: Directory = _DIRECTORY,
    unlisted: Annotated[
        bool, typer.Option("--unlisted", help="Accept ids whose only certificates were signed by hand.")
    ] = False,
) -> None:
    """Revoke every certificate that names these clients. A running server disconnects them."""
    from fedtide.certs.store import Store

    with Store.open(directory) as store:
        _report("Withdrew", store.revoke(ids, unlisted=unlisted))
    typer.echo(f"No certificate so far admits client {ids}, wherever it was signed.")
    _tell_of_withdrawal(directory)


def _tell_of_withdrawal(directory: Path) -> None:
    from fedtide_proto.wire.tls import WITHDRAWN

    typer.echo(
        f"Unless the server runs from {directory / 'server'}, copy {directory / 'authority' / WITHDRAWN} "
        "into its --certs folder now. It needs no restart."
    )


@app.command("list")
def show(directory: Directory = _DIRECTORY) -> None:
    """Show every certificate made so far."""
    from fedtide.certs.store import Store

    with Store.open(directory) as store:
        for issued in store.issued:
            end = issued.certificate.not_valid_after_utc
            state = f"{'valid until' if end > datetime.now(UTC) else 'expired on'} {end:%Y-%m-%d}"
            revoked = issued.certificate.serial_number in store.revoked
            typer.echo(f"{'withdrawn' if revoked else state:<24}{issued}")


def _groups(
    experiment: str | None,
    settings: list[str] | None,
    ids: str | None,
    shared: list[str] | None,
    processes: int | None,
) -> list["ClientGroup"]:
    from fedtide.certs.groups import choose_groups

    roster = None
    if experiment:
        from fedtide.experiment.loading import load_experiment, parse_settings

        roster = load_experiment(experiment, parse_settings(settings or ())).clients.ids
    return choose_groups(roster, ids, shared or [], processes)


def _hosts(hosts: list[str] | None) -> list[str]:
    """Check the names before anything is written, so that a typing error leaves no partial folder."""
    from fedtide.certs.signing import host_name

    return [str(host_name(name).value) for name in ",".join(hosts or ()).replace(",", " ").split()]


def _report(verb: str, certificates: Sequence["Issued"]) -> None:
    for issued in certificates[:_MOST_SHOWN]:
        typer.echo(f"{verb} {issued}")
    if (rest := len(certificates) - _MOST_SHOWN) > 0:
        typer.echo(f"and {rest:,} more, which `fedtide certs list` shows.")
