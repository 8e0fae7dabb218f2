"""The end of a run: every site is given its model, and the run directory gets their results."""

import json
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import RecordDict
from safetensors.torch import load_file

from fedtide.experiment.local_work import batch_size, local_schedule
from fedtide.model_files import best_file, read_object
from fedtide.runtime.backends import Backend
from fedtide.runtime.earlier_run import before_any_run
from fedtide.runtime.initial_model import initial_model, saved_attributes
from fedtide.runtime.start import Start
from fedtide_client.personal.folder import SiteModels
from fedtide_client.site.folder import SiteFolder
from fedtide_proto.errors import listing
from fedtide_proto.messages.results import Request, sharing
from fedtide_proto.messages.setup import Setup, write_json
from fedtide_proto.messages.training import NativeFormat, write_work
from fedtide_server.exchange import Exchange
from fedtide_server.jobs import Context, JobState
from fedtide_server.jobs.results import SiteResults
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.writer import Writer
from fedtide_server.storage.file_names import AVERAGED, DELIVERY, DESCRIPTION, MODEL, SITES
from fedtide_server.storage.run_directory import RunDirectory, Snapshot

log = logging.getLogger("fedtide")

MOST_SITES = 100
"""A larger roster gets results for each site only if evaluation.sites asks for them."""
TUNING_SHARE, MOST_TUNING_TURNS = 1 / 8, 8
"""A site fine-tunes for up to this share of the turns that it had in the run, within that limit."""
_TRAININGS = 5
"""The folds of a site's cross-validation, the model that it then trains, and one more to spare."""


@dataclass(frozen=True)
class Delivery:
    start: Start
    setup: Setup
    backend: Backend
    exchange: Exchange
    directory: RunDirectory
    writer: Writer

    def begin(self) -> None:
        """Further rounds outdate the results of an earlier end."""
        self.backend.personal.update(self.start.snapshot.jobs.get("personal", {}))
        if self.start.snapshot.state.round < self.start.experiment.rounds:
            for name in DELIVERY, SITES:
                (self.directory.path / name).unlink(missing_ok=True)

    def __call__(self, snapshot: Snapshot) -> None:
        backend, experiment, roster = self.backend, self.start.experiment, self.backend.roster
        models = SiteModels(SiteFolder(self.directory.path), self.setup)
        for client, tensors in backend.personal.items():
            models.keep_personal(client, tensors)
        for name in () if snapshot.state.round else (MODEL, AVERAGED):  # The run only validates a model.
            self.writer.save_model(name, snapshot.state.model)
        request = self._request(snapshot)
        if experiment.evaluation.sites is False or (backend.is_local and not request.scores):
            return
        facts = {"round": snapshot.state.round, "model": self._shared_file(), **vars(request)}
        job = SiteResults(
            self._content(request), sharing(self.start.terms), self._deadline(request, snapshot)
        )
        state, context = self._earlier(facts), Context(roster, RoundRecord(snapshot.state.round))
        # Only results are worth a wait, and only a site that has taken part.
        patience = experiment.server.patience if request.scores else 0.0
        end = math.inf
        if request.tune:
            log.info("Each site now tries models of its own, and measures them (evaluation.sites).")
        while True:
            backend.refresh()
            if requests := job.plan(state, context):
                state = job.commit(state, context, self.exchange.collect(requests))
            self._write(job, state, facts)
            end = min(end, backend.grid.clock() + patience)
            awaited = job.awaited(state, roster) & (roster.examples > 0)
            if not (awaited.any() and backend.await_any(awaited, end - backend.grid.clock())):
                break
        delivered = set(state.get("delivered", ()))
        if request.scores and (
            without := [id for id in roster.names(~roster.excluded) if id not in delivered]
        ):
            log.warning(
                "Client %s got no model, and has no results. To ask again, add: --out %s --resume",
                *(listing(without), self.directory.path),
            )

    def _shared_file(self) -> str:
        """A best round that the held-out rows chose would be flattered by them, and is taken only on request.

        Personal layers fit the last rounds, and no earlier one.
        """
        is_wanted = self.start.evaluate or self.start.experiment.evaluation.keep_best
        return best_file(self.directory.path) if is_wanted and not self.start.layout.personal else AVERAGED

    def _request(self, snapshot: Snapshot) -> Request:
        experiment, task, rounds = self.start.experiment, self.start.task, snapshot.state.round
        evaluation, members = experiment.evaluation, int((~self.backend.roster.excluded).sum())
        scores = bool(task.client_test_data or not rounds) and (evaluation.sites or members <= MOST_SITES)
        trains = bool(scores and rounds and self.start.terms.unit != "example")
        if evaluation.alone and rounds and not trains:
            cause = "would train without DP-SGD" if scores else "needs held-out data and evaluation.sites"
            log.warning("No site trains by itself, since evaluation.alone %s.", cause)
        alone = experiment.task.name == "table" if evaluation.alone is None else evaluation.alone
        turns = rounds * min(1, experiment.clients.cohort / members)
        return Request(
            scores=scores,
            tune=trains * min(MOST_TUNING_TURNS, math.ceil(TUNING_SHARE * turns)),
            alone=trains * alone * rounds,
            threshold=evaluation.threshold or 0.5,
            described=(self.directory.path / DESCRIPTION).exists(),
            with_frozen=not self.backend.is_local and experiment.save_frozen is not False,
        )

    def _content(self, request: Request) -> RecordDict:
        experiment, layout, format = self.start.experiment, self.start.layout, NativeFormat(self.start.layout)
        path = self.directory.path / self._shared_file()
        attributes = {spec.names[0]: value for spec, value in saved_attributes(path).items()}
        content = write_json(vars(request))
        content["arrays"] = format.write_model(layout.pack(load_file(path) | attributes))
        content["config"] = write_work(replace(local_schedule(experiment).work, round=1))
        if request.alone:
            given = before_any_run(experiment.start_from)
            size, stored = batch_size(experiment), layout.describe()
            first = initial_model(self.start.task, experiment.seed, given, batch_size=size, stored=stored)[1]
            content["first"] = format.write_model(first)
        return content

    def _deadline(self, request: Request, snapshot: Snapshot) -> float:
        """A site's turn takes no longer than a round did, and one process may have to take everybody's."""
        server, roster = self.start.experiment.server, self.backend.roster
        cohorts = max(1, len(roster.ids) / self.start.experiment.clients.cohort)
        turn = snapshot.elapsed / max(1, snapshot.state.round) * cohorts
        least = max(server.deadline, server.patience) if request.scores else server.deadline
        return least + _TRAININGS * (request.tune + request.alone) * turn

    def _earlier(self, facts: dict[str, Any]) -> JobState:
        """A run that is resumed at its end asks only the sites that have no model yet."""
        stored, sites = (read_object(self.directory.path / name) for name in (DELIVERY, SITES))
        if not stored.items() >= facts.items():
            return {}
        return stored | {"sites": {id: sites[id] for id in stored["delivered"] if id in sites}}

    def _write(self, job: SiteResults, state: JobState, facts: dict[str, Any]) -> None:
        if facts["scores"] and job.sharing in ("all", "metrics"):
            sites = job.sites(state, self.backend.roster)
            self.directory.write_text(SITES, json.dumps(sites, indent=2) + "\n")
        known = {"delivered": state.get("delivered", []), "pooled": job.pooled(state)}
        counts = {"counts": state["counts"]} if known["pooled"] else {}
        self.directory.write_text(DELIVERY, json.dumps(facts | known | counts) + "\n")
