// The page's switches, and the charts that each redraws.
"use strict";

const SPANS = { whole: "Whole run", close: "Last rounds" };
const view = { metric: report.metrics[0] ?? "", x: "round", span: "whole", hidden: new Set(), group: null, picture: "whole", values: 0, siteMetric: "gain" };
const zooms = {
  curves: new Zoom(["last", "averaged"], showCurves),
  picture: new Zoom(["picture"], showPicture),
  values: new Zoom(["values"], showValues),
  weights: new Zoom(["weights"], () => view.group.realised && drawWeights(view.group, zooms.weights)),
  ...(byId("gains") && { gains: new Zoom(["gains"], showSites) }),
};

function choose(buttons, chosen, onChoice) {
  const press = (place) => buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === place));
  buttons.forEach((button, place) => button.addEventListener("click", () => { press(place); onChoice(place); }));
  press(chosen);
}

// Buttons that set one key of `view`. What they show then has other axes, so its zoom ends.
function switcher(options, key, zoom) {
  const keys = Object.keys(options), buttons = keys.map((own) => element("button", { type: "button" }, options[own]));
  choose(buttons, keys.indexOf(String(view[key])), (place) => { view[key] = keys[place]; zoom.set({}); });
  return element("span", { className: "switch", hidden: keys.length < 2 && key !== "values" }, ...buttons);
}

function showCurves() {
  const { metric } = view, shown = report.groups.filter((group) => !view.hidden.has(group));
  const thinned = report.groups.some((group) => group.curves[metric]?.close && group.curves[metric].whole.width > 1);
  const span = thinned ? view.span : "whole", x = span === "close" ? "round" : view.x;
  spans.hidden = !thinned;
  // The same rounds lie far apart in time and steps for different runs.
  axes.hidden = span === "close";
  const charts = Object.entries({ last: metric, averaged: `averaged_${metric}` })
    .filter(([id, name]) => id === "last" || report.groups.some((group) => group.curves[name]))
    .map(([id, name]) => ({
      id,
      lines: shown.map((group) => ({ group, series: group.curves[name]?.[span] })).filter(({ series }) => series),
      missing: shown.filter((group) => !group.curves[name]?.[span]),
    }));
  byId("averaged").parentElement.hidden = charts.length < 2;
  byId("last-caption").textContent = metric === "train_loss" ? "On the clients that replied" : "Last model";
  const lines = charts.flatMap((chart) => chart.lines);
  const width = greatest([1, ...lines.map(({ series }) => series.width)]);
  const over = [lines.some(({ group }) => group.seeds > 1) && "the seeds", width > 1 && `spans of up to ${count(width)} rounds`].filter(Boolean);
  const changes = x !== "round" ? [] : shown.flatMap((group) => (group.changes ?? [])
    .map(({ round, text }) => ({ round, text: report.groups.length > 1 ? `${text} (${group.label})` : text })));
  byId("curve-note").textContent = [
    over.length ? `Each point is the mean over ${over.join(" and ")}. The band reaches from the lowest value to the highest.` : "",
    changes.length ? "A dotted line marks a change of the roster or of settings." : "",
  ].join(" ").trim();
  const xaxis = { title: title(axisTitle(x, lines)), range: spanOf(lines, x), whole: x !== "time" }, yaxis = valueAxis(metric, lines.map(({ series }) => series));
  // Hiding a curve must not turn a logarithmic axis into a linear one under the zoom.
  view.valueAxis = zooms.curves.ranges.yaxis ? view.valueAxis : yaxis;
  return Promise.all(charts.map(({ id, lines, missing }) => drawCurves(id, lines, { metric, x, xaxis, yaxis: view.valueAxis, changes, missing }, zooms.curves)));
}

function showPicture() {
  if (!view.group.pictures) return null;
  const { group } = view, picture = group.pictures[view.picture], codes = new Set(cellsOf(picture));
  const states = [...Object.keys(SHADED_STATES), ...report.other_states.filter((_, place) => codes.has(report.levels ** 3 + place))];
  byId("picture-key").replaceChildren(...states.map((state) => element("span", {}, element("i", { style: `background: var(${stateColour(state)})` }), state)));
  const blends = [picture.width > 1 && `${count(picture.width)} rounds`, group.clients_a_row > 1 && `${count(group.clients_a_row)} clients`].filter(Boolean);
  byId("picture-note").textContent = blends.length ? `Each cell averages ${blends.join(" and ")}. Those in the strongest colour were asked most.` : "";
  return drawPicture(group, picture, states, zooms.picture);
}

function showValues() {
  const { group } = view, chosen = group.values?.[view.values];
  byId("values").parentElement.hidden = !chosen;
  if (!chosen) return null;
  byId("values-note").textContent = [
    chosen[0].startsWith("held-out") ? "The ledger has this only for the clients with the highest loss." : "",
    / (age|delay) /.test(chosen[0]) ? "In rounds." : "",
    group.clients_a_row > 1 ? `A point is the largest of ${count(group.clients_a_row)} clients.` : "",
  ].join(" ").trim();
  return drawValues(group, chosen, zooms.values);
}

function showSites() {
  const { group, siteMetric: metric } = view, sites = scoredSites(group);
  const calibrated = [["all sites", group.sites.pooled], ...sites.map((site) => [`client ${site.id}`, site])].filter(([, own]) => own.calibration?.delivered?.length);
  const select = byId("calibration-site"), chosen = Math.max(0, calibrated.findIndex(([name]) => name === select.selectedOptions[0]?.textContent));
  select.replaceChildren(...calibrated.map(([name], place) => element("option", { selected: place === chosen }, name)));
  byId("calibration").parentElement.hidden = !calibrated.length;
  byId("gains").parentElement.hidden = !sites.length;
  if (calibrated.length) drawCalibration(calibrated[chosen][1].calibration);
  if (!sites.length) return null;
  byId("gains-caption").firstChild.textContent = siteMetrics(group).includes("gain") ? "Each site against training alone" : "Each site's results";
  byId("gains-note").textContent = [
    metric === "gain" ? "The gain is the loss of training alone minus the model's, on the same held-out examples. A line wholly left of 0 shows harm." : "",
    sites.some((site) => site.intervals) ? "The lines are 95% intervals." : "",
    sites.length > MOST_LABELLED ? "Zoom in to see every name." : "",
  ].join(" ").trim();
  return drawSites(group, metric, zooms.gains);
}

function prepareRounds(group, before) {
  const { close, whole } = group.pictures, measurement = group.values.findIndex(([name]) => name === before?.values?.[view.values]?.[0]);
  Object.assign(view, { values: Math.max(measurement, 0), picture: close && group.cycle && whole.width >= group.cycle ? "close" : "whole" });
  byId("picture-controls").replaceChildren(...(close ? [switcher(SPANS, "picture", zooms.picture)] : []));
  byId("values-controls").replaceChildren(switcher({ ...group.values.map(([name]) => name) }, "values", zooms.values));
  for (const id of ["weights", "imbalance"]) byId(id).parentElement.hidden = !group.realised;
  byId("weights-note").textContent = [
    group.memory ? "Each client's share of what moved the model over the whole run, through its replies and what the server remembers of them." : "Each client's share of what moved the model over the whole run.",
    group.clients_a_row > 1 ? `A bar is the mean of ${count(group.clients_a_row)} clients. The table below has each one.` : "",
  ].join(" ");
}

// Every section about one run has its own tabs, which all choose the same run.
function showGroup(place) {
  const group = report.groups[place], before = view.group, metrics = siteMetrics(group);
  Object.assign(view, { group, siteMetric: metrics.includes(view.siteMetric) ? view.siteMetric : metrics[0] });
  for (const tabs of document.querySelectorAll(".tabs")) [...tabs.children].forEach((tab, at) => tab.setAttribute("aria-pressed", at === place));
  for (const part of document.querySelectorAll("[data-group]")) part.hidden = Number(part.dataset.group) !== place;
  byId("rounds").hidden = !group.pictures;
  if (group.pictures) prepareRounds(group, before);
  byId("gains-controls")?.replaceChildren(switcher(Object.fromEntries(metrics.map((key) => [key, key.replaceAll("_", " ")])), "siteMetric", zooms.gains));
  Object.entries(zooms).forEach(([name, zoom]) => name === "curves" || zoom.set({}));
  if (group.realised) drawImbalance(group);

  const names = (group.views ??= viewsOf(group)).map(({ name }) => name), buttons = names.map((name) => element("button", { type: "button" }, name));
  Object.assign(listing, { sort: null, view: Math.max(0, names.indexOf(before?.views[listing.view].name)) });
  choose(buttons, listing.view, (chosen) => { listing.view = chosen; drawTable(group); });
  byId("client-views").replaceChildren(element("span", { className: "switch", hidden: names.length < 2 }, ...buttons));
  drawTable(group);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (document.documentElement.style.colorScheme || (prefersDark.matches ? "dark" : "light")) === "dark";
const labelThemeButton = () => { byId("theme").textContent = isDark() ? "Light theme" : "Dark theme"; };

function redrawAll() {
  labelThemeButton();
  Object.values(zooms).forEach((zoom) => zoom.redraw());
  if (view.group.realised) drawImbalance(view.group);
}

const axes = switcher({ round: "by round", steps: "by local steps", time: "by time" }, "x", zooms.curves);
const spans = switcher(SPANS, "span", zooms.curves);
const metrics = Object.fromEntries(report.metrics.map((metric) => [metric, metricLabel(metric)]));
byId("curve-controls").append(switcher(metrics, "metric", zooms.curves), spans, axes, zooms.curves.controls);
[...byId("legend").children].forEach((button, place) => button.addEventListener("click", () => {
  const group = report.groups[place], shown = view.hidden.delete(group);
  if (!shown) view.hidden.add(group);
  button.setAttribute("aria-pressed", shown);
  showCurves();
}));
// A run under privacy may have no curve at all.
byId("curves").hidden = !report.metrics.length;
if (report.metrics.length) showCurves();
else delete zooms.curves;

byId("gains-caption")?.append("");
for (const id of ["picture", "values", "weights", "gains"]) byId(id)?.parentElement.querySelector("figcaption").append(zooms[id].controls);
for (const id of ["imbalance", "calibration"]) if (byId(id)) leaveSwipesToPage(id);
byId("calibration-site")?.addEventListener("change", showSites);
byId("client-search").addEventListener("input", () => drawTable(view.group));
byId("client-more").addEventListener("click", () => { listing.rows *= 12; drawTable(view.group); });
for (const tabs of document.querySelectorAll(".tabs")) {
  [...tabs.children].forEach((tab, place) => tab.addEventListener("click", () => {
    // The sections above change their height too.
    const top = tab.getBoundingClientRect().top;
    showGroup(place);
    scrollBy(0, tab.getBoundingClientRect().top - top);
  }));
}
const examined = report.groups.filter((group) => group.clients);
showGroup(report.groups.indexOf(examined.find((group) => group.advised) ?? examined[0]));

// Pointing at a part of a time bar, or tapping it, marks its value under the bar.
for (const spent of document.querySelectorAll(".spent")) {
  const values = [...spent.querySelector(".key").children];
  [...spent.querySelector(".bar").children].forEach((part, place) => part.addEventListener("mouseenter", () => values.forEach((value, at) => value.classList.toggle("pointed", at === place))));
}

let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth && !isPrinting()) redrawAll();
  drawnWidth = innerWidth;
});
for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    const printing = document.documentElement.classList.toggle("printing", event === "beforeprint");
    for (const details of document.querySelectorAll("details")) [details.wasOpen, details.open] = [details.open, printing || details.wasOpen];
    drawTable(view.group);
    redrawAll();
  });
}

labelThemeButton();
prefersDark.addEventListener("change", redrawAll);
byId("theme").addEventListener("click", () => {
  document.documentElement.style.colorScheme = isDark() ? "light" : "dark";
  redrawAll();
});
