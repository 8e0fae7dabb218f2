"""What the server makes of the sites' answers."""

import json

import pytest

from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Hello, Offer, SiteState
from fedtide_server.roster.offer import StudyOffer
from fedtide_server.transport.grpc.server import GrpcServer
from support import bowls
from support.scripted import ScriptedRun
from support.wire import channel, hello, make_certs


def offer_in(run, study="hash", problem=""):
    return StudyOffer(study, b"document", problem, ["a", "b", "c"], run)


def answer(offer, id, name, study="hash", reason=""):
    return offer.poll(SiteState(hello=Hello(clients=[id]), study=study, answer=name, reason=reason))


def test_answers_outlast_the_server_but_count_only_for_their_own_study(tmp_path):
    offer = offer_in(tmp_path)
    offer.note_clients(["c"])
    assert not (tmp_path / "answers.json").exists()
    answer(offer, "a", "REFUSED", reason="No.")
    answer(offer, "b", "APPROVED", study="another")
    assert offer.answers == offer_in(tmp_path).answers == {"a": "refused", "b": "unanswered", "c": "approved"}
    assert json.loads((tmp_path / "answers.json").read_text())["reasons"] == {"a": "No."}
    assert offer_in(tmp_path, "another").answers == {}


def test_the_offer_follows_the_roster(tmp_path):
    offer = offer_in(tmp_path)
    assert not answer(offer, "a", "APPROVED").finished
    (tmp_path / "roster.jsonl").write_text('{"add": ["d"]}\n{"remove": ["a"]}\n')
    assert answer(offer, "a", "APPROVED").finished
    assert list(offer.answers) == ["b", "c", "d"]


def test_both_sides_hear_why_a_study_cannot_be_offered(tmp_path, caplog):
    assert "Too large." in answer(offer_in(tmp_path, problem="Too large."), "a", "UNANSWERED").refusal
    assert "Too large." in caplog.text


@pytest.mark.parametrize(
    ("holder", "id", "words"),
    [("a", "a", ""), ("a", "b", "may not speak"), ("z", "z", "roster has no"), (None, "a", "with --certs")],
)
def test_only_the_holder_of_a_members_certificate_is_given_the_study(tmp_path, holder, id, words):
    certs = make_certs(tmp_path / "certs", "a", "z")
    with (
        GrpcServer(
            Address("127.0.0.1", 0), "abc", certs=holder and certs / "server", sites=offer_in(tmp_path)
        ) as server,
        channel(server.address, holder and certs / "clients" / holder) as line,
    ):
        poll = line.unary_unary("/fedtide.v1.Fleet/Poll", SiteState.SerializeToString, Offer.FromString)
        offer = poll(SiteState(hello=hello(id).hello, fetch=True), timeout=60)
    assert words in offer.refusal
    assert offer.document == (b"" if words else b"document")


@pytest.mark.parametrize(("answer", "waits"), [("approved", True), ("refused", False)])
def test_a_run_does_not_wait_for_a_site_that_has_left_it(tmp_path, answer, waits):
    run = ScriptedRun(bowls.experiment([[0.0], [1.0]], server={"patience": 1000.0}), tmp_path / "run")
    run.grid.answers = {"1": answer}
    run.grid.at(3.5, lambda: run.grid.disconnect("1"))
    run.run()
    assert (run.grid.now > 1000) == waits
