"""Flower's own strategies and ordinary apps on Fedtide's gRPC Grid."""

import sys
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import arrays_size_mod, message_size_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg

from fedtide import FedtideError, InputError
from fedtide.flower import Strategy, join, listen, serve
from fedtide_proto.wire.address import Address
from support import free_address, until
from support.flower_apps import LocalGrid, bowl_app, start, values
from support.wire import make_certs

CENTRES = np.array([[-1.0, 0.0], [1.0, 0.0], [0.0, 2.0]])
EXAMPLE = Path(__file__).parents[3] / "examples" / "flower_app"


def joining(app, address, partitions, **arguments):
    """A future of `join`, on a thread that cannot keep a failed test from ending."""
    future, configs = Future(), [{"partition-id": n, "num-partitions": 3} for n in partitions]

    def work():
        try:
            future.set_result(join(app, address, node_config=configs, give_up_after=60, **arguments))
        except Exception as error:
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future


def connected(grid, count):
    until(lambda: len(grid.get_node_ids()) == count)
    return grid


@pytest.mark.parametrize("strategy", [FedAvg, FedAdam])
def test_flowers_strategies_give_the_same_result_as_on_a_grid_without_a_wire(strategy):
    address, app = free_address(), bowl_app(CENTRES, [1, 2, 5], mods=[message_size_mod, arrays_size_mod])
    with listen(address) as grid:
        clients = [joining(app, address, [0, 1]), joining(app, address, [2])]
        result = strategy().start(connected(grid, 3), start([0.5, 0.5]), 3)
    assert [client.result(60) for client in clients] == [None, None]
    expected = strategy().start(LocalGrid(app, range(3)), start([0.5, 0.5]), 3)
    assert values(result.arrays)["weight"] == pytest.approx(values(expected.arrays)["weight"])
    assert result.evaluate_metrics_clientapp[3]["loss"] == pytest.approx(
        expected.evaluate_metrics_clientapp[3]["loss"]
    )


def test_both_apps_get_their_context_and_a_large_model_passes():
    seen, address, server = [], free_address(), ServerApp()
    centres = np.ones((2, 700_000))

    def counting(message, context, call_next):
        context.state.setdefault("own", ConfigRecord({"turns": 0}))["turns"] += 1
        config = context.node_config
        seen.append(
            (config["partition-id"], context.state["own"]["turns"], context.run_config["local.steps"])
        )
        return call_next(message, context)

    @server.main()
    def main(grid, context):
        rounds = context.run_config["rounds"]
        result = FedAvg(fraction_evaluate=0).start(connected(grid, 2), start(0 * centres[0]), rounds)
        assert (values(result.arrays)["weight"] == 0.75).all()

    client = joining(bowl_app(centres, mods=[counting]), address, [0, 1], run_config={"local": {"steps": 7}})
    serve(server, address, run_config={"rounds": 2})
    client.result(60)
    assert sorted(seen) == [(0, 1, 7), (0, 2, 7), (1, 1, 7), (1, 2, 7)]


def secure_sum_of(weights, **limit):
    """The model after one round of Flower's SecAgg+, in which client n returns `weights[n]`."""
    address, server, models = free_address(), ServerApp(), []

    class Fixed(NumPyClient):
        def __init__(self, context):
            self.own = weights[context.node_config["partition-id"]]

        def fit(self, parameters, config):
            return [self.own], 1000, {}

    @server.main()
    def main(grid, context):
        strategy = LegacyFedAvg(
            min_fit_clients=3,
            min_available_clients=3,
            fraction_evaluate=0,
            initial_parameters=ndarrays_to_parameters([0 * weights[0]]),
            evaluate_fn=lambda round, arrays, config: models.append(arrays[0]),
        )
        workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
        workflow(connected(grid, 3), LegacyContext(context, ServerConfig(num_rounds=1), strategy))

    app = ClientApp(lambda context: Fixed(context).to_client(), mods=[secaggplus_mod])
    client = joining(app, address, range(3))
    serve(server, address, **limit)
    client.result(60)
    return models[-1]


def test_flowers_secure_aggregation_sums_a_large_model():
    weights = np.random.default_rng(0).uniform(-1, 1, (3, 2_200_000)).astype(np.float32)
    assert np.abs(secure_sum_of(weights) - weights.mean(0)).max() < 1e-4


def test_a_reply_over_the_limit_names_the_argument_that_raises_it():
    with pytest.raises(FedtideError, match=r"over the limit of 100,000 \(max_reply_bytes\)"):
        secure_sum_of(np.ones((3, 20_000), np.float32), max_reply_bytes=100_000)


def test_our_strategy_takes_ids_from_the_grid_and_turns_a_stranger_away():
    address, app = free_address(), bowl_app(CENTRES)
    with listen(address) as grid:
        known, stranger = joining(app, address, [1, 0]), joining(app, address, [2])
        result = Strategy("fedavg", clients=2, target=[3, 1]).start(connected(grid, 3), start(), 1)
        with pytest.raises(InputError, match="'2', which is not on the roster"):
            stranger.result(60)
    known.result(60)
    assert values(result.arrays)["weight"] == pytest.approx(0.5 * np.array([0.75, 0.25]) @ CENTRES[:2])


def test_the_example_app_trains_from_its_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    results, begin, address = [], Strategy.start, free_address()
    monkeypatch.setattr(Strategy, "start", lambda *given, **named: results.append(begin(*given, **named)))
    client = joining(EXAMPLE, address, [0, 1])
    serve(EXAMPLE, address, run_config={"num-server-rounds": 2})
    client.result(60)
    assert list(results[0].evaluate_metrics_clientapp) == [1, 2]
    assert results[0].evaluate_metrics_clientapp[2]["accuracy"] > 0.8


def test_with_certificates_a_node_joins_only_under_its_own_id(tmp_path):
    address, app, certs = free_address(), bowl_app(CENTRES), make_certs(tmp_path / "certs", "0")
    [own] = (folder for folder in certs.rglob("*0") if folder.is_dir())
    with listen(address, certs=certs / "server") as grid:
        with pytest.raises(InputError, match="certificate"):
            joining(app, address, [1], certs=own).result(60)
        with pytest.raises(InputError, match="`certs`"):
            joining(app, address, [1]).result(60)
        client = joining(app, address, [0], certs=own)
        result = Strategy("fedavg", clients=1).start(grid, start(), 1)
    client.result(60)
    assert values(result.arrays)["weight"] == pytest.approx(0.5 * CENTRES[0])


def test_off_loopback_both_ends_need_certificates_or_to_be_told(monkeypatch):
    monkeypatch.setattr(Address, "is_loopback", False)
    address, app = free_address(), bowl_app(CENTRES)
    with pytest.raises(InputError, match=r"requires TLS.*insecure=True"):
        serve(ServerApp(), address)
    with listen(address, insecure=True) as grid:
        with pytest.raises(InputError, match=r"requires TLS.*insecure=True"):
            joining(app, address, [0]).result(60)
        client = joining(app, address, [0], insecure=True)
        connected(grid, 1)
    client.result(60)


@pytest.mark.parametrize(
    ("call", "app", "arguments", "words"),
    [
        (join, ClientApp(), {"node_config": {}}, "needs a 'client-id' or 'partition-id'"),
        (join, ClientApp(), {"node_config": [{"client-id": 1}, {"partition-id": 1}]}, "of its own"),
        (serve, ClientApp(), {}, "Expected a ServerApp"),
        (serve, EXAMPLE.parent, {}, "does not name a ServerApp"),
        (serve, EXAMPLE, {"run_config": {"num-rounds": 1}}, "Did you mean 'num-server-rounds'"),
    ],
)
def test_bad_arguments_are_refused(call, app, arguments, words):
    with pytest.raises(InputError, match=words):
        call(app, free_address(), **arguments)
