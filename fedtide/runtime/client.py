"""A client process: its task, and its connection to the server."""

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from flwr.clientapp.typing import Mod

from fedtide.experiment.privacy import own_site_policy, terms_of
from fedtide.experiment.schema import Experiment
from fedtide.experiment.task import SiteOptions, load_task
from fedtide.runtime import logs, metrics_endpoint
from fedtide_client.data.batches import Examples
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.model.devices import announce_device
from fedtide_client.model.task_state import Loading
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_client.site.record import Participation, Record
from fedtide_client.task import Task
from fedtide_client.transport.connection import Connection, NoServerError
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.prometheus import ClientMetrics
from fedtide_client.transport.witness import Witness
from fedtide_proto.errors import FedtideError, InputError, listing


class Oversight:
    """What watches a client's requests and replies. This one does nothing."""

    def mods(self, handlers: Handlers) -> list[Mod]:
        return []

    def begin(self, study: str) -> None:
        """Called whenever the client has connected to a server with this study."""

    def end(self, error: BaseException | None) -> None:
        pass


class Recording(Oversight):
    """Keeps the record of an ordinary client, which may outlast one server and meet another's study."""

    def __init__(self, experiment: Experiment, options: ClientOptions) -> None:
        self._record, self._clients = Record(SiteFolder.at(options.site)), options.clients
        self._facts = {"task": experiment.task.name, "server": str(options.server)}
        self._participation: Participation | None = None
        self._lock = threading.RLock()

    def mods(self, handlers: Handlers) -> list[Mod]:
        return [Witness(self._note)]

    def begin(self, study: str) -> None:
        with self._lock:
            if not self._participation or self._participation.study != study[:64]:
                self.end(NoServerError("The server runs another study now."))
                self._participation = Participation(self._record, study[:64], self._clients, **self._facts)

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            participation, self._participation = self._participation, None
            if participation:
                stopped = isinstance(error, NoServerError | KeyboardInterrupt)
                participation.end(
                    "interrupted" if stopped else "failed" if error else "finished", str(error or "")
                )

    def _note(self, reply: Mapping[str, Any]) -> None:
        with self._lock:
            if self._participation:  # Otherwise there is no stream for it to leave on.
                self._participation.note(reply)


def run_client(
    experiment: Experiment,
    options: ClientOptions,
    oversight: Oversight | None = None,
    policy: SitePolicy | None = None,
    own: SiteOptions | None = None,
) -> None:
    """Work until the run ends. Bad data or a bad device is reported at once, even if the server is not up."""
    torch.set_num_threads(experiment.local.threads)
    announce_device(options.device)
    loaded, oversight = load_task(experiment, own), oversight or Oversight()
    source = loaded.source
    if isinstance(source, Task):
        source = replace(source, client_data=cache(source.client_data))
        for id in options.clients:
            _check_data(source, experiment, id)
    else:
        source = replace(source, describe=cache(source.describe))
        for id in options.clients:
            source.describe(id)
    policy = policy or own_site_policy(experiment, options.site, options.identity)
    handlers = Handlers(source, loaded.shared, options.device, policy, partial(_stop, oversight))
    counted = ClientMetrics()
    mods: list[Mod] = [*oversight.mods(handlers), *([counted] if options.metrics else [])]
    connection = Connection(client_app(handlers, mods), options, oversight.begin)
    counted.watch(connection)
    with metrics_endpoint.exposed(counted.registry, options.metrics) if options.metrics else nullcontext():
        try:
            _run(connection, handlers)
        except BaseException as error:
            oversight.end(error)
            raise
        oversight.end(None)
        metrics_endpoint.linger(options.linger if options.metrics else 0)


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


def _stop(oversight: Oversight, error: Exception) -> None:
    """End the process from the thread that trains. After a device error, torch may hang as it shuts down."""
    oversight.end(error)
    logs.report_failure(error, 2, expected=isinstance(error, FedtideError))
    sys.stderr.flush()
    os._exit(2)
