"""The local training that an experiment asks for, and whether its method allows that."""

from dataclasses import fields, replace

from fedtide.experiment.schema import Experiment
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalSchedule, LocalWork
from fedtide_strategies.round import Need


def local_schedule(experiment: Experiment) -> LocalSchedule:
    local, warmup = experiment.local, experiment.warmup
    work = LocalWork(0, **local.model_dump(include={field.name for field in fields(LocalWork)}))
    first = replace(
        work, round=warmup.rounds, lr=warmup.lr or work.lr, batch_size=warmup.batch_size or work.batch_size
    )
    return LocalSchedule(work, first, local.lr_decay, local.lr_decay_every)


def check_local(experiment: Experiment, needs: Need) -> None:
    local = experiment.local
    if Need.PLAIN_SGD in needs and (local.momentum or local.clip or local.optimizer != "sgd"):
        key = "momentum" if local.momentum else "clip" if local.clip else "optimizer"
        raise InputError(
            f"local.{key} would make {experiment.strategy.name} wrong: it takes a client's update for the "
            f"sum of its raw gradients, as only plain SGD gives. Remove local.{key}."
        )
