// What all charts share: the theme's colours, users' text, and zooming.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const greatest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const isPrinting = () => document.documentElement.classList.contains("printing");
const formatValue = (metric, value) => (metric.endsWith("accuracy") ? `${(100 * value).toFixed(1)}%` : formatNumber(value, 3));
const formatNumber = (value, digits) => (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e9)
  ? Number(value.toPrecision(digits)).toExponential() : value.toLocaleString("en", { maximumSignificantDigits: digits }));
// The least distance between the labels of an axis, and the width of a digit, in pixels.
const LINE = 18, DIGIT = 8;
const title = (text) => ({ text, standoff: 8, font: { size: 12 } });

// Plotly reads tags in its labels, and `%{…}` in its templates. So users' text is escaped and is never in a template.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
// A hover label does not wrap by itself, and must fit a phone.
const wrapped = (text) => (text.match(/.{1,34}$|.{1,34}[, ]|.{1,34}/gsu) ?? []).map(escaped).join("<br>");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The red, green and blue of one of page.css's colours, in the current theme.
function channels(variable) {
  const sample = document.head.appendChild(element("meta", { style: `color: var(${variable})` }));
  const values = getComputedStyle(sample).color.match(/[\d.]+/g).slice(0, 3).map(Number);
  sample.remove();
  return values;
}
const rgb = (values, opacity = 1) => `rgba(${values.map(Math.round)},${opacity})`;
const colour = (variable, opacity) => rgb(channels(variable), opacity);

// The zoom of one chart, or of several that share their axes. Plotly's own reset returns to the ranges that a
// chart had when it was first drawn, so the zoom is kept here, and a reset is a redraw without it.
class Zoom {
  constructor(ids, redraw) {
    Object.assign(this, { ranges: {}, ids, redraw, byTouch: false, watched: new Set() });
    this.resetButton = element("button", { type: "button", className: "reset", disabled: true, onclick: () => this.set({}) }, "Reset zoom");
    this.touchButton = element("button", { type: "button", className: "by-touch", ariaPressed: "false", onclick: () => this.takeTouches(!this.byTouch) }, "Zoom");
    this.controls = element("span", { className: "zoom" }, this.touchButton, this.resetButton);
    ids.forEach((id) => leaveSwipesToPage(id, () => !this.byTouch));
  }

  takeTouches(takes) {
    this.touchButton.ariaPressed = this.byTouch = takes;
  }

  // Ranges are in Plotly's units, which on a logarithmic axis are powers of ten.
  set(ranges) {
    this.ranges = ranges;
    this.resetButton.disabled = !Object.keys(ranges).length;
    if (this.resetButton.disabled) this.takeTouches(false);
    return this.redraw();
  }

  watch(id) {
    if (this.watched.has(id)) return;
    this.watched.add(id);
    byId(id).on("plotly_doubleclick", () => { this.set({}); });
    byId(id).on("plotly_relayout", (change) => {
      const zoomed = ["xaxis", "yaxis"].filter((axis) => Object.keys(change).some((key) => key.startsWith(`${axis}.range`)));
      if (zoomed.length) this.set({ ...this.ranges, ...Object.fromEntries(zoomed.map((axis) => [axis, [...byId(id).layout[axis].range]])) });
    });
  }
}

// Plotly takes every touch for a zoom. A tap still reaches it, as the mouse events that follow.
function leaveSwipesToPage(id, applies = () => true) {
  for (const type of ["touchstart", "touchmove", "touchend"]) {
    byId(id).addEventListener(type, (event) => applies() && event.stopPropagation(), { capture: true, passive: true });
  }
}

// The multiples of the smallest round step, of at least `step`, that lie in a range.
function multiples(low, high, step) {
  const unit = 10 ** Math.floor(Math.log10(step)), nice = unit * [1, 2, 5, 10].find((factor) => factor * unit >= step * (1 - 1e-9));
  const first = Math.ceil(low / nice - 1e-9);
  return Array.from({ length: Math.max(0, Math.floor(high / nice + 1e-9) - first + 1) }, (_, place) => Number(((first + place) * nice).toPrecision(12)) + 0);
}

// Plotly's own ticks crowd together on a logarithmic axis, and fall between the numbers of an axis that is `whole`.
function ownTicks({ type, range, whole }, pixels, across) {
  const low = least(range), high = greatest(range), log = type === "log", label = (value) => formatNumber(value, 12);
  const gap = across ? DIGIT * (label(Math.round(log ? 10 ** high : high)).length + 3) : LINE, step = ((high - low) * gap) / pixels;
  let tickvals = multiples(low, high, Math.max(1, log ? step : 1.1 * step));
  if (log) {
    const decades = multiples(Math.floor(low), Math.ceil(high), 1), inRange = (value) => low - 1e-9 <= Math.log10(value) && Math.log10(value) <= high + 1e-9;
    const each = (digits) => decades.flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`))).filter(inRange);
    // Even steps are closest together at the top.
    if (high - low < 0.8) tickvals = multiples(10 ** low, 10 ** high, Math.max(whole ? 1 : 0, 10 ** high * (1 - 10 ** -Math.max(step, (high - low) / 8))));
    else tickvals = step < 0.3 ? each([1, 2, 5]) : step < 0.47 ? each([1, 3]) : tickvals.map((power) => Number(`1e${power}`));
  }
  return { tickvals, ticktext: tickvals.map(label), tickangle: 0 };
}

function logRange(values) {
  const low = Math.log10(least(values)), high = Math.log10(greatest(values)), room = 0.05 * (high - low) || 0.1;
  return [low - room, high + room];
}

// The chart as a figure that stands by itself, with the caption and the key that the page has beside it.
function exported(chart) {
  const key = (chart.key ?? []).map(({ name, ...look }) => ({ name: wrapped(name), x: [null], y: [null], showlegend: true, ...look }));
  const own = chart.data.map((trace) => ({ ...structuredClone(trace), showlegend: chart.layout.showlegend }));
  const about = chart.closest("#curves") || report.groups.length < 2 ? "" : `, ${view.group.label}`;
  const lines = key.reduce((sum, { name }) => sum + name.split("<br>").length + 0.3, 0);
  return {
    data: [...own, ...key],
    layout: {
      ...structuredClone(chart.layout), width: 1000, height: Math.max(500, chart.clientHeight + 60, 120 + 20 * lines), showlegend: true,
      legend: { x: 1.02, y: 1 }, margin: { l: 20, r: 20, t: 60, b: 20 },
      title: { text: escaped(chart.parentElement.querySelector("figcaption").firstChild.textContent + about), font: { size: 15, color: colour("--ink") } },
    },
  };
}

const EXPORT = {
  name: "toImage", title: "Download plot as a PNG", icon: Plotly.Icons.camera,
  click: (chart) => {
    const figure = exported(chart);
    return Plotly.downloadImage(figure, { format: "png", scale: 2, filename: chart.id, width: figure.layout.width, height: figure.layout.height });
  },
};

// `key` is what the page explains beside the chart, as traces without data. The `depth` of an x axis is the room that its labels may take.
async function draw(id, traces, { key, ...layout }, zoom) {
  const grid = colour("--grid"), paper = colour("--paper"), { clientWidth: width, clientHeight: height } = Object.assign(byId(id), { key });
  if (!width) return;
  const axis = (name, pixels) => {
    const own = { ...structuredClone(layout[name]), ...(zoom?.ranges[name] && { range: [...zoom.ranges[name]], autorange: false }) };
    return {
      automargin: true, ticklabelstandoff: 4, gridcolor: grid, linecolor: grid, zeroline: false, exponentformat: "SI", fixedrange: !zoom,
      ...own, ...((own.type === "log" || own.whole) && ownTicks(own, pixels, name === "xaxis")),
    };
  };
  await Plotly.react(id, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("--soft") },
    width,
    height,
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    margin: { l: 10, r: 10, t: 22, b: 10 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hoverlabel: { bgcolor: paper, bordercolor: colour("--soft"), font: { color: colour("--ink") }, align: "left" },
    ...layout,
    xaxis: axis("xaxis", Math.max(width - 150, 100)),
    yaxis: axis("yaxis", height - 100 - (layout.xaxis.depth ?? 0)),
  }, { displaylogo: false, modeBarButtons: [[EXPORT]], doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false });
  zoom?.watch(id);
}

// Dotted lines at the changes of the roster and of settings. Their marks at the top tell what changed.
function changeMarks(changes) {
  const color = colour("--soft");
  return {
    shapes: changes.map(({ round }) => ({ type: "line", x0: round - 0.5, x1: round - 0.5, yref: "paper", y0: 0, y1: 1, line: { color, width: 1, dash: "dot" } })),
    annotations: changes.map(({ round, text }) => ({
      x: round - 0.5, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, text: "▾", hovertext: wrapped(`Before round ${count(round)}: ${text}`),
    })),
  };
}
