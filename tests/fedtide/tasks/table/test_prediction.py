import io

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from fedtide.cli.predict import predict as predict_command
from fedtide.tasks.table import predict
from fedtide_proto.errors import InputError
from support.tables import saved_run, site


def test_predictions_are_in_the_targets_units_and_keep_the_index(tmp_path, caplog):
    frame = site(np.arange(20) / 4 * 100 + 0.5)  # y = 100 dose + 0.5
    run = saved_run(tmp_path, {"a": frame}, [[1, 0, 0]])
    rows = pd.DataFrame({"WARD": ["north", None], "dose": [7, None]}, index=["p", "q"])
    assert predict(run, rows).prediction.to_dict() == pytest.approx({"p": 700.5, "q": frame.y.mean()})
    assert "has not seen: north" in caplog.text
    assert predict(run, rows[:0]).empty


@pytest.mark.parametrize("labels", [["ill", "well"], [3, 7], [False, True]])
def test_predicted_labels_equal_the_users_own(tmp_path, labels):
    frame = site(labels * 10)
    run = saved_run(tmp_path, {"a": frame}, [[0, 1, 0], [0, 0, 1]])
    predictions = predict(str(run), str(tmp_path / "a.csv"))
    assert predictions.prediction.tolist() == frame.y.tolist()
    assert predictions[f"probability_{labels[0]}"][0] == pytest.approx(np.e / (np.e + 1))
    assert predict(run, frame, averaged=False).prediction.tolist() == labels[::-1] * 10


def test_the_command_copies_rows_as_text_and_overwrites_nothing(tmp_path):
    run = saved_run(tmp_path, {"a": site(["=ill", "well"] * 10)}, [[0, 1, 0], [0, 0, 1]])
    (rows := tmp_path / "new.csv").write_text("who,dose,ward\n=1+1,-2,east\n")
    app = typer.Typer()
    app.command()(predict_command)
    printed = CliRunner().invoke(app, [str(run), str(rows)]).stdout
    assert pd.read_csv(io.StringIO(printed)).iloc[0, :4].tolist() == ["'=1+1", -2, "east", "'=ill"]
    predict_command(run, rows, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == printed
    with pytest.raises(InputError, match="File exists"):
        predict_command(run, rows, rows)


def test_predictions_keep_the_files_separator_and_decimal_mark(tmp_path):
    run = saved_run(tmp_path, {"a": site(np.arange(20) / 4 * 100 + 0.5)}, [[1, 0, 0]])
    for name, dose, mark in ("comma", "7,5", ","), ("point", "7.5", "."):
        (rows := tmp_path / "new.csv").write_text(f"dose;ward\n{dose};east\n")
        predict_command(run, rows, tmp_path / name)
        written = pd.read_csv(tmp_path / name, sep=";", decimal=mark).iloc[0].tolist()
        assert written == [7.5, "east", pytest.approx(750.5)]


def test_new_rows_must_write_percentages_as_the_sites_do(tmp_path):
    run = saved_run(tmp_path, {"a": site([0, 1] * 10, dose=["90%", "95%"] * 10)}, [[-1, 0, 0], [1, 0, 0]])
    assert predict(run, site(0, rows=1, dose="95%")).prediction.tolist() == [1]
    with pytest.raises(InputError, match="'95' must be written with a % sign"):
        predict(run, site(0, dose=95))


def test_predicting_without_a_column_or_a_model_is_refused(tmp_path):
    run = saved_run(tmp_path, {"a": site([0, 1] * 10)}, [[0, 1, 0], [0, 0, 1]])
    with pytest.raises(InputError, match="has no column 'dose'"):
        predict(run, pd.DataFrame({"ward": ["east"]}))
    with pytest.raises(InputError, match=r"There is no .*agreement\.json"):
        predict(tmp_path, site(0))
    (run / "averaged.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"averaged\.safetensors is damaged"):
        predict(run, site(0))


def test_rows_without_a_header_take_the_runs_column_names(tmp_path):
    frame = site([0, 1] * 10)
    run = saved_run(tmp_path, {"a": frame}, [[0, 1, 0], [0, 0, 1]], column_names=list(frame))
    for text in "1.5,east,\n2.5,west,\n", "Ward,dose\neast,1.5\nwest,2.5\n":
        (tmp_path / "new.csv").write_text(text)
        assert predict(run, tmp_path / "new.csv").prediction.tolist() == [0, 1]


def test_rows_without_a_header_are_refused_if_the_run_has_no_column_names(tmp_path):
    run = saved_run(tmp_path, {"a": site([0, 1] * 10)}, [[0, 1, 0], [0, 0, 1]])
    (tmp_path / "new.csv").write_text("1.5,east\n2.5,east\n")
    with pytest.raises(InputError, match="seems to have no header"):
        predict(run, tmp_path / "new.csv")


def test_new_rows_in_another_unit_get_a_warning(tmp_path, caplog):
    run = saved_run(tmp_path, {"a": site([0, 1] * 10)}, [[0, 1, 0], [0, 0, 1]])
    predict(run, site(0))
    assert not caplog.text
    predict(run, site(0, rows=1, dose=2500))
    assert "column 'dose' is far from" in caplog.text
