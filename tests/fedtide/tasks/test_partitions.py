import tracemalloc
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide.tasks.partitions import Partition, Partitioner
from fedtide_proto.errors import InputError

LABELS = np.arange(20_000) % 10


def roster(count):
    return [str(number) for number in range(count)]


def counts(clients, partition, alpha=0.5, each=None):
    """How many examples of each label every client has."""
    partitioner = Partitioner(LABELS, roster(clients), 0, partition, alpha, each)
    return np.array(
        [np.bincount(LABELS[partitioner.rows(client)], minlength=10) for client in partitioner.clients]
    )


@given(
    labels=st.lists(st.integers(0, 9), min_size=40, max_size=80).map(np.array),
    clients=st.integers(1, 40),
    partition=st.sampled_from(get_args(Partition)),
    alpha=st.sampled_from([1e-6, 0.5, 1e3]),
    seed=st.integers(0, 100),
)
def test_every_example_has_one_owner_and_every_client_an_example(labels, clients, partition, alpha, seed):
    partitioner = Partitioner(labels, roster(clients), seed, partition, alpha)
    rows = [partitioner.rows(client) for client in roster(clients)]
    assert all(map(len, rows))
    assert sorted(np.concatenate(rows)) == list(range(len(labels)))


@pytest.mark.parametrize("each", [None, 400])
def test_consecutive_blocks_share_a_majority_label(each):
    table = counts(50, "majority-label", each=each)
    assert table.argmax(1).tolist() == [client // 5 for client in range(50)]
    # A twentieth of the examples go to a random client, and a tenth of those match its label.
    assert table.max(1).sum() / table.sum() == pytest.approx(0.955, abs=0.005)
    assert table.sum(1).min() > 380


@pytest.mark.parametrize("each", [None, 4000])
def test_fewer_clients_than_labels_hold_several_each(each):
    assert counts(5, "majority-label", each=each).argmax(0).tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_iid_shares_are_equal_in_size_and_mixed():
    table = counts(10, "iid")
    assert table.sum(1).tolist() == [2000] * 10
    assert np.abs(table - 200).max() < 60


@pytest.mark.parametrize("each", [None, 400])
def test_a_smaller_alpha_concentrates_each_clients_labels(each):
    sharp, flat = (counts(50, "dirichlet", alpha, each) for alpha in (0.01, 100))
    assert sharp.max(1).sum() / sharp.sum() > 0.7
    assert flat.max(1).sum() / flat.sum() < 0.15


@pytest.mark.parametrize("each", [None, 30])
def test_a_share_follows_from_the_seed_whoever_asks_first(each):
    first, again, other = (Partitioner(LABELS, roster(9), seed, "dirichlet", 1, each) for seed in (0, 0, 1))
    again.rows("2")
    assert first.rows("5").tolist() == again.rows("5").tolist() != other.rows("5").tolist()


def test_more_clients_than_examples_need_examples_per_client():
    clients = roster(100_000)
    with pytest.raises(InputError, match=r"20,000 .* 100,000 clients.*examples_per_client"):
        Partitioner(LABELS, clients, 0, "iid", 1).rows("0")
    tracemalloc.start()
    rows = Partitioner(LABELS, clients, 0, "majority-label", 1, 600).rows("99999")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(rows), np.bincount(LABELS[rows]).argmax()) == (600, 9)
    assert peak < 200 * len(clients)


def test_a_client_outside_the_roster_gets_a_message():
    with pytest.raises(InputError, match="'oslo' is not on the roster"):
        Partitioner(LABELS, roster(3), 0, "iid", 1).rows("oslo")
