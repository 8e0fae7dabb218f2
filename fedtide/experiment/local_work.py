"""The local training that an experiment asks for, and whether its method allows that."""

import math
from dataclasses import dataclass, fields, replace
from typing import Literal

from fedtide.experiment.schema import Experiment
from fedtide_client.data.batches import CHUNK_SIZE
from fedtide_client.task import Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from fedtide_strategies.round import Need

_BUILT_IN_LOOP_KEYS = ("momentum", "weight_decay", "clip", "accumulate", "precision", "shuffle")


@dataclass(frozen=True)
class LocalSchedule:
    """The local training of each round: `warmup` through its round, then `work` with a varying step size."""

    work: LocalWork
    warmup: LocalWork
    decay: float
    decay_every: int
    shape: Literal["constant", "cosine", "linear"] = "constant"
    lr_warmup: int = 0
    """The rounds over which the step size rises to `work.lr`."""
    rounds: int = 0
    """The last round. A cosine or linear schedule would reach zero in the round after it."""

    def __call__(self, round: int) -> LocalWork:
        if round <= self.warmup.round:
            return replace(self.warmup, round=round)
        # The floor keeps lr from underflowing to zero, by which control variates would divide.
        return replace(self.work, round=round, lr=self.work.lr * max(self._factor(round), 1e-12))

    def _factor(self, round: int) -> float:
        peak = self.warmup.round + self.lr_warmup
        if round <= peak:
            return (round - self.warmup.round) / self.lr_warmup
        if self.shape == "constant":
            return self.decay ** ((round - peak - 1) // self.decay_every)
        progress = (round - peak - 1) / max(self.rounds - peak, round - peak)
        return 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2


def local_schedule(experiment: Experiment) -> LocalSchedule:
    local, warmup = experiment.local, experiment.warmup
    given = local.model_dump(include={field.name for field in fields(LocalWork)}, exclude_none=True)
    work = LocalWork(0, **{"steps": 0, **given})
    first = replace(
        work, round=warmup.rounds, lr=warmup.lr or work.lr, batch_size=warmup.batch_size or work.batch_size
    )
    shape, rise = local.schedule or "constant", local.lr_warmup or 0
    return LocalSchedule(work, first, local.lr_decay, local.lr_decay_every, shape, rise, experiment.rounds)


def batch_size(experiment: Experiment) -> int:
    """How many examples go through the model at once in training."""
    return CHUNK_SIZE if experiment.local.batch_size == "full" else experiment.local.batch_size


def check_local(experiment: Experiment, needs: Need) -> None:
    local = experiment.local
    if Need.PLAIN_SGD in needs and (local.momentum or local.clip or local.optimizer != "sgd"):
        key = "momentum" if local.momentum else "clip" if local.clip else "optimizer"
        raise InputError(
            f"local.{key} would make {experiment.strategy.name} wrong: it takes a client's update for the "
            f"sum of its raw gradients, as only plain SGD gives. Remove local.{key}."
        )
    if _has_probes(experiment) and (local.epochs or (local.accumulate or 1) > 1):
        key = "epochs" if local.epochs else "accumulate"
        raise InputError(
            f"Probes measure equal numbers of steps on one minibatch each, which local.{key} does not give. "
            f"Remove local.{key} or [probes]."
        )


def check_own_loop(experiment: Experiment, needs: Need, task: Task) -> None:
    """Refuse whatever a task's own `train` would silently leave undone."""
    if task.train is None:
        return
    if needs & (Need.LOCAL_STEP | Need.PLAIN_SGD):
        raise InputError(
            f"{experiment.strategy.name} must control the local step, and the task's own `train` takes that "
            "step. Use another strategy, or remove `train`."
        )
    if _has_probes(experiment):
        raise InputError(
            "Probes need Fedtide's own local steps, and the task has its own `train`. Remove [probes]."
        )
    work, plain = local_schedule(experiment).work, LocalWork(0, 0, 0, 0.0)
    if ignored := [key for key in _BUILT_IN_LOOP_KEYS if getattr(work, key) != getattr(plain, key)]:
        raise InputError(
            f"The task's own `train` would ignore local.{ignored[0]}. Remove that key, and set it in `train`."
        )


def _has_probes(experiment: Experiment) -> bool:
    return bool(experiment.probes and experiment.probes.every)
