// Each function draws one chart from the report's data.
"use strict";

const INK = "#1b2733", SOFT = "#5b6876", GRID = "#e9edf1";
const STATES = {
  offline: [255, 255, 255], online: [203, 224, 240], "asked and counted": [13, 74, 128], missed: [226, 64, 38],
};
const PHASES = {
  download: "#3aa9dc", training: "#0b6fb8", upload: "#6a55c2", stragglers: "#c93a3a", waiting: "#e8a33d",
  selection: "#74a12e", aggregation: "#0f9272", evaluation: "#5c6b7a", probes: "#b8478f", other: "#c5ced6",
};
const AXES = { round: "Round", steps: "Local steps, all clients", time: "Seconds" };

// Plotly reads tags in its labels, and `%{…}` in its templates. So users' text is escaped and is never in a template.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text, most) => escaped([...text].length > most ? [...text].slice(0, most - 1).join("") + "…" : text);
const metricLabel = (metric) => (metric === "train_loss" ? "training loss" : metric);
const rgb = (colour) => `rgb(${colour.map(Math.round)})`;
const mix = (from, to, share) => from.map((value, at) => value + (to[at] - value) * share);
const title = (text) => ({ text, standoff: 8, font: { size: 12 } });

function draw(id, traces, { xaxis, yaxis, ...layout }) {
  const axis = { automargin: true, ticklabelstandoff: 4, gridcolor: GRID, linecolor: GRID, zeroline: false, exponentformat: "SI" };
  return Plotly.react(id, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: SOFT },
    margin: { l: 10, r: 10, t: 22, b: 10 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom" },
    hoverlabel: { bgcolor: "#fff", font: { color: INK } },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] });
}

// One range for both models, so that they can be compared, and not stretched by a run that diverged.
function valueAxis(metric, series) {
  const axis = { title: title(escaped(metricLabel(metric))) };
  if (!series.length) return axis;
  const least = (values) => values.reduce((a, b) => Math.min(a, b)), greatest = (values) => -least(values.map((v) => -v));
  const low = least(series.flatMap((one) => one.low));
  let high = greatest(series.flatMap((one) => one.high));
  const start = least(series.map((one) => one.high[0]));
  if (metric.endsWith("loss") && start > 0 && high > 1000 * start) high = 10 * start;
  if (metric.endsWith("loss") && low > 0 && high > 10 * low) {
    const decades = Math.log10(high / low);
    const range = [Math.log10(low) - 0.04 * decades, Math.log10(high) + 0.04 * decades];
    return { ...axis, type: "log", range, dtick: decades < 3 ? "D2" : undefined, tickformat: "~g", minorloglabels: "complete" };
  }
  const room = 0.04 * (high - low || 1);
  return { ...axis, range: [low - room, high + room], tickformat: metric.endsWith("accuracy") ? ".1~%" : "" };
}

function drawCurves(id, lines, x, yaxis) {
  const bands = lines.filter(({ series }) => series.low.some((low, at) => low < series.high[at]));
  return draw(id, [
    ...bands.map(({ group, series }) => ({
      x: [...series[x], ...series[x].toReversed()], y: [...series.high, ...series.low.toReversed()],
      mode: "lines", fill: "toself", fillcolor: group.colour + "2e", line: { width: 0 }, hoverinfo: "skip",
    })),
    ...lines.map(({ group, series }) => ({
      x: series[x], y: series.mean, mode: series.mean.length < 12 ? "lines+markers" : "lines",
      line: { color: group.colour, width: 1.7 }, text: escaped(group.label), hoverinfo: "text+x+y",
    })),
  ], { xaxis: { title: title(AXES[x]) }, yaxis: structuredClone(yaxis) });
}

function clientAxis(group, ticks) {
  const every = group.rows.length <= ticks ? 1 : Math.ceil(group.rows.length / Math.min(ticks, 10));
  const tickvals = group.rows.map((_, row) => row).filter((row) => row % every === 0);
  return { tickvals, ticktext: tickvals.map((row) => shortened(group.rows[row], 16)), showgrid: false, title: title("Client") };
}

function drawPicture(group, picture, levels) {
  const cells = Array.from(atob(picture.cells), (character) => character.charCodeAt(0));
  const columns = cells.length / group.rows.length, codes = levels ** 3;
  const shares = (code) => [1, levels, levels ** 2].map((unit) => (Math.floor(code / unit) % levels) / (levels - 1));
  const [offline, online, counted, missed] = Object.values(STATES);
  const colourOf = (code) => {
    const [present, asked, lost] = shares(code);
    return rgb(mix(mix(offline, online, present), mix(counted, missed, lost), asked));
  };
  const z = group.rows.map((_, row) => cells.slice(row * columns, (row + 1) * columns));
  return draw("picture", [{
    type: "heatmap", z, x0: picture.first + (picture.width - 1) / 2, dx: picture.width,
    zmin: 0, zmax: codes - 1, showscale: false,
    colorscale: Array.from({ length: codes }, (_, code) => [code / (codes - 1), colourOf(code)]),
    text: group.rows.map((name) => Array(columns).fill(escaped(name))),
    hovertemplate: "client %{text}, round %{x:,.0f}<extra></extra>",
  }], {
    xaxis: { title: title("Round"), showgrid: false, showline: true, mirror: true, tickformat: ",d" },
    yaxis: { ...clientAxis(group, 12), autorange: "reversed", showline: true, mirror: true },
  });
}

function drawWeights(group) {
  const hover = { hovertext: group.rows.map(escaped), hovertemplate: "client %{hovertext}: %{y:.3~%}<extra></extra>" };
  return draw("weights", [
    { type: "bar", name: group.memory ? "effective" : "realised", y: group.realised, marker: { color: group.colour, opacity: 0.75, line: { width: 0 } }, ...hover },
    {
      name: "target", mode: "lines", line: { color: INK, width: 1.5 }, hoverinfo: "skip",
      x: group.target.flatMap((_, row) => [row - 0.5, row + 0.5]), y: group.target.flatMap((weight) => [weight, weight]),
    },
  ], {
    showlegend: true, bargap: group.rows.length > 60 ? 0 : 0.2,
    xaxis: clientAxis(group, 10), yaxis: { title: title("Share of the weight"), tickformat: ".4~%", rangemode: "tozero" },
  });
}

function drawImbalance(group) {
  const sampling = group.periods.map((period) => group.sampling / period);
  const shown = [...group.imbalance, ...group.imbalance_of_replies, ...sampling].filter((value) => value > 0);
  const floor = Math.min(...shown, 0.1) / 3;
  const line = (name, values, color) => ({
    name, x: group.periods, y: values.map((value) => value || floor), customdata: values, mode: "lines+markers",
    line: { color, width: 1.7 }, marker: { size: values.map((value) => (value ? 5 : 9)), symbol: values.map((value) => (value ? "circle" : "triangle-down")) },
    hovertemplate: "P = %{x:,}: %{customdata:.3~g}<extra></extra>",
  });
  const traces = [line(group.memory ? "effective" : "realised", group.imbalance, group.colour)];
  if (group.memory) traces.push(line("replies alone", group.imbalance_of_replies, "#a3aeb9"));
  if (group.sampling) {
    traces.push({ name: "chance, all online", x: group.periods, y: sampling, mode: "lines", line: { color: INK, width: 1, dash: "dot" }, hoverinfo: "skip" });
  }
  const mark = { text: `cycle: ${group.cycle}`, textposition: "end", textangle: 0, xanchor: "left", yanchor: "top", padding: 4 };
  return draw("imbalance", traces, {
    showlegend: true,
    shapes: group.cycle ? [{ type: "line", x0: group.cycle, x1: group.cycle, yref: "paper", y0: 0, y1: 1, line: { color: SOFT, width: 1 }, label: mark }] : [],
    xaxis: { type: "log", dtick: 1, title: title("P, in rounds") },
    yaxis: { type: "log", dtick: 1, tickformat: "~g", title: title("Imbalance") },
  });
}

function drawTime(groups, phases) {
  const y = groups.map((_, place) => place);
  document.getElementById("time").style.height = `${80 + 34 * groups.length}px`;
  return draw("time", phases.map((phase) => ({
    type: "bar", orientation: "h", name: phase, y, x: groups.map((group) => group.seconds[phase]),
    marker: { color: PHASES[phase] }, hovertemplate: `${phase}: %{x:,.3~r} s<extra></extra>`,
  })), {
    margin: { l: 10, r: 10, t: 22, b: 48 }, barmode: "stack", bargap: 0.3, xaxis: { title: title("Seconds") },
    yaxis: { tickvals: y, ticktext: groups.map((group) => shortened(group.label, innerWidth < 640 ? 16 : 40)), autorange: "reversed" },
  });
}
