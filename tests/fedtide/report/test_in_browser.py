"""The report in headless Chromium."""

from urllib.parse import unquote

import numpy as np
import pytest

from fedtide.report import write_report
from support import free_address, until
from support.browser import chromium
from support.ledgers import learning_well, shifts, site, with_files, write_run

CLIENTS = ["</script><b>x", "<a href=y>%{y}", "&lt;<br>", "<img src=z>"]
LABEL = "<img src=w> %{x}"
CLICK_EVERYTHING = """(async () => {
    const clicked = new Set();
    const buttons = () => [...document.querySelectorAll("main .switch button, .legend button")];
    for (let button; (button = buttons().findLast((own) => !clicked.has(own))); clicked.add(button)) {
        button.click();
        await new Promise((done) => setTimeout(done));
    }
})()"""

HOSPITALS = [f"hospital-europe-{number:02}" for number in range(1, 15)]
PLOT = "#{} .nsewdrag"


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
    entries = dict(zip(CLIENTS, [site(0.1), site(-0.2), site(0.0), {"missing": "<img src=v>"}], strict=True))
    column = {"<img src=u>": {"missing": 0, "counts": {"<a href=t>": 9}}}
    description = {id: {"rows": 9, "target": "<img src=s>", "columns": column} for id in CLIENTS}
    with_files(folder / LABEL / "seed-0", sites=entries, description=description)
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
    assert texts("#time .name")[0] == texts("#legend button")[0] == LABEL
    browser.evaluate("Plotly.Fx.hover('weights', [{curveNumber: 0, pointNumber: 1}])")
    assert CLIENTS[1] in texts("#weights .hovertext")[0]
    assert texts("#gains .ytick text") == [CLIENTS[1], CLIENTS[2], CLIENTS[0]]
    assert texts("#clients tbody th") == texts("#description thead th")[1:] == CLIENTS
    assert texts("img, main a") == []
    assert browser.evaluate("document.documentElement.scrollWidth") == 390
    browser.evaluate(CLICK_EVERYTHING)
    assert (browser.errors, browser.requests) == ([], [])


def test_a_run_whose_shares_were_not_recorded_has_no_chart_of_them(browser, tmp_path):
    online, remembers = shifts(40, 4, 2, 5), {"remembers_clients": True}
    old = write_run(
        tmp_path / "old",
        online,
        fields=lambda own: learning_well(own) | {"influence": None},
        metadata=remembers,
    )
    browser.open(write_report([old, write_run(tmp_path / "new", online, fields=learning_well)]))
    for label, hidden in ("old", True), ("new", False):
        browser.click("#tabs button", label)
        assert browser.evaluate("document.getElementById('weights').parentElement.hidden") == hidden
    assert browser.texts("#weights .point")
    browser.evaluate(CLICK_EVERYTHING)
    assert browser.errors == []


def test_the_check_sees_an_error_and_a_request(browser, tmp_path):
    url = f"http://{free_address()}/pixel.png"
    (faulty := tmp_path / "faulty.html").write_text(f"<img src='{url}'><script>missing()</script>")
    browser.open(faulty)
    assert browser.requests == [url]
    assert "missing is not defined" in str(browser.errors)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Two runs with the same curves, a worse one, and one whose loss is far above the others'."""

    def fields(scale):
        def of_round(record):
            number = record["round"]
            loss = 1e6 * number if scale is None else scale * (0.05 + 3 / number)
            scores = {"loss": loss, "accuracy": 1 / (1 + loss)}
            added = {"metrics": scores | {f"averaged_{name}": value for name, value in scores.items()}}
            added["norms"] = {id: int(id[-2:]) for id in record["weights"]}
            return added | ({"changes": {"removed": HOSPITALS[-1:]}} if number == 51 else {})

        return of_round

    folder, online = tmp_path_factory.mktemp("grid"), np.ones((100, 14), bool)
    online[50:, -1] = online[:, 0] = False
    for lr, scale in (0.01, 1), (0.02, 1), (0.03, 3), (0.04, None):
        tables = {"clients": {"names": HOSPITALS}, "local": {"lr": lr}}
        write_run(
            folder / f"amplified,strategy.amplification=2,local.lr={lr}",
            online,
            None,
            0,
            tables,
            fields(scale),
        )
    return write_report([folder])


def ranges(browser):
    return browser.evaluate(
        "['last', 'averaged'].map(id => ['xaxis', 'yaxis'].map(axis => byId(id).layout[axis].range))"
    )


def ticks(browser, chart="last"):
    return [float(text.rstrip("%")) for text in browser.texts(f"#{chart} .ytick text")]


def zoom(browser, start=(0.5, 0.7), end=(0.8, 0.9)):
    before = ranges(browser)
    browser.drag(PLOT.format("last"), start, end)
    return until(lambda: (now := ranges(browser))[1] != before[1] and now)


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("width", [390, 1280])
def test_switching_zooming_hiding_resetting_and_swiping(browser, grid, width, theme):
    browser.open(grid, width, theme)
    assert all(text.endswith("%") for text in browser.texts("#last .ytick text"))
    zoom(browser)
    browser.click("#curve-controls button", "loss")
    whole = ranges(browser)
    assert browser.texts("#last .ytitle") == ["loss"]
    assert 10 ** whole[0][1][0] < 0.08 < 9 < 10 ** whole[0][1][1] < 100

    last, averaged = zoomed = zoom(browser)
    assert last == averaged
    assert last[0] == pytest.approx([50, 81], abs=1.5)
    for chart in "last", "averaged":
        assert len(numbers := ticks(browser, chart)) >= 2
        assert 10 ** last[1][0] <= min(numbers) < max(numbers) <= 10 ** last[1][1]
    browser.click("#legend button")
    assert (ranges(browser), len(browser.evaluate("byId('last').data.map(line => line.mode)"))) == (zoomed, 3)
    browser.click("#legend button")
    zoom(browser, (0.4, 0.4), (0.6, 0.5))
    assert len(ticks(browser)) >= 2
    browser.click("#curve-controls .reset")
    assert ranges(browser) == whole
    zoom(browser)
    # Both clicks at once, since a busy machine could take too long between them.
    browser.evaluate("byId('averaged').emit('plotly_doubleclick')")
    assert ranges(browser) == whole

    if width < 600:
        for chart in "last", "picture":
            browser.point(PLOT.format(chart))
            top = browser.evaluate("scrollY")
            browser.drag(PLOT.format(chart), (0.4, 0.9), (0.6, 0.1), touch=True)
            until(lambda top=top: browser.evaluate("scrollY") > top + 50)
        assert (ranges(browser), browser.texts(".reset:enabled")) == (whole, [])

    def brightness(script):
        return np.mean(browser.evaluate(f"{script}.match(/\\d+/g).slice(0, 3).map(Number)"))

    for paper in "getComputedStyle(document.body).backgroundColor", "byId('last').layout.paper_bgcolor":
        assert (brightness(paper) < 60) == (theme == "dark")
        assert (brightness("getComputedStyle(document.querySelector('#last .ytick text')).fill") > 128) == (
            theme == "dark"
        )
    assert browser.texts("#picture .ytick text") == [f"hospital-…{id[-2:]}" for id in HOSPITALS]
    assert browser.texts("#weights .xtick text") == browser.texts("#picture .ytick text")
    edges = "[...document.querySelectorAll('#results :is(th, td)')].map(e => e.getBoundingClientRect().right)"
    assert max(browser.evaluate(edges)) <= browser.evaluate("document.documentElement.scrollWidth") == width
    assert browser.errors == []


def test_a_finger_zooms_once_that_is_switched_on_and_the_theme_keeps_the_zoom(browser, grid):
    browser.open(grid, 390)
    whole = ranges(browser)
    browser.click("#curve-controls .by-touch")
    browser.drag(PLOT.format("last"), (0.2, 0.2), (0.7, 0.7), touch=True)
    zoomed = until(lambda: (now := ranges(browser))[1] != whole[1] and now)
    paper = browser.evaluate("byId('last').layout.paper_bgcolor")
    browser.click("#theme")
    assert browser.evaluate("byId('last').layout.paper_bgcolor") != paper
    assert ranges(browser) == zoomed


def test_curves_that_cannot_be_seen_are_named(browser, grid):
    browser.open(grid)
    browser.click("#curve-controls button", "loss")
    (note,) = browser.texts("#last-note")
    assert note.replace("amplified,strategy.amplification=2,", "").splitlines() == [
        "local.lr=0.01 lies under local.lr=0.02, which is dashed.",
        "local.lr=0.04 is above the axis, and ends at 100,000,000.",
    ]
    browser.click("#legend button")
    assert "lies under" not in browser.texts("#last-note")[0]


def test_hovers_give_the_state_and_the_target(browser, grid):
    browser.open(grid)

    def hovered(chart, across, down, words):
        browser.hover(PLOT.format(chart), across, down)
        return until(lambda: words in (text := "".join(browser.texts(f"#{chart} .hovertext"))) and text)

    # A target is the mean of 1/14 and 1/13, and for the removed client half of 1/14.
    assert hovered("picture", 0.105, 0.02, "europe-01").endswith("target 7.42%round 11: offline")
    assert hovered("picture", 0.105, 0.98, "round 11: asked").endswith(
        "target 3.57%round 11: asked and counted"
    )
    assert hovered("picture", 0.905, 0.98, "round 91").endswith("not on the roster")
    assert hovered("weights", 0.98, 0.8, "europe-14").endswith("realised 3.85%, target 3.57%")
    assert browser.evaluate("byId('values').data[0].y") == [None, *range(2, 15)]
    assert "removed" in browser.evaluate("byId('picture').layout.annotations[0].hovertext")


def test_a_run_with_no_curve_draws_the_rest(browser, tmp_path):
    browser.open(write_report([write_run(tmp_path, shifts(20, 4, 2, 5))]))
    assert browser.texts("#picture .ytick text") == list("0123")
    assert (browser.texts("#curves"), browser.errors) == ([], [])


SITES = [f"clinic-{number:03}" for number in range(299)] + ["Zürich"]
OVERLAPS = """[...document.querySelectorAll(".chart")].flatMap(chart => {
    const labels = [...chart.querySelectorAll(".xtick text, .ytick text, .xtitle, .ytitle, .legendtext")]
        .filter(label => label.checkVisibility({opacityProperty: true}))
        .map(label => [label.textContent, label.getBoundingClientRect()]);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    return labels.flatMap(([text, box], at) => labels.slice(at + 1)
        .filter(([, other]) => meet(box, other)).map(([other]) => [chart.id, text, other]));
})"""


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """300 clients, of which the last is harmed, and a loss that falls by a factor of 40."""

    def fields(record):
        loss = 0.06 + 2.4 / record["round"]
        metrics = {"loss": loss, "averaged_loss": loss, "accuracy": 1 / (1 + loss)}
        norms = {id: 1 + SITES.index(id) / 5 for id in record["weights"]}
        return {"metrics": metrics, "train_loss": loss**3, "norms": norms}

    folder, tables = tmp_path_factory.mktemp("crowd"), {"clients": {"names": SITES}}
    run = write_run(folder / "crowd", shifts(700, 300, 3, 5), 4, tables=tables, fields=fields)
    with_files(run, sites={id: site(-0.3 if id == "Zürich" else n / 1000) for n, id in enumerate(SITES)})
    return write_report([run])


@pytest.mark.parametrize("width", [390, 1280])
def test_one_client_of_300_is_found_by_searching_and_by_sorting(browser, crowd, width):
    browser.open(crowd, width)
    assert browser.texts("#clients tbody th") == SITES[:25]
    browser.click("#client-views button", "Against training alone")
    for first in "Zürich", "clinic-298":
        browser.click("#clients th button", "gain")
        assert browser.texts("#clients tbody th")[0] == first
    browser.type("#client-search", " ZURICH")
    assert browser.texts("#clients tbody :is(th, td)")[:3] == ["Zürich", "⚠ worse", "-0.3 -0.35 to -0.25"]
    browser.type("#client-search", "clinic-217")
    browser.click("#client-views button", "Participation")
    assert browser.texts("#clients tbody :is(th, td)")[:2] == ["clinic-217", "0.333%"]
    browser.type("#client-search", "clinic")
    browser.click("#client-more")
    assert len(browser.texts("#clients tbody tr")) == 299
    assert browser.texts("#gains .ytick text")[0] == "Zürich"
    assert all("to " in tick for tick in browser.texts("#picture .ytick text, #weights .xtick text"))
    assert (browser.evaluate("document.documentElement.scrollWidth"), browser.errors) == (width, [])


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("name", ["crowd", "grid"])
def test_no_two_labels_of_a_chart_overlap(browser, request, name, width):
    browser.open(request.getfixturevalue(name), width)
    for button in browser.texts("#curve-controls .switch button"):
        browser.click("#curve-controls button", button)
        assert browser.evaluate(OVERLAPS) == [], button
    browser.click("#curve-controls button", "loss")
    for decades in 0.01, 0.7, 1.3, 2.5, 6, 40:
        browser.evaluate(f"zooms.curves.set({{yaxis: [-1.05, {decades} - 1.05]}})")
        assert len(set(labels := browser.texts("#last .ytick text"))) == len(labels) >= 2
        assert browser.evaluate(OVERLAPS) == [], decades


def test_rounds_are_numbered_whole_and_once(browser, crowd):
    browser.open(crowd)
    for name, chart in ("curves", "last"), ("picture", "picture"):
        browser.evaluate(f"zooms.{name}.set({{xaxis: [341.6, 345.2]}})")
        assert browser.texts(f"#{chart} .xtick text") == ["342", "343", "344", "345"]
    browser.click("#picture-controls button", "Whole run")
    assert browser.evaluate("byId('picture').data[0].customdata[0].at(-1)").startswith("rounds 686 to 700:")


def test_on_a_phone_a_reset_ends_zooming_and_a_tap_shows_a_time(browser, grid):
    browser.open(grid, 390)
    browser.click("#curve-controls .by-touch")
    browser.drag(PLOT.format("last"), (0.2, 0.2), (0.7, 0.7), touch=True)
    until(lambda: browser.texts(".reset:enabled"))
    browser.click("#curve-controls .reset")
    assert browser.texts(".by-touch[aria-pressed=true]") == []
    browser.tap("#time .bar span")
    assert until(lambda: browser.texts("#time .pointed")) == ["training: 40 s, 80%"]


def test_exported_and_printed_charts_keep_their_keys(browser, grid):
    browser.open(grid, theme="dark")
    browser.evaluate(
        "Plotly.downloadImage = (figure) => window.svg = Plotly.toImage(figure, {format: 'svg'})"
    )
    for chart, key in ("last", "local.lr=0.03"), ("picture", "not on the roster"):
        browser.click(f"#{chart} .modebar-btn")
        assert key in unquote(browser.evaluate("svg")).partition('class="legend"')[2]
    look = """addEventListener("beforeprint", () => (window.printed = [
        getComputedStyle(document.querySelector("#legend i")).printColorAdjust,
        byId("last").layout.paper_bgcolor, byId("picture").layout.width]))"""
    browser.evaluate(look)
    browser.call("Page.printToPDF")
    assert browser.evaluate("printed") == ["exact", "rgba(255,255,255,1)", 670]
    assert browser.evaluate("byId('picture').layout.width") > 1000
