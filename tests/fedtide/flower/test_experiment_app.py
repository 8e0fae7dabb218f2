"""The app that runs an experiment, on a small Grid that behaves as the SuperLink does."""

import json
import tomllib

import pytest
from flwr.app import Context, Message, RecordDict

from fedtide import InputError
from fedtide.flower import experiment_client, experiment_server
from fedtide.flower.run_config import RunConfig
from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.setup import SETUP
from fedtide_server.transport import superlink
from fedtide_server.transport.superlink import PollingGrid
from support import bowls
from support.flower_apps import LocalGrid
from support.processes import ledger

CENTRES = [[-1.0], [3.0]]


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setattr(superlink, "POLL_SECONDS", 0.001)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    # One full step of size 1 takes a client to its centre.
    bowls.write(tmp_path / "app", CENTRES, rounds=1, local={"steps": 1, "lr": 1.0})
    return tmp_path / "app"


def run(app, nodes=({"partition-id": 0}, {"client-id": 1}), mods=None, **run_config):
    grid, run_config = LocalGrid(experiment_client(app, mods)), {"out": "run", **run_config}
    for node_config in nodes:
        grid.start(dict(node_config), run_config)
    experiment_server(app)(grid, Context(1, 1, {}, RecordDict(), run_config))
    return bowls.point("run")


def setup_reply(app, node_config, **run_config):
    grid = LocalGrid(experiment_client(app))
    node = grid.start(node_config, run_config)
    return grid.send_and_receive([Message(RecordDict(), node, SETUP)])[0]


def test_settings_reach_the_server_and_the_nodes_and_the_carriers_defaults_give_way(app):
    assert run(app, set="task.centres=[[0.0], [8.0]]; server.patience=7 rounds=2") == [4]
    used = tomllib.loads((app.parent / "run" / "experiment.toml").read_text())
    assert (used["rounds"], used["server"]["patience"], used["server"]["deadline"]) == (2, 7, 300)
    assert json.loads((app.parent / "run" / "run.json").read_text())["carrier"] == "flower"
    assert ledger("run")[0]["bytes"]["received"] == 2 * 8


def test_a_site_with_its_own_file_takes_nothing_from_the_run_config(app):
    own = bowls.write(app.parent, [[10.0], [0.0]], name="site.toml")
    nodes = {"partition-id": 0, "experiment": str(own)}, {"partition-id": 1}
    assert run(app, nodes, set='task.centres=[[0.0], [8.0]]; clients.own_options=["centres"]') == [9]


def test_a_site_can_change_an_option_of_the_task(app):
    bowls.write(
        app,
        CENTRES,
        rounds=1,
        local={"steps": 1, "lr": 1.0},
        task={"start": [0.0]},
        clients={"own_options": ["wave"]},
    )
    # The wave's gradient at 0 is +wave for client 0, which shifts its half of the mean.
    assert run(app, ({"partition-id": 0, "task.wave": 0.5}, {"partition-id": 1})) == [1 - 0.5 / 2]


def test_a_node_that_restarts_under_its_old_id_is_set_up_again(app):
    def forgetting(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.group_id == "1" and context.node_config["client-id"] == "1":
            context.state.clear()
        return reply

    run(app, mods=[forgetting], set="rounds=3")
    assert [line["missed"] for line in ledger("run")] == [{}, {"1": "disconnected"}, {}]


def test_a_run_is_never_overwritten_and_the_message_says_how_to_resume(app):
    run(app)
    with pytest.raises(InputError, match=r"already holds a run.*--run-config"):
        run(app)
    run(app, resume=True, set="rounds=2")
    assert len(ledger("run")) == 2


@pytest.mark.parametrize(
    ("node_config", "run_config", "words"),
    [
        ({}, {}, "has no id"),
        ({"partition-id": 2}, {}, "from 0 to 1"),
        ({"partition-id": -1}, {}, "from 0 to 1"),
        ({"client-id": "oslo"}, {}, "not on the roster"),
        ({"partition-id": 0}, {"set": "task.name=other:make"}, "cannot set task.name"),
        ({"partition-id": 0}, {"set": 'task={name="other:make"}'}, "cannot set task.name"),
        ({"partition-id": 0}, {"experiment": "../site.toml"}, "The app has no file"),
    ],
)
def test_a_node_refuses_a_bad_id_and_code_from_outside_the_bundle(app, node_config, run_config, words):
    bowls.write(app.parent, CENTRES, name="site.toml")
    assert words in setup_reply(app, node_config, **run_config).error.reason


def test_what_a_sites_task_raises_stays_in_its_own_log(app, caplog):
    (app / "task.py").write_text("raise ValueError('a secret row')")
    bowls.write(app, CENTRES, task={"name": "task.py:make_task"})
    assert "secret" not in setup_reply(app, {"partition-id": 0}).error.reason
    assert "a secret row" in caplog.text


def test_settings_are_split_between_keys_only():
    text = 'rounds=3, clients.names=["a", "b"]; availability.join={0 = 2, 1 = 5} task.data=my file.csv;'
    assert RunConfig(set=text).settings == [
        "rounds=3",
        'clients.names=["a", "b"]',
        "availability.join={0 = 2, 1 = 5}",
        "task.data=my file.csv",
    ]


def echo(message, context):
    return Message(RecordDict(), reply_to=message)


def test_an_order_for_a_node_that_has_gone_fails_at_once():
    grid = PollingGrid(LocalGrid(echo), deadline=10)
    request = Message(RecordDict(), 5, "train")
    [reply] = grid.send_and_receive([request], timeout=None)
    assert reply.error.code == ErrorCode.NODE_UNAVAILABLE
    assert reply.metadata.reply_to_message_id == request.metadata.message_id


def test_a_late_reply_is_taken_off_the_superlink_and_never_delivered():
    stream = LocalGrid(echo, [0])
    grid = PollingGrid(stream, deadline=10)
    ids = grid.push_messages([Message(RecordDict(), *stream.nodes, "train")])
    grid.cancel(ids)
    assert grid.pull_messages(ids) == stream.pull_messages(ids) == []


def test_an_order_is_given_up_before_it_expires_on_the_superlink(monkeypatch):
    monkeypatch.setattr(superlink, "LATE_SECONDS", 0)
    stream = LocalGrid(echo, [0])
    stream.pull_messages = lambda ids: []
    grid = PollingGrid(stream, deadline=0.01)
    [reply] = grid.send_and_receive([Message(RecordDict(), *stream.nodes, "query")], timeout=None)
    assert reply.error.code == ErrorCode.NODE_UNAVAILABLE
    assert [grid.get_node_ids(), grid.get_node_ids()] == [[], list(stream.nodes)]
