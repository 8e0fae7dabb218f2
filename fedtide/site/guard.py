"""Holds every request to the study that the site has approved."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedtide.experiment.local_work import batch_size, local_schedule
from fedtide.experiment.privacy import terms_of
from fedtide.experiment.study import Study
from fedtide.tables.words import label_key
from fedtide_client.handlers.app import Handlers
from fedtide_proto.errors import MismatchError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.results import RESULTS, Request
from fedtide_proto.messages.setup import CLIENT_ID, SETUP, SURVEY, Setup, read_json
from fedtide_proto.messages.survey import read_detail

_MOST_EXAMPLES = 10**8
"""At the mean site, whose epochs give everybody's steps."""


class Guard:
    """A Flower mod. A request that departs from the study is never worked on."""

    def __init__(self, study: Study, fewest_examples: int, handlers: Handlers) -> None:
        self._study, self._experiment, self._terms = study, study.experiment, terms_of(study.experiment)
        self._work = local_schedule(study.experiment)
        self._fewest_examples, self._handlers = fewest_examples, handlers

    def __call__(self, request: Message, context: Context, handle: ClientAppCallable) -> Message:
        kind = request.metadata.message_type
        try:
            self._check(kind, request.content)
            reply = handle(request, context)
            if kind == SETUP and reply.has_content() and "examples" in read_json(reply.content):
                self._check_examples(context)
        except MismatchError as refusal:
            self._handlers.stop(refusal)
            raise
        return reply

    def _check(self, kind: str, content: RecordDict) -> None:
        experiment = self._experiment
        if kind == SURVEY:
            detail = read_detail(content)
            _require(
                self._terms.discloses("summaries" if detail == "summary" else "descriptions"), f"a {detail}"
            )
            _require(detail != "description" or experiment.describes, "a description")
            return
        _require(bool(experiment.rounds or experiment.start_from), "work on a model")
        if kind == SETUP:
            self._check_setup(Setup(**read_json(content)))
        elif kind == probe.PROBE:
            probes = experiment.probes
            _require(bool(probes and probes.every), "a probe")
            _compare(vars(probe.read_request(content)), {"examples": probes and probes.examples})
        elif kind == RESULTS:
            self._check_results(Request(**read_json(content)))
        if "config" in content:
            self._check_work(training.read_work(content), kind)

    def _check_results(self, request: Request) -> None:
        evaluation, is_table = self._experiment.evaluation, self._experiment.task.name == "table"
        trains = request.tune or request.alone
        _require(evaluation.sites is not False or not (request.scores or trains), "the site's own results")
        alone = is_table if evaluation.alone is None else evaluation.alone
        _require(alone or not request.alone, "training by itself")
        _require(max(request.tune, request.alone) <= self._experiment.rounds, "longer training by itself")
        _compare(vars(request), {"threshold": evaluation.threshold or 0.5})
        if is_table and self._experiment.describes and self._terms.discloses("descriptions"):
            _compare(vars(request), {"described": True})

    def _check_work(self, work: training.LocalWork, kind: str) -> None:
        _require(0 < work.lr < math.inf, f"lr = {work.lr}")
        if kind == RESULTS:  # It belongs to no round.
            approved = replace(self._work.work, round=work.round)
        else:
            _require(1 <= work.round <= self._experiment.rounds, f"round {work.round}")
            approved = self._work(work.round)
        approved = replace(approved, lr=work.lr)
        if self._study.has_own_strategy:
            approved = replace(approved, mu=work.mu)
        elif work.mu or (kind.startswith(training.TRAIN) and work.round > self._work.warmup.round):
            approved = replace(approved, mu=(self._experiment.strategy.model_extra or {}).get("mu", 0.0))
        if self._study.evens_steps and approved.epochs <= work.steps <= approved.epoch_steps(_MOST_EXAMPLES):
            approved = replace(approved, steps=work.steps or approved.steps)
        _compare(vars(work), vars(approved))

    def _check_setup(self, setup: Setup) -> None:
        experiment, terms = self._experiment, Terms(**setup.privacy)
        approved = {
            "study": self._study.hash,
            "seed": experiment.seed,
            "threads": experiment.local.threads,
            "engine": experiment.local.engine,
            "compression": bool(experiment.server.compression),
            "batch_size": batch_size(experiment),
            "precision": experiment.local.precision or "float32",
            "evaluation_batch_size": experiment.evaluation.batch_size,
        }
        _compare(vars(setup), approved)
        keys = "unit", "epsilon", "delta", "clip", "secure_aggregation", "max_update_norm"
        _compare(vars(terms), {key: getattr(self._terms, key) for key in keys})
        _compare({"disclose": sorted(terms.disclose)}, {"disclose": sorted(self._terms.disclose)})
        _require(terms.min_cohort >= self._terms.min_cohort, f"sums of {terms.min_cohort}")
        if experiment.task.name == "table":
            self._check_table(setup.agreement or {})

    def _check_table(self, agreed: Mapping[str, Any]) -> None:
        # These import pandas, which other tasks may do without.
        from fedtide.tasks.table.options import Options
        from fedtide.tasks.table.records import Agreement, parse

        agreement, experiment = parse(Agreement, agreed, "The agreement"), self._experiment
        given: dict[str, Any] = {"data": Path(), "clients": (), "seed": 0}
        options = Options(**given | (experiment.task.model_extra or {}))
        _compare(vars(agreement), {"group_column": options.group_column})
        _require(options.model == "mlp" or agreement.model == "linear", "a hidden layer")
        _require(options.kind != ("regression" if agreement.classes else "classification"), "another kind")
        labels = [{*map(label_key, own)} for own in (options.labels, agreement.classes)]
        _require(not options.classes or labels[0] == labels[1], "other classes")
        _require(not (agreement.unseen and experiment.rounds), "metrics on training rows")
        if not experiment.start_from:  # Such a model brings its own shape and hold-out.
            _require(not options.group_column or agreement.split != "shuffle", "a hold-out that parts groups")
            _require(agreement.hidden <= options.hidden, f"hidden = {agreement.hidden}")
            _compare(vars(agreement), {"site_intercept": bool(options.site_intercept)})
            _require(options.regularisation != 0 or not agreement.regularisation, "regularisation")

    def _check_examples(self, context: Context) -> None:
        """Fewer examples than a batch would be drawn again and again, so the limit would mean nothing."""
        trainer = self._handlers.runtime(context.state).trainer  # The reply may hide the count.
        if 0 < trainer.examples(str(context.node_config[CLIENT_ID])) < self._fewest_examples:
            raise MismatchError(
                f"It would train on fewer examples than its policy.min_batch_size = {self._fewest_examples}, "
                "so its owner must approve the study."
            )


def _compare(asked: Mapping[str, Any], approved: Mapping[str, Any]) -> None:
    for key, value in approved.items():
        if asked[key] != value:
            raise MismatchError(
                f"The server asked for {key} = {asked[key]!r:.80}, and the approved study has {value!r}."
            )


def _require(allowed: bool, what: str) -> None:
    if not allowed:
        raise MismatchError(f"The server asked for {what}, which is outside the approved study.")
