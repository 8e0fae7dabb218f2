"""keep_best, stop_after, on_round and TensorBoard, on a run that passes its best model and goes on."""

from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedtide
from support import bowls
from support.processes import ledger

# The model goes 10 (1 − 0.9^t), and is nearest the test data's 4 after round 5.
TASK = replace(
    bowls.make_task([[10.0]]),
    test_data=bowls.make_task([[4.0]]).test_data,
    metrics={"closeness": lambda x, target: -(x - 4).abs().mean()},
)


def simulate(out, rounds=12, resume=False, on_round=None, **evaluation):
    tables = {
        "clients": {"count": 1},
        "local": {"steps": 1, "lr": 0.1},
        "evaluation": {"every": 1, **evaluation},
    }
    return fedtide.simulate(
        {"rounds": rounds, **tables}, task=TASK, out=out, resume=resume, on_round=on_round
    )


@pytest.mark.parametrize(
    "keys", [{"keep_best": "averaged_loss"}, {"keep_best": "closeness", "better": "higher"}]
)
def test_the_best_model_is_kept_also_across_a_resume(tmp_path, keys):
    simulate(tmp_path, 7, **keys)
    result = simulate(tmp_path, resume=True, **keys)
    assert result.best_round == 5
    assert result.model(best=True).x.item() == pytest.approx(10 * (1 - 0.9**5))
    assert result.model().x.item() == pytest.approx(10 * (1 - 0.9**12))


def test_a_run_stops_after_so_many_evaluations_without_a_better_one(tmp_path):
    assert simulate(tmp_path, stop_after=3).rounds == 8
    assert simulate(tmp_path, resume=True, stop_after=3).rounds == 8
    assert simulate(tmp_path, resume=True, stop_after=5).rounds == 10


@pytest.mark.parametrize(
    ("name", "message"), [("los", "Did you mean 'loss'"), ("closeness", "evaluation.better")]
)
def test_a_metric_that_is_unknown_or_has_no_known_direction_is_refused_before_round_one(
    tmp_path, name, message
):
    with pytest.raises(fedtide.InputError, match=message):
        simulate(tmp_path, keep_best=name, **({"better": "lower"} if name == "los" else {}))
    assert not ledger(tmp_path)


def test_on_round_gets_each_line_of_the_ledger(tmp_path):
    seen = []
    simulate(tmp_path, on_round=seen.append)
    assert [dict(record) for record in seen] == ledger(tmp_path)
    assert seen[0].metrics["loss"] == pytest.approx(4.5)


def test_tensorboard_gets_the_curves(fedtide, tmp_path):
    fedtide("simulate", bowls.write(tmp_path, [[1.0]], 3), "--out", "run", "--tensorboard").succeeds()
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("evaluation/loss")
    assert [event.value for event in events] == pytest.approx(
        [line["metrics"]["loss"] for line in fedtide.ledger()]
    )
