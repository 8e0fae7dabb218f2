"""The Flower Strategy, with replies made by hand."""

import math
from itertools import count

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedtide_proto import flower_internals
from fedtide_proto.errors import DivergenceError
from fedtide_proto.messages import training
from fedtide_proto.model_layout import Layout
from fedtide_strategies.dialect import Native
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.round import Declared
from fedtide_strategies.stages.screening import Missed
from support.quadratics import algorithm, bits, named, update, weights


class Roster:
    def __init__(self):
        self.ids, self.nodes = ["a", "b", "c"], [30, 10, 20]
        self.examples, self.target = np.zeros(3, np.int64), np.array([0.2, 0.3, 0.5])

    def reachable(self, round):
        return np.array(self.nodes) > 0

    def all_connected(self):
        return all(self.nodes)

    def note_examples(self, client, count):
        self.examples[client] = count


class Server:
    """Three clients, all asked, and a model of two parameters and two float_buffers."""

    def __init__(self, recipe=None, declared=None, **limits):
        flower_internals.allow_messages()
        model = torch.nn.Linear(1, 1).double()
        model.register_buffer("float_buffers", torch.zeros(2))
        layout, rule = (
            Layout.of(model),
            algorithm(recipe or named("fedavg"), 3, 3, declared=declared or Declared()),
        )
        state = rule.init(weights([0, 0], [1, -math.inf]))
        self.strategy, self._ids = (
            RecipeStrategy(rule, state, Roster(), layout, Native(layout), **limits),
            count(),
        )

    def send(self, configure="configure_train"):
        state = self.strategy.state
        orders = getattr(self.strategy, configure)(
            state.round + 1, self.strategy.dialect.arrays(state.model), ConfigRecord(), None
        )
        for order in orders:
            flower_internals.set_id(order, str(next(self._ids)))
        return orders

    def receive(self, replies):
        """The new parameters as they would be sent, and who was missed for what reason."""
        arrays, self.metrics = self.strategy.aggregate_train(self.strategy.state.round + 1, replies)
        model = self.strategy.dialect.read_weights(RecordDict({"arrays": arrays}))
        return model.parameters.tolist(), {n: miss.reason for n, miss in self.strategy.report.missed.items()}

    def round(self, *bodies):
        orders = self.send()
        return self.receive(
            Message(body, reply_to=order) for body, order in zip(bodies, orders, strict=False)
        )


def sound(delta=(1, 1), float_buffers=(1, -math.inf), **figures):
    return training.write_update(update(delta, float_buffers, **figures))


def test_orders_go_to_each_clients_node_and_replies_are_weighted_by_the_target():
    server = Server(named("fedprox"))
    orders = server.send()
    assert [order.metadata.dst_node_id for order in orders] == [30, 10, 20]
    assert training.read_work(orders[0].content).mu == named("fedprox").mu
    replies = [Message(sound([n, 1], loss=float(n)), reply_to=order) for n, order in enumerate(orders)]
    assert server.receive(replies[::-1]) == (pytest.approx([1.3, 1]), {})
    assert server.metrics["loss"] == 1


def test_each_client_is_sent_its_own_shift():
    server = Server(named("scaffold"))
    server.round(
        sound([-0.15, 0]), sound([0, 0]), sound([0, 0])
    )  # Three steps of 0.05 along a gradient of 1.
    shifts = [training.read_tensors(order.content, "shift")["shift"][0].item() for order in server.send()]
    assert shifts == pytest.approx([0.2 - 1, 0.2, 0.2])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (Error(flower_internals.ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "no data"), Missed.ERROR),
        (Error(flower_internals.ErrorCode.NODE_UNAVAILABLE), Missed.DISCONNECTED),
        (Error(flower_internals.ErrorCode.REPLY_MESSAGE_UNAVAILABLE), Missed.DEADLINE),
        (Error(training.Code.LOST), Missed.LOST),
        (Error(training.Code.SURPLUS), Missed.SURPLUS),
        (RecordDict(), Missed.MALFORMED),
        (RecordDict({"metrics": sound()["metrics"]}), Missed.MALFORMED),
        (sound([1, 1, 1]), Missed.MALFORMED),
        (sound(float_buffers=()), Missed.MALFORMED),
        (sound(examples=1.5), Missed.MALFORMED),
        (sound([math.nan, 0]), Missed.NON_FINITE),
        (sound([0, -math.inf]), Missed.NON_FINITE),
        (sound(float_buffers=[math.inf, -math.inf]), Missed.NON_FINITE),
        (sound(float_buffers=[1, math.nan]), Missed.NON_FINITE),
        (sound(loss=math.nan), Missed.NON_FINITE),
        (sound(examples=0), Missed.EXAMPLES),
        (sound(examples=2**63), Missed.EXAMPLES),
        (sound([3, 4.01]), Missed.TOO_LARGE),
    ],
)
def test_a_bad_reply_counts_as_no_reply_and_costs_the_others_nothing(body, reason):
    server, silent = Server(named("mifa"), max_update_norm=5), Server(named("mifa"))
    assert server.round(sound([3, 4]), sound([0, 1]), body) == (pytest.approx([0.6, 1.1]), {2: reason})
    assert silent.round(sound([3, 4]), sound([0, 1]))[1] == {2: Missed.DEADLINE}
    states = [each.strategy.state.to_tree() | {"as_declared": False} for each in (server, silent)]
    assert bits(states[0]) == bits(states[1])
    assert server.strategy.roster.examples.tolist() == [10, 10, 0]


def test_a_late_reply_is_not_counted_in_the_next_round_and_a_repeated_one_counts_once():
    server = Server()
    late = Message(sound([9, 9]), reply_to=server.send()[0])
    assert server.receive([]) == ([0, 0], dict.fromkeys(range(3), Missed.DEADLINE))
    assert server.metrics is None
    order = server.send()[1]
    replies = [late, Message(sound([1, 2]), reply_to=order), Message(sound([7, 7]), reply_to=order)]
    assert server.receive(replies) == ([1, 2], {0: Missed.DEADLINE, 2: Missed.DEADLINE})


def test_a_client_cannot_change_its_number_of_examples():
    server = Server()
    server.round(sound(), sound(), sound())
    assert server.round(sound(), sound(examples=11), sound())[1] == {1: Missed.EXAMPLES}


def test_with_too_few_sound_replies_the_round_passes_and_the_model_stays():
    server = Server(min_replies=2)
    missed = {0: Missed.TOO_FEW, 1: Missed.NON_FINITE, 2: Missed.DEADLINE}
    assert server.round(sound(), sound([math.nan, 0])) == ([0, 0], missed)
    assert server.round(sound(), sound())[0] == pytest.approx([1, 1])
    assert server.strategy.state.round == 2


def test_a_round_that_overflows_the_model_is_not_applied():
    server = Server(named("amplified", amplification=1e300))
    with pytest.raises(DivergenceError, match="round 1"):
        server.round(sound([1e100, 0]))
    assert server.strategy.state.round == 0


@pytest.mark.parametrize(
    ("event", "basis"), [("lost", "declared"), ("deadline", "estimated"), ("disconnected", "estimated")]
)
def test_declared_probabilities_are_used_only_while_the_absences_are_the_declared_ones(event, basis):
    server = Server(named("horvitz-thompson"), Declared(inclusion_probability=np.full(3, 0.5)))
    server.round(
        sound(), sound(), *{"lost": [Error(training.Code.LOST)], "deadline": []}.get(event, [sound()])
    )
    assert server.strategy.report.outcome.basis == "declared"
    if event == "disconnected":
        server.strategy.roster.nodes[2] = 0
    server.round(sound())
    outcome = server.strategy.report.outcome
    assert (outcome.basis, outcome.weights) == (basis, {0: 0.4 if basis == "declared" else 0.2})


def test_evaluation_is_the_targets_mean_over_the_clients_that_gave_a_number():
    server = Server()
    figures = [{"loss": 1.0, "accuracy": 0.5}, {"loss": math.nan, "accuracy": 1.0}, {"loss": 8.0}]
    replies = [
        Message(RecordDict({"metrics": MetricRecord({training.EXAMPLES: 5, **own})}), reply_to=order)
        for own, order in zip(figures, server.send("configure_evaluate"), strict=True)
    ]
    expected = {"loss": (0.2 * 1 + 0.5 * 8) / 0.7, "accuracy": 0.5, "coverage": 0.7}
    assert dict(server.strategy.aggregate_evaluate(1, replies)) == pytest.approx(expected)
    assert server.strategy.aggregate_evaluate(1, []) is None
