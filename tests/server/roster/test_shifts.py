"""Unpaced runs whose clients have online hours, on a made-up clock."""

import pytest

from fedtide import InputError
from fedtide_server.transport.grid import Hours
from support import bowls
from support.scripted import ScriptedRun

CENTRES = [[0.0], [10.0], [20.0], [30.0]]


def on_shifts(folder, period, first, second, rounds=200):
    """Clients 0 and 1 work during the span `first`, given as (start, length), and 2 and 3 during `second`."""
    run = ScriptedRun(
        bowls.experiment(CENTRES, rounds, strategy={"name": "auto"}, local={"steps": 10}), folder, "0123"
    )
    run.grid.seconds = lambda id, request: 0.001
    for ids, (start, length) in ("01", first), ("23", second):
        run.grid.hours = run.grid.hours | dict.fromkeys(ids, Hours(period, ((start, length),)))
        for day in range(8):
            run.grid.at(day * period + start, lambda ids=ids: run.grid.connect(*ids))
            run.grid.at(day * period + start + length, lambda ids=ids: run.grid.disconnect(*ids))
    return run


@pytest.mark.parametrize("length", [70, 30])
def test_rounds_are_shared_among_shifts_that_never_meet(tmp_path, length):
    run = on_shifts(tmp_path, 140, (0, length), (70, length))
    assert run.run().verdict == "complete"
    assert sum("0" in line["weights"] for line in run.ledger) == pytest.approx(100, abs=6)
    assert bowls.point(tmp_path, "averaged") == pytest.approx([15], abs=0.3)


def test_daily_shifts_that_never_meet_stop_the_run_at_once_with_the_setting_it_needs(tmp_path):
    run = on_shifts(tmp_path, 86_400, (0, 43_200), (43_200, 43_200))
    with pytest.raises(
        InputError, match=r"server\.round_seconds=1728 spreads the 200 rounds over about 96 hours"
    ):
        run.run()
    assert run.grid.now == 0


def test_shifts_that_overlap_train_only_while_both_are_online(tmp_path):
    run = on_shifts(tmp_path, 2000, (0, 1000), (700, 1000), rounds=50)
    run.grid.seconds = lambda id, request: 11 if request.metadata.group_id else 0
    run.run()
    assert run.grid.now > 2700
    assert sum(len(line["weights"]) < 4 for line in run.ledger) == 1
