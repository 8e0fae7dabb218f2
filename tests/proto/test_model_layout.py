import pytest
import torch

from fedtide_proto.errors import MalformedError
from fedtide_proto.model_layout import Layout, TensorSpec

DEFERRED = Layout(
    (
        TensorSpec(("w",), (1,), torch.float32, "parameters"),
        TensorSpec(("mean",), (2,), torch.float32, "float_buffers", "first use"),
        TensorSpec(("calls",), (), torch.int64, "int_buffers", "number"),
    )
)


def test_a_description_gives_the_layout_back():
    assert Layout.parse(DEFERRED.describe()) == DEFERRED


def test_an_invalid_description_is_malformed():
    with pytest.raises(MalformedError):
        Layout.parse(["w float32[1] (weights)"])


def test_a_deferred_slot_has_no_value_until_it_has_its_shape():
    unset = DEFERRED.pack({"w": torch.ones(1), "mean": torch.empty(0)})
    assert unset.int_buffers.tolist() == [0, 0, 0]
    assert list(DEFERRED.unpack(unset, {})) == ["w"]
    used = DEFERRED.pack({"w": torch.ones(1), "mean": torch.ones(2), "calls": torch.tensor(7)})
    assert used.int_buffers.tolist() == [7, 1, 1]
    assert list(DEFERRED.unpack(used, {})) == ["w", "mean"]  # No state_dict holds a plain number.
