"""The [local] and [warmup] tables: how a client trains."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from fedtide.experiment.section import BatchSize, Count, NonNegative, Positive, Section, Whole, Word


class Local(Section):
    steps: Annotated[int, Field(ge=1, le=10**7)] = 10
    """Unused if `epochs` is given."""
    epochs: Annotated[int, Field(ge=1, le=10**7)] | None = None
    batch_size: BatchSize = 32
    shuffle: bool | None = None
    accumulate: Annotated[int, Field(ge=1, le=10**5)] | None = None
    lr: Positive = 0.05
    lr_warmup: Whole | None = None
    schedule: Annotated[Literal["constant", "cosine", "linear"] | None, Word] = None
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    lr_decay_every: Count = 1
    optimizer: Annotated[Literal["sgd", "adam", "adamw"], Word] = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: NonNegative = 0.0
    clip: NonNegative = 0.0
    precision: Annotated[Literal["float32", "bfloat16", "float16"] | None, Word] = None
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    engine: Annotated[Literal["auto", "single"], Word] = "auto"
    personal: list[str] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.optimizer != "sgd" and self.momentum:
            raise ValueError("Adam has a momentum of its own; remove `momentum`")
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("give either `steps` or `epochs`")
        if self.schedule in ("cosine", "linear") and self.lr_decay != 1:
            raise ValueError("give either `schedule` or `lr_decay`")
        if self.batch_size == "full" and (self.accumulate or 1) > 1:
            raise ValueError('a "full" batch leaves nothing to accumulate; remove `accumulate`')
        return self

    @model_serializer(mode="wrap")
    def _without_unused_steps(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key != "steps" or not self.epochs}


class Warmup(Section):
    rounds: Whole = 0
    lr: Positive | None = None
    batch_size: BatchSize | None = None
