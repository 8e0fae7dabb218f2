"""A client process: its task, and its connection to the server."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import inf
from pathlib import Path

import torch

from fedtide.experiment.privacy import site_policy
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import load_task
from fedtide_client.app import Handlers, client_app
from fedtide_client.task import Task
from fedtide_client.training.batches import Examples
from fedtide_client.training.devices import choose_device
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.prometheus import ClientMetrics
from fedtide_client.transport.proxy import Proxy
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import Identity


def connect(
    experiment: Experiment,
    server: Address,
    ids: Sequence[str],
    *,
    doubt: InputError | None = None,
    device: str = "auto",
    hours: OnlineHours | None = None,
    certs: Path | None = None,
    insecure: bool = False,
    proxy: Proxy | None = None,
    give_up_after: float = inf,
    metrics: ClientMetrics | None = None,
) -> Connection:
    """Bad data or a bad device is reported here, whether or not the server is up yet."""
    torch.set_num_threads(experiment.local.threads)
    choose_device(device)
    loaded = load_task(experiment)
    source = loaded.source
    if isinstance(source, Task):
        source = replace(source, client_data=cache(source.client_data))
        for id in ids:
            Examples.of_client(source, experiment.seed, id)
    else:
        source = replace(source, describe=cache(source.describe))
        for id in ids:
            source.describe(id)
    identity = Identity.load(certs, "client") if certs else None
    policy = site_policy(experiment, experiment.option_folder(""), identity)
    app = client_app(Handlers(source, loaded.shared, device, policy), [metrics] if metrics else None)
    connection = Connection(
        app,
        server,
        ids,
        hours=hours,
        certs=certs,
        insecure=insecure,
        proxy=proxy,
        give_up_after=give_up_after,
        doubt=doubt,
    )
    if metrics:
        metrics.watch(connection)
    return connection
