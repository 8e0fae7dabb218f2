"""A site lets through all that an honest server asks, and nothing that departs from the study."""

import json
import os

import pytest

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.study import Study
from fedtide.experiment.task import SiteOptions, load_task
from fedtide.site.floor import client_policy
from fedtide.site.guard import Guard
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.witness import Witness
from fedtide_proto.errors import MismatchError
from fedtide_proto.messages.probe import PROBE
from fedtide_proto.messages.results import RESULTS, Request
from fedtide_proto.messages.setup import SETUP, read_json, write_json
from fedtide_proto.messages.training import TRAIN
from fedtide_proto.wire.address import Address
from support import bowls
from support.oracle_draws import drawn
from support.oracle_task import make_task
from support.scripted import ScriptedRun

CENTRES = [[0.0], [1.0], [5.0]]
BUDGET = {"epsilon": 50.0, "delta": 1e-3}


def put_guard(run, folder, fewest_examples=0):
    """It returns the guard and the app behind it."""
    handlers = Handlers(
        run.prepared.task.source, run.prepared.task.shared, "cpu", SitePolicy(folder=SiteFolder(folder))
    )
    guard, app = Guard(run.prepared.study, fewest_examples, handlers), client_app(handlers)
    run.grid.app = lambda request, context: guard(request, context, app)
    return guard, app


def guarded(tmp_path, tamper=lambda request: request, fewest_examples=0, **tables):
    """A run, and the requests that get past the guard."""
    run = ScriptedRun(bowls.experiment(CENTRES, **{"rounds": 4} | tables), tmp_path / "run")
    (guard, app), passed = put_guard(run, tmp_path, fewest_examples), []
    run.told = []

    def handle(request, context):
        passed.append(request.metadata.message_type)
        return app(request, context)

    witness = Witness(lambda facts: run.told.append(json.loads(json.dumps(facts, allow_nan=False))))
    run.grid.app = lambda request, context: witness(
        tamper(request), context, lambda *given: guard(*given, handle)
    )
    return run, passed


@pytest.mark.parametrize(
    "tables",
    [
        {"strategy": {"name": "scaffold"}, "warmup": {"rounds": 2, "batch_size": "full", "lr": 0.01}},
        {"strategy": {"name": "fedprox", "mu": 0.1}, "probes": {"every": 2, "examples": 8}},
        {"strategy": {"name": "fedprox", "mu": 0.1}, "warmup": {"rounds": 2}},
        {
            "strategy": {},
            "local": {"steps": 3, "schedule": "cosine", "precision": "bfloat16", "shuffle": True},
        },
        {"server": {"compression": True, "buffer": 2}, "evaluation": {"batch_size": 3}},
        {"privacy": {"secure_aggregation": True, "min_cohort": 2}, "server": {"min_replies": 3}},
        {"privacy": {"unit": "client", **BUDGET, "disclose": ["evaluations", "counts"]}},
        {"privacy": {"unit": "example", **BUDGET, "clip": 1.0}, "task": {"noise": 0.1}},
    ],
)
def test_an_honest_server_is_never_refused_and_every_reply_is_told(tmp_path, tables):
    run, passed = guarded(tmp_path, **tables)
    assert run.run().rounds == 4
    assert len(run.told) == len(passed)
    assert not [facts for facts in run.told if facts["kind"] == "errors"]
    assert all(facts["bytes"] for facts in run.told if facts["kind"] == "updates")
    assert any("epsilon" in facts for facts in run.told) == (
        tables.get("privacy", {}).get("unit") == "example"
    )


def test_a_method_may_even_out_the_steps_of_epochs(tmp_path):
    tables = bowls.experiment(CENTRES, 6, {"sizes": [8, 16, 32]}, strategy={})
    run = ScriptedRun(tables | {"local": {"epochs": 1, "batch_size": 4}}, tmp_path / "run")
    put_guard(run, tmp_path)
    run.run()
    assert run.ledger[-1]["steps"] == 5


@pytest.mark.parametrize("kind", [TRAIN, "train.default"])
@pytest.mark.parametrize(
    "change", [{"batch_size": 1}, {"steps": 1}, {"epochs": 1}, {"round": 5}, {"lr": 0.0}]
)
def test_changed_local_work_is_never_done(tmp_path, kind, change):
    def tamper(request):
        if request.metadata.message_type == TRAIN:
            request.content["config"].update(change)
            request.metadata.message_type = kind
        return request

    run, passed = guarded(tmp_path, tamper)
    with pytest.raises(MismatchError, match=f"asked for {next(iter(change))}"):
        run.run()
    assert set(passed) == {SETUP}


@pytest.mark.parametrize(
    ("strategy", "change"),
    [
        ({}, {"steps": 1}),
        ({}, {"steps": 10**12}),
        ({}, {"mu": 0.01}),
        ({"name": "fedavg"}, {"steps": 20}),
        ({"name": "fedprox", "mu": 0.01}, {"mu": 1e6}),
        ({"name": "fedprox", "mu": 0.01}, {"mu": 0.0}),
    ],
)
def test_what_a_method_chooses_stays_within_the_study(tmp_path, strategy, change):
    tables = bowls.experiment(CENTRES, 2) | {"strategy": strategy, "local": {"epochs": 5}}
    run = ScriptedRun(tables, tmp_path / "run")
    guard, app = put_guard(run, tmp_path)

    def tampered(request, context):
        if request.metadata.message_type == TRAIN:
            request.content["config"].update(change)
        return guard(request, context, app)

    run.grid.app = tampered
    with pytest.raises(MismatchError, match=f"asked for {next(iter(change))}"):
        run.run()


@pytest.mark.parametrize(
    ("evaluation", "change", "words"),
    [
        ({"sites": False}, {"scores": True}, "own results"),
        ({"sites": False}, {"tune": 1}, "own results"),
        ({"alone": False}, {"scores": True, "alone": 1}, "by itself"),
        ({}, {"threshold": 0.1}, "threshold"),
        ({}, {"described": False}, "described"),
    ],
)
def test_results_beyond_the_study_are_never_given(evaluation, change, words):
    task = {"name": "table", "target": "y", "describe": True}
    study = Study({"rounds": 2, "clients": {"count": 1}, "task": task, "evaluation": evaluation}, {}, [])
    asked = dict.fromkeys(Request.__annotations__, False) | {"threshold": 0.5} | change
    with pytest.raises(MismatchError, match=words):
        Guard(study, 0, Handlers(None, {}, "cpu"))._check(RESULTS, write_json(asked))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "mlp"}, "a hidden layer"),
        ({"hidden": 4096}, "hidden = 4096"),
        ({"classes": []}, "another kind"),
        ({"classes": ["a", "b", "c"]}, "other classes"),
        ({"site_intercept": True}, "site_intercept"),
        ({"group_column": "x"}, "group_column"),
        ({"unseen": ["0"]}, "training rows"),
    ],
)
def test_a_tables_agreement_stays_within_the_study(tmp_path, change, words):
    (tmp_path / "0.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    options = {"target": "y", "model": "linear", "kind": "classification", "classes": ["a", "b"]}
    tables = {"rounds": 1, "clients": {"count": 1}, "task": {"name": "table", **options}}
    task = load_task(load_experiment(tables), SiteOptions({"data": "0.csv"}, tmp_path, ["0"], [])).source
    guard, agreement = Guard(Study(tables, {}, []), 0, None), task.agree({"0": task.describe("0")})
    guard._check_table(agreement)
    with pytest.raises(MismatchError, match=words):
        guard._check_table(agreement | change)


@pytest.mark.parametrize(
    "option",
    [{"target": " Ward"}, {"group_column": "ward"}, {"client_column": "WARD"}, {"column_names": ["x", "y"]}],
)
def test_a_column_that_a_site_ignores_takes_no_role_unless_the_site_gives_it(tmp_path, option):
    tables = {"rounds": 1, "clients": {"count": 1}, "task": {"name": "table", "target": "y"} | option}
    own = {"data": "own.csv", "ignore": "ward"}
    with pytest.raises(MismatchError, match=f"set task.{next(iter(option))} in site"):
        load_task(load_experiment(tables), SiteOptions(own, tmp_path, ["0"], []))
    load_task(load_experiment(tables), SiteOptions(own | option, tmp_path, ["0"], []))


def test_a_probe_that_the_study_lacks_is_never_answered(tmp_path):
    def tamper(request):
        if request.metadata.message_type == TRAIN:
            request.metadata.message_type = PROBE
        return request

    with pytest.raises(MismatchError, match="a probe"):
        guarded(tmp_path, tamper)[0].run()


@pytest.mark.parametrize(
    ("change", "privacy"),
    [
        ({"seed": 1}, {}),
        ({"threads": 64}, {}),
        ({"study": "../other"}, {}),
        ({}, {"secure_aggregation": False}),
        ({}, {"min_cohort": 2}),
        ({}, {"disclose": ["counts"]}),
    ],
)
def test_a_changed_setup_is_never_taken(tmp_path, change, privacy):
    def tamper(request):
        setup = read_json(request.content) | change
        request.content = write_json(setup | {"privacy": setup["privacy"] | privacy})
        return request

    run, passed = guarded(tmp_path, tamper, privacy={"secure_aggregation": True})
    with pytest.raises(MismatchError, match="The server asked for"):
        run.run()
    assert passed == []


@pytest.mark.parametrize("tables", [{}, {"privacy": {"unit": "client", **BUDGET}}])
def test_the_policy_does_not_cover_a_site_with_fewer_examples_than_its_smallest_batch(tmp_path, tables):
    run, _ = guarded(tmp_path, fewest_examples=9, **tables)
    with pytest.raises(MismatchError, match="fewer examples"):
        run.run()
    assert run.told == []


def test_a_sites_own_options_for_a_table_never_let_out_more_than_the_study(tmp_path, caplog):
    tables = {
        "rounds": 1,
        "clients": {"count": 2},
        "task": {"name": "table", "target": "y", "ignore": "a", "min_rows": 9},
    }
    own = {"data": "own.csv", "ignore": ["b"], "min_rows": 2, "colour": "red"}
    task = load_task(load_experiment(tables), SiteOptions(own, tmp_path, ["0"], ["data"])).table
    assert (task.data, task.ignore, task.min_rows) == (str(tmp_path / "own.csv"), ["a", "b"], 9)
    assert "no option colour" in caplog.text
    with pytest.raises(MismatchError, match=r"task\.data, which is missing from the site's site\.toml"):
        load_task(load_experiment(tables), SiteOptions({}, tmp_path, ["0"], ["data"]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEDTIDE_GUARD_DRAWS", 4))))
def test_no_experiment_that_the_oracle_draws_is_refused(tmp_path, seed):
    draw = drawn(seed)
    keys = {key: value for key, value in draw.keys.items() if not key.startswith("availability")}
    keys["rounds"] = min(draw.rounds, keys.get("warmup.rounds", 0) + 3)
    run = ScriptedRun(
        load_experiment({}, keys | {"task.name": "<given in Python>"}).to_dict(),
        tmp_path / "run",
        task=make_task(draw),
    )
    put_guard(run, tmp_path)
    assert run.run().rounds == keys["rounds"]


def test_a_study_that_only_describes_is_given_no_model(tmp_path):
    tables = {"rounds": 0, "clients": {"count": 1}, "task": {"name": "table", "target": "y"}}
    run, guard = guarded(tmp_path)[0], Guard(Study(tables, {}, []), 0, Handlers(None, {}, "cpu"))
    run.grid.app = lambda request, context: guard(request, context, None)
    with pytest.raises(MismatchError, match="work on a model"):
        run.run()


def test_the_sites_floor_binds_an_ordinary_client_and_never_loosens_its_own(tmp_path):
    (tmp_path / "site.toml").write_text(
        'server = "1"\n[privacy]\nunit = "example"\nepsilon = 2\ndelta = 1e-5'
    )
    options = ClientOptions(Address("localhost", 1), ["0"], site=tmp_path)
    with pytest.raises(MismatchError, match=r"insists on privacy\.unit"):
        client_policy(load_experiment(bowls.experiment(CENTRES)), options)
    for epsilon in 1.0, 3.0:
        privacy = {"unit": "example", "epsilon": epsilon, "delta": 1e-3, "clip": 1.0}
        terms = client_policy(load_experiment(bowls.experiment(CENTRES, privacy=privacy)), options).terms
        assert (terms.epsilon, terms.delta) == (min(epsilon, 2), 1e-5)
