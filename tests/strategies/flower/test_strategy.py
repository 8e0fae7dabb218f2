"""The Flower Strategy, with replies made by hand."""

import math
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedtide_client.model.inspection.layout import layout_of
from fedtide_proto import flower_internals
from fedtide_proto.messages import training
from fedtide_server.roster.roster import Roster
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.round import Declared, Missed
from support.quadratics import algorithm, bits, named, update, weights


class Server:
    """Three clients, all asked, and a model of two parameters and two float_buffers."""

    def __init__(self, recipe=None, declared=None, schedule=None, per_round=3, **limits):
        flower_internals.allow_messages()
        model = torch.nn.Linear(1, 1).double()
        model.register_buffer("float_buffers", torch.zeros(2))
        layout, rule = (
            layout_of(model),
            algorithm(
                recipe or named("fedavg"),
                3,
                per_round,
                over_select=3 - per_round,
                declared=declared or Declared(),
            ),
        )
        state = rule.init(weights([0, 0], [1, -math.inf]))
        self.roster, self._ids = Roster("abc", [0.2, 0.3, 0.5], schedule), count()
        for client, node in enumerate([30, 10, 20]):
            self.roster.join(client, node)
        self.strategy = RecipeStrategy(rule, state, self.roster, training.NativeFormat(layout), **limits)

    def send(self, configure="configure_train"):
        state = self.strategy.state
        requests = getattr(self.strategy, configure)(
            state.round + 1, self.strategy.format.write_model(state.model), ConfigRecord(), None
        )
        for request in requests:
            flower_internals.set_id(request, str(next(self._ids)))
        return requests

    def receive(self, replies):
        """The new parameters as they would be sent, and who was missed for what reason."""
        self.result = self.strategy.commit(self.strategy.read_replies(replies))
        model = self.strategy.format.read_model(self.strategy.arrays)
        return model.parameters.tolist(), {n: miss.reason for n, miss in self.result.missed.items()}

    def round(self, *bodies):
        requests = self.send()
        return self.receive(
            Message(body, reply_to=request) for body, request in zip(bodies, requests, strict=False)
        )


def valid(delta=(1, 1), float_buffers=(1, -math.inf), **metrics):
    return training.write_update(update(delta, float_buffers, **metrics))


def test_orders_go_to_each_clients_node_and_replies_are_weighted_by_the_target():
    server = Server(named("fedprox"))
    requests = server.send()
    assert [request.metadata.dst_node_id for request in requests] == [30, 10, 20]
    assert training.read_work(requests[0].content).mu == 0.3
    replies = [Message(valid([n, 1], loss=float(n)), reply_to=request) for n, request in enumerate(requests)]
    assert server.receive(replies[::-1]) == (pytest.approx([1.3, 1]), {})
    assert [report.loss for report in server.result.reports.values()] == [0, 1, 2]


def test_flowers_own_methods_make_a_round_too():
    server = Server()
    replies = [Message(valid([n, 1]), reply_to=request) for n, request in enumerate(server.send())]
    arrays, _ = server.strategy.aggregate_train(1, replies)
    assert server.strategy.format.read_model(arrays).parameters.tolist() == pytest.approx([1.3, 1])


def test_each_client_is_sent_its_own_shift():
    server = Server(named("scaffold"))
    server.round(
        valid([-0.15, 0]), valid([0, 0]), valid([0, 0])
    )  # Three steps of 0.05 along a gradient of 1.
    shifts = [training.read_tensors(request.content, "shift")["shift"][0].item() for request in server.send()]
    assert shifts == pytest.approx([0.2 - 1, 0.2, 0.2])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (Error(flower_internals.ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "no data"), Missed.ERROR),
        (Error(flower_internals.ErrorCode.NODE_UNAVAILABLE), Missed.DISCONNECTED),
        (Error(flower_internals.ErrorCode.REPLY_MESSAGE_UNAVAILABLE), Missed.DEADLINE),
        (RecordDict(), Missed.MALFORMED),
        (RecordDict({"metrics": valid()["metrics"]}), Missed.MALFORMED),
        (valid([1, 1, 1]), Missed.MALFORMED),
        (valid(float_buffers=()), Missed.MALFORMED),
        (valid(examples=1.5), Missed.MALFORMED),
        (valid([math.nan, 0]), Missed.NON_FINITE),
        (valid([0, -math.inf]), Missed.NON_FINITE),
        (valid(float_buffers=[math.inf, -math.inf]), Missed.NON_FINITE),
        (valid(float_buffers=[1, math.nan]), Missed.NON_FINITE),
        (valid(loss=math.nan), Missed.NON_FINITE),
        (valid(examples=0), Missed.EXAMPLES),
        (valid(examples=2**63), Missed.EXAMPLES),
        (valid([3, 4.01]), Missed.TOO_LARGE),
    ],
)
def test_a_bad_reply_counts_as_no_reply_and_costs_the_others_nothing(body, reason):
    server, silent = Server(named("mifa"), max_update_norm=5), Server(named("mifa"))
    assert server.round(valid([3, 4]), valid([0, 1]), body) == (pytest.approx([0.6, 1.1]), {2: reason})
    assert silent.round(valid([3, 4]), valid([0, 1]))[1] == {2: Missed.DEADLINE}
    states = [each.strategy.state.to_tree() | {"as_declared": False} for each in (server, silent)]
    assert bits(states[0]) == bits(states[1])
    assert server.roster.examples.tolist() == [10, 10, 0]


def test_a_late_reply_is_not_counted_in_the_next_round_and_a_repeated_one_counts_once():
    server = Server()
    late = Message(valid([9, 9]), reply_to=server.send()[0])
    assert server.receive([]) == ([0, 0], dict.fromkeys(range(3), Missed.DEADLINE))
    request = server.send()[1]
    replies = [late, Message(valid([1, 2]), reply_to=request), Message(valid([7, 7]), reply_to=request)]
    assert server.receive(replies) == ([1, 2], {0: Missed.DEADLINE, 2: Missed.DEADLINE})


def test_a_client_cannot_change_its_number_of_examples():
    server = Server()
    server.round(valid(), valid(), valid())
    assert server.round(valid(), valid(examples=11), valid())[1] == {1: Missed.EXAMPLES}


def test_with_too_few_sound_replies_the_round_passes_and_the_model_stays():
    server = Server(min_replies=2)
    missed = {0: Missed.TOO_FEW, 1: Missed.NON_FINITE, 2: Missed.DEADLINE}
    assert server.round(valid(), valid([math.nan, 0])) == ([0, 0], missed)
    assert server.round(valid(), valid())[0] == pytest.approx([1, 1])
    assert server.strategy.state.round == 2


def test_an_invalid_reply_takes_no_place_under_over_selection():
    server = Server(per_round=2, min_replies=2)
    assert server.round(valid([math.nan, 0]), valid(), valid()) == (
        pytest.approx([1, 1]),
        {0: Missed.NON_FINITE},
    )
    assert server.round(valid(), valid(), valid([9, 9])) == (pytest.approx([2, 2]), {2: Missed.SURPLUS})


@pytest.mark.parametrize(
    ("event", "basis"), [("lost", "declared"), ("deadline", "estimated"), ("disconnected", "estimated")]
)
def test_declared_probabilities_are_used_only_while_the_absences_are_the_declared_ones(event, basis):
    schedule = SimpleNamespace(
        online=lambda round: np.ones(3, bool), loses=lambda round, id: event == "lost" and id == "c"
    )
    server = Server(named("horvitz-thompson"), Declared(inclusion_probability=np.full(3, 0.5)), schedule)
    server.round(*[valid()] * (3 if event == "disconnected" else 2))
    assert server.result.notes.basis == "declared"
    if event == "disconnected":
        server.roster.leave(2)
    server.round(valid())
    outcome = server.result
    assert (outcome.notes.basis, outcome.weights) == (basis, {0: 0.4 if basis == "declared" else 0.2})


def test_evaluation_is_the_targets_mean_over_the_clients_that_gave_a_number():
    server = Server()
    metrics = [{"loss": 1.0, "accuracy": 0.5}, {"loss": math.nan, "accuracy": 1.0}, {"loss": 8.0}]
    replies = [
        Message(RecordDict({"metrics": MetricRecord({training.EXAMPLES: 5, **own})}), reply_to=request)
        for own, request in zip(metrics, server.send("configure_evaluate"), strict=True)
    ]
    expected = {"loss": (0.2 * 1 + 0.5 * 8) / 0.7, "accuracy": 0.5, "coverage": 0.7}
    assert dict(server.strategy.aggregate_evaluate(1, replies)) == pytest.approx(expected)
    assert server.strategy.aggregate_evaluate(1, []) is None
