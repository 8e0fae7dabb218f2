"""The typed reader of a ledger, the replay of its roster, and what a record withholds."""

import json

import numpy as np

from fedtide_server.ledger.reader import Ledger
from fedtide_server.ledger.record import Reveals, RoundRecord
from fedtide_server.ledger.roster_history import RosterHistory


def write(run, *records, rest=""):
    (run / "rounds.jsonl").write_text(
        "".join(json.dumps(record.line(), separators=(",", ":")) + "\n" for record in records) + rest
    )
    return Ledger(run)


def test_records_come_back_as_they_were_written_without_an_unfinished_line(tmp_path):
    records = RoundRecord(1, metrics={"loss": 2.0}), RoundRecord(2, asked=["a"], norms={"a": 0.5})
    ledger = write(tmp_path, *records, rest='{"round":3,"metrics":{')
    assert [record.line() for record in ledger.records()] == [record.line() for record in records]
    assert (ledger.last().norms, ledger.last().metrics) == ({"a": 0.5}, None)
    assert ledger.last("metrics").round == 1


def test_a_client_named_like_a_field_is_not_taken_for_it(tmp_path):
    ledger = write(tmp_path, RoundRecord(1, asked=["changes"], worst={"metrics": {"loss": 1.0}}))
    assert (ledger.last("metrics"), list(ledger.records("changes"))) == (None, [])


def test_the_roster_is_replayed_with_its_weights_and_without_ids_that_it_never_had(tmp_path):
    changes = {"added": ["c", "d"], "weights": {"c": 4}}, {"removed": ["a", "z"]}
    ledger = write(
        tmp_path, RoundRecord(1), *(RoundRecord(n, changes=own) for n, own in enumerate(changes, 2))
    )
    history = RosterHistory("ab", [1, 3], ledger)
    assert (history.ids, history.removed, history.clients(3, "removed")) == (list("abcd"), {"a": 3}, [0])
    targets = [interval.target for interval in history.intervals(np.zeros(4, int), {})]
    weights = np.array([[1, 3, 0, 0], [1, 3, 4, 8 / 3], [0, 3, 4, 8 / 3]])
    np.testing.assert_allclose(targets, weights / weights.sum(1, keepdims=True))


def test_a_field_is_withheld_unless_it_says_what_it_reveals_and_that_is_allowed():
    record = RoundRecord(1, norms={"a": 1.0}, losses={"a": 1.0}, examples={"a": 5}, metrics={"loss": 1.0})
    record.undeclared, record.bytes = 7, {"sent": 1, "received": 2}
    record.withhold(Reveals.COUNTS)
    assert record.keys() - RoundRecord(1).keys() == {"examples", "metrics"}
    assert record.bytes == {"sent": 1}
