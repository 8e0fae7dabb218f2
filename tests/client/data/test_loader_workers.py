import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fedtide_client.data.batches import BatchSampler, Examples
from fedtide_proto.messages.training import LocalWork
from support.training import points, task_of


class Jittered(Dataset):
    """Each target is the process that read the example."""

    offset = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"x": torch.rand(2) + random.random() + index + self.offset, "y": os.getpid()}


def reader(loader):
    examples = Examples.of_client(task_of(client_data=lambda _: loader), 0, "a")

    def read(round):
        steps = BatchSampler(examples, None, 0, round, "a").steps(LocalWork(round, 0, 3, 0.1, epochs=1))
        inputs, targets = zip(*(batch for [(_, batch)] in steps), strict=True)
        return torch.cat([own["x"] if isinstance(own, dict) else own for own in inputs]), torch.cat(targets)

    return read


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_read_the_batches_and_change_no_bit(persistent):
    alone = reader(DataLoader(Jittered(), 3, shuffle=True))
    spread = reader(DataLoader(Jittered(), 3, shuffle=True, num_workers=2, persistent_workers=persistent))
    processes = set()
    for round in 1, 2:
        inputs, targets = spread(round)
        assert torch.equal(inputs, alone(round)[0])
        processes.update(targets.tolist())
    assert len(processes - {os.getpid()}) == (2 if persistent else 4)


def test_a_worker_is_set_up_with_the_users_own_data_set():
    def set_up(_):
        get_worker_info().dataset.offset = 100

    assert reader(DataLoader(Jittered(), 3, num_workers=1, worker_init_fn=set_up))(1)[0].min() > 100


def test_workers_that_are_spawned_get_a_collate_that_can_be_pickled():
    rows = [{"x": x, "y": y} for x, y in points("a")]
    spawned = reader(DataLoader(rows, 4, num_workers=1, multiprocessing_context="spawn"))
    assert torch.equal(spawned(1)[0], points("a").tensors[0])


def test_a_stream_is_not_repeated_by_each_worker():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(points("a"))

    assert torch.equal(reader(DataLoader(Stream(), 4, num_workers=2))(1)[0], points("a").tensors[0])
