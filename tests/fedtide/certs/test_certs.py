"""`fedtide certs`: what it writes, and what it refuses to."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedtide.certs.groups import ClientGroup, folded
from fedtide.certs.store import Store
from fedtide.cli import app
from fedtide_proto.errors import InputError
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import Identity, clients_of, hosts_of
from fedtide_server.transport.grpc.server import GrpcServer
from support.wire import hello, stream


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def certs(*arguments):
    result = CliRunner().invoke(app, ["certs", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents():
    return {path: path.read_bytes() for path in Path("certs").rglob("*.*") if path.name != ".lock"}


def holders():
    folders = Path("certs/clients").iterdir()
    return {folder.name: clients_of(Identity.load(folder, "client").certificate) for folder in folders}


def test_each_client_of_the_roster_gets_a_private_folder_without_anybody_elses_key():
    certs("init", "demo", "--host", "FL.example.org,192.0.2.1")
    assert holders() == {str(n): [str(n)] for n in range(20)}
    assert {path.name for path in Path("certs/clients/3").iterdir()} == {"ca.crt", "client.crt", "client.key"}
    assert [path.name for path in Path("certs/server").glob("*.key")] == ["server.key"]
    assert len({data for path, data in contents().items() if path.suffix == ".key"}) == 22
    assert all(
        path.stat().st_mode & 0o077 == 0 for path in Path("certs").rglob("*") if path.name != "clients"
    )
    hosts = hosts_of(Identity.load(Path("certs/server"), "server").certificate)
    assert hosts == ["fl.example.org", "192.0.2.1", "localhost", "127.0.0.1", "::1"]


def test_processes_divide_the_roster_in_blocks_and_keep_changes_nothing():
    command = "init", "demo", "--set", "clients.count=7", "--processes", "3", "--keep"
    certs(*command)
    assert holders() == {"process-1": ["0", "1"], "process-2": ["2", "3"], "process-3": ["4", "5", "6"]}
    before = contents()
    certs(*command)
    assert contents() == before


def test_keep_follows_a_change_of_blocks_or_hosts_but_does_not_undo_a_revocation():
    certs("init", "--id", "0-3", "--processes", "2")
    ca = Path("certs/server/ca.crt").read_bytes()
    certs("init", "--id", "0-3", "--processes", "3", "--host", "new", "--keep")
    assert holders() == {"process-1": ["0"], "process-2": ["1"], "process-3": ["2", "3"]}
    assert "new" in hosts_of(Identity.load(Path("certs/server"), "server").certificate)
    assert Path("certs/server/ca.crt").read_bytes() == ca
    certs("withdraw", "--id", "1")
    assert "is complete" in certs("init", "--id", "0-3", "--processes", "3", "--keep")
    with pytest.raises(InputError, match="Client 1 has been revoked"):
        certs("init", "--id", "0-3", "--processes", "2", "--keep")


def test_clients_are_added_later_and_nothing_is_overwritten():
    certs("init", "--id", "0-17")
    before = contents()
    with pytest.raises(InputError, match="never overwritten"):
        certs("init", "--id", "30")
    with pytest.raises(InputError, match="Client 3 already has a certificate"):
        certs("add", "--id", "30,3")
    assert contents() == before
    certs("withdraw", "--id", "5")
    certs("add", "demo")
    certs("add", "--process", "oslo, lyon")
    assert holders() == {**{str(n): [str(n)] for n in range(20)}, "oslo+lyon": ["oslo", "lyon"]}
    assert certs("list").count("withdrawn") == 1


def test_renewal_keeps_the_old_files_and_hosts_and_revocation_covers_the_old_certificate():
    certs("init", "--id", "a,b", "--host", "first")
    before = contents()
    certs("renew", "--id", "a", "--server", "--host", "second")
    assert contents()[Path("certs/clients/a/client.key")] != before[Path("certs/clients/a/client.key")]
    assert {data for path, data in before.items() if path.suffix != ".crl"} <= set(contents().values())
    assert {"first", "second"} < set(hosts_of(Identity.load(Path("certs/server"), "server").certificate))

    for handed_out in "server", "clients":
        shutil.rmtree(Path("certs", handed_out))
    assert "copy certs/authority/withdrawn.crl" in certs("withdraw", "--id", "a")
    withdrawn = [line for line in certs("list").splitlines() if line.startswith("withdrawn")]
    assert [line.split(": ")[1] for line in withdrawn] == ["client a"] * 2


def test_renewing_one_client_does_not_let_its_revoked_partner_back_in():
    certs("init", "--process", "a,b")
    certs("withdraw", "--id", "a")
    with pytest.raises(InputError, match="shared a revoked certificate"):
        certs("renew", "--id", "b")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["init"], "Name the clients"),
        (["init", "--id", ""], "names no client"),
        (["init", "--id", "x" * 129], "128 printable"),
        (["init", "--id", "0-999999999"], "over 1,000,000"),
        (["init", "demo", "--id", "20"], "no client '20'"),
        (["init", "demo", "--processes", "21"], "above the 20"),
        (["init", "--process", "0-9999"], "more processes"),
        (["init", "--id", "0", "--host", "server:7600"], "without a port"),
        (["init", "--id", "0", "--host", "0.0.0.0"], "clients will connect to"),
        (["add", "--id", "0"], "no certificate authority"),
        (["renew"], "what to renew"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(arguments, words):
    with pytest.raises(InputError, match=words):
        certs(*arguments)
    assert not Path("certs").exists()


@given(st.lists(st.text(min_size=1, max_size=limits.ID_LENGTH), min_size=1, max_size=4, unique=True))
@example(["..", "../server", "/etc/x", ".", "-rf", "a\\b", "a%2Fb", "a/b", "NUL", "𝔵" * 128, "Oslo", "oslo"])
def test_any_id_gets_a_folder_of_its_own_and_reads_back_exactly(ids):
    with tempfile.TemporaryDirectory() as root, Store.open(Path(root), create=True) as store:
        made = store.add([ClientGroup(id, [id]) for id in ids], days=1)
        assert {issued.folder for issued in made} == set(Path(root, "clients").iterdir())
        assert len({folded(issued.folder.name) for issued in made}) == len(ids)
        assert [issued.clients for issued in made] == [[id] for id in ids]
        assert Store(Path(root)).issued == made


def test_the_largest_certificate_passes_a_handshake():
    ids = [f"{n:08}" for n in range((limits.CERTIFICATE_BYTES - len("fedtide")) // len(",00000000"))]
    with pytest.raises(InputError, match="more processes"):
        ClientGroup("all", [*ids, "one more"])
    with Store.open(Path("certs"), create=True) as store:
        store.issue_server([], 365)
        [issued] = store.add([ClientGroup("all", ids)], 365)
    with (
        GrpcServer(Address("127.0.0.1", 0), ids, certs=Path("certs/server")) as server,
        stream(server.address, issued.folder) as bare,
    ):
        assert len(bare.send(hello(*ids)).receive().welcome.nodes) == len(ids)


@pytest.mark.parametrize(
    ("file", "replacement", "words"),
    [
        ("server.crt", None, "server's own folder"),
        ("server.key", None, "Cannot read"),
        ("withdrawn.crl", None, "Cannot read"),
        ("server.key", "certs/server/ca.crt", "is damaged"),
        ("server.key", "certs/clients/0/client.key", "is not the key"),
        ("ca.crt", "other/server/ca.crt", "another certificate authority"),
        ("withdrawn.crl", "other/server/withdrawn.crl", "another certificate authority"),
    ],
)
def test_a_mixed_up_folder_is_explained_before_the_server_listens(file, replacement, words):
    certs("init", "--id", "0")
    certs("init", "--id", "0", "--dir", "other")
    (path := Path("certs/server", file)).unlink()
    if replacement:
        shutil.copy(replacement, path)
    with pytest.raises(InputError, match=words):
        GrpcServer(Address("127.0.0.1", 0), ["0"], certs=path.parent)
