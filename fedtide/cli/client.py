"""`fedtide client`."""

from math import inf
from pathlib import Path
from typing import Annotated

import typer

from fedtide.cli.arguments import (
    LINGER_SECONDS,
    Certs,
    Device,
    ExperimentName,
    Insecure,
    Linger,
    LogFormat,
    MetricsAddress,
    Settings,
    check_tls_options,
)
from fedtide.runtime.allocator import preload
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import DEFAULT_ADDRESS, Address

Online = Annotated[
    str | None, typer.Option(metavar="HOURS", help="Work only then: 22:00-06:00, or seconds 0-20/100.")
]
ProxyUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="FEDTIDE_PROXY",
        show_envvar=True,
        help="Connect through this web proxy: http://[USER:PASSWORD@]HOST:PORT.",
    ),
]


def client(
    experiment: ExperimentName,
    ids: Annotated[
        str | None,
        typer.Option(
            "--id",
            metavar="IDS",
            help="This process's clients: 3, 0-49 or oslo,lyon. [default: those of --certs]",
        ),
    ] = None,
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the server listens.")
    ] = DEFAULT_ADDRESS,
    settings: Settings = None,
    online: Online = None,
    site: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            file_okay=False,
            help="This site's folder, for its record and accounts. [default: in your state directory]",
        ),
    ] = None,
    certs: Certs = None,
    insecure: Insecure = False,
    proxy: ProxyUrl = None,
    give_up_after: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Fail after so long without a server. [default: never]"),
    ] = None,
    device: Device = "auto",
    metrics: MetricsAddress = None,
    linger: Linger = LINGER_SECONDS,
    log_format: LogFormat = "text",
) -> None:
    """Train as one or more clients until the server finishes the run."""
    address = Address.parse(server)
    check_tls_options(certs, insecure)
    if ids is None:
        ids = _certified_ids(certs)

    preload("fedtide.runtime.client")
    from fedtide.experiment.ids import parse_ids, split_ids
    from fedtide.experiment.loading import load_experiment, parse_settings
    from fedtide.runtime.client import Recording, run_client
    from fedtide.site.floor import client_policy
    from fedtide_client.transport.online_hours import OnlineHours
    from fedtide_client.transport.options import ClientOptions
    from fedtide_client.transport.proxy import Proxy

    loaded = load_experiment(experiment, parse_settings(settings or ()))
    where, unknown_ids = "--id or --certs" if certs else "--id", None
    try:
        own = parse_ids(ids, loaded.clients.ids, where)
    except InputError as unknown:
        if loaded.task.is_partitioned:
            raise
        # The server's roster may have grown since the file was written. A certificate rules out a typo.
        own, unknown_ids = split_ids(ids, where, loaded.clients.ids), None if certs else unknown
    options = ClientOptions(
        address,
        own,
        certs=certs,
        insecure=insecure,
        proxy=Proxy.parse(proxy) if proxy else None,
        hours=OnlineHours.parse(online) if online else None,
        give_up_after=inf if give_up_after is None else give_up_after,
        site=site,
        device=device,
        metrics=Address.parse(metrics) if metrics else None,
        linger=linger,
        unknown_ids=unknown_ids,
    )
    run_client(loaded, options, Recording(loaded, options), client_policy(loaded, options))


def _certified_ids(certs: Path | None) -> str:
    from fedtide_proto.wire.tls import Identity, clients_of

    if not certs:
        raise InputError("Say which clients this process is: --id 3, --id 0-49 or --id oslo,lyon.")
    return ",".join(clients_of(Identity.load(certs, "client").certificate))
