"""Mutual TLS as an operator meets it: real commands, real processes and the message for each mistake."""

import shutil
import time
from contextlib import suppress

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from flwr.clientapp import ClientApp

from fedtide.certs.groups import ClientGroup
from fedtide.certs.signing import Signer, new_key
from fedtide.certs.store import Store
from fedtide.experiment.loading import load_experiment
from fedtide.runtime.client import run_client
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.options import ClientOptions
from fedtide_proto.errors import InputError
from fedtide_proto.wire import local_peers
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Close
from fedtide_proto.wire.tls import Identity, client_name, read
from fedtide_server.transport.grpc.server import GrpcServer
from support import bowls, until
from support.wire import hello, make_certs, stream

CENTRES = [[-1.0], [1.0], [3.0]]


@pytest.fixture
def experiment(tmp_path):
    return bowls.write(tmp_path, CENTRES)


@pytest.fixture
def certs(tmp_path):
    return make_certs(tmp_path / "certs", "0", "1,2")


def listening(fedtide, certs):
    return GrpcServer(Address.parse(fedtide.address), ["0", "1", "2"], certs=certs and certs / "server")


def everywhere(fedtide):
    """The test's own port on every interface, which is not a loopback address."""
    return fedtide.address.replace("127.0.0.1", "0.0.0.0")


def test_a_run_over_tls_gives_the_same_model_as_one_with_insecure(fedtide, experiment, tmp_path):
    fedtide("certs", "init", experiment, "--id", "0", "--process", "1-2").succeeds()
    shutil.move(tmp_path / "certs/authority", tmp_path / "locked-away")
    clients = [
        fedtide.client(experiment, "0", "--certs", "certs/clients/0"),
        fedtide("client", experiment, "--server", fedtide.address, "--certs", "certs/clients/1-2"),
    ]
    assert "mutual TLS" in fedtide.server(experiment, "--certs", "certs/server").succeeds()
    for client in clients:
        client.succeeds()

    fedtide.address = everywhere(fedtide)
    client = fedtide.client(experiment, "0-2", "--insecure")
    assert "Warning: With --insecure" in fedtide.server(experiment, "--insecure", out="plain").succeeds()
    client.succeeds()
    assert bowls.point(tmp_path / "run") == bowls.point(tmp_path / "plain") != [0.0]


def test_off_loopback_both_ends_require_tls(fedtide, experiment, certs, tmp_path):
    fedtide.address = everywhere(fedtide)
    fedtide.server(experiment).refuses("requires TLS", "fedtide certs init", "--insecure")
    assert not (tmp_path / "run").exists()
    fedtide.client(experiment, "0").refuses("requires TLS", "--certs", "--insecure")
    fedtide.server(experiment, "--insecure", "--certs", certs / "server").refuses("contradict")


def test_plain_text_and_tls_do_not_meet(fedtide, experiment, certs):
    with listening(fedtide, certs):
        fedtide.client(experiment, "0").refuses("requires TLS", "--certs")
    with listening(fedtide, None) as plain:
        fedtide.client(experiment, "0", "--certs", certs / "clients/0").refuses("does not use TLS")
        assert plain.grid.traffic.sent == 0


def test_a_server_of_another_authority_is_refused(fedtide, experiment, certs, tmp_path):
    with listening(fedtide, make_certs(tmp_path / "other")):
        client = fedtide.client(experiment, "0", "--certs", certs / "clients/0")
        client.refuses("certificate of the server", "another certificate authority")


def test_a_server_under_another_name_is_refused(fedtide, experiment, certs):
    fedtide.address = everywhere(fedtide)
    with listening(fedtide, certs):
        client = fedtide.client(experiment, "0", "--certs", certs / "clients/0")
        client.refuses("not for the host name 0.0.0.0", "--host")


def test_a_server_whose_certificate_expires_is_refused_and_cannot_restart(fedtide, experiment, tmp_path):
    certs = make_certs(tmp_path / "certs", "0", server_days=3 / 86_400)
    end = Identity.load(certs / "server", "server").certificate.not_valid_after_utc.timestamp()
    with listening(fedtide, certs):
        until(lambda: time.time() > end + 1)
        client = fedtide.client(experiment, "0", "--certs", certs / "clients/0")
        client.refuses("certificate of the server", "has expired", "renew --server")
    fedtide.server(experiment, "--certs", certs / "server").refuses("server's certificate", "expired on")


def test_a_client_whose_certificate_has_expired_is_told_so(fedtide, experiment, tmp_path):
    certs = make_certs(tmp_path / "certs", "0", client_days=-0.5)
    client = fedtide.client(experiment, "0", "--certs", certs / "clients/0")
    client.refuses("client's certificate", "expired on", "fedtide certs renew")


def test_a_stream_ends_when_its_certificate_expires(fedtide, tmp_path):
    certs = make_certs(tmp_path / "certs", "0", client_days=4 / 86_400)
    with listening(fedtide, certs), stream(fedtide.address, certs / "clients/0") as bare:
        assert bare.send(hello("0")).receive().HasField("welcome")
        assert "expired on" in bare.receive().close.reason


def test_the_server_itself_turns_away_foreign_and_expired_certificates(fedtide, certs, tmp_path):
    """A real client would notice these in its own files, and not even try."""
    with Store.open(certs) as store:
        [expired] = store.add([ClientGroup("1", ["1"])], days=-0.5)
    authority = Identity.load(certs / "server", "server").authority
    with listening(fedtide, certs) as server:
        for folder in make_certs(tmp_path / "other", "1") / "clients/1", expired.folder:
            own = read(folder / "client.crt", x509.load_pem_x509_certificate)
            identity = Identity(folder, "client", authority, own)
            with stream(fedtide.address, identity) as bare, pytest.raises(grpc.RpcError):
                bare.send(hello("1")).receive()
        assert server.grid.get_node_ids() == []


def test_a_client_whose_clock_hides_the_expiry_is_still_told(fedtide, tmp_path, monkeypatch):
    certs = make_certs(tmp_path / "certs", "0", client_days=-0.5)
    monkeypatch.setattr(Identity, "check_dates", lambda _: None)
    with listening(fedtide, certs) as server, pytest.raises(InputError, match="clocks of both machines"):
        Connection(
            ClientApp(), ClientOptions(server.address, ["0"], certs / "clients/0", give_up_after=60)
        ).run()


def test_a_client_outlasts_a_restart_of_a_tls_server(fedtide, experiment, certs):
    client = fedtide.client(experiment, "0", "--certs", certs / "clients/0")
    client.says("Waiting for the server")
    with suppress(InterruptedError), listening(fedtide, certs) as server:
        until(server.grid.get_node_ids)
        raise InterruptedError
    with listening(fedtide, certs) as server:
        until(lambda: server.grid.get_node_ids() or not client.running)
    client.succeeds()


def test_a_certificate_speaks_for_its_own_ids_only(fedtide, experiment, certs):
    fedtide.client(experiment, "1", "--certs", certs / "clients/0").refuses("may not speak for client 1")
    servers_own = Identity.load(certs / "server", "server")
    with listening(fedtide, certs) as server:
        for identity, claim in (
            (certs / "clients/0", hello("1")),
            (certs / "clients/0", hello("0", "1")),
            (certs / "clients/0", hello("1", idle=True)),
            (servers_own, hello("1")),
        ):
            with stream(fedtide.address, identity) as bare:
                closing = bare.send(claim).receive().close
            assert closing.cause == Close.REFUSED
            assert "may not speak for client 1" in closing.reason
        assert server.grid.get_node_ids() == []


def test_withdrawal_and_renewal_take_effect_on_a_running_server(fedtide, certs, tmp_path):
    experiment = bowls.write(tmp_path, CENTRES, rounds=100_000, server={"round_seconds": 0.05})
    server = fedtide.server(experiment, "--certs", certs / "server")
    others = fedtide.client(experiment, "1,2", "--certs", certs / "clients/1+2")
    shutil.copytree(certs / "clients/0", stolen := tmp_path / "stolen")
    thief = fedtide.client(experiment, "0", "--certs", stolen)

    def last_counted():
        return {id for record in fedtide.ledger()[-1:] for id in record["weights"]}

    until(lambda: last_counted() == {"0", "1", "2"})
    fedtide("certs", "withdraw", "--id", "0").succeeds()
    thief.refuses("has been withdrawn")
    until(lambda: last_counted() == {"1", "2"})

    fedtide("certs", "renew", "--id", "0").succeeds()
    fedtide.client(experiment, "0", "--certs", stolen).refuses("has been withdrawn")
    fedtide.client(experiment, "0", "--certs", certs / "clients/0")
    until(lambda: last_counted() == {"0", "1", "2"})
    assert server.running
    assert others.running


def test_an_old_or_damaged_list_lets_nobody_back_in(fedtide, certs, caplog):
    path = certs / "server/withdrawn.crl"
    before = path.read_bytes()
    with listening(fedtide, certs), stream(fedtide.address, certs / "clients/0") as idle:
        assert idle.send(hello("0", idle=True)).receive().HasField("welcome")
        fedtide("certs", "withdraw", "--id", "0").succeeds()
        assert "withdrawn" in idle.receive().close.reason
        path.write_bytes(before[:50])
        until(lambda: "is damaged" in caplog.text)
        path.write_bytes(before)
        with stream(fedtide.address, certs / "clients/0") as bare:
            assert "withdrawn" in bare.receive().close.reason


def test_a_client_can_give_up_on_a_server_that_never_comes(fedtide, experiment):
    client = fedtide.client(experiment, "0", "--give-up-after", "0.1")
    assert client.wait() == 1
    assert "No server has answered" in client.output


@pytest.fixture
def _as_another_user(monkeypatch):
    """To whichever end runs in this process, every socket now belongs to somebody else."""
    monkeypatch.setattr(local_peers, "_users_sockets", lambda port: iter(()))


@pytest.mark.usefixtures("_as_another_user")
def test_without_certificates_the_server_admits_another_user_only_if_it_is_insecure(fedtide, experiment):
    with listening(fedtide, None) as server:
        fedtide.client(experiment, "0", "--insecure").refuses("only processes of its own user", "--insecure")
        assert server.grid.traffic.sent == 0
    with GrpcServer(Address.parse(fedtide.address), ["0"], insecure=True), stream(fedtide.address) as bare:
        assert bare.send(hello("0")).receive().HasField("welcome")


@pytest.mark.usefixtures("_as_another_user")
def test_without_certificates_a_client_works_for_another_user_only_if_it_is_insecure(fedtide, experiment):
    server, address = fedtide.server(experiment, "--insecure"), Address.parse(fedtide.address)
    server.says("Listening")
    with pytest.raises(InputError, match=r"not a process of this user.*--insecure"):
        run_client(load_experiment(experiment), ClientOptions(address, list("012")))
    assert "joined" not in server.output
    run_client(load_experiment(experiment), ClientOptions(address, list("012"), insecure=True))
    server.succeeds()


def signed_by_hand(certs, id):
    """A client's folder with a certificate of which the authority has no copy."""
    key = load_pem_private_key((certs / "authority/ca.key").read_bytes(), None)
    signer = Signer(key, read(certs / "authority/ca.crt", x509.load_pem_x509_certificate))
    own_key = new_key()
    certificate = signer.issue("client", own_key.public_key(), [client_name([id])], 1, generation=0)
    folder = shutil.copytree(certs / "clients/0", certs.parent / f"by-hand-{id}")
    (folder / "client.crt").write_bytes(certificate.public_bytes(Encoding.PEM))
    (folder / "client.key").write_bytes(
        own_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return folder


@pytest.mark.parametrize(("id", "readmit"), [("0", "renew"), ("3", "add")])
def test_a_withdrawn_id_is_shut_out_whoever_signed_its_certificate(fedtide, certs, id, readmit):
    folder = signed_by_hand(certs, id)
    with GrpcServer(Address.parse(fedtide.address), list("0123"), certs=certs / "server") as server:
        with stream(fedtide.address, folder) as bare:
            assert bare.send(hello(id)).receive().HasField("welcome")
            if unlisted := ["--unlisted"] * (id == "3"):
                fedtide("certs", "withdraw", "--id", id).refuses("--unlisted")
            fedtide("certs", "withdraw", "--id", id, *unlisted).succeeds()
            assert "withdrawn" in bare.receive().close.reason
        assert server.grid.revoked_clients() == [id]
        assert "is complete" in fedtide("certs", "init", "--id", id, "--keep").succeeds()
        fedtide("certs", readmit, "--id", id).succeeds()
        for own, answer in (folder, "close"), (certs / "clients" / id, "welcome"):
            with stream(fedtide.address, own) as bare:
                assert bare.send(hello(id)).receive().HasField(answer)
        assert not server.grid.revoked_clients()
