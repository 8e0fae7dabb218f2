"""Both halves of secure aggregation, with drop-outs and with a server that asks for too much."""

import numpy as np
import pytest
from flwr.app import RecordDict
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedtide.cli import app
from fedtide_proto.errors import MalformedError, MismatchError
from fedtide_proto.secure_aggregation import records
from fedtide_proto.secure_aggregation.client import Participant
from fedtide_proto.secure_aggregation.encoding import Shape, decode, encode, fits
from fedtide_proto.secure_aggregation.records import MASK, SHARE, UNMASK
from fedtide_proto.secure_aggregation.server import VoidSumError, read_advertisement, secure_sum
from fedtide_proto.secure_aggregation.summands import Summand, write_summand
from fedtide_proto.wire.tls import Identity


class Cohort:
    """`leaves` maps a client to the first step that it does not answer."""

    def __init__(self, size, leaves=None, smallest=2, parameters=5, identities=None):
        random = np.random.default_rng(size)
        self.summands = [
            Summand(
                random.normal(size=parameters).astype(np.float32), random.normal(size=2) * 1e15, {"loss": n}
            )
            for n in range(size)
        ]
        self.weights = random.dirichlet([5] * size).tolist()
        self.shape, self.leaves, self.replies = Shape(parameters, 2, ["loss"]), leaves or {}, {}
        self.clients = [Participant(str(n), RecordDict(), identities and identities[n]) for n in range(size)]
        self.members = [
            read_advertisement(client.advertise(write_summand(summand), smallest), str(n)).member
            for n, (client, summand) in enumerate(zip(self.clients, self.summands, strict=True))
        ]
        self.requests = {}
        self.tamper = lambda step, place, reply: reply

    def exchange(self, step, requests, take):
        self.requests[step] = requests
        for place, request in requests.items():
            if self.leaves.get(place) != step:
                reply = getattr(self.clients[place], step.removeprefix("query."))(request)
                self.replies[step, place] = reply
                take(place, self.tamper(step, place, reply))

    def sum(self):
        return secure_sum(self.members, self.weights, self.shape, 2, self.exchange)

    def stop_before(self, step):
        self.leaves = dict.fromkeys(range(len(self.clients)), step)
        with pytest.raises(VoidSumError):
            self.sum()
        return self.requests[step][0]


@given(st.lists(st.sampled_from([None] * 9 + [SHARE, MASK, UNMASK]), min_size=2, max_size=9))
def test_any_drop_outs_leave_the_exact_sum_of_the_survivors_or_none(fates):
    cohort = Cohort(len(fates), dict(enumerate(fates)))
    if 3 * fates.count(None) <= 2 * len(fates):
        with pytest.raises(VoidSumError):
            cohort.sum()
        return
    total, survivors = cohort.sum()
    assert survivors == [n for n, fate in enumerate(fates) if fate in (None, UNMASK)]
    weights, summands = ([values[n] for n in survivors] for values in (cohort.weights, cohort.summands))
    assert (total == sum(encode(s, w, ["loss"]) for s, w in zip(summands, weights, strict=True))).all()
    mean = decode(total, sum(weights), cohort.shape)
    expected = np.average([s.delta for s in summands], 0, weights)
    np.testing.assert_allclose(mean.delta, expected, atol=1e-10)
    np.testing.assert_allclose(mean.buffers, np.average([s.buffers for s in summands], 0, weights), rtol=1e-9)
    assert mean.metrics == {"loss": pytest.approx(np.average(survivors, weights=weights))}


def test_every_bit_of_a_masked_vector_is_even_and_no_block_repeats():
    cohort = Cohort(3, parameters=40_000)
    cohort.sum()
    masked = np.frombuffer(cohort.replies[MASK, 0]["arrays"]["masked"].data, np.int64)
    mask = masked - encode(cohort.summands[0], cohort.weights[0], ["loss"])
    assert len(set(mask.tolist())) == len(mask)
    assert abs(np.unpackbits(masked.view(np.uint8)).reshape(-1, 64).mean(0) - 0.5).max() < 0.02


@given(st.lists(st.floats(-4e6, 4e6), min_size=1, max_size=5), st.floats(1e-6, 1))
def test_encoding_never_lengthens_a_delta(values, weight):
    words = encode(Summand(np.array(values), np.zeros(0), {}), weight, [])
    assert (abs(words[:-1] / 2**40) <= abs(np.array(values) * weight)).all()


@pytest.mark.parametrize(("delta", "buffer"), [(np.nan, 0), (-5e6, 0), (0, np.inf), (0, 1e19)])
def test_a_summand_that_would_overflow_does_not_fit(delta, buffer):
    assert not fits(Summand(np.array([delta]), np.array([buffer], float)))


def test_a_wrong_share_voids_the_sum():
    cohort = Cohort(4)
    wrong = records.write(shares=[bytes(16)] * 4)
    cohort.tamper = lambda step, place, reply: wrong if (step, place) == (UNMASK, 1) else reply
    with pytest.raises(VoidSumError, match="did not cancel"):
        cohort.sum()


def test_a_client_refuses_a_cohort_below_its_own_smallest():
    with pytest.raises(MismatchError, match="no sum of 4 clients, as it needs 5"):
        Cohort(4, smallest=5).sum()


def test_peers_that_accept_a_smaller_sum_cannot_open_one_with_a_client_that_does_not():
    cohort = Cohort(7, leaves={5: MASK})
    request = cohort.clients[0].advertise(write_summand(cohort.summands[0]), smallest=7)
    cohort.members[0] = read_advertisement(request, "0").member
    cohort.leaves[0] = UNMASK
    with pytest.raises(VoidSumError, match="did not cancel"):
        cohort.sum()


def test_a_client_masks_for_no_fewer_peers_than_the_threshold():
    cohort = Cohort(6)
    request = cohort.stop_before(MASK)
    request["secure"]["boxes"] = [*request["secure"]["boxes"][:4], b"", b""]
    with pytest.raises(MismatchError, match="no sum of 4"):
        cohort.clients[0].mask(request)


def test_a_client_gives_no_shares_for_too_few_survivors():
    cohort = Cohort(6)
    request = cohort.stop_before(UNMASK)
    request["secure"]["survived"] = [True] * 4 + [False] * 2
    with pytest.raises(MismatchError, match="no sum of 4"):
        cohort.clients[0].unmask(request)


@pytest.mark.parametrize("step", [SHARE, MASK, UNMASK])
def test_no_step_is_answered_twice(step):
    cohort = Cohort(4)
    request, answer = cohort.stop_before(step), getattr(cohort.clients[0], step.removeprefix("query."))
    answer(request)
    with pytest.raises(MalformedError, match="no sum of this client's"):
        answer(request)


def test_clients_that_were_shown_different_keys_stop_before_they_mask():
    cohort, other = Cohort(4), Cohort(4)
    views = [[*cohort.members[:3], other.members[3]], *[cohort.members] * 3]
    boxes = [
        client.share(records.write_members(view))["secure"]["boxes"]
        for client, view in zip(cohort.clients, views, strict=True)
    ]
    request = records.write(boxes=[own[0] for own in boxes[:3]] + [b""], weight=[0.1], metrics=[])
    with pytest.raises(MalformedError, match="another sum"):
        cohort.clients[0].mask(request)


def test_a_key_that_would_fail_every_peer_costs_only_its_sender():
    member = Cohort(2).members[0]._replace(mask_key=bytes(32))
    with pytest.raises(MalformedError, match="no peer could use"):
        read_advertisement(records.write_members([member], metrics=[], smallest=[2]), "0")


def test_clients_with_certificates_take_only_keys_that_their_peers_signed(tmp_path, monkeypatch):
    def identities(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert CliRunner().invoke(app, ["certs", "init", "--id", "0,1,2"]).exit_code == 0
        return [Identity.load(tmp_path / name / f"certs/clients/{n}", "client") for n in range(3)]

    ours, strangers = identities("ours"), identities("strangers")
    assert Cohort(3, identities=ours).sum()[1] == [0, 1, 2]
    for third in None, strangers[2], ours[1]:
        with pytest.raises(MismatchError, match="peer '2' are not signed"):
            Cohort(3, identities=[*ours[:2], third]).sum()
    swapped = Cohort(3, identities=ours)
    swapped.members[2] = swapped.members[2]._replace(mask_key=Cohort(2).members[0].mask_key)
    with pytest.raises(MismatchError, match="peer '2' are not signed"):
        swapped.sum()
