import sys
import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from fedtide import InputError
from fedtide.experiment.ids import parse_ids
from fedtide.experiment.loading import PRESETS, load_experiment, parse_settings
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.schema import Experiment
from fedtide.experiment.validation_errors import keys_of


def prepare(*settings, source="demo"):
    return Prepared.of(load_experiment(source, parse_settings(settings)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["round=3"], "Unknown key 'round'. Did you mean 'rounds'"),
        (["clients.deadline=3"], "Did you mean 'server.deadline'"),
        (["Local.lr=3"], "Did you mean 'local'"),
        (["local=3"], "must be a table"),
        (["local.lr=-1"], "local.lr has -1, but should be greater than 0"),
        (["local.lr=nan"], "finite"),
        (["local.steps=true"], "local.steps has True"),
        (["local.batch_size=0"], "greater than or equal to 1 or 'full'"),
        (["clients.count=2000000"], "1000000"),
        (["clients.target=[1,2]"], "each of the 20 clients"),
        (['clients.names=["a","a"]', "clients.count=2", "clients.per_round=1"], "duplicate a"),
        (["task.modle=mlp"], "Did you mean 'model'"),
        (["task.model=resnet"], "task.model has 'resnet'"),
        (["task.name=digit"], "Did you mean 'digits'"),
        (["task.name=absent.py:make"], "no file .*absent.py"),
        (["task.name=absent.module:make"], "no module"),
        (["strategy.name=fedavrg"], "Did you mean 'fedavg'"),
        (["strategy.name=amplified"], "strategy.amplification is missing"),
        (["strategy.name=fedprox", "strategy.mu=0"], "greater than 0"),
        (["strategy.name=fedavg", "strategy.amplification=2"], "Unknown key 'strategy.amplification'"),
        (["strategy.selection=balance"], "Did you mean 'balanced'"),
        (["strategy.name=scaffold", "local.momentum=0.9"], "local.momentum would make scaffold wrong"),
        (["strategy.name=scaffold", "local.optimizer=adam"], "local.optimizer would make"),
        (
            ["strategy.name=amplified-scaffold", "strategy.amplification=2", "local.clip=1"],
            "local.clip would",
        ),
        (["strategy.name=horvitz-thompson", "strategy.probabilities=0"], "inclusion probability 0"),
        (
            ["strategy.name=horvitz-thompson", "availability.kind=bernoulli", "availability.probability=0"],
            "0 but",
        ),
        (["availability.probability=0.5"], "does not take probability"),
        (["availability.kind=markov"], "needs rounds_offline"),
        (["availability.kind=bernoulli", "availability.probability=[0.5,0.5]"], "2 numbers for"),
        (["availability.groups=21"], "above the 20 clients"),
        (["availability.join={30=5}"], "no client '30'"),
        (["server.min_replies=5"], "above the 4"),
        (["strategy.name=amplified", "strategy.amplification=true"], "should be a number"),
        (["strategy.name=wait-for-all", "rounds=39"], "first step in round 40"),
        (["lr"], "table.key=value"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        prepare(*settings)


values = st.recursive(
    st.integers(-2, 30) | st.floats() | st.booleans() | st.sampled_from(["", "auto", "full", "cycle", "a:b"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "name"]), inner, max_size=1)
    ),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(keys_of(Experiment)), values, min_size=1, max_size=2))
def test_any_value_is_taken_or_refused_as_bad_input(overrides):
    try:
        filled = Prepared.of(load_experiment("demo", overrides)).experiment.to_dict()
    except InputError:
        return
    assert Prepared.of(load_experiment(tomllib.loads(tomli_w.dumps(filled)))).experiment.to_dict() == filled


def test_a_file_as_windows_saves_it_and_people_spell_it_reads_like_a_clean_one(tmp_path):
    clean = (PRESETS / "fashion-cycle.toml").read_text()
    typed = clean.replace('"amplified"', '"Amplified"').replace("majority-label", "Majority_Label")
    typed = typed.replace("fashion-mnist", "Fashion-MNIST").replace('"cycle"', '"Cycle"')
    (tmp_path / "typed.toml").write_text(typed, encoding="utf-8-sig", newline="\r\n")
    assert prepare(source=tmp_path / "typed.toml").settings == prepare(source="fashion-cycle").settings


def test_paths_are_relative_to_the_file_and_overrides_to_the_caller(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    text = (
        'rounds = 1\nstart_from = "old"\nclients.count = 2\n[task]\nname = "fashion-mnist"\ndata_dir = "data"'
    )
    (tmp_path / "project/experiment.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    from_file = prepare(source="project").experiment
    assert (from_file.start_from, from_file.task.data_dir) == (
        f"{tmp_path}/project/old",
        f"{tmp_path}/project/data",
    )
    assert prepare("task.data_dir=other", source="project").experiment.task.data_dir == f"{tmp_path}/other"


def test_another_strategy_sets_aside_the_files_keys_for_the_old_one():
    assert prepare("strategy.name=fedavg", source="fashion-cycle").experiment.to_dict()["strategy"] == {
        "name": "fedavg",
        "selection": "balanced",
        "period": 20,
    }


def test_the_period_defaults_to_the_declared_cycle_or_else_to_one_sweep():
    assert prepare("strategy.name=cycle-scheduled").experiment.strategy.period == 5 * 8
    uncycled = prepare("strategy.name=cycle-scheduled", "availability.kind=always", "clients.per_round=3")
    assert uncycled.experiment.strategy.period == 7


def test_the_step_size_follows_the_warm_up_and_then_decays():
    settings = "warmup.rounds=2", "warmup.lr=1", "local.lr=.1", "local.lr_decay=0.5", "local.lr_decay_every=2"
    work = prepare(*settings).algorithm.work
    assert [work(round).lr for round in range(1, 8)] == [1, 1, 0.1, 0.1, 0.05, 0.05, 0.025]


def test_a_name_that_looks_like_a_range_is_a_name():
    assert parse_ids("1-2, oslo", ["1", "2", "1-2", "oslo"], "--id") == ["1-2", "oslo"]
    assert parse_ids("1-2", ["1", "2"], "--id") == ["1", "2"]


def test_a_reversed_range_is_refused_beside_other_ids():
    with pytest.raises(InputError, match="the range '2-1' names no client"):
        parse_ids("2-1,0", ["0", "1", "2"], "--id")


def test_an_own_module_and_its_data_are_found_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    code = "from support import bowls\ndef make(**options): return bowls.make_task([[0.0]])"
    (tmp_path / "beside_the_file.py").write_text(code)
    (tmp_path / "rows.csv").touch()
    (tmp_path / "small").touch()
    task = '[task]\nname = "beside_the_file:make"\nrows = "rows.csv"\nsize = "small"\nhost = "a.example"'
    (tmp_path / "experiment.toml").write_text(f"rounds = 1\nclients.count = 1\n{task}")
    options = prepare(source=tmp_path).experiment.task.model_extra
    assert options == {"rows": f"{tmp_path}/rows.csv", "size": "small", "host": "a.example"}
