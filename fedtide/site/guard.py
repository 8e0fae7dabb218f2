"""Holds every request to the study that the site has approved."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedtide.experiment.local_work import batch_size, local_schedule
from fedtide.experiment.privacy import terms_of
from fedtide.experiment.study import Study
from fedtide_proto.errors import MismatchError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.results import RESULTS, Request
from fedtide_proto.messages.setup import SETUP, SURVEY, Setup, read_json
from fedtide_proto.messages.survey import read_detail


class Guard:
    """A Flower mod. A request that departs from the study is never worked on."""

    def __init__(self, study: Study, fewest_examples: int, stop: Callable[[Exception], None]) -> None:
        """`stop` may end the process."""
        self._hash, self._experiment, self._terms = study.hash, study.experiment, terms_of(study.experiment)
        self._work = local_schedule(study.experiment)
        self._fewest_examples, self._stop = fewest_examples, stop

    def __call__(self, request: Message, context: Context, handle: ClientAppCallable) -> Message:
        kind = request.metadata.message_type
        try:
            self._check(kind, request.content)
            reply = handle(request, context)
            if kind == SETUP and reply.has_content() and self._terms.discloses("counts"):
                self._check_examples(read_json(reply.content).get("examples"))
        except MismatchError as refusal:
            self._stop(refusal)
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
            request = Request(**read_json(content))
            _require(max(request.tune, request.alone) <= experiment.rounds, "longer training by itself")
        if "config" in content:
            self._check_work(training.read_work(content), kind)

    def _check_work(self, work: training.LocalWork, kind: str) -> None:
        _require(0 < work.lr < math.inf, f"lr = {work.lr}")
        if kind == RESULTS:  # It belongs to no round.
            approved = replace(self._work.work, round=work.round)
        else:
            _require(1 <= work.round <= self._experiment.rounds, f"round {work.round}")
            approved = self._work(work.round)
        # The method chooses these. Under `epochs` it may give all clients the mean of their steps.
        free = "lr", "mu", *(["steps"] if approved.epochs else [])
        _compare(vars(work), {key: value for key, value in vars(approved).items() if key not in free})

    def _check_setup(self, setup: Setup) -> None:
        experiment, terms = self._experiment, Terms(**setup.privacy)
        approved = {
            "study": self._hash,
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

    def _check_examples(self, count: int | None) -> None:
        """Fewer examples than a batch would be drawn again and again, so the limit would mean nothing."""
        if count and count < self._fewest_examples:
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
