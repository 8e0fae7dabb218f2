"""The [local] and [warmup] tables: how a client trains."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from fedtide.experiment.section import BatchSize, Count, NonNegative, Positive, Section, Whole, Word


class Local(Section):
    steps: Annotated[int, Field(ge=1, le=10**7)] = 10
    batch_size: BatchSize = 32
    lr: Positive = 0.05
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    lr_decay_every: Count = 1
    optimizer: Annotated[Literal["sgd", "adam"], Word] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: NonNegative = 0.0
    clip: NonNegative = 0.0
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    engine: Annotated[Literal["auto", "single"], Word] = "auto"

    @model_validator(mode="after")
    def _one_optimizer(self) -> Self:
        if self.optimizer == "adam" and self.momentum:
            raise ValueError("Adam has a momentum of its own; remove `momentum`")
        return self


class Warmup(Section):
    rounds: Whole = 0
    lr: Positive | None = None
    batch_size: BatchSize | None = None
