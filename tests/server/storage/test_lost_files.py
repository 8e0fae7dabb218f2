"""Files that are taken away while a run is writing them."""

import shutil

import pytest

import fedtide
from support import bowls
from support.processes import ledger


def simulate(run, accident=None, at=3):
    experiment = bowls.experiment([[1.0]], 6, server={"checkpoint_every": 2})
    return fedtide.simulate(experiment, out=run, on_round=lambda record: record.round == at and accident())


@pytest.mark.parametrize("at", [3, 6])
def test_a_deleted_ledger_is_named_and_written_again(tmp_path, at):
    with pytest.raises(fedtide.FedtideError, match=r"rounds\.jsonl was deleted.*--resume"):
        simulate(tmp_path, (tmp_path / "rounds.jsonl").unlink, at)
    assert len(ledger(tmp_path)) == at
    fedtide.simulate(tmp_path, resume=True)
    assert [line["round"] for line in ledger(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_an_emptied_ledger_is_named(tmp_path):
    with pytest.raises(fedtide.FedtideError, match=r"rounds\.jsonl was changed"):
        simulate(tmp_path, lambda: (tmp_path / "rounds.jsonl").write_text(""))


@pytest.mark.parametrize("folder", ["", "checkpoint"])
@pytest.mark.parametrize("at", [3, 6])
def test_a_deleted_folder_is_named_and_not_made_again(tmp_path, folder, at):
    gone = tmp_path / "run" / folder
    with pytest.raises(fedtide.FedtideError, match=f"{gone} was deleted"):
        simulate(tmp_path / "run", lambda: shutil.rmtree(gone), at)
    assert not gone.exists()


def test_a_moved_directory_resumes_in_its_new_place(tmp_path):
    with pytest.raises(fedtide.FedtideError, match="was moved"):
        simulate(tmp_path / "run", lambda: (tmp_path / "run").rename(tmp_path / "new"))
    assert fedtide.simulate(tmp_path / "new", resume=True).rounds == 6
