// The page's switches, and the charts that each redraws.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const SPANS = { whole: "Whole run", close: "Last rounds" };
const view = { metric: report.metrics[0], x: "round", span: "whole", hidden: new Set() };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function choose(buttons, chosen, onChoice) {
  const press = (place) => buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === place));
  buttons.forEach((button, place) => button.addEventListener("click", () => { press(place); onChoice(place); }));
  press(chosen);
}

function switcher(options, chosen, onChoice) {
  const keys = Object.keys(options), buttons = keys.map((key) => element("button", { type: "button" }, options[key]));
  choose(buttons, keys.indexOf(chosen), (place) => onChoice(keys[place]));
  return element("span", { className: "switch", hidden: keys.length < 2 }, ...buttons);
}

function showKey(id, colours) {
  byId(id).replaceChildren(...colours.map(([name, colour]) => element("span", {}, element("i", { style: `background: ${colour}` }), name)));
}

function showCurves() {
  const thinned = report.groups.some((group) => group.curves[view.metric]?.close && group.curves[view.metric].whole.width > 1);
  const span = thinned ? view.span : "whole";
  spans.hidden = !thinned;
  // The same rounds lie far apart in time and steps for different runs.
  axes.hidden = span === "close";
  const [last, averaged] = [view.metric, `averaged_${view.metric}`].map((name) => report.groups
    .map((group) => ({ group, series: group.curves[name]?.[span] }))
    .filter(({ group, series }) => series && !view.hidden.has(group)));
  byId("averaged").parentElement.hidden = !averaged.length;
  byId("last-caption").textContent = view.metric === "train_loss" ? "On the clients that replied" : "Last model";
  const yaxis = valueAxis(view.metric ?? "", [...last, ...averaged].map(({ series }) => series));
  for (const [id, lines] of Object.entries(averaged.length ? { last, averaged } : { last })) {
    drawCurves(id, lines, span === "close" ? "round" : view.x, yaxis).then(Plotly.Plots.resize);
  }
  const width = Math.max(1, ...last.map(({ series }) => series.width));
  const over = [last.some(({ group }) => group.seeds > 1) && "the seeds", width > 1 && `spans of up to ${count(width)} rounds`].filter(Boolean);
  byId("curve-note").textContent = over.length
    ? `Each point is the mean over ${over.join(" and ")}. The band reaches from the lowest value to the highest.` : "";
}

function showPicture(group, span) {
  const picture = group.pictures[span];
  const blends = [picture.width > 1 && `${count(picture.width)} rounds`, group.clients_a_row > 1 && `${count(group.clients_a_row)} clients`].filter(Boolean);
  byId("picture-note").textContent = blends.length ? `Each cell averages ${blends.join(" and ")}. The darkest were asked most.` : "";
  drawPicture(group, picture, report.levels);
}

function showGroup(place) {
  const group = report.groups[place];
  document.querySelectorAll(".diagnosis").forEach((part, at) => { part.hidden = at !== place; });
  const blurred = group.pictures.close && group.cycle && group.pictures.whole.width >= group.cycle;
  const span = blurred ? "close" : "whole";
  byId("picture-controls").replaceChildren(...(group.pictures.close ? [switcher(SPANS, span, (chosen) => showPicture(group, chosen))] : []));
  showPicture(group, span);
  byId("weights-note").textContent = [
    group.memory ? "Each client's share of all steps, through its replies and what the server remembers of them." : "Each client's share of all the weight that moved the model.",
    group.clients_a_row > 1 ? `A bar is the mean of ${count(group.clients_a_row)} clients.` : "",
  ].join(" ");
  drawWeights(group);
  drawImbalance(group);
}

const setting = (key) => (value) => { view[key] = value; showCurves(); };
const axes = switcher({ round: "by round", steps: "by local steps", time: "by time" }, view.x, setting("x"));
const spans = switcher(SPANS, view.span, setting("span"));
const metrics = Object.fromEntries(report.metrics.map((metric) => [metric, metricLabel(metric)]));
byId("curve-controls").append(switcher(metrics, view.metric, setting("metric")), spans, axes);
[...byId("legend").children].forEach((button, place) => button.addEventListener("click", () => {
  const group = report.groups[place], shown = view.hidden.delete(group);
  if (!shown) view.hidden.add(group);
  button.setAttribute("aria-pressed", shown);
  showCurves();
}));
showCurves();

const started = report.groups.filter((group) => group.pictures);
const first = report.groups.indexOf(started.find((group) => group.advised) ?? started[0]);
showKey("picture-key", Object.entries(STATES).map(([state, colour]) => [state, rgb(colour)]));
choose([...byId("tabs").children], first, showGroup);
showGroup(first);

const phases = Object.keys(PHASES).filter((phase) => started.some((group) => group.seconds[phase] > 0));
showKey("time-key", phases.map((phase) => [phase, PHASES[phase]]));
drawTime(started, phases);
