"""Fedtide's Strategy in the place of Flower's FedAvg, with an ordinary ClientApp."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, Result
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedtide import FedtideError, InputError
from fedtide.flower import Strategy
from fedtide.flower.trainable import layout_of
from fedtide_strategies.recipes import RECIPES
from support.flower_apps import LocalGrid, bowl_app, record, start, values
from support.methods import ROBUST

CENTRES = np.array([[-1.0, 0.0], [1.0, 0.0], [0.0, 3**0.5]])
ANYBODY = {"min_available_nodes": 1, "min_train_nodes": 1, "fraction_evaluate": 0}


def weight(result):
    return values(result.arrays)["weight"]


def in_turns(grid, turns):
    """An `evaluate_fn` that restarts the fleet before each round with that round's clients."""
    return lambda done, arrays: grid.only(*turns[done % len(turns)])


def changing_replies(change, partitions=(1,)):
    def mod(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] in partitions and "arrays" in reply.content:
            change(reply.content)
        return reply

    return [mod]


@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(1, 1000) | st.floats(0.01, 10), min_size=3, max_size=3),
    clients=st.sampled_from([None, 3, 7]),
    gives_ids=st.booleans(),
)
def test_fedavg_gives_flowers_result(sizes, clients, gives_ids):
    def outcome(strategy):
        now = list(sizes)

        def evaluate(done, arrays):
            now[0] *= 2  # Flower weighs by each round's own counts.
            return MetricRecord({"first": float(values(arrays)["weight"][0])})

        grid = LocalGrid(bowl_app(CENTRES, now), range(3), gives_ids)
        return strategy.start(grid, start(), 2, 10, ConfigRecord(), ConfigRecord(), evaluate)

    ours, flowers = outcome(Strategy("fedavg", clients=clients)), outcome(FedAvg())
    assert isinstance(ours, Result)
    for name, expected in values(flowers.arrays).items():
        np.testing.assert_allclose(values(ours.arrays)[name], expected, rtol=1e-6, atol=1e-12)
    for kind in "train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp":
        assert getattr(ours, kind).keys() == getattr(flowers, kind).keys()
        for round, metrics in getattr(flowers, kind).items():
            assert dict(getattr(ours, kind)[round]) == {k: pytest.approx(v) for k, v in metrics.items()}


def test_fedavg_without_a_roster_takes_in_nodes_that_come_later():
    def outcome(strategy):
        grid = LocalGrid(bowl_app(CENTRES, [1, 2, 5]))
        return weight(strategy.start(grid, start(), 3, evaluate_fn=in_turns(grid, [[0], [0, 1, 2], [1, 2]])))

    assert outcome(Strategy("fedavg", **ANYBODY)) == pytest.approx(outcome(FedAvg(**ANYBODY)))


@pytest.mark.parametrize("ask_ids", [False, True])
def test_amplification_reaches_the_known_answer_and_leaves_buffers_alone(ask_ids):
    # Wang and Ji's three bowls: five steps of 0.005, a window of 3 amplified tenfold, ends 0.0194 away.
    grid = LocalGrid(bowl_app(CENTRES, step=1 - 0.995**5, identifies=ask_ids))
    strategy = Strategy("amplified", amplification=10, period=3, clients=3, ask_ids=ask_ids, **ANYBODY)
    result = strategy.start(grid, start([1.0, 2.0]), 15, evaluate_fn=in_turns(grid, [[0], [1], [2]]))
    assert np.linalg.norm(weight(result) - CENTRES.mean(0)) == pytest.approx(0.0194, abs=5e-5)
    model = values(result.arrays)
    assert (model["running_var"].tolist(), model["running_var"].dtype) == ([0.25], np.float32)
    assert (model["batches"].tolist(), model["batches"].dtype) == (45, np.int64)


def test_a_node_that_tells_its_id_keeps_its_history_over_a_restart():
    grid, turns = LocalGrid(bowl_app(CENTRES, identifies=True)), [[0, 1, 2], [2], [2], [1], [2, 0]]
    strategy = Strategy("mifa", clients=["oslo", "lyon", "turin"], **ANYBODY)
    result = strategy.start(grid, start(), len(turns), evaluate_fn=in_turns(grid, turns))
    x, remembered = np.zeros(2), np.zeros((3, 2))
    for online in turns:
        remembered[online] = 0.5 * (CENTRES[online] - x)
        x = x + remembered.mean(0)
    assert weight(result) == pytest.approx(x)


def test_the_roster_and_not_the_connected_nodes_sets_the_weights():
    result = Strategy("mifa", clients=10).start(LocalGrid(bowl_app(CENTRES), [1, 2]), start(), 1)
    assert weight(result) == pytest.approx(0.5 * (CENTRES[1] + CENTRES[2]) / 10)


def test_the_successor_of_a_killed_node_takes_its_place_while_both_are_listed(caplog):
    grid = LocalGrid(bowl_app(CENTRES, identifies=True), [0, 1])
    later = []
    Strategy("mifa", clients=2, ask_ids=True, fraction_evaluate=0).start(
        grid,
        start(),
        2,
        evaluate_fn=lambda done, _: later.append(grid.start({"partition-id": 0})) if done else None,
    )
    assert [message.metadata.dst_node_id for message, n in grid.sent[-2:] if n == 0] == later[:1]
    assert f"Node {later[0]} replaces node" in caplog.text


def test_more_nodes_than_places_are_reported(caplog):
    Strategy("mifa", clients=2).start(LocalGrid(bowl_app(CENTRES), range(3)), start(), 2)
    assert caplog.text.count("3 nodes are connected and clients=2") == 1


def test_a_list_target_goes_by_the_nodes_own_ids():
    grid = LocalGrid(bowl_app(CENTRES, identifies=True), [0, 1])
    result = Strategy("fedavg", clients=2, target=(0.9, 0.1)).start(grid, start(), 1)
    assert weight(result) == pytest.approx(0.5 * np.array([0.9, 0.1]) @ CENTRES[:2])


def test_a_fleet_that_cannot_tell_its_ids_is_not_waited_for():
    with pytest.raises(InputError, match=r'Add the @app.query\("identity"\)'):
        Strategy(clients=2, ask_ids=True).start(LocalGrid(bowl_app(CENTRES), [0, 1]), start())


def put(name, value):
    return lambda content: content["arrays"].update({name: value})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content["arrays"].pop("weight"), "lack weight"),
        (put("extra", Array(np.zeros(1))), "'extra', which the model lacks"),
        (put("weight", Array(np.zeros(3))), "float64[3], where the model has float64[2]"),
        (put("weight", Array(np.zeros(2, np.float32))), "float32[2], where"),
        (put("weight", Array("float64", (2,), "numpy.ndarray", b"junk")), "not a NumPy array"),
        (put("weight", Array(np.array([0, np.nan]))), "NaN"),
        (put("running_var", Array(np.full(1, np.inf, np.float32))), "NaN or infinity"),
        (lambda content: content.pop("arrays"), "0 ArrayRecords"),
        (lambda content: content["metrics"].pop("num-examples"), "positive number as 'num-examples'"),
        (lambda content: content["metrics"].update({"num-examples": -4}), "and have -4"),
        (lambda content: 1 / 0, "division by zero"),
    ],
)
def test_a_bad_reply_costs_its_sender_alone(change, words, caplog):
    def outcome(partitions):
        grid = LocalGrid(bowl_app(CENTRES, [1, 50, 3], mods=changing_replies(change)), partitions)
        return Strategy("fedavg").start(grid, start(), 1)

    result, without = outcome([0, 1, 2]), outcome([0, 2])
    assert words in caplog.text
    assert weight(result) == pytest.approx(weight(without))
    assert result.train_metrics_clientapp == without.train_metrics_clientapp


def test_a_run_in_which_everybody_is_rejected_stops_with_the_cause():
    app = bowl_app(CENTRES, mods=changing_replies(put("weight", Array(np.zeros(3))), (0, 1)))
    with pytest.raises(FedtideError, match=r"all rejected.*'weight' is float64\[3\]"):
        Strategy("fedavg").start(LocalGrid(app, [0, 1]), start())


def test_a_metric_is_averaged_over_the_clients_that_gave_a_finite_one():
    mods = changing_replies(lambda content: content["metrics"].update({"loss": np.nan, "own": 7}))
    result = Strategy("fedavg").start(LocalGrid(bowl_app(CENTRES, mods=mods), [0, 1]), start(), 1)
    assert dict(result.train_metrics_clientapp[1]) == {"loss": 1, "pair": [0.5, 1], "own": 7}


def test_fedavgs_arguments_keep_their_meaning():
    def renaming(message, context, call_next):
        message.content["arrays"] = message.content["model"]
        reply = call_next(message, context)
        reply.content["metrics"]["rows"] = reply.content["metrics"].pop("num-examples")
        return reply

    grid = LocalGrid(bowl_app(np.zeros((10, 2)), mods=[renaming]), range(10))
    result = Strategy(
        clients=10,
        fraction_train=0.3,
        fraction_evaluate=0.1,
        min_evaluate_nodes=4,
        arrayrecord_key="model",
        configrecord_key="settings",
        weighted_by_key="rows",
        train_metrics_aggr_fn=lambda replies, key: MetricRecord({key: len(replies)}),
        evaluate_metrics_aggr_fn=lambda replies, key: MetricRecord({key: len(replies)}),
    ).start(grid, start(), 1, train_config=ConfigRecord({"lr": 0.1}))
    assert (result.train_metrics_clientapp[1]["rows"], result.evaluate_metrics_clientapp[1]["rows"]) == (3, 4)
    assert dict(grid.sent[0][0].content["settings"]) == {"lr": 0.1, "server-round": 1}


def test_starting_from_the_last_result_carries_on_and_from_another_model_begins_anew():
    def fresh():
        return Strategy("amplified", amplification=3, period=2, clients=3)

    grid, strategy = LocalGrid(bowl_app(CENTRES), range(3)), fresh()
    whole = weight(fresh().start(grid, start(), 2))
    assert weight(strategy.start(grid, strategy.start(grid, start(), 1).arrays, 1)) == pytest.approx(whole)
    strategy.start(grid, start(), 1)
    assert weight(strategy.start(grid, start(), 2)) == pytest.approx(whole)


def under_privacy_wrapper(strategy, rounds):
    """The models that were released, from the first on."""
    seen = []

    def only_weight(message, context, call_next):
        message.content["arrays"] = start(values(message.content["arrays"])["weight"])
        reply = call_next(message, context)
        reply.content["arrays"] = record(weight=values(reply.content["arrays"])["weight"])
        return reply

    DifferentialPrivacyServerSideFixedClipping(strategy, 0.1, 100.0, 2).start(
        LocalGrid(bowl_app(CENTRES, mods=[only_weight]), [0, 1]),
        record(weight=[0.0, 0.0]),
        rounds,
        evaluate_fn=lambda _, arrays: seen.append(values(arrays)["weight"]),
    )
    return seen


@pytest.mark.parametrize("rounds", [1, 45])
def test_under_flowers_privacy_wrapper_the_average_is_of_released_models_only(rounds):
    strategy = Strategy("fedavg", **ANYBODY)
    average, *released = under_privacy_wrapper(strategy, rounds)
    for number, model in enumerate(released, 1):
        average = average + (model - average) / max(1, number / 20)
    assert average.all()
    assert values(strategy.averaged_arrays)["weight"] == pytest.approx(average)


@pytest.mark.parametrize("name", ["auto", "mifa", "fedavgm"])
def test_a_method_with_memory_refuses_flowers_privacy_wrapper_and_releases_nothing(name):
    strategy = Strategy(name, clients=2, **ANYBODY)
    with pytest.raises(InputError, match="void the guarantee"):
        under_privacy_wrapper(strategy, 1)
    assert not values(strategy.averaged_arrays)["weight"].any()


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in ROBUST])
def test_every_method_runs_or_says_that_it_needs_the_clients_help(name):
    keys = {"amplification": 1.5, "mu": 0.1, "beta": 0.5, "momentum": 0.1, "beta1": 0.1, "tau": 100}
    options = {key: value for key, value in keys.items() if key in RECIPES[name].__annotations__}
    options |= {"server_lr": 200} if "tau" in options else {}
    if name in ("fedprox", "scaffold", "amplified-scaffold"):
        with pytest.raises(InputError, match="an ordinary ClientApp would not"):
            Strategy(name, clients=3, **options)
        return
    grid, strategy = LocalGrid(bowl_app(CENTRES, [1, 1, 2]), range(3)), Strategy(name, clients=3, **options)
    assert weight(strategy.start(grid, start([5.0, 5.0]), 20)) == pytest.approx([0, 3**0.5 / 2], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("auto", {}, "Add clients=COUNT"),
        ("fedavg", {"target": [1, 2]}, "Add clients=COUNT"),
        ("amplifed", {"clients": 2}, "Did you mean 'amplified'"),
        ("amplified", {"clients": 2}, "amplification is missing.*as an argument"),
        ("fedavg", {"fraction_fit": 0.5}, "Unknown key 'strategy.fraction_fit'"),
        ("fedavg", {"fraction_train": 30}, "from 0 to 1"),
        ("fedavg", {"clients": 3, "target": [1, 2]}, "a weight for each of the 3"),
        (0.5, {}, "first argument is the method's name"),
    ],
)
def test_bad_arguments_are_refused_before_any_round(name, arguments, words):
    with pytest.raises(InputError, match=words):
        Strategy(name, **arguments)


def odd_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LSTM(2, 1, bias=False))
    model.register_parameter("token", nn.Parameter(torch.zeros(2)))
    model.register_buffer("codebook", torch.zeros(2, 2))
    model[0].bias.requires_grad_(False)
    return model


def parameters(arrays, trainable):
    return [spec.names[0] for spec in layout_of(arrays, trainable, averaged_alike=False).having("parameters")]


def test_the_model_tells_which_arrays_are_trainable_by_name_or_position():
    model = odd_model()
    expected = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    names, numbered = list(model.state_dict()), ArrayRecord([t.numpy() for t in model.state_dict().values()])
    assert parameters(ArrayRecord(model.state_dict()), model) == expected
    assert [names[int(position)] for position in parameters(numbered, model)] == expected


def test_without_the_model_whatever_is_in_doubt_is_averaged(caplog):
    model = odd_model()
    expected = [name for name, _ in model.named_parameters() if name != "token"]
    assert parameters(ArrayRecord(model.state_dict()), None) == expected
    assert "token, codebook may be buffers" in caplog.text


@pytest.mark.parametrize(
    ("arrays", "trainable", "words"),
    [
        (ArrayRecord([np.zeros(2), np.ones(2)]), None, "do not tell parameters from buffers"),
        (start(), ["weigth"], "Did you mean 'weight'"),
        (start(), nn.Linear(5, 5), "the model has no 'weight' of shape"),
        (ArrayRecord(), "all", "no trainable float array"),
        (record(weight=["a"]), "all", "only real numbers"),
    ],
)
def test_arrays_whose_roles_cannot_be_known_are_refused(arrays, trainable, words):
    with pytest.raises(InputError, match=words):
        parameters(arrays, trainable)
