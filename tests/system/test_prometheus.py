"""The server's metrics page. tests/deploy/test_compose.py has a real Prometheus scrape a live run."""

import signal

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from fedtide_server.ledger.record import RoundRecord
from fedtide_server.monitoring.prometheus import MOST_NAMED, Metrics
from support import bowls, free_address
from support.prometheus import get, promtool


def final_page(fedtide, clients):
    experiment = bowls.write(fedtide.folder, [[float(n)] for n in range(clients)], rounds=4)
    address = free_address()
    run = fedtide("simulate", experiment, "--out", clients, "--metrics", address, "--linger", "inf")
    run.says("final metrics stay up")
    page = get(address)
    run.signal(signal.SIGTERM)
    run.succeeds()
    return page


def series(page):
    families = text_string_to_metric_families(page)
    return {(s.name, *s.labels.items()): s.value for family in families for s in family.samples}


def test_the_final_page_passes_promtool_and_has_the_same_series_for_any_roster(fedtide):
    few, many = final_page(fedtide, 2), final_page(fedtide, 60)
    promtool("check", "metrics", text=many)
    values = series(many)
    assert values.keys() == series(few).keys()
    assert all(name.startswith("fedtide_") for name, *_ in values)
    assert values[("fedtide_rounds_total",)] == 4
    assert values[("fedtide_clients_replied_total",)] == 4 * 60
    assert values[("fedtide_loss", ("model", "last"))] == fedtide.ledger("60")[-1]["metrics"]["loss"]


def test_a_busy_metrics_port_is_named(fedtide):
    experiment = bowls.write(fedtide.folder, [[0.0]])
    address = free_address()
    fedtide.client(experiment, "0", "--metrics", address.split(":")[1]).says(f"http://{address}/metrics")
    fedtide.server(experiment, "--metrics", address).refuses(address, "--metrics")


def test_clients_that_are_set_aside_are_named_as_text_and_within_a_bound():
    metrics, awkward = Metrics(), 'a"} 7\\n{{b}}'

    def named(*ids):
        metrics(RoundRecord(1, [], {}, {}, 0, [], [], 0.1, 1, 0.0, set_aside=list(ids)))
        values = series(generate_latest(metrics.registry).decode())
        assert values[("fedtide_clients_set_aside",)] == len(ids)
        return {key[1][1]: value for key, value in values.items() if key[0] == "fedtide_set_aside"}

    assert named(awkward, "007") == {awkward: 1, "007": 1}
    promtool("check", "metrics", text=generate_latest(metrics.registry).decode())
    assert len(named(*map(str, range(1000)))) == MOST_NAMED
    assert named("007") == {"007": 1}
    assert named() == {}
