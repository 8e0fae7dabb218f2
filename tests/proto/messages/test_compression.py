import zlib

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from hypothesis import given
from hypothesis import strategies as st

import fedtide
from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import compression
from fedtide_proto.messages.compression import CompressedFormat
from fedtide_proto.messages.training import LocalWork, Update, write_tensors
from fedtide_proto.model_layout import Layout, ModelState, TensorSpec
from support.processes import ledger

NOTHING = torch.empty(0), torch.empty(0, dtype=torch.int64)


def format_of(*sizes):
    specs = (TensorSpec((f"w{n}",), (size,), torch.float32, "parameters") for n, size in enumerate(sizes))
    return CompressedFormat(Layout(tuple(specs)), seed=0)


def downloaded(format, parameters, round=1):
    arrays = format.write_model(ModelState(parameters, *NOTHING))
    [request] = format.train_requests(arrays, ConfigRecord(), LocalWork(round, 1, 1, 0.1), [None])
    return format.read_model(request["arrays"]).parameters


def reply_with(format, delta, round=1):
    return format.write_update(Update(delta, *NOTHING, 1, 0.0), round, "a")


def uploaded(format, delta, round=1):
    return format.read_update(reply_with(format, delta, round), None).delta


@pytest.mark.parametrize("travel", [downloaded, uploaded])
def test_the_mean_over_many_rounds_is_the_exact_vector(travel):
    format, vector = format_of(300, 7), torch.randn(307, generator=torch.Generator().manual_seed(0))
    errors = torch.stack([travel(format, vector, round) - vector for round in range(1, 1001)])
    assert errors.std() > 1e-3
    assert (errors.mean(0).abs() < 5 * errors.abs().max() / 1000**0.5).all()


@given(
    st.lists(st.tuples(st.integers(1, 700), st.integers(-12, 12)), min_size=1, max_size=4), st.integers(0, 99)
)
def test_errors_are_within_one_step_of_each_tensors_own_scale(tensors, seed):
    random, format = torch.Generator().manual_seed(seed), format_of(*(size for size, _ in tensors))
    parts = [torch.randn(size, generator=random) * 10.0**power for size, power in tensors]
    vector = torch.cat(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compression, "_PIECE", 512)
        down, up = downloaded(format, vector), uploaded(format, vector)
    for part, rounded in zip(parts, down.split([len(part) for part in parts]), strict=True):
        assert (rounded - part).abs().max() <= (part.max() - part.min()) / 254 + 1e-6 * part.abs().max()
    assert (up - vector).abs().max() <= 0.505 * vector.double().square().mean().sqrt()


@pytest.mark.parametrize("travel", [downloaded, uploaded])
@given(
    sizes=st.lists(st.integers(1, 600), min_size=1, max_size=3),
    share=st.sampled_from([0, 0.01, 0.3]),
    power=st.integers(3, 12),
    seed=st.integers(0, 99),
)
def test_large_values_do_not_swamp_their_neighbours(travel, sizes, share, power, seed):
    random = torch.Generator().manual_seed(seed)
    vector = torch.rand(sum(sizes), generator=random) + 1
    large = torch.arange(len(vector)) % (round(1 / share) if share else len(vector)) == seed % 2
    vector[large] *= 10.0**power
    errors = (travel(format_of(*sizes), vector) - vector).abs()
    assert errors.max() <= (2 / 254 if travel is downloaded else 1.01)


def test_a_large_tensor_does_not_swamp_the_update_of_another():
    vector = torch.randn(1100, generator=torch.Generator().manual_seed(0))
    vector[1000:] *= 1e4
    assert (uploaded(format_of(1000, 100), vector) - vector)[:1000].abs().max() < 0.55


def test_a_spike_zeros_and_nan_arrive_as_they_are():
    format, spike = format_of(50_000), torch.zeros(50_000)
    assert not uploaded(format, spike).any()
    spike[7] = 3.3
    assert torch.equal(uploaded(format, spike), spike)
    spike[7] = torch.nan
    assert uploaded(format, spike)[7].isnan()


@pytest.mark.parametrize(
    "codes",
    [zlib.compress(bytes(2**26)), zlib.compress(bytes(99)), zlib.compress(b"\xff" * 100), b"junk"],
    ids=range(4),
)
def test_a_payload_that_does_not_hold_exactly_the_model_is_refused(codes):
    format = format_of(100)
    reply = reply_with(format, torch.ones(100))
    reply["arrays"]["codes"] = write_tensors({"": torch.from_numpy(np.frombuffer(codes, np.uint8).copy())})[
        ""
    ]
    with pytest.raises(MalformedError, match="cannot be decoded"):
        format.read_update(reply, None)


@pytest.mark.parametrize(
    "more", [{}, {"server.buffer": 2, "availability.seconds": [1, 5]}, {"strategy.name": "fedavg"}]
)
def test_a_run_learns_as_well_from_a_fifth_of_the_bytes(tmp_path, more):
    runs = [
        fedtide.simulate(
            "demo", overrides={"rounds": 80, "server.compression": on, **more}, out=tmp_path / str(on)
        )
        for on in (False, True)
    ]
    plain, compressed = (sum(sum(line["bytes"].values()) for line in ledger(run.directory)) for run in runs)
    assert plain > 5 * compressed
    assert runs[1].metrics["averaged_loss"] == pytest.approx(runs[0].metrics["averaged_loss"], rel=0.03)
