"""What a user supplies: a model, a loss and each client's data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedtide_proto.errors import InputError

Json = dict[str, Any]


@dataclass(frozen=True)
class TrainContext:
    """What a task's own `train` is told about the round."""

    round: int
    client: str
    lr: float
    """This round's step size, with the experiment's schedule applied."""
    steps: int | None
    """The steps to take. Under `epochs` it is None, unless clients of unequal size must take equal steps."""
    epochs: int | None
    """None if the experiment gives `steps`."""
    batch_size: int
    """For "full", the client's number of examples."""
    device: torch.device
    """Where the model is."""
    generator: torch.Generator
    """On the CPU, and seeded for this client and round."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Describes a learning problem whose data is spread over clients.

    >>> data = {"oslo": [(torch.ones(4), 0), (torch.zeros(4), 1)], "lima": [(torch.ones(4), 1)]}
    >>> task = Task(model=lambda: nn.Linear(4, 2), loss=nn.CrossEntropyLoss(), client_data=data.get)
    >>> len(task.client_data("oslo"))
    2
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor] | None = None
    """(output, target) to the loss of a batch. Leave it out if the model returns its own loss."""
    client_data: Callable[[str], Any]
    """A client's examples, as a list, a Dataset or a DataLoader. Called only where that client runs."""
    test_data: Callable[[], Any] | None = None
    """Examples on which the server evaluates."""
    client_test_data: Callable[[str], Any] | None = None
    """A client's held-out examples, for evaluation when the server has no data."""
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """More metrics by name, each a function of (output, target) or a torchmetrics object."""
    collate: Callable[[list[Any]], Any] | None = None
    """A list of examples to one batch: an (input, target) pair, or a dict of the model's arguments."""
    augment: Callable[[Any, torch.Generator], Any] | None = None
    """A training batch's input to a randomly changed one, drawing from the given generator alone."""
    train: Callable[[Any, Any, TrainContext], Mapping[str, Any] | None] | None = None
    """Your own loop. It trains (model, data, context) in place, and may return a dict of metrics."""
    personal: Sequence[str] = ()
    """Patterns for tensors that stay at each site, beside those of `local.personal`."""
    min_rows: int = 5
    """The fewest examples in a bin of the scores that a site reports."""

    def __post_init__(self) -> None:
        if self.train and self.augment:
            raise InputError("The task's own `train` would ignore `augment`. Augment the batches in `train`.")


@dataclass(frozen=True, kw_only=True)
class SurveyedTask:
    """Describes a task that depends on all clients' data, such as the labels that occur anywhere.

    Before round 1 each client describes its data, and the server merges the descriptions into one
    agreement. The run directory keeps it as `agreement.json`, and everybody builds the same Task from it.

    >>> data = {"oslo": [(torch.ones(4), 0)], "lima": [(torch.ones(4), 2)]}
    >>> surveyed = SurveyedTask(
    ...     describe=lambda client: {"largest": max(label for _, label in data[client])},
    ...     agree=lambda summaries: {"classes": 1 + max(s["largest"] for s in summaries.values())},
    ...     build=lambda spec: Task(
    ...         model=lambda: nn.Linear(4, spec["classes"]), loss=nn.CrossEntropyLoss(), client_data=data.get
    ...     ),
    ... )
    >>> surveyed.agree({client: surveyed.describe(client) for client in data})
    {'classes': 3}
    """

    describe: Callable[[str], Json]
    """A client's summary. Called only where that client runs; the result goes to the server."""
    agree: Callable[[Mapping[str, Json]], Json]
    build: Callable[[Json], Task]
    protect_examples: Callable[[Json], Json] = dict
    """Under example-level privacy a site builds from what this makes of the server's agreement. It overrides
    whatever would let one row change another's example."""
