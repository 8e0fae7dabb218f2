"""Keys that never leave their site: `site init`, `certs sign` and `site join`."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat

from fedtide.certs.files import read_key
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import Identity, clients_of, hosts_of
from fedtide_server.transport.grpc.server import GrpcServer
from support import require
from support.sites import command
from support.wire import hello, stream


@pytest.fixture(autouse=True)
def _with_authority(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("certs", "init", "--host", "localhost")


def init(folder="oslo", id="oslo"):
    return command("site", "init", folder, "--id", id, "--server", "localhost:7600")


def enrol(folder, *options):
    signed = command("certs", "sign", f"{folder}/request.csr", "--out", "grant", *options)
    return signed, command("site", "join", folder, "grant")


def fingerprints(output):
    return re.findall(r"fingerprint: ([0-9a-f-]{39})\n", output)


def refusal(folder, id="oslo"):
    """What a server tells the holder of this folder, or nothing if it is welcome."""
    with (
        GrpcServer(Address("127.0.0.1", 0), [id], certs=Path("certs/server")) as server,
        stream(server.address, Path(folder)) as bare,
    ):
        return bare.send(hello(id)).receive().close.reason


def test_the_key_stays_in_a_private_folder_and_both_sides_see_the_same_fingerprints():
    requested = init()
    signed, joined = enrol("oslo")
    assert "client oslo, until" in signed
    assert fingerprints(signed) == fingerprints(joined)
    assert fingerprints(requested) == fingerprints(signed)[:1] != fingerprints(init("other"))
    holders = {path for path in Path().rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()}
    assert set(map(str, holders)) == {
        "certs/authority/ca.key",
        "certs/server/server.key",
        "oslo/client.key",
        "other/client.key",
    }
    assert Path("oslo").stat().st_mode & 0o077 == Path("oslo/client.key").stat().st_mode & 0o077 == 0
    assert refusal("oslo") == ""


def test_the_lead_may_grant_other_ids_than_those_requested():
    init(id="oslo,lyon")
    assert "client oslo, lyon," in enrol("oslo")[0]
    assert "client bern," in enrol("oslo", "--id", "bern")[1]
    assert clients_of(Identity.load(Path("oslo"), "client").certificate) == ["bern"]
    assert "client bern," in enrol("oslo")[1]
    command("site", "init", "oslo", "--new-key")
    assert "client bern," in enrol("oslo", "--replace")[1]


def test_renewal_keeps_the_key_and_the_settings_and_withdrawal_covers_every_certificate():
    init()
    enrol("oslo")
    Path("oslo/site.toml").write_text(Path("oslo/site.toml").read_text() + "# Mine.")
    shutil.copytree("oslo", "before")
    command("site", "init", "oslo")
    enrol("oslo")
    changed = {
        path.name
        for path in Path("oslo").iterdir()
        if path.read_bytes() != Path("before", path.name).read_bytes()
    }
    assert changed == {"request.csr", "client.crt"}
    with pytest.raises(InputError, match="keeps its own key"):
        command("certs", "renew", "--id", "oslo")
    assert command("certs", "withdraw", "--id", "oslo").count("Withdrew") == 2
    assert all("withdrawn" in refusal(folder) for folder in ("oslo", "before"))
    with pytest.raises(InputError, match="for this key was withdrawn"):
        enrol("oslo")
    command("site", "init", "oslo", "--new-key")
    assert Identity.load(Path("oslo"), "client")
    enrol("oslo")
    assert refusal("oslo") == ""
    assert "withdrawn" in refusal("before")


@pytest.mark.parametrize("holder", ["first", "certs/clients/oslo"])
def test_an_id_gets_no_second_key_unless_the_first_is_replaced(holder):
    if holder == "first":
        init("first")
        enrol("first")
    else:
        command("certs", "add", "--id", "oslo")
    init(id="lyon,oslo")
    with pytest.raises(InputError, match=r"Client oslo already has a valid certificate.*--replace"):
        enrol("oslo")
    assert refusal(holder) == ""
    enrol("oslo", "--replace")
    assert refusal("oslo") == ""
    assert "withdrawn" in refusal(holder)


def openssl(*key):
    Path("oslo").mkdir()
    binary = require(shutil.which("openssl"), "openssl")
    arguments = "req", "-new", "-nodes", "-keyout", "oslo/client.key", "-out", "oslo/request.csr"
    grab = "-addext", "basicConstraints=CA:TRUE", "-addext", "subjectAltName=DNS:localhost"
    subprocess.run(
        [binary, *arguments, "-subj", "/CN=oslo", *grab, "-newkey", *key], check=True, capture_output=True
    )


@pytest.mark.parametrize("curve", ["P-256", "P-384"])
def test_a_request_from_openssl_works_and_gets_nothing_but_its_id(curve):
    openssl("ec", "-pkeyopt", f"ec_paramgen_curve:{curve}")
    command("site", "init", "oslo", "--server", "localhost:7600")
    enrol("oslo")
    certificate = Identity.load(Path("oslo"), "client").certificate
    assert not hosts_of(certificate)
    assert not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert refusal("oslo") == ""


def test_an_encrypted_key_is_called_so():
    init()
    key = read_key(path := Path("oslo/client.key"))
    path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(b"word")))
    with pytest.raises(InputError, match="is encrypted"):
        init()


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (["rsa:1024"], "RSA"),
        (["ed25519"], "Ed25519"),
        (["ec", "-pkeyopt", "ec_paramgen_curve:P-521"], "secp521r1"),
    ],
)
def test_another_type_of_key_is_refused_when_it_is_signed(key, words):
    openssl(*key)
    with pytest.raises(InputError, match=f"type {words}, and Fedtide needs"):
        enrol("oslo")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("certs sign oslo/client.key", "not a certificate request"),
        ("certs sign absent", "Cannot read"),
        ("certs sign oslo/request.csr --out certs/authority/ca.key", "exists"),
        ("certs sign oslo/request.csr --out absent/grant", "Cannot write"),
        ("site join oslo oslo/request.csr", "not a file from"),
        ("site join oslo lyon.crt", "another site's key"),
        ("site join oslo foreign.crt", "another certificate authority"),
        ("site join absent lyon.crt", "fedtide site init"),
        ("site init new --id bern", "--server"),
        ("site init new --id bern --server nowhere", "HOST:PORT"),
        ("site init oslo --server elsewhere:1", "another server"),
        ("site serve lyon", "no certificate yet"),
        ("site status certs", "not a site's folder"),
        ("site approve oslo 0123abcd", "not been offered"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, words):
    init()
    enrol("oslo")
    init("lyon", "lyon")
    command("certs", "sign", "lyon/request.csr")
    command("certs", "init", "--host", "localhost", "--dir", "foreign")
    command("certs", "sign", "oslo/request.csr", "--dir", "foreign", "--out", "foreign.crt")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    with pytest.raises(InputError, match=words):
        command(*arguments.split())
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
