import pytest
import torch
from torch import nn

from fedtide_proto.errors import InputError, MalformedError
from fedtide_proto.model_layout import Layout, TensorSpec


class Mixed(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.again = self.weight
        self.bias.requires_grad_(False)
        self.register_buffer("graph", torch.eye(2).to_sparse())

    def get_extra_state(self):
        return {"calls": 1, "epoch": 1, "name": "mixed", "sums": [torch.ones(3)]}


def test_sparse_tensors_and_extra_state_become_dense_slots():
    assert Layout.of(Mixed()).describe() == [
        "weight=again float32[1, 2] (parameters)",
        "bias float32[1] (frozen)",
        "graph.indices int64[2, 2] (frozen)",
        "graph.values float32[2] (frozen)",
        "_extra_state.calls int64[] (int_buffers)",
        "_extra_state.epoch int64[] (int_buffers)",
        "_extra_state.sums.0 float32[3] (float_buffers)",
    ]


DEFERRED = Layout(
    (
        TensorSpec(("w",), (1,), torch.float32, "parameters"),
        TensorSpec(("mean",), (2,), torch.float32, "float_buffers", "first use"),
        TensorSpec(("calls",), (), torch.int64, "int_buffers", "number"),
    )
)


@pytest.mark.parametrize("layout", [Layout.of(Mixed()), DEFERRED])
def test_a_description_gives_the_layout_back(layout):
    assert Layout.parse(layout.describe()) == layout


def test_an_invalid_description_is_malformed():
    with pytest.raises(MalformedError):
        Layout.parse(["w float32[1] (weights)"])


def test_a_deferred_slot_has_no_value_until_it_has_its_shape():
    unset = DEFERRED.pack({"w": torch.ones(1), "mean": torch.empty(0)})
    assert unset.int_buffers.tolist() == [0, 0, 0]
    assert list(DEFERRED.unpack(unset, {})) == ["w"]
    used = DEFERRED.pack({"w": torch.ones(1), "mean": torch.ones(2), "calls": 7})
    assert used.int_buffers.tolist() == [7, 1, 1]
    assert list(DEFERRED.unpack(used, {})) == ["w", "mean"]  # No state_dict holds a plain number.


class Hiding(nn.Linear):
    def state_dict(self, **options):
        return {"weight": self.weight}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(1, 1, dtype=torch.cfloat), "'weight' is torch.complex64"),
        (nn.LazyLinear(1), "'weight' is lazy"),
        (Hiding(1, 1), "lacks the trainable parameter 'bias'"),
        (nn.ReLU(), "no trainable parameters"),
    ],
)
def test_a_model_that_cannot_be_averaged_is_refused_by_name(model, message):
    with pytest.raises(InputError, match=message):
        Layout.of(model)
