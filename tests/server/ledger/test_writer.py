import math

import numpy as np
import pytest
import torch

from fedtide_client.model.inspection.layout import layout_of
from fedtide_proto.errors import DivergenceError
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.writer import Writer, WriterConfig
from fedtide_server.roster.roster import Roster
from fedtide_server.storage.run_directory import RunDirectory, Snapshot
from support.processes import ledger
from support.quadratics import algorithm, named, update, weights

pytestmark = pytest.mark.parametrize("background", [False, True])


def record_rounds(path, evaluate, background, observer):
    """Seven rounds that each add 1 to the model. Every second is evaluated, and every third saved."""
    layout, roster, rule = (
        layout_of(torch.nn.Linear(1, 1, bias=False)),
        Roster("a", "uniform"),
        algorithm(named("fedavg"), 1, 1),
    )
    state = rule.init(weights([0]))
    with RunDirectory(path, "new") as directory:
        directory.begin({}, None)
        config = WriterConfig(layout, {}, evaluate, 3, background)
        writer = Writer(directory, config, DivergenceCheck(roster, layout), [observer], lambda error: None)
        for number in range(1, 8):
            result = rule.commit(state, rule.plan(state, np.ones(1, bool), np.ones(1)), {0: update([1])})
            state = result.state
            snapshot = Snapshot(state, roster.examples, roster.connected, 0.0, {})
            writer.submit(RoundRecord(number), snapshot, evaluate=number % 2 == 0)
        writer.drain()


def test_rounds_are_evaluated_written_observed_and_saved_in_order(tmp_path, background):
    seen = []
    record_rounds(tmp_path, lambda model: {"loss": model.parameters.item()}, background, seen.append)
    assert [dict(record) for record in seen] == ledger(tmp_path)
    assert [record.metrics and record.metrics["loss"] for record in seen] == [None, 2, None, 4, None, 6, None]
    checkpoint = RunDirectory(tmp_path, "resume").checkpoint()
    assert (checkpoint.snapshot.state.round, checkpoint.metrics["loss"]) == (6, 6)
    assert (tmp_path / "rounds.jsonl").read_bytes()[: checkpoint.ledger_bytes].count(b"\n") == 6


def test_after_a_failure_neither_the_ledger_nor_the_checkpoint_goes_on(tmp_path, background):
    def evaluate(model):
        return {"loss": math.nan if model.parameters.item() == 4 else 1.0}

    with pytest.raises(DivergenceError, match="after round 4"):
        record_rounds(tmp_path, evaluate, background, lambda record: None)
    assert [line["round"] for line in ledger(tmp_path)] == [1, 2, 3]
    assert RunDirectory(tmp_path, "resume").checkpoint().snapshot.state.round == 3
