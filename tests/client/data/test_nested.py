from collections import UserDict, namedtuple
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from fedtide_client.data.batches import move
from fedtide_client.data.datasets import Columns
from fedtide_client.data.nested import map_tensors, tensors_in

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Record:
    value: torch.Tensor
    name: str = field(default="row", init=False)


def nested():
    a, b, c, d = torch.arange(4.0, dtype=torch.float64)
    return Columns(pair=Pair(a, [b]), encoding=UserDict(record=Record(c)), last=(d, "text"))


def test_tensors_are_found_and_changed_in_every_kind_of_container():
    assert tensors_in(nested()) == [0, 1, 2, 3]
    doubled = map_tensors(lambda tensor: 2 * tensor, nested() | {"cache": object()})
    assert doubled == {
        "pair": Pair(0, [2]),
        "encoding": {"record": Record(4)},
        "last": (6, "text"),
        "cache": None,
    }


def test_a_moved_batch_keeps_its_form_and_is_cast_throughout():
    batch = Columns(nested(), packed=pack_sequence([torch.ones(2)]), ids=torch.arange(2))
    moved = move(batch, torch.device("cpu"), torch.float32)
    assert (type(moved), type(moved["pair"]), type(moved["packed"])) == (Columns, Pair, PackedSequence)
    assert [tensor.dtype for tensor in tensors_in(moved)] == [torch.float32] * 5 + [torch.int64] * 2
