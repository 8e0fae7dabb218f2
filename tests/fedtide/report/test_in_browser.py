"""The report in headless Chromium."""

import pytest

from fedtide.report import write_report
from support import free_address
from support.browser import chromium
from support.ledgers import shifts, write_run

CLIENTS = ["</script><b>x", "<a href='y'>%{y}", "&lt;<br>", "<img src=z>"]
LABEL = "<img src=w> %{x}"
CLICK_EVERYTHING = """(async () => {
    for (const button of document.querySelectorAll("main .switch button, .legend button")) {
        button.click();
        await new Promise((done) => setTimeout(done));
    }
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    def metrics(record):
        loss = 1 / record["round"] + record["round"] % 10 / 50
        return {"metrics": {"loss": loss, "averaged_loss": loss / 2}, "train_loss": loss}

    folder, tables = tmp_path_factory.mktemp("runs"), {"rounds": 700, "clients": {"names": CLIENTS}}
    for label, seed, rounds in (LABEL, 0, 700), (LABEL, 1, 700), ("short", 0, 1), ("unstarted", 0, 0):
        write_run(folder / label / f"seed-{seed}", shifts(rounds, 4, 2, 5), 1, seed, tables, metrics)
    return write_report([folder])


def test_the_report_draws_names_as_text_with_no_error_and_no_request(browser, page):
    browser.open(page, width=390)

    def texts(selector):
        return browser.evaluate(f"[...document.querySelectorAll('{selector}')].map(e => e.textContent)")

    for chart in (
        "#last .js-line",
        "#averaged .js-line",
        "#picture image",
        "#weights .point",
        "#imbalance .point",
    ):
        assert texts(chart), chart
    assert texts("#picture .ytick text") == texts("#weights .xtick text") == CLIENTS
    assert texts("#time .ytick text")[0] == texts("#legend button")[0] == LABEL
    browser.evaluate("Plotly.Fx.hover('weights', [{curveNumber: 0, pointNumber: 1}])")
    assert CLIENTS[1] in texts("#weights .hovertext")[0]
    assert texts("img, .ytick a, .hovertext a") == []
    assert browser.evaluate("document.documentElement.scrollWidth") == 390
    browser.evaluate(CLICK_EVERYTHING)
    assert (browser.errors, browser.requests) == ([], [])


def test_the_check_sees_an_error_and_a_request(browser, tmp_path):
    url = f"http://{free_address()}/pixel.png"
    (faulty := tmp_path / "faulty.html").write_text(f"<img src='{url}'><script>missing()</script>")
    browser.open(faulty)
    assert browser.requests == [url]
    assert "missing is not defined" in str(browser.errors)
