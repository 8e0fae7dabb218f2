"""What a user supplies: a model, a loss and each client's data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Task:
    """Describes a learning problem whose data is spread over clients.

    >>> data = {"oslo": [(torch.ones(4), 0), (torch.zeros(4), 1)], "lima": [(torch.ones(4), 1)]}
    >>> task = Task(model=lambda: nn.Linear(4, 2), loss=nn.CrossEntropyLoss(), client_data=data.get)
    >>> len(task.client_data("oslo"))
    2
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    """(output, target) to the mean loss of a batch."""
    client_data: Callable[[str], Dataset[Any]]
    """A client's (input, target) pairs. Called only where that client runs."""
    test_data: Callable[[], Dataset[Any]] | None = None
    """Pairs on which the server evaluates."""
    client_test_data: Callable[[str], Dataset[Any]] | None = None
    """A client's held-out pairs, for evaluation when the server has no data."""
    metrics: Mapping[str, Callable[[Any, Any], Tensor | float]] = field(default_factory=dict)
    """More metrics by name, each (output, target) to the mean over a batch."""
    collate: Callable[[list[Any]], tuple[Any, Any]] | None = None
    """A list of examples to one (input, target) batch. A dict input is passed as keyword arguments."""
    augment: Callable[[Any, torch.Generator], Any] | None = None
    """A training batch's input to a randomly changed one, drawing from the given generator alone."""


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
