"""Checks what a task returns as data, and gives lists, Datasets, DataLoaders and streams one interface."""

import secrets
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from fedtide_client.data.nested import leaves
from fedtide_client.errors import Attempt, describe
from fedtide_client.seeding import seeded
from fedtide_proto.errors import InputError

Rows = NDArray[np.int64]
Batch = tuple[Any, Any]
Collate = Callable[[list[Any]], Any]

TARGET_COLUMNS = ("labels", "label", "label_ids", "target", "targets", "y")
MOST_COUNTED = 1_000_000
"""An IterableDataset without `__len__` is counted by reading it, up to this many examples."""


class BulkDataset(Dataset[tuple[Tensor, Tensor]]):
    """A data set that reads many rows in one call, and draws no random numbers."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return new tensors with the inputs and the targets of these rows."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.take(torch.tensor([range(len(self))[index]]))
        return inputs[0], targets[0]


class Columns(dict[str, Any]):
    """A batch that came as one dict. It may hold the target, and columns that the model does not take."""

    @property
    def target(self) -> str | None:
        return next((name for name in TARGET_COLUMNS if name in self), None)


class UnreadableError(InputError):
    """Fedtide cannot make batches of what the task returned."""


class UnequalShapesError(InputError):
    """Examples cannot be stacked into a batch."""


class IterableRows:
    """Reads rows of an IterableDataset by their position, and holds only those that were asked for."""

    def __init__(self, dataset: Iterable[Any], call: str) -> None:
        self._dataset, self._call = dataset, call
        self._count = count_items(dataset, call)

    def __len__(self) -> int:
        return self._count

    def read(self, groups: Sequence[Rows]) -> Iterator[list[Any]]:
        """Yield the examples of each group, in one pass over the data set."""
        wanted = Counter(row for rows in groups for row in rows.tolist())
        held: dict[int, Any] = {}
        examples = enumerate(self._dataset)
        for rows in groups:
            found = []
            for row in rows.tolist():
                while row not in held:
                    position, example = next(examples, (-1, None))
                    if position < 0:
                        raise InputError(
                            f"The IterableDataset of {self._call} ended before its {self._count:,} examples. "
                            "Its __iter__ must give all of them each time that it is called."
                        )
                    if position in wanted:
                        held[position] = example
                wanted[row] -= 1
                found.append(held[row] if wanted[row] else held.pop(row))
            yield found

    def read_once(self, rows: Rows) -> Iterator[Any]:
        """Yield each example for DP-SGD. A stream may shuffle, so a second pass could give one again."""
        examples = self.read(list(rows[:, None]))
        for _ in rows:
            with Attempt(any_error=True) as reading, seeded(secrets.randbits(63)):
                [example] = next(examples)
            if reading.error:
                raise InputError(
                    f"The IterableDataset raised {describe(reading.error)}. DP-SGD cannot go on, as one "
                    "bad row would end the stream for all that follow it. Let the stream skip such rows."
                ) from reading.error
            yield example


def count_items(data: Any, call: str) -> int:
    """The length of anything that can be iterated again and again."""
    with suppress(TypeError):
        return len(data)
    if not isinstance(data, Iterable) or (isinstance(data, Iterator) and not isinstance(data, Dataset)):
        raise InputError(f"{call} returned {type(data).__name__}, whose examples cannot be counted.")
    count = sum(1 for _ in islice(data, MOST_COUNTED + 1))
    if count > MOST_COUNTED:
        raise InputError(
            f"{call} has over {MOST_COUNTED:,} examples and no __len__. Give it one. For an endless stream, "
            "return the number of examples that should count as one pass."
        )
    return count


def count_examples(data: Any, call: str) -> int:
    """Count data that only the task's own `train` can read, such as a tuple or a dict of columns."""
    if isinstance(data, DataLoader):
        return count_items(data.dataset, call)
    if isinstance(data, Mapping | tuple) and data:
        first = next(iter(data.values() if isinstance(data, Mapping) else data))
        if isinstance(first, Sized) and not isinstance(first, str):
            return count_examples(first, call)
    return count_items(data, call)


def open_dataset(data: Any, call: str, *, unwrap: bool) -> tuple[Any, Rows | None]:
    """Return a data set with a length, and which of its rows are meant, or None for all."""
    rows: Rows | None = None
    if isinstance(data, DataLoader):
        rows, data = _loader_rows(data, call), data.dataset
    if isinstance(data, IterableDataset):
        return IterableRows(data, call), None
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, str | Tensor):
        raise UnreadableError(
            f"{call} returned {type(data).__name__}. Return a list of examples, a Dataset or a DataLoader."
        )
    if isinstance(data, Mapping) and 0 not in data:
        raise UnreadableError(
            f"{call} returned columns, not examples. Return TensorDataset(inputs, targets)."
        )
    while unwrap and _indexes_like(data, Subset):
        indices = np.asarray(data.indices, dtype=np.int64)
        rows, data = indices if rows is None else indices[rows], data.dataset
    if rows is not None and (rows < 0).any():
        rows = np.where(rows < 0, rows + len(data), rows)
    return data, rows


def is_bulk(dataset: Any) -> bool:
    """Whether a batch can be read in one call, without the user's code."""
    pair = _indexes_like(dataset, TensorDataset) and len(dataset.tensors) == 2
    return pair or isinstance(dataset, BulkDataset)


def loader_batches(loader: DataLoader[Any], count: int, seed: int) -> list[Rows]:
    """The rows of each batch in one pass of a DataLoader over `count` examples."""
    if isinstance(loader.dataset, IterableDataset):
        size = loader.batch_size or 1
        batches = np.split(np.arange(count), range(size, count, size))
        return batches[:-1] if loader.drop_last and count % size else batches
    for owner in loader.sampler, loader.batch_sampler:
        # A generator that kept its state between rounds would make a resumed run differ.
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed)
    return [np.fromiter(rows, np.int64) for rows in loader.batch_sampler or ()]


def choose_collate(given: Collate | None, example: Any, call: str) -> Callable[[list[Any]], Batch]:
    """Return a picklable function that makes an (input, target) batch of examples like this one."""
    collate: Collate = given or (_stack_columns if isinstance(example, Mapping) else _stack)
    chosen = collate
    try:
        batch = collate([example])
    except (TypeError, ValueError, RuntimeError):
        if given and isinstance(example, Mapping) and any(map(_is_text, example.values())):
            # Hugging Face's collators fail on the text that is left in a row after tokenising.
            chosen = partial(_without_text, given)
            batch = chosen([example])
        elif given:
            raise
        else:
            batch = None
    if isinstance(batch, Mapping) and batch:
        return partial(_split_columns, chosen)
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return chosen
    if is_graph(batch):
        if hasattr(batch, "train_mask"):
            raise UnreadableError(
                f"The graphs of {call} have a `train_mask`, which the loss would not see. Set `y` to -100 at "
                "the nodes that must not count and delete the mask, or give the task its own `train`."
            )
        return partial(_split_graph, chosen)
    if given:
        raise UnreadableError(
            f"A batch of {call} is a {type(batch).__name__}. The DataLoader's `collate_fn` or the task's "
            "`collate` must return one (input, target) pair, or a dict."
        )
    raise UnreadableError(
        f"The examples of {call} are not (input, target) pairs or dicts of tensors, arrays or numbers. "
        "Return TensorDataset(inputs, targets), or give the task a `collate` that makes a batch of them."
    )


def is_graph(batch: Any) -> bool:
    """Whether it is a batch of torch_geometric, which holds the inputs and the target as its attributes."""
    return hasattr(type(batch), "num_graphs")


def _without_text(collate: Collate, examples: list[Any]) -> Any:
    return collate([{name: value for name, value in row.items() if not _is_text(value)} for row in examples])


def _split_graph(collate: Collate, examples: list[Any]) -> Batch:
    batch = collate(examples)
    target = getattr(batch, "y", None)
    return batch, batch if target is None else target


def _stack(examples: list[Any]) -> Any:
    try:
        return default_collate(examples)
    except RuntimeError as error:
        if len(examples) == 1:
            raise
        raise UnequalShapesError(
            "The examples differ in shape, so they cannot be stacked. Give the task a `collate` that pads "
            "them or keeps them in lists, or use batches of one example."
        ) from error


def _split_columns(collate: Collate, examples: list[Any]) -> Batch:
    columns = Columns(collate(examples))
    return columns, columns[columns.target] if columns.target else columns


def _stack_columns(rows: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Unlike `default_collate`, this reads a list of numbers as one vector."""
    batch: dict[str, Any] = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if values[0] is None or _is_text(values[0]):
            batch[name] = values
            continue
        tensors = [torch.as_tensor(value) for value in values]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise UnequalShapesError(
                f"The examples' {name!r} differ in length. Give the task a `collate` that pads them."
            )
        batch[name] = torch.stack(tensors)
    return batch


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:  # Only the first item, since a row may have many tokens.
        value = value[0]
    return isinstance(next(leaves(value), None), str)


def _loader_rows(loader: DataLoader[Any], call: str) -> Rows | None:
    if loader.batch_sampler is None:
        raise UnreadableError(
            f"{call} returned a DataLoader with batch_size=None. Let its data set give single examples."
        )
    if isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_size is None:
        return np.unique([row for rows in loader.batch_sampler for row in rows]).astype(np.int64)
    # A sampler with weights or replacement changes how often a row is drawn, and leaves out none.
    if type(loader.sampler) in (RandomSampler, SequentialSampler) or hasattr(loader.sampler, "weights"):
        return None
    return np.unique(np.fromiter(loader.sampler, np.int64))


def _indexes_like(dataset: Any, kind: type[Dataset[Any]]) -> bool:
    """Like `isinstance`, but false for a subclass that changes its examples as they are read."""
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__
