"""What a study holds, what its hash follows, and which documents a site refuses to read."""

import importlib
import json
import typing
from base64 import b64encode
from pathlib import Path

import pytest
import tomli_w
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
)
from hypothesis import given
from hypothesis import strategies as st

import fedtide
from fedtide.certs.files import key_bytes
from fedtide.certs.signing import new_key
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.paths import PATH_KEY
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.study import Study
from fedtide.experiment.task import BUILT_IN
from fedtide_proto.errors import InputError, MismatchError
from fedtide_proto.messages.setup import check_shared, seal
from fedtide_proto.wire import limits

TASK = """
from pathlib import Path
from support import bowls

def never_called():
    import json, parts.layers
    from parts.deep import leaf

def make_task(width=1, data: Path = Path("rows"), vocabulary: Path | None = None, **more):
    return bowls.make_task([[0.0]])
"""
FILES = {
    "task.py": TASK,
    "parts/__init__.py": "",
    "parts/layers.py": "from . import common\n",
    "parts/common.py": "SIZE = 1\n",
    "parts/deep/leaf.py": "from ..common import SIZE\n",
}


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "lead")


def write(folder, line_end="\n"):
    others = {"unused.py": "PASSWORD = 'hunter2'", "rows/0.csv": "1", "words.txt": "a", ".env": "hunter2"}
    for name, text in (FILES | others).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.replace("\n", line_end).encode())
    tables = {"rounds": 2, "task": {"name": "task.py:make_task"}, "clients": {"count": 1}}
    (folder / "experiment.toml").write_text(tomli_w.dumps(tables))
    return folder


def prepare(folder, changes=None):
    return Prepared.of(load_experiment(folder, changes))


def test_a_study_has_the_files_that_the_task_imports_and_no_others(project):
    study = prepare(project).study
    assert study.files == {name: text.encode() for name, text in FILES.items()}
    assert Study.parse(study.document) == study


def test_a_task_in_a_package_brings_its_package(project, monkeypatch):
    (project / "study_package").mkdir()
    (project / "study_package/model.py").write_text(TASK)
    monkeypatch.syspath_prepend(project)
    study = prepare(project, {"task.name": "study_package.model:make_task"}).study
    assert study.files.keys() == {"study_package/model.py", *FILES} - {"task.py"}


def test_paths_logins_and_sites_own_options_stay_on_the_server(project):
    secret = {"api_key": "hunter2", "source": "postgres://me:hunter2@db", "db": {"password": "hunter2"}}
    secret |= {"dsn": "me:hunter2@db", "tracker_key": "hunter2" * 3}
    changes = {f"task.{key}": value for key, value in secret.items()}
    changes |= {"task.ward": "hunter2", "clients.own_options": ["ward"], "start_from": str(project)}
    study = prepare(project, changes | {"task.pad_token": "[PAD]"}).study
    assert study.settings["task"] == {"name": "task.py:make_task", "width": 1, "pad_token": "[PAD]"}
    assert study.site_options == ["api_key", "data", "db", "dsn", "source", "tracker_key", "ward"]
    assert b"hunter2" not in study.document
    assert bytes(project) not in study.document


def test_a_listed_file_travels_and_an_option_may_name_it(project):
    changes = {"study.files": ["./words.txt"], "task.vocabulary": str(project / "words.txt")}
    study = Study.parse(prepare(project, changes).study.document)
    assert study.files["words.txt"] == b"a"
    assert study.settings["task"]["vocabulary"] == "words.txt"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rows/0.csv", "the task's data"),
        ("server.key", "a key"),
        (".env", "hidden"),
        ("../x", "inside the task's folder"),
        ("absent.txt", "cannot read"),
    ],
)
def test_data_keys_and_files_from_elsewhere_cannot_be_listed(project, name, words):
    (project / "server.key").write_text("-----BEGIN PRIVATE KEY-----")
    with pytest.raises(InputError, match=words):
        prepare(project, {"study.files": [name]})


@pytest.mark.parametrize(
    "option",
    [{"data": "{client}/a.csv"}, {"source": "{client}"}, {"train_file": "0/a.csv"}, {"test": ["*/a.csv"]}],
)
def test_data_cannot_be_listed_however_an_option_names_it(project, option, monkeypatch):
    monkeypatch.chdir(project)
    (project / "0").mkdir()
    (project / "0/a.csv").write_text("1")
    changes = {f"task.{key}": value for key, value in option.items()}
    assert "words.txt" in prepare(project, changes | {"study.files": ["words.txt"]}).study.files
    with pytest.raises(InputError, match="the task's data"):
        prepare(project, changes | {"study.files": ["0/a.csv"]})


def test_no_key_travels_in_code_or_in_binary_form(project):
    for encryption in NoEncryption(), BestAvailableEncryption(b"word"):
        (project / "k.bin").write_bytes(
            new_key().private_bytes(Encoding.DER, PrivateFormat.PKCS8, encryption)
        )
        with pytest.raises(InputError, match="a key"):
            prepare(project, {"study.files": ["k.bin"]})
    (project / "parts/common.py").write_text(f"KEY = {key_bytes(new_key())}")
    prepared = prepare(project)
    assert "common.py holds a private key" in prepared.study.why_not_offered(prepared.task.sources)


def test_logins_are_known_by_short_names_and_by_their_values(project):
    secret = dict.fromkeys(["auth", "db_pass", "db_pwd"], "hunter2") | {"header": "Bearer " + "hunter2" * 3}
    study = prepare(project, {f"task.{key}": v for key, v in (secret | {"author": "Ibsen"}).items()}).study
    assert set(study.site_options) == {"data", *secret}


def test_a_link_out_of_the_folder_is_not_offered(project):
    prepared = prepare(project)
    assert prepared.study.why_not_offered(prepared.task.sources) == ""
    (project / "parts/common.py").rename(project.parent / "elsewhere.py")
    (project / "parts/common.py").symlink_to(project.parent / "elsewhere.py")
    prepared = prepare(project)
    assert "parts/common.py is a link" in prepared.study.why_not_offered(prepared.task.sources)


def test_the_hash_leaves_out_step_sizes_waiting_line_ends_and_where_the_files_are(project, tmp_path):
    free = {"local.lr": 1.0, "local.schedule": "cosine", "local.lr_warmup": 1, "warmup.lr": 2.0}
    free |= {
        "server.deadline": 1.0,
        "server.patience": 1.0,
        "server.round_seconds": 1.0,
        "server.start_with": 1,
    }
    assert prepare(write(tmp_path / "windows", "\r\n"), free).study.hash == prepare(project).study.hash


def test_any_other_setting_and_any_file_changes_the_hash(project):
    changes = {"seed": 1, "rounds": 3, "local.batch_size": 1, "local.steps": 1, "task.width": 2}
    changes |= {
        "warmup.batch_size": 1,
        "probes.every": 1,
        "strategy.name": "fedavg",
        "study.description": "A",
    }
    hashes = [prepare(project, dict([change])).study.hash for change in changes.items()]
    hashes.append(prepare(project).study.hash)
    (project / "parts/common.py").write_text("SIZE = 2\n")
    assert len({*hashes, prepare(project).study.hash}) == len(changes) + 2


def test_a_run_records_the_hash_which_its_own_copy_of_the_experiment_has_too(project, tmp_path):
    fedtide.simulate(project, out=tmp_path / "run", workers=1)
    recorded = json.loads((tmp_path / "run/run.json").read_text())["study"]
    assert recorded == prepare(project).study.hash == prepare(tmp_path / "run").study.hash


def test_a_client_whose_code_differs_in_more_than_line_ends_is_refused_unless_it_may(project, tmp_path):
    site = write(tmp_path / "site", "\r\n")
    check_shared(prepare(site).task.shared, seal(prepare(project).task.for_clients))
    (site / "parts/common.py").write_text("SIZE = 2\n")
    with pytest.raises(MismatchError, match=r'code differs.*add "code"'):
        check_shared(prepare(site).task.shared, seal(prepare(project).task.for_clients))
    for key in "code", "name":
        server = prepare(project, {"clients.own_options": [key]})
        check_shared(prepare(site).task.shared, seal(server.task.for_clients))


def document(files=(), task=(), **tables):
    settings = {
        "rounds": 1,
        "task": {"name": "task.py:make", **dict(task)},
        "clients": {"count": 1},
        **tables,
    }
    parts = {"settings": settings, "files": {"task.py": "", **dict(files)}, "site_options": []}
    return json.dumps(parts, sort_keys=True).encode()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(
            ({"files": {name: ""}}, "cannot have the file")
            for name in ("../x.py", "/x.py", "a/../../x", "a\\b")
        ),
        *(
            ({"files": {name: ""}}, "cannot have the file")
            for name in ("C:x", "nul.py", "task.so", "a\x1b.py", "")
        ),
        ({"files": {"TASK.py": ""}}, "two files"),
        ({"files": {"task.py/x": ""}}, "two files"),
        ({"files": {"x.py": {"link": "/etc/passwd"}}}, "plain files"),
        ({"files": dict.fromkeys(map(str, range(limits.STUDY_FILES)), "")}, "201 files"),
        ({"files": {"x": b64encode(bytes(limits.STUDY_BYTES)).decode()}}, "8 MiB"),
        ({"task": {"name": "/srv/other.py:make"}}, "not among its files"),
        ({"task": {"name": "table", "data": "patients"}}, "task.data"),
        ({"task": {"source": "a/../../client"}}, "task.source"),
        ({"task": {"more": [{"x": "~/notes"}]}}, "task.more"),
        ({"task": {"weights": "https://example.org/w"}}, "task.weights"),
        ({"start_from": "/srv"}, "start_from"),
        ({"privacy": {"accounts": "/srv"}}, "privacy.accounts"),
        ({"availability": {"kind": "trace", "file": "/srv", "round_seconds": 1}}, "availability"),
        ({"local": {"batch_size": 0}}, "local.batch_size"),
    ],
)
def test_a_site_refuses_a_document_by_its_fault(changes, words):
    assert Study.parse(document()).files == {"task.py": b""}
    with pytest.raises(InputError, match=words):
        Study.parse(document(**changes))


@given(st.text("ab./\\:~ \0", max_size=8))
def test_any_name_that_is_accepted_lies_inside_the_folder(name):
    try:
        Study.parse(document({name: ""}))
    except InputError:
        return
    assert Path("/code") in Path("/code", name).resolve().parents


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_paths_of_a_built_in_task_are_known_by_their_keys(name):
    hints = typing.get_type_hints(importlib.import_module(f"fedtide.tasks.{BUILT_IN[name]}").make_task)
    paths = {key for key, hint in hints.items() if Path in (hint, *typing.get_args(hint))}
    assert paths == set(filter(PATH_KEY.search, hints))
