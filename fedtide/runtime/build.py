"""Builds the round loop for an experiment, from its start or from a checkpoint."""

import json
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from fedtide.experiment.local_work import batch_size
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import all_budgets_spent
from fedtide.experiment.schema import DEFAULT_STRATEGY, Experiment
from fedtide.runtime.backends import Backend
from fedtide.runtime.delivery import Delivery
from fedtide.runtime.evaluation import best_so_far
from fedtide.runtime.personal import personal_facts
from fedtide.runtime.start import Start, find_start
from fedtide_client.model.devices import announce_device
from fedtide_client.task import Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.compression import CompressedFormat
from fedtide_proto.messages.privacy import Terms
from fedtide_proto.messages.setup import Setup, digest, seal
from fedtide_proto.messages.training import NativeFormat
from fedtide_server.best import Best
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.exchange import Exchange
from fedtide_server.exchange.deadline import DeadlineExchange
from fedtide_server.exchange.late_updates import LateConfig, LateUpdates
from fedtide_server.exchange.secure import SecureSums, SimulatedSums, masked_bytes
from fedtide_server.jobs import Job, JobState
from fedtide_server.jobs.evaluation import ClientEvaluation
from fedtide_server.jobs.probes import ProbeConfig, Probes
from fedtide_server.jobs.training import Training
from fedtide_server.ledger.private import PrivateWriter
from fedtide_server.ledger.verdict import Judge
from fedtide_server.ledger.writer import Observer, Writer, WriterConfig
from fedtide_server.loop import Loop, LoopConfig
from fedtide_server.monitoring.status import LiveRun
from fedtide_server.roster.membership import CohortLimits, Membership
from fedtide_server.roster.roster import Roster
from fedtide_server.storage.file_names import AGREEMENT, EXPERIMENT, METADATA
from fedtide_server.storage.run_directory import RunDirectory
from fedtide_server.transport.spool import Spool
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.stages.selection import SELECTIONS
from fedtide_strategies.state import State

STALENESS = 10
"""The default of server.max_staleness, in multiples of the rounds that an average client's work takes."""
SHORTEST_PROBE_DEADLINE = 60.0
"""A probe takes several times as long as a round of training, so a tight server.deadline would not do."""


def build_loop(
    prepared: Prepared,
    directory: RunDirectory,
    backend: Backend,
    device: str,
    observers: Sequence[Observer],
    jobs: Sequence[Job[JobState, Any]],
    live: LiveRun,
) -> Loop:
    """Everything that can fail on bad input comes before the directory is changed.

    `jobs` run in each round after those that the experiment asks for.
    """
    facts: dict[str, Any] = {"device": str(announce_device(device))}
    start = find_start(prepared, directory, backend, device)
    experiment, roster, snapshot = start.experiment, backend.roster, start.snapshot
    strategy, exchange = _strategy(start, roster), _exchange(start, backend, directory.path)
    cohort = CohortLimits(experiment.clients.per_round, max(start.terms.min_cohort, 2 * roster.attackers + 1))
    membership = Membership(
        directory.path, roster, backend.grid, snapshot.membership, strategy, exchange.withdraw, cohort
    )
    first_loss = start.first_metrics["loss"] if start.first_metrics else None
    divergence = DivergenceCheck(roster, start.layout, first_loss)
    writer = _writer(start, directory, backend, divergence, observers)
    backend.grid.expect_model(_reply_bytes(start), Spool(directory.path))
    personal = personal_facts(experiment, start.layout, directory.path, resumed=bool(start.checkpoint))
    setup = _setup(start, prepared, personal.get("keys", []))
    facts |= backend.open(start.task, setup, start.frozen, membership.poll)
    facts |= {"personal": personal} if personal else {}
    _begin_directory(
        start, directory, facts | {"objective": prepared.objective, "study": prepared.study.hash}
    )
    delivery = Delivery(start, setup, backend, exchange, directory, writer)
    delivery.begin()
    if not start.checkpoint:
        writer.save(snapshot)
    start.privacy.announce(strategy.algorithm, start.layout.size("parameters"))
    return Loop(
        config=LoopConfig(
            experiment.rounds,
            experiment.time_limit,
            experiment.evaluation.every or 1,
            lambda state: all_budgets_spent(state, roster.target),
        ),
        fleet=backend,
        strategy=strategy,
        training=Training(strategy, exchange, membership, start.settings),
        jobs=[*_jobs(start, backend, strategy, divergence, writer.best), *jobs],
        exchange=exchange,
        membership=membership,
        divergence=divergence,
        writer=writer,
        judge=_judge(start, roster, directory.path, prepared.schedule.pattern.cycle or 0),
        hold=live.hold,
        conclude=delivery,
        snapshot=snapshot,
    )


def _strategy(start: Start, roster: Roster) -> RecipeStrategy:
    server, seed = start.experiment.server, start.experiment.seed
    return RecipeStrategy(
        start.algorithm,
        start.snapshot.state,
        roster,
        CompressedFormat(start.layout, seed) if server.compression else NativeFormat(start.layout),
        min_replies=server.min_replies,
        max_update_norm=server.max_update_norm,
    )


def _exchange(start: Start, backend: Backend, run: Path) -> Exchange:
    server, grid, roster, cohort = (
        start.experiment.server,
        backend.grid,
        backend.roster,
        start.algorithm.per_round,
    )
    if start.algorithm.recipe.late_updates and backend.has_clock:
        staleness = server.max_staleness or STALENESS * math.ceil(cohort / (server.buffer or cohort))
        config = LateConfig(
            server.deadline,
            server.patience,
            server.min_replies,
            server.buffer,
            bool(server.over_select),
            staleness,
        )
        return LateUpdates(grid, roster, config)
    plain = DeadlineExchange(grid, roster.nodes, server.deadline)
    if not start.terms.secure_aggregation:
        return plain
    sums = SimulatedSums if backend.in_process else SecureSums
    return sums(plain, grid.traffic, roster, start.terms.min_cohort, run)


def _jobs(
    start: Start, backend: Backend, strategy: RecipeStrategy, divergence: DivergenceCheck, best: Best | None
) -> Iterator[Job[JobState, Any]]:
    task, terms, probes = start.task, start.terms, start.experiment.probes
    if start.evaluate is None and task.client_test_data is not None and terms.discloses("evaluations"):
        best_by = best.metric if best else None
        yield ClientEvaluation(strategy, divergence, best_by, in_sums=terms.secure_aggregation)
    if probes and probes.every:
        deadline = probes.deadline or max(start.experiment.server.deadline, SHORTEST_PROBE_DEADLINE)
        config = ProbeConfig(
            probes.every, probes.clients, probes.examples, None if backend.in_process else deadline
        )
        yield Probes(config, strategy, backend.roster)


def _writer(
    start: Start,
    directory: RunDirectory,
    backend: Backend,
    divergence: DivergenceCheck,
    observers: Sequence[Observer],
) -> Writer:
    experiment, evaluation, checkpoint = start.experiment, start.experiment.evaluation, start.checkpoint
    # The table task's default is read from the agreement, so that a resume cannot change it.
    default = (start.agreement or {}).get("keep_best") if experiment.task.name == "table" else None
    keep_best = evaluation.keep_best or default
    config = WriterConfig(
        start.layout,
        start.settings.get("frozen", start.frozen),
        start.evaluate,
        experiment.server.checkpoint_every,
        # Rounds must not run ahead of the evaluation that ends them.
        background=not (backend.in_process or start.is_large or start.spending or evaluation.stop_after),
        keep_best=bool(keep_best),
        stop_after=evaluation.stop_after,
        best=best_so_far(
            experiment, start.task, start.first_metrics, keep_best, checkpoint.best if checkpoint else {}
        ),
    )
    arguments = directory, config, divergence, observers, backend.grid.interrupt, checkpoint
    return PrivateWriter(start.spending, *arguments) if start.spending else Writer(*arguments)


def _reply_bytes(start: Start) -> int:
    model = start.snapshot.state.model
    if start.terms.secure_aggregation:
        return masked_bytes(model)
    floats = len(model.parameters) + len(model.float_buffers)
    return floats * start.layout.dtype.itemsize + model.int_buffers.nbytes


def _setup(start: Start, prepared: Prepared, personal: list[str]) -> Setup:
    experiment = start.experiment
    return Setup(
        run=secrets.token_hex(8),
        seed=experiment.seed,
        threads=experiment.local.threads,
        engine=experiment.local.engine,
        shared=seal(prepared.task.for_clients),
        layout=start.layout.describe(),
        agreement=start.agreement,
        compression=bool(experiment.server.compression),
        frozen=digest(start.frozen),
        batch_size=batch_size(experiment),
        evaluation_batch_size=experiment.evaluation.batch_size,
        precision=experiment.local.precision or "float32",
        privacy=vars(start.terms) if start.spending else {},
        personal=personal,
        study=prepared.study.hash,
    )


def _begin_directory(start: Start, directory: RunDirectory, facts: Mapping[str, Any]) -> None:
    experiment, recipe = start.experiment, start.algorithm.recipe
    first = directory.read_json(METADATA).get("first_metrics") if start.checkpoint else start.first_metrics
    optional = {
        "first_metrics": {name: value for name, value in (first or {}).items() if math.isfinite(value)},
        "fixed_roster": _why_the_roster_is_fixed(start.algorithm, start.snapshot.state),
        "privacy": start.snapshot.privacy,
    }
    metadata = {
        **facts,
        "versions": {name: version(name) for name in ("fedtide", "flwr", "torch")},
        "parameters": start.layout.size("parameters"),
        "remembers_clients": recipe.remembers_clients,
        "method": recipe.traits(),
        **{key: value for key, value in optional.items() if value},
    }
    directory.begin(None if experiment.save_frozen is False else start.frozen, start.checkpoint)
    directory.write_text(EXPERIMENT, tomli_w.dumps(experiment.to_dict()), private=experiment.may_hold_secrets)
    directory.write_metadata(metadata)
    if start.agreement is not None:
        directory.write_text(AGREEMENT, json.dumps(start.agreement, indent=2) + "\n")


def _why_the_roster_is_fixed(algorithm: Algorithm, state: State) -> str | None:
    """So that `fedtide roster` can refuse a change at once."""
    try:
        algorithm.forget(algorithm.grow(state, 1), 0)
    except InputError as refusal:
        return str(refusal)
    return None


def _judge(start: Start, roster: Roster, run: Path, cycle: int) -> Judge:
    experiment, terms, strategy = start.experiment, start.terms, start.experiment.strategy
    strict = strategy.name == DEFAULT_STRATEGY and strategy.selection in SELECTIONS and not strategy.weighting
    turns = terms.turns if terms.unit == "example" else 0
    warmup = experiment.warmup.rounds + (experiment.local.lr_warmup or 0)
    hidden_steps = _hidden_steps(experiment, start.task, terms)
    return Judge(roster, experiment.clients.ids, run, strict, turns, hidden_steps, warmup, cycle)


def _hidden_steps(experiment: Experiment, task: Task, terms: Terms) -> str:
    if not terms.unit or terms.discloses("counts"):
        return ""
    cause, remedy = "[privacy] withholds its number of", 'add "counts" to privacy.disclose'
    if task.train:
        return f"{cause} steps, which the task's `train` decides. To have them checked, {remedy}"
    if experiment.local.epochs and experiment.local.batch_size != "full":
        return f"{cause} examples, which local.epochs adds to its weight. Set local.steps, or {remedy}"
    return ""
