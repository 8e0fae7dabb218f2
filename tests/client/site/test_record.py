import pytest

from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.record import Participation, Record
from fedtide_proto.errors import InputError

UPDATE = {"kind": "updates", "bytes": 40, "round": 1, "epsilon": 0.5}


@pytest.fixture
def record(tmp_path):
    return Record(SiteFolder(tmp_path / "site"))


def test_the_amounts_of_a_killed_process_reach_the_record_once_and_a_live_one_is_left_alone(record):
    killed, live = Participation(record, "a", ["oslo"]), Participation(record, "b", ["lyon"])
    for part in killed, killed, live:
        part.note(UPDATE)
    killed._lock.release()
    for _ in range(2):
        assert [own["sent"] for own in record.settle().values()] == [{"updates": 1, "bytes": 40}]
    [end] = (line for line in record.read() if line["event"] == "end")
    assert (end["study"], end["outcome"], end["epsilon"]) == ("a", "interrupted", 0.5)
    assert end["sent"] == {"updates": 2, "bytes": 80}
    live.end("finished")
    assert record.settle() == {}
    assert [path.name for path in (record.folder.path / "running").iterdir()] == [".lock"]


def test_a_line_that_a_crash_cut_short_is_not_read_and_spoils_no_other(record):
    record.add("offer", "a")
    whole = record.path.read_bytes()
    record.path.write_bytes(whole + b'{"time": "20')
    assert len(record.read()) == 1
    record.add("offer", "b")
    assert [line["study"] for line in record.read()] == ["a", "b"]
    assert record.path.read_bytes().startswith(whole)
    assert record.path.stat().st_mode & 0o077 == 0


def test_a_damaged_line_is_named(record):
    record.add("offer", "a")
    record.path.write_bytes(record.path.read_bytes() + b"[]\n")
    with pytest.raises(InputError, match=r"Line 2 of .*record\.jsonl is damaged"):
        record.read()


def test_nothing_starts_where_no_record_can_be_kept(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot keep the site's record.*--site"):
        Participation(Record(SiteFolder(tmp_path / "file/site")), "a", ["oslo"])
