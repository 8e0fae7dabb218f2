"""`fedtide site`: a site that keeps its own key, stays up, and approves each study."""

import getpass
import json
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedtide.cli.arguments import Device, LogFormat, MetricsAddress
from fedtide.cli.client import Online, ProxyUrl
from fedtide.runtime.allocator import share_one_heap
from fedtide.runtime.logs import printable
from fedtide_proto.errors import InputError, listing
from fedtide_proto.wire.address import Address

if TYPE_CHECKING:
    from fedtide.site.studies import Studies

app = typer.Typer(no_args_is_help=True, help="Run a site that keeps its own key and approves each study.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]
Hash = Annotated[
    str, typer.Argument(metavar="HASH", help="A study's hash, or its first 8 or more characters.")
]
_MOST_SHOWN = 10


@app.command()
def init(
    folder: Folder,
    ids: Annotated[
        str | None, typer.Option("--id", metavar="IDS", help="The site's id, such as oslo.")
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where the server listens.")] = None,
    new_key: Annotated[bool, typer.Option("--new-key", help="Request a certificate for a new key.")] = False,
) -> None:
    """Make a site's folder, its key and a request for its certificate. Run it again to renew."""
    from fedtide.certs.enrolment import ids_of, key_fingerprint, write_request
    from fedtide.certs.files import make_private, write_new
    from fedtide.certs.groups import new_ids
    from fedtide.site.settings import SITE_FILE, TEMPLATE, SiteSettings
    from fedtide_proto.wire.tls import REQUEST

    with _writing(folder):
        address, exists = server and str(Address.parse(server)), (folder / SITE_FILE).exists()
        if not ((ids or (folder / REQUEST).exists()) and (address or exists)):
            raise InputError(
                "A new site needs its id and its server, as in --id oslo --server fl.example.org:7600."
            )
        if exists and address and address != str(Address.parse(SiteSettings.read(folder).server)):
            raise InputError(f"{folder} is a site of another server. Change `server` in its {SITE_FILE}.")
        own = new_ids(ids, "--id") if ids else ids_of(folder)
        with suppress(PermissionError):  # A volume may belong to somebody else. The key is private anyway.
            make_private(folder)
        request = write_request(folder, own, change_key=new_key)
        if not exists:
            write_new(
                folder / SITE_FILE, TEMPLATE.format(server=json.dumps(address, ensure_ascii=False)).encode()
            )
    typer.echo(
        f"Wrote {folder / REQUEST}, for client {listing(own)}. It is no secret: send it to whoever runs the "
        f"server.\nKey fingerprint: {key_fingerprint(request.key)}"
    )


@app.command()
def join(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `fedtide certs sign` wrote.")],
    replace: Annotated[bool, typer.Option("--replace", help="Trust another certificate authority.")] = False,
) -> None:
    """Take the site's certificate, or a renewed one. A site that is serving needs no restart."""
    from fedtide.certs import enrolment
    from fedtide.cli.certs import describe_grant
    from fedtide.site.settings import SiteSettings

    SiteSettings.read(folder)
    with _writing(folder):
        enrolment.join(folder, grant := enrolment.Grant.read(file), replace_authority=replace)
    typer.echo(describe_grant(f"{folder} is", grant))
    typer.echo(
        "Compare them by phone with those of `fedtide certs sign`. "
        f"Then: fedtide site serve {shlex.quote(str(folder))}"
    )


@app.command()
def serve(
    folder: Folder,
    online: Online = None,
    proxy: ProxyUrl = None,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    log_format: LogFormat = "text",
) -> None:
    """Stay up, and run each study that the site's owner or policy approves."""
    from filelock import FileLock, Timeout
    from prometheus_client import CollectorRegistry, ProcessCollector

    from fedtide.runtime import metrics_endpoint
    from fedtide.site.status import SERVING, SiteMetrics
    from fedtide.site.supervisor import Supervisor
    from fedtide_client.site.folder import SiteFolder
    from fedtide_client.transport.online_hours import OnlineHours
    from fedtide_client.transport.options import ClientOptions
    from fedtide_client.transport.proxy import Proxy

    site, hours = SiteFolder.at(folder), OnlineHours.parse(online) if online else None
    given = ClientOptions(
        Address("", 0), (), proxy=Proxy.parse(proxy) if proxy else None, hours=hours, device=device
    )
    share_one_heap()
    supervisor = Supervisor(site, given)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        with _writing(folder):
            try:
                stack.enter_context(FileLock(site.path / SERVING, timeout=1))
            except Timeout:
                raise InputError(f"Another process serves {folder} already. Stop it first.") from None
        if metrics:
            registry = CollectorRegistry()
            ProcessCollector(namespace="fedtide_site", registry=registry)
            registry.register(SiteMetrics(site, lambda: supervisor.connected))
            stack.enter_context(metrics_endpoint.exposed(registry, Address.parse(metrics)))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        supervisor.run()


@app.command()
def show(
    folder: Folder,
    hash: Annotated[str | None, typer.Argument(metavar="[HASH]", help="[default: the latest]")] = None,
) -> None:
    """Show a study's settings, its code, how it differs from the last, and what would leave the site."""
    from fedtide.site.review import review
    from fedtide.site.settings import SiteSettings

    studies = _studies(folder)
    typer.echo(review(studies, found := studies.find(hash), SiteSettings.read(folder)))
    if not studies.decision(found):
        where = f"{shlex.quote(str(folder))} {found[:12]}"
        typer.echo(f"\nTo answer: fedtide site approve {where}, or fedtide site reject {where}")


@app.command()
def approve(folder: Folder, hash: Hash) -> None:
    """Let a study run, whenever the server offers it. Its code is trusted, and is not sandboxed."""
    from fedtide.site.settings import SiteSettings

    studies = _studies(folder)
    study, settings = studies.load(studies.find(hash)), SiteSettings.read(folder)
    studies.decide(study.hash, "approved", "owner", user=_user())
    typer.echo(f"Approved study {study.hash}.")
    if settings.policy.tasks and (objections := settings.policy.objections(study, settings.task)):
        typer.echo(printable(f"That goes beyond the site's policy, because {' and '.join(objections)}."))
    if (latest := studies.find(None)) != study.hash:
        state = studies.decision(latest) or "pending"
        typer.echo(f"The server has since offered another study, {latest[:12]}, which is {state}.")


@app.command()
def reject(
    folder: Folder,
    hash: Hash,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="For whoever runs the server.")] = "",
) -> None:
    """Refuse a study, or leave one that is running."""
    from fedtide_proto.wire.limits import REASON_LENGTH

    studies = _studies(folder)
    reason = reason.encode(errors="replace").decode()[:REASON_LENGTH]
    studies.decide(found := studies.find(hash), "rejected", "owner", user=_user(), reason=reason)
    typer.echo(f"Rejected study {found}. Nothing more is sent for it.")


@app.command()
def status(
    folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what waits for an answer, the latest studies, what was sent, and the privacy spent."""
    from fedtide.site.status import read_status
    from fedtide_client.site.folder import SiteFolder

    found = read_status(SiteFolder.at(folder))
    typer.echo(json.dumps(found, indent=2) if as_json else printable("\n".join(_status_lines(folder, found))))


def _status_lines(folder: Path, found: dict[str, Any]) -> Iterator[str]:
    from fedtide_client.site.record import describe

    server = found.get("connection", "")
    yield f"{folder} is serving. {server}" if found["serving"] else f"{folder} is not serving."
    if "clients" in found:
        yield f"  {'Certificate':<14}client {listing(found['clients'])}, until {found['expires'][:10]}"
    if found["epsilon"] is not None:
        yield f"  {'Privacy':<14}its account has spent ε = {found['epsilon']:.3g}"
    for hash, own in list(found["studies"].items())[-_MOST_SHOWN:]:
        parts = (
            own["state"],
            own.get("task"),
            own["sent"] and describe(own),
            own.get("cause") or own.get("reason"),
        )
        yield f"  {hash[:12]:<14}{' '.join('; '.join(filter(None, parts)).split())}"
        if "model" in own:
            yield f"  {'':<14}{own['model']}"
    for hash in found["pending"]:
        yield f"To read what is pending: fedtide site show {shlex.quote(str(folder))} {hash[:12]}"


def _studies(folder: Path) -> "Studies":
    from fedtide.site.studies import Studies
    from fedtide_client.site.folder import SiteFolder

    return Studies(SiteFolder.at(folder))


def _user() -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
