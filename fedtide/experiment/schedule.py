"""The schedule that an experiment's [availability] table declares."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedtide.experiment.ids import parse_ids
from fedtide.experiment.schema import Experiment
from fedtide_proto.errors import InputError
from fedtide_proto.randomness import generator
from fedtide_server.roster.availability import Bernoulli, Cycle, Markov, Pattern, Recorded, Schedule, blocks
from fedtide_strategies.round import Floats


def build_schedule(experiment: Experiment) -> Schedule:
    table, ids = experiment.availability, experiment.clients.ids

    def rounds_of(key: str, by_clients: Mapping[str, int] | None, otherwise: float) -> Floats:
        rounds = dict.fromkeys(ids, otherwise)
        for clients, round in (by_clients or {}).items():
            rounds |= dict.fromkeys(parse_ids(clients, ids, f"availability.{key}"), round)
        return np.array(list(rounds.values()), np.float64)

    span = None
    if table.join or table.leave:
        span = rounds_of("join", table.join, 1), rounds_of("leave", table.leave, np.inf)
    return Schedule(_pattern(experiment), experiment.seed, table.lost, span)


def round_times(experiment: Experiment) -> Floats | None:
    """How long each client's round takes in a simulation, or None if that has no clock of its own."""
    given, clients = experiment.availability.seconds, len(experiment.clients.ids)
    if given is None and not experiment.server.buffer:
        return None
    seconds = np.atleast_1d(np.array(given or 1.0, np.float64))
    if len(seconds) > clients:
        raise InputError(
            f"availability.seconds has {len(seconds)} numbers for {clients} clients. Give one number, one "
            "for each client, or one for each block of the roster."
        )
    return seconds[blocks(clients, len(seconds))]


def _pattern(experiment: Experiment) -> Pattern:
    table, ids, seed = experiment.availability, experiment.clients.ids, experiment.seed
    group = blocks(len(ids), table.groups or len(ids))

    def per_client(key: str) -> Floats:
        values = np.array(getattr(table, key), np.float64)
        if values.ndim and len(values) != group[-1] + 1:
            raise InputError(
                f"availability.{key} has {len(values)} numbers for {group[-1] + 1} "
                f"{'groups' if table.groups else 'clients'}. Give one number, or one for each."
            )
        return np.broadcast_to(values, group[-1] + 1)[group]

    match table.kind:
        case "always":
            return Cycle(blocks(len(ids), 1), 1)
        case "cycle":
            assert isinstance(table.rounds_online, int)
            random = int(generator(seed, "offset").integers(table.rounds_online))
            return Cycle(
                group, table.rounds_online, table.offset if isinstance(table.offset, int) else random
            )
        case "bernoulli":
            return Bernoulli(per_client("probability"), seed)
        case "markov":
            return Markov(per_client("rounds_online"), per_client("rounds_offline"), seed)
        case "trace":
            from fedtide.trace import read_trace  # pandas takes half a second to import

            assert table.file is not None
            assert table.round_seconds is not None
            trace = read_trace(Path(table.file), table.round_seconds, ids)
            return Recorded(trace.online, trace.rounds)
