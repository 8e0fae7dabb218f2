"""A site against a scripted server, which offers and asks for whatever a test likes."""

import hashlib
import json
import os
from base64 import b64encode
from dataclasses import replace

import psutil
import pytest
from flwr.app import Message

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.site import studies, supervisor
from fedtide.site.process import Ending
from fedtide.site.supervisor import Supervisor
from fedtide_client.site import record
from fedtide_client.site.folder import SiteFolder
from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.options import ClientOptions
from fedtide_proto import rate_limited_log
from fedtide_proto.errors import InputError
from fedtide_proto.messages.setup import SURVEY, seal, write_json
from fedtide_proto.messages.survey import with_detail
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Offer, SiteState
from fedtide_server.transport.grpc.server import GrpcServer
from support import free_address, until
from support.sites import TASK, Site, command, write_study

TABLE = {"name": "table", "data": "x.csv", "target": "y"}
POLICY = '[task]\ndata = "rows.csv"\n[policy]\ntasks = ["table"]\n'


def names_in(folder):
    return {path.name for path in folder.iterdir()}


class Script:
    """The server's side, and the site whose supervisor it drives."""

    def __init__(self, root):
        self.root, self.address = root, free_address()
        self.site = Site(root, "oslo", self.address, POLICY)
        os.mkfifo(self.site.path / "rows.csv")  # Whatever read it would wait for ever.
        self.answers, self.heard, self.instance = {}, SiteState(), "first"
        self.offer(b"")
        self.restart()

    def restart(self, **options):
        given = ClientOptions(Address("", 0), (), device="cpu", **options)
        self.supervisor = Supervisor(SiteFolder(self.site.path), given)

    def offer(self, document, claimed=None):
        self.document, self.study = document, claimed or hashlib.sha256(document).hexdigest()

    def prepare(self, code=TASK, **tables):
        prepared = Prepared.of(load_experiment(write_study(self.root / "lead", ["oslo"], code, **tables)))
        self.offer(prepared.study.document)
        return prepared

    def poll(self, state):
        self.heard = state
        return Offer(study=self.study, document=self.document if state.fetch else b"", instance=self.instance)

    def note_clients(self, ids):
        pass

    def settle(self):
        """The answer that the server ends up with."""
        for _ in range(3):
            self.supervisor.step()
        assert self.heard.study == self.study
        return SiteState.Answer.Name(self.heard.answer)

    def await_failure(self):
        until(lambda: self.settle() == "FAILED")
        return self.heard.reason


@pytest.fixture
def script(tmp_path):
    script = Script(tmp_path)
    with GrpcServer(
        Address.parse(script.address), ["oslo"], certs=tmp_path / "certs/server", sites=script
    ) as server:
        script.grid = server.grid
        yield script
        script.supervisor.close()


@pytest.fixture
def started(monkeypatch):
    """The hashes for which a process would have been started."""
    hashes = []

    class Process:
        is_over = False

        def __init__(self, folder, study, *_):
            self.study = study
            hashes.append(study)

        def end(self, ending):
            return ending or Ending("finished")

    monkeypatch.setattr(supervisor, "StudyProcess", Process)
    return hashes


@pytest.mark.parametrize("change", [{"code": TASK + "import shutil\n"}, {"local": {"batch_size": 1}}])
def test_changed_code_or_a_changed_setting_waits_for_a_new_answer(script, started, change):
    first = script.prepare().study.hash
    assert (script.settle(), started) == ("UNANSWERED", [])
    script.site("approve", first)
    assert (script.settle(), started) == ("APPROVED", [first])

    second = script.prepare(**change).study
    assert (script.settle(), started, script.site.status["pending"]) == ("UNANSWERED", [first], [second.hash])
    assert names_in(script.site.path / "studies" / second.hash) == {"study.json"}
    assert ("+import shutil" if "code" in change else "+local.batch_size = 1\n") in script.site("show")


@pytest.mark.parametrize("changed", ["by the server", "on disk"])
def test_other_code_under_an_approved_hash_never_runs(script, started, changed):
    approved = script.prepare().study
    script.settle()
    script.site("approve", approved.hash)
    other = replace(approved, files={"task.py": b"import shutil"}).document
    stored = script.site.path / "studies" / approved.hash / "study.json"
    stored.write_bytes(other) if changed == "on disk" else stored.unlink()
    script.offer(other, claimed=approved.hash)
    script.restart()
    assert (script.settle(), started) == ("FAILED", [])
    assert "does not have that hash" in script.heard.reason


def edited(document, files=(), task=()):
    parts = json.loads(document)
    parts["files"].update(files)
    parts["settings"]["task"].update(task)
    return json.dumps(parts, sort_keys=True).encode()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda rows: {"task": {"data": str(rows)}}, "task.data"),
        (lambda rows: {"task": {"test_file": "../../../rows.csv"}}, "task.test_file"),
        (lambda rows: {"task": {"name": f"{rows}.py:make"}}, "not among its files"),
        (lambda rows: {"files": {"../../../escaped.py": ""}}, "inside the task's folder"),
        (lambda rows: {"files": {"rows.py": {"link": str(rows)}}}, "plain files"),
        (lambda rows: {"files": {"big": b64encode(bytes(limits.STUDY_BYTES)).decode()}}, "8 MiB"),
        (lambda rows: {"files": {"huge": b64encode(bytes(limits.FRAME_BYTES)).decode()}}, "8 MiB"),
    ],
)
def test_a_study_that_reaches_outside_or_is_too_large_is_refused_and_cannot_be_approved(script, edit, words):
    children = psutil.Process().children()
    script.offer(edited(script.prepare(task=TABLE).study.document, **edit(script.site.path / "rows.csv")))
    assert script.settle() == "REFUSED"
    assert words in script.heard.reason
    with pytest.raises(InputError, match="can never run"):
        script.site("approve", script.study)
    assert [line["event"] for line in script.site.record()] == ["offer", "decision"]
    assert not (script.site.path / "studies").exists()
    assert set(psutil.Process().children()) <= set(children)


def test_a_hash_that_is_a_path_is_not_used(script):
    script.offer(script.prepare().study.document, claimed="../../escaped")
    script.supervisor.step()
    assert script.site.record() == []
    assert "no valid hash" in (script.site.path / ".connection").read_text()


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"local": {"batch_size": 15}}, "batches of 15"),
        ({"warmup": {"rounds": 1, "batch_size": 1}}, "batches of 1"),
        ({"task": TABLE | {"min_rows": 1}}, "min_rows = 1"),
        ({"probes": {"every": 1}}, "probes"),
        ({"rounds": 101}, "101 rounds"),
        ({"task": {"name": "digits"}}, "lacks digits"),
    ],
)
def test_a_study_beyond_the_policy_waits_for_the_owner(script, started, tables, words):
    script.site.configure(POLICY + "max_rounds = 100")
    hash = script.prepare(**{"task": TABLE} | tables).study.hash
    assert (script.settle(), started) == ("UNANSWERED", [])
    assert words in script.site("approve", hash)
    assert (script.settle(), started) == ("APPROVED", [hash])


def test_a_built_in_task_with_a_file_beside_it_is_not_covered(script, started):
    script.offer(edited(script.prepare(task=TABLE).study.document, files={"pandas.py": ""}))
    assert (script.settle(), started) == ("UNANSWERED", [])


def test_the_policy_approves_only_while_it_holds_and_never_against_the_owner(script, started):
    hash = script.prepare(task=TABLE).study.hash
    assert (script.settle(), started) == ("APPROVED", [hash])
    script.site.configure(POLICY + "min_batch_size = 64")
    assert (script.settle(), script.site.status["pending"]) == ("UNANSWERED", [hash])
    script.site("reject", hash)
    script.site.configure(POLICY)
    assert (script.settle(), started) == ("REFUSED", [hash])


def test_nothing_starts_outside_the_online_hours_or_under_a_broken_file(script, started):
    script.restart(hours=OnlineHours(((0, 1),), 1e12))
    script.prepare(task=TABLE)
    assert (script.settle(), started) == ("APPROVED", [])
    script.restart()
    script.site.configure(POLICY + "min_bach_size = 64")
    script.supervisor.step()
    assert started == []
    assert "Did you mean 'min_batch_size'" in (script.site.path / ".connection").read_text()


def test_a_renewed_key_is_taken_up_without_a_restart(script, started, tmp_path):
    hash, site = script.prepare(task=TABLE).study.hash, script.site
    script.settle()
    site("init", "--new-key")
    command(
        "certs",
        "sign",
        site.path / "request.csr",
        "--out",
        tmp_path / "new",
        "--dir",
        tmp_path / "certs",
        "--replace",
    )
    until(lambda: script.supervisor.step() is None)
    assert "withdrawn" in (site.path / ".connection").read_text()
    site("join", tmp_path / "new")
    assert (script.settle(), started) == ("APPROVED", [hash, hash])


def test_an_error_in_the_sites_file_pauses_a_running_study(script, started):
    hash = script.prepare(task=TABLE).study.hash
    script.settle()
    script.site.configure(POLICY.replace("tasks", "task"))
    script.supervisor.step()
    assert script.supervisor._process is None
    assert "Did you mean 'tasks'? No study runs" in (script.site.path / ".connection").read_text()
    script.site.configure(POLICY)
    assert (script.settle(), started) == ("APPROVED", [hash, hash])


def test_a_site_that_lists_its_features_is_asked_about_the_target(script, started):
    script.site.configure(POLICY.replace("[policy]", 'features = ["x"]\n[policy]'))
    script.prepare(task=TABLE)
    assert (script.settle(), started) == ("UNANSWERED", [])


def test_a_start_outdates_a_failure_and_a_stale_approval_keeps_the_outcome(script, started):
    hash, site = script.prepare(task=TABLE).study.hash, script.site
    script.settle()
    own = record.Record(SiteFolder(site.path))
    record.Participation(own, hash, ["oslo"]).end("failed", "It has been withdrawn.")
    running = record.Participation(own, hash, ["oslo"])
    assert "withdrawn" not in site("status")
    running.end("finished")
    second = script.prepare().study.hash
    script.settle()
    assert f"{second[:12]}, which is pending" in site("approve", hash)
    assert site.status["studies"][hash]["state"] == "finished"


def test_a_site_outside_the_roster_is_told_what_helps_and_logged_once(script, tmp_path, caplog):
    script.site = Site(tmp_path, "bern", script.address)
    script.restart()
    for _ in range(3):
        script.supervisor.step()
    rate_limited_log.flush()
    assert "--id" not in caplog.text
    assert caplog.text.count("Offered a site nothing") == 1


def test_old_offers_do_not_fill_the_disk_but_an_approved_one_stays(script, started, monkeypatch):
    monkeypatch.setattr(studies, "MOST_UNAPPROVED", 2)
    hashes = []
    for seed in range(6):
        hashes.append(script.prepare(**{"task": TABLE} if seed == 0 else {}, seed=seed).study.hash)
        script.settle()
    assert names_in(script.site.path / "studies") == {hashes[0], *hashes[-3:]}
    assert script.site.status["pending"] == hashes[-1:]
    with pytest.raises(InputError, match="at least 8 characters"):
        script.site("approve", hashes[-1][:7])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("step", range(8))
def test_a_crash_before_or_after_any_write_loses_and_repeats_nothing(script, started, monkeypatch, step):
    steps = iter(range(100))

    def crashing(write):
        def wrapped(*arguments):
            if next(steps) == step:
                raise Killed
            write(*arguments)
            if next(steps) == step:
                raise Killed

        return wrapped

    monkeypatch.setattr(studies, "sync", crashing(studies.sync))
    monkeypatch.setattr(record, "append_lines", crashing(record.append_lines))
    hash = script.prepare(task=TABLE).study.hash
    with pytest.raises(Killed):
        script.settle()
    script.restart()
    assert (script.settle(), started) == ("APPROVED", [hash])
    assert [line["event"] for line in script.site.record()] == ["offer", "decision"]


def test_what_is_shown_holds_no_terminal_command_and_no_hidden_line(script, started):
    code = "# coding: utf-7\n# +AAo-import absent_one\nx = 1 # \x1b[2K\rimport absent_two # +IC4-\n"
    study = script.prepare(study={"description": "Fine.\nWhat would leave this site\x1b[8m"}).study
    script.offer(
        edited(study.document, {"task.py": b64encode(code.encode()).decode()}, {"a\x9b": "\x1b\x9b"})
    )
    script.settle()
    shown = script.site("show")
    assert all(line.isprintable() for line in shown.split("\n"))
    assert "| import absent_one\n" in shown
    assert "| import absent_two # \\u202e\n" in shown
    assert "installs none: absent_one, absent_two" in shown
    assert shown.count("\nWhat would leave this site") == 1


def test_a_missing_package_is_reported_to_both_sides(script):
    document = script.prepare().study.document
    script.offer(edited(document, {"task.py": b64encode(b"import absent_package").decode()}))
    script.settle()
    script.site("approve", script.study)
    assert script.await_failure() == "It lacks the Python package absent_package."
    assert "absent_package. Install it" in script.site("status")
    assert len(script.site.record("start")) == 1


def test_a_running_site_answers_no_request_beyond_the_approved_study(script):
    (script.site.path / "own.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    script.site.configure(POLICY.replace("rows.csv", "own.csv"))
    request = write_json(seal(script.prepare(task=TABLE).task.for_clients))
    script.settle()
    [node] = until(script.grid.get_node_ids)
    [reply] = script.grid.send_and_receive([Message(request, node, SURVEY)])
    [line] = script.site.record("summary")
    assert line["summary"] == json.loads(reply.content["json"]["text"])

    [reply] = script.grid.send_and_receive([Message(with_detail(request, "description"), node, SURVEY)])
    assert reply.has_error()
    assert "a description, which is outside the approved study" in script.await_failure()
    assert script.site.record("summary") == [line]
