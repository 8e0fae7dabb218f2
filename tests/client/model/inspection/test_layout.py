import pytest
import torch
from torch import nn

from fedtide_client.model.inspection.layout import layout_of
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import Layout


class Mixed(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.again = self.weight
        self.bias.requires_grad_(False)
        self.register_buffer("graph", torch.eye(2).to_sparse())

    def get_extra_state(self):
        return {"calls": 1, "epoch": 1, "name": "mixed", "sums": [torch.ones(3)]}


def test_sparse_tensors_and_extra_state_become_dense_slots():
    assert layout_of(Mixed()).describe() == [
        "weight=again float32[1, 2] (parameters)",
        "bias float32[1] (frozen)",
        "graph.indices int64[2, 2] (frozen)",
        "graph.values float32[2] (frozen)",
        "_extra_state.calls int64[] (int_buffers)",
        "_extra_state.epoch int64[] (int_buffers)",
        "_extra_state.sums.0 float32[3] (float_buffers)",
    ]


def test_a_description_of_tied_tensors_gives_the_layout_back():
    assert Layout.parse(layout_of(Mixed()).describe()) == layout_of(Mixed())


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
        layout_of(model)
