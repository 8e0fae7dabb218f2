"""What the tables of an experiment file share: their base class, and the kinds of value."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)


def plain_word(value: Any) -> Any:
    """A choice as people type it: `FedAvg` and `wait_for_all` are `fedavg` and `wait-for-all`."""
    return (
        value.strip().lower().replace("_", "-")
        if isinstance(value, str) and not {":", "<"} & {*value}
        else value
    )


Word = BeforeValidator(plain_word)
Count = Annotated[int, Field(ge=1, le=10**12)]
Whole = Annotated[int, Field(ge=0, le=10**12)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=10**8)]
NonNegative = Annotated[float, Field(ge=0)]
Chance = Annotated[float, Field(ge=0, le=1)]
Interval = Annotated[float, Field(ge=1)]
BatchSize = Annotated[Annotated[int, Field(ge=1, le=10**7)] | Literal["full"], Word]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
