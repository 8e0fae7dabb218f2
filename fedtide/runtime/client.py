"""A client process: its task, and its connection to the server."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

import torch

from fedtide.experiment.privacy import own_site_policy, terms_of
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import load_task
from fedtide.runtime import logs
from fedtide_client.app import Handlers, client_app
from fedtide_client.model.devices import choose_device
from fedtide_client.privacy.task_state import Loading
from fedtide_client.task import Task
from fedtide_client.training.batches import Examples
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.prometheus import ClientMetrics
from fedtide_client.transport.proxy import Proxy
from fedtide_proto.errors import FedtideError, InputError, listing
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import Identity


class _SiteConnection(Connection):
    def __init__(self, handlers: Handlers, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._handlers = handlers

    def run(self) -> None:
        try:
            super().run()
        except FedtideError:  # A run to which no site can give anything ends with an error.
            if not self._handlers.spent_before_any_turn:
                raise
        if spent := self._handlers.spent_before_any_turn:
            raise InputError(
                f"Client {listing(spent)} gave no update, because its privacy budget is spent. A new run "
                "does not renew it. Other data takes another --site."
            )


def connect(
    experiment: Experiment,
    server: Address,
    ids: Sequence[str],
    *,
    site: Path | None = None,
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
            _check_data(source, experiment, id)
    else:
        source = replace(source, describe=cache(source.describe))
        for id in ids:
            source.describe(id)
    identity = Identity.load(certs, "client") if certs else None
    handlers = Handlers(source, loaded.shared, device, own_site_policy(experiment, site, identity), _stop)
    app = client_app(handlers, [metrics] if metrics else None)
    connection = _SiteConnection(
        handlers,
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


def _check_data(task: Task, experiment: Experiment, client: str) -> None:
    if terms_of(experiment).unit != "example":
        Examples.of_client(task, experiment.seed, client)
        return
    loading = Loading(task)
    with loading.leaving_no_state():
        Examples.of_client(loading.task, experiment.seed, client)


def _stop(error: Exception) -> None:
    """End the process from the thread that trains. After a device error, torch may hang as it shuts down."""
    logs.report_failure(error, 2, expected=isinstance(error, FedtideError))
    sys.stderr.flush()
    os._exit(2)
