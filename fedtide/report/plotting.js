// What all charts share: the theme's colours, users' text, and zooming.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const greatest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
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
    const touchButton = element("button", { type: "button", className: "by-touch", ariaPressed: "false" }, "Zoom");
    touchButton.onclick = () => { touchButton.ariaPressed = this.byTouch = !this.byTouch; };
    this.controls = element("span", { className: "zoom" }, touchButton, this.resetButton);
    ids.forEach((id) => leaveSwipesToPage(id, () => !this.byTouch));
  }

  // Ranges are in Plotly's units, which on a logarithmic axis are powers of ten.
  set(ranges) {
    this.ranges = ranges;
    this.resetButton.disabled = !Object.keys(ranges).length;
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

async function draw(id, traces, layout, zoom) {
  const grid = colour("--grid"), paper = colour("--paper");
  const axis = (name) => ({
    automargin: true, ticklabelstandoff: 4, gridcolor: grid, linecolor: grid, zeroline: false, exponentformat: "SI", fixedrange: !zoom,
    ...structuredClone(layout[name]),
    ...(zoom?.ranges[name] && { range: [...zoom.ranges[name]], autorange: false }),
  });
  await Plotly.react(id, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("--soft") },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    margin: { l: 10, r: 10, t: 22, b: 10 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hoverlabel: { bgcolor: paper, bordercolor: colour("--soft"), font: { color: colour("--ink") }, align: "left" },
    ...layout,
    xaxis: axis("xaxis"),
    yaxis: axis("yaxis"),
  }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage"]], doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false });
  zoom?.watch(id);
  // A chart gets wider or narrower when its neighbour is hidden or shown.
  if (Math.abs(byId(id).querySelector(".main-svg").clientWidth - byId(id).clientWidth) > 1) await Plotly.Plots.resize(id);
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
