"""A client process: its task, and its connection to the server."""

import os
import sys
from dataclasses import replace
from functools import cache

import torch

from fedtide.experiment.privacy import own_site_policy, terms_of
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import load_task
from fedtide.runtime import logs, metrics_endpoint
from fedtide_client.data.batches import Examples
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.model.devices import announce_device
from fedtide_client.model.task_state import Loading
from fedtide_client.task import Task
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.prometheus import ClientMetrics
from fedtide_proto.errors import FedtideError, InputError, listing


def run_client(experiment: Experiment, options: ClientOptions) -> None:
    """Work until the run ends. Bad data or a bad device is reported at once, even if the server is not up."""
    torch.set_num_threads(experiment.local.threads)
    announce_device(options.device)
    loaded = load_task(experiment)
    source = loaded.source
    if isinstance(source, Task):
        source = replace(source, client_data=cache(source.client_data))
        for id in options.clients:
            _check_data(source, experiment, id)
    else:
        source = replace(source, describe=cache(source.describe))
        for id in options.clients:
            source.describe(id)
    policy = own_site_policy(experiment, options.site, options.identity)
    handlers, counted = Handlers(source, loaded.shared, options.device, policy, _stop), ClientMetrics()
    connection = Connection(client_app(handlers, [counted] if options.metrics else None), options)
    if not options.metrics:
        _run(connection, handlers)
        return
    counted.watch(connection)
    with metrics_endpoint.exposed(counted.registry, options.metrics):
        _run(connection, handlers)
        metrics_endpoint.linger(options.linger)


def _run(connection: Connection, handlers: Handlers) -> None:
    try:
        connection.run()
    except FedtideError:  # A run to which no site can give anything ends with an error.
        if not handlers.spent_before_any_turn:
            raise
    if spent := handlers.spent_before_any_turn:
        raise InputError(
            f"Client {listing(spent)} gave no update, because its privacy budget is spent. A new run "
            "does not renew it. Other data takes another --site."
        )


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
