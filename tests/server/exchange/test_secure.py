"""Whole runs under secure aggregation, with the real ClientApp."""

import itertools
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from torch import nn

import fedtide
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.privacy import site_policy
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.secure_aggregation.records import MASK, SHARE, UNMASK, read
from fedtide_strategies.algorithm import Algorithm
from support import bowls
from support.private import CLIENT, EXAMPLE, SECURE, experiment
from support.processes import ledger
from support.scripted import ScriptedRun

SHIFTS = {"kind": "cycle", "groups": 2, "rounds_online": 3, "lost": 0.1}


def with_own_table(scripted, id, privacy, folder):
    """Give one client an experiment file with another [privacy] table."""
    task, others = scripted.prepared.task, scripted.grid.app
    policy = site_policy(load_experiment(experiment(privacy)), folder)
    own = client_app(Handlers(task.source, task.shared, "cpu", policy))
    scripted.grid.app = lambda request, context: (own if context.node_config["client-id"] == id else others)(
        request, context
    )


@pytest.mark.parametrize(
    "name", ["fedavg", "horvitz-thompson", "fedau", "fedadam", "cycle-scheduled", "wait-for-all"]
)
def test_a_method_that_needs_only_sums_takes_the_same_path_as_without(name, tmp_path):
    clients = {"target": [1, 2, 3, 4, 5, 6, 7, 8]}
    for privacy, out in (None, "plain"), (SECURE, "secure"):
        availability = SHIFTS | {"lost": 0}
        tables = experiment(
            privacy, 8, 12, clients=clients, availability=availability, strategy={"name": name}
        )
        fedtide.simulate(tables, out=tmp_path / out)
    assert bowls.point(tmp_path / "secure") == pytest.approx(bowls.point(tmp_path / "plain"), abs=1e-8)


@pytest.mark.parametrize("server", [{}, {"compression": True}])
def test_the_simulator_gives_the_very_same_bits_as_the_protocol(server, tmp_path):
    tables = experiment(SECURE, 8, 6, availability=SHIFTS, server=server, local={"engine": "single"})
    fedtide.simulate(tables, out=tmp_path / "simulated")
    ScriptedRun(tables, tmp_path / "masked").run()
    assert bowls.point(tmp_path / "masked") == bowls.point(tmp_path / "simulated") != [0, 0]


class Tracking(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(3), nn.Linear(3, 2))
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        self.register_buffer("least", torch.tensor(torch.inf))

    def forward(self, inputs):
        if self.training:
            self.least.copy_(torch.minimum(self.least, inputs.min()))
        return super().forward(inputs)


def test_buffers_losses_and_evaluations_are_the_same_means_as_without(tmp_path):
    def data(client):
        random = torch.Generator().manual_seed(int(client))
        return [(1e6 * torch.randn(3, generator=random), n % 2) for n in range(8)]

    task = fedtide.Task(model=Tracking, loss=nn.CrossEntropyLoss(), client_data=data, client_test_data=data)
    plain, secure = (
        ScriptedRun(
            experiment(privacy, 5, 3, strategy={"name": "fedavg"}), tmp_path / str(n), task=task
        ).run()
        for n, privacy in enumerate([None, SECURE])
    )
    torch.testing.assert_close(secure.state_dict(), plain.state_dict())
    assert secure.metrics == pytest.approx(plain.metrics, rel=1e-5)
    assert ledger(tmp_path / "1")[-1]["train_loss"] == pytest.approx(
        ledger(tmp_path / "0")[-1]["train_loss"], rel=1e-4
    )
    assert plain.worst
    assert not secure.worst


def received_vectors(privacy, out, centres):
    """Every long enough run of bytes that the server receives, and every number."""
    tables = bowls.experiment(centres, 1, privacy=privacy)
    scripted, blobs, numbers = ScriptedRun(tables, out), [], []

    def record(id, request, reply):
        for part in reply.content.values():
            values = [bytes(v.data) if hasattr(v, "data") else v for v in part.values()]
            for value in itertools.chain.from_iterable(v if isinstance(v, list) else [v] for v in values):
                (blobs if isinstance(value, bytes) else numbers).append(value)
        return reply

    scripted.grid.tamper = record
    scripted.run()
    return [blob for blob in blobs if len(blob) >= len(centres[0])], numbers


def test_nothing_that_the_server_receives_correlates_with_any_one_update(tmp_path):
    """Each update is a multiple of its client's centre."""
    centres = np.random.default_rng(0).normal(size=(4, 4000))

    def strongest(blobs):
        vectors = []
        for blob, dtype in itertools.product(blobs, ("<f8", "<f4", "<i8", "<i4")):
            values = np.frombuffer(blob, dtype, len(blob) // np.dtype(dtype).itemsize)[:4000]
            vectors.append(values.argsort().argsort())
        words = [np.frombuffer(blob, "<i8", 4000) for blob in blobs]
        for count in range(2, 5):  # Sums of some clients' words, and even of all, are still masked.
            vectors += [sum(some).argsort().argsort() for some in itertools.combinations(words, count)]
        return abs(np.corrcoef([*centres, *vectors])[:4, 4:]).max()

    plain, _ = received_vectors({}, tmp_path / "plain", centres.tolist())
    blobs, numbers = received_vectors(SECURE, tmp_path / "secure", centres.tolist())
    assert strongest(plain) > 0.95
    assert len(blobs) == 4
    assert strongest(blobs) < 0.11
    assert not [number for number in numbers if isinstance(number, float)]
    assert bowls.point(tmp_path / "secure") == pytest.approx(bowls.point(tmp_path / "plain"), abs=1e-9)


@pytest.mark.parametrize("step", ["train", SHARE, MASK, UNMASK])
@pytest.mark.parametrize("how", ["hangs", "garbles"])
@pytest.mark.parametrize("lost", [1, 2])
def test_clients_lost_at_any_step_leave_the_right_mean_or_a_void_round(step, how, lost, tmp_path):
    centres = [[1.0], [10.0], [100.0], [1000.0], [10000.0]]
    scripted = ScriptedRun(
        bowls.experiment(centres, 2, privacy=SECURE, local={"steps": 1, "lr": 1.0}), tmp_path
    )

    def hit(id, request):
        return int(id) < lost and (request.metadata.message_type, request.metadata.group_id) == (step, "2")

    def garble(id, request, reply):
        reply.content = RecordDict() if hit(id, request) else reply.content
        return reply

    if how == "hangs":
        scripted.grid.seconds = lambda id, request: np.inf if hit(id, request) else 0.0
    else:
        scripted.grid.tamper = garble
    scripted.run()
    void = lost == 2 and step != "train"
    counted = range(0 if void or step == UNMASK else lost, 5)
    assert list(scripted.ledger[1]["weights"]) == ([] if void else list(map(str, counted)))
    assert bowls.point(tmp_path) == pytest.approx([np.mean([centres[n] for n in counted])])


def test_a_client_screens_its_own_update(tmp_path):
    centres = [[1.0], [2.0], [3.0], [500.0], [1e30]]
    tables = bowls.experiment(centres, 1, privacy=SECURE, server={"max_update_norm": 10})
    (scripted := ScriptedRun(tables, tmp_path)).run()
    assert scripted.ledger[0]["missed"] == {"3": "too-large", "4": "non-finite"}


def test_a_client_with_no_weight_does_not_count_toward_the_smallest_cohort(tmp_path):
    with pytest.raises(FedtideError, match="No update was counted"):
        ScriptedRun(experiment(SECURE, 3, 2, clients={"target": [1, 0, 0]}), tmp_path).run()


def test_over_selection_sums_the_first_to_finish(tmp_path):
    scripted = ScriptedRun(experiment(SECURE, 5, 1, per_round=3, server={"over_select": 2}), tmp_path)
    scripted.grid.seconds = lambda id, request: (5 - int(id)) * (request.metadata.message_type == "train")
    scripted.run()
    assert scripted.ledger[0]["missed"] == {"0": "surplus", "1": "surplus"}


def test_a_weighting_whose_proportions_depend_on_who_stays_is_stopped(tmp_path):
    class ByRank(fedtide.Weighting):
        def weigh(self, state, round, counted):
            return np.arange(1.0, len(counted) + 1) / 10

    scripted = ScriptedRun(experiment(SECURE, 5, 1), tmp_path, weighting=ByRank())
    scripted.grid.seconds = lambda id, request: (
        np.inf if (id, request.metadata.message_type) == ("0", MASK) else 0
    )
    with pytest.raises(InputError, match="does not depend on who else replies"):
        scripted.run()
    assert not scripted.ledger


@pytest.mark.parametrize(
    ("server", "own", "key"),
    [
        (None, SECURE, "secure_aggregation"),
        (SECURE, CLIENT, "unit"),
        (CLIENT, EXAMPLE, "unit"),
        (CLIENT, CLIENT | {"epsilon": 2}, "epsilon"),
        (CLIENT | {"disclose": ["counts"]}, CLIENT, "disclose"),
    ],
)
def test_a_client_does_not_join_a_server_that_offers_less_than_it_insists_on(
    server, own, key, tmp_path, caplog
):
    scripted = ScriptedRun(
        experiment(server, 4, 2, server={"start_with": 3, "patience": 0}), tmp_path / "run"
    )
    with_own_table(scripted, "0", own, tmp_path)
    assert scripted.run().never_counted == ["0"]
    assert f"Client 0 cannot join: it insists on privacy.{key}" in caplog.text


def test_a_client_with_a_larger_smallest_cohort_sits_out_the_small_rounds(tmp_path):
    scripted = ScriptedRun(experiment(SECURE, 6, 4, availability={"leave": {"4-5": 3}}), tmp_path / "run")
    with_own_table(scripted, "0", SECURE | {"min_cohort": 5}, tmp_path)
    scripted.run()
    assert list(scripted.ledger[0]["weights"]) == list("012345")
    assert (list(scripted.ledger[-1]["weights"]), scripted.ledger[-1]["missed"]) == (
        list("123"),
        {"0": "too-few"},
    )


def test_a_site_stops_at_its_own_budget_and_a_new_run_does_not_renew_it(tmp_path):
    def turns(out):
        scripted = ScriptedRun(
            experiment(EXAMPLE, 3, 12, strategy={"name": "fedavg"}), tmp_path / out / "run"
        )
        with_own_table(scripted, "0", EXAMPLE | {"epsilon": 2}, tmp_path)
        result = scripted.run()
        assert 3.9 < result.privacy["epsilon"] <= 4
        assert "budget was spent" in result.left_out["0"]
        assert [line["missed"] for line in scripted.ledger if line["missed"]] == [{"0": "budget-spent"}]
        return [sum(id in line["weights"] for line in scripted.ledger) for id in "012"]

    assert turns("first") == [3, 12, 12]
    assert turns("second") == [0, 12, 12]


def test_an_extended_run_ends_when_every_site_has_spent_its_budget(tmp_path):
    fedtide.simulate(experiment(EXAMPLE, 3, 4), out=tmp_path)
    result = fedtide.simulate(tmp_path, overrides={"rounds": 100}, resume=True)
    assert (result.rounds, ledger(tmp_path)[-1]["weights"]) == (5, {})
    assert result.privacy["epsilon"] <= 4


def evaluated(count, tmp_path, has_value=lambda n: True, **tables):
    """Client n's metric is n, if it has one."""
    task = fedtide.Task(
        model=lambda: nn.Linear(1, 1),
        loss=lambda output, target: output.square().mean(),
        client_data=(data := lambda client: [(torch.ones(1), int(client) + 0.5)] * 2),
        client_test_data=data,
        metrics={"own": lambda output, target: int(target[0]) if has_value(int(target[0])) else np.nan},
    )
    return ScriptedRun(experiment(SECURE, count, 1, **tables), tmp_path, task=task)


@pytest.mark.parametrize(("having", "mean"), [({1, 3}, (2 * 1 + 7 * 3) / 9), ({3}, None), (set(), None)])
def test_all_name_the_same_metrics_and_a_mean_is_over_those_who_have_a_value(having, mean, tmp_path):
    scripted, names = evaluated(4, tmp_path, having.__contains__, clients={"target": [1, 2, 5, 7]}), []

    def record(id, request, reply):
        if request.metadata.message_type == "evaluate":
            names.append(read(reply.content, "metrics", str))
        return reply

    scripted.grid.tamper = record
    assert scripted.run().metrics.get("own") == (mean and pytest.approx(mean))
    assert names == [names[0]] * 4
    assert "own" in names[0]


@pytest.mark.parametrize(("count", "opened"), [(10, False), (11, True)])
def test_an_evaluation_group_that_drops_below_ten_is_not_opened(count, opened, tmp_path):
    scripted, masks = evaluated(count, tmp_path), itertools.count()
    scripted.grid.seconds = lambda id, request: (
        np.inf if (id, request.metadata.message_type) == ("0", MASK) and next(masks) else 0
    )
    assert scripted.run().metrics.get("own") == (pytest.approx(5.5) if opened else None)


class Favouring(fedtide.Weighting):
    def __init__(self, *weights):
        self.weights = np.array(weights)

    def weigh(self, state, round, counted):
        return self.weights[counted]


@pytest.mark.parametrize(
    ("given", "target", "lost", "expected"),
    [
        ((0.9, 0.1, 0.1, 0.1), "uniform", None, [0.3, 0.1, 0.1, 0.1]),
        ((0.9, 0.01, 0.02, 0.03), [9, 1, 1, 1], None, [0.18, 0.01, 0.02, 0.03]),
        ((0.6, 0.1, 0.1, 0.1), [9, 1, 1, 1], "3", [0.6, 0.1, 0.1]),
        ((0.25, 0.1, 0.1, 0.1), "uniform", "3", []),
        ((0.1, 0.1, 0.1, 0.9), "uniform", "3", [0.1, 0.1, 0.1]),
    ],
)
def test_no_client_has_over_half_of_a_sum_unless_the_target_says_so(given, target, lost, expected, tmp_path):
    centres = np.eye(4).tolist()
    tables = bowls.experiment(
        centres, 1, privacy=SECURE, local={"steps": 1, "lr": 1.0}, clients={"target": target}
    )
    scripted, steps = ScriptedRun(tables, tmp_path, weighting=Favouring(*given)), set()

    def seconds(id, request):
        steps.add(request.metadata.message_type)
        return np.inf if (id, request.metadata.message_type) == (lost, MASK) else 0

    scripted.grid.seconds = seconds
    with suppress(FedtideError):  # No update is counted.
        scripted.run()
    assert list(scripted.ledger[0]["weights"].values()) == pytest.approx(expected)
    assert (UNMASK in steps) == bool(expected)
    if expected:
        assert bowls.point(tmp_path)[: len(expected)] == pytest.approx(expected)


class Crash(BaseException):
    pass


@pytest.mark.parametrize("absent", [(), ("5",)])
def test_a_sum_that_a_crash_lost_is_repeated_as_it_was_or_its_updates_are_hidden(
    absent, tmp_path, monkeypatch
):
    """Client n moves coordinate n alone, and always by the same amount."""
    server = {"patience": 0, "start_with": 5}
    tables = bowls.experiment(np.eye(6).tolist(), 4, privacy=SECURE, server=server)
    sums, commit = [], Algorithm.commit

    def committing(self, state, plan, updates, *rest):
        sums.append(len(updates.members) * updates.value.delta if updates else None)
        if len(sums) == 2:
            raise Crash
        return commit(self, state, plan, updates, *rest)

    monkeypatch.setattr(Algorithm, "commit", committing)
    with pytest.raises(Crash):
        ScriptedRun(tables, tmp_path).run()
    (resumed := ScriptedRun(tables, tmp_path, absent, start="resume")).run()
    _, lost, repeated, following, last = sums
    if not absent:
        assert repeated.tolist() == lost.tolist()
        return
    assert (repeated, set(resumed.ledger[1]["missed"].values())) == (None, {"too-few"})
    factors = following[:5] / lost[:5]
    assert factors.max() - factors.min() > 0.01
    assert len(resumed.ledger[3]["weights"]) == 5
    assert last[:5].min() > 0.05


@pytest.mark.parametrize("how", ["late", "gone"])
def test_a_void_sum_that_late_shares_could_open_is_followed_by_one_with_secret_weights(how, tmp_path):
    """Client n moves coordinate n alone. Round 1 is void, so round 2 has the same updates."""
    tables = bowls.experiment(np.eye(6).tolist(), 2, privacy=SECURE, server={"patience": 0, "deadline": 5})
    scripted = ScriptedRun(tables, tmp_path)

    def seconds(id, request):
        if int(id) < 4 or (request.metadata.message_type, request.metadata.group_id) != (UNMASK, "1"):
            return 0
        scripted.grid.at(6 if how == "late" else 1, lambda: scripted.grid.disconnect(id))
        return 5.5

    scripted.grid.seconds = seconds
    scripted.run()
    assert [len(line["weights"]) >= 4 for line in scripted.ledger] == [False, True]
    assert (np.ptp(bowls.point(tmp_path)[:4]) > 1e-6) == (how == "late")


def test_auto_keeps_a_rare_client_to_half_of_each_sum_that_is_opened(tmp_path):
    availability = {"kind": "bernoulli", "probability": [0.1, 1, 1, 1]}
    scripted = ScriptedRun(experiment(SECURE, 4, 30, availability=availability), tmp_path)
    weights = defaultdict(dict)

    def record(id, request, reply):
        if request.metadata.message_type == MASK:
            [weights[request.metadata.group_id][id]] = read(request.content, "weight", float)
        return reply

    scripted.grid.tamper = record
    scripted.run()
    assert max(max(own.values()) / sum(own.values()) for own in weights.values()) == pytest.approx(0.5)
