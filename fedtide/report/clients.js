// The charts about one run's clients.
"use strict";

const SHADED_STATES = { offline: "--offline", online: "--online", "asked and counted": "--counted", missed: "--missed" };
const stateColour = (state) => SHADED_STATES[state] ?? `--${state.replaceAll(" ", "-")}`;
const mix = (from, to, share) => from.map((value, at) => value + (to[at] - value) * share);
const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;
const cellsOf = (picture) => Array.from(atob(picture.cells), (character) => character.charCodeAt(0));
const rowName = (group, row) => wrapped(`client${group.clients_a_row > 1 ? "s" : ""} ${group.rows[row]}`);
const targetOf = (group, row) => `${group.clients_a_row > 1 ? "mean " : ""}target ${percent(group.target[row])}`;

// Ticks for the rows that are in view, as many as there is room for.
function clientAxis(group, range, most) {
  const [low, high] = range ? [least(range), greatest(range)] : [0, Infinity];
  const rows = group.ticks.map((_, row) => row).filter((row) => row >= low - 0.5 && row <= high + 0.5);
  const tickvals = rows.filter((_, place) => place % Math.ceil(rows.length / Math.max(most, 2)) === 0);
  return { tickvals, ticktext: tickvals.map((row) => escaped(group.ticks[row])), showgrid: false, title: title(group.clients_a_row > 1 ? `Clients, ${count(group.clients_a_row)} together` : "Client") };
}

// A short roster has every name, upright if need be. Of a long one, as many are named as fit side by side.
function clientsAcross(id, group, zoom) {
  const few = group.rows.length <= 40 && group.clients_a_row === 1, lines = (tick) => (group.clients_a_row > 1 ? tick.split(/ (?=to )/) : [tick]);
  const longest = DIGIT * greatest(group.ticks.flatMap(lines).map((line) => line.length));
  const axis = clientAxis(group, zoom.ranges.xaxis, Math.floor((byId(id).clientWidth - 90) / (few ? LINE : longest + LINE)));
  if (!few) Object.assign(axis, { tickangle: 0, ticktext: axis.ticktext.map((tick) => lines(tick).join("<br>")) });
  byId(id).style.minHeight = few && longest > 3 * DIGIT ? `${230 + longest}px` : "";
  return { ...axis, range: [-0.5, group.rows.length - 0.5], autotickangles: [0, -90], ticklabeloverflow: "allow", depth: few ? longest : LINE };
}

function drawPicture(group, picture, shownStates, zoom) {
  const { levels, other_states: others } = report, shades = levels ** 3, codes = shades + others.length;
  const cells = cellsOf(picture), columns = cells.length / group.rows.length;
  const shares = (code) => [1, levels, levels ** 2].map((unit) => (Math.floor(code / unit) % levels) / (levels - 1));
  const [offline, online, counted, missed] = Object.values(SHADED_STATES).map(channels);
  const colourOf = (code) => {
    if (code >= shades) return colour(stateColour(others[code - shades]));
    const [present, asked, lost] = shares(code);
    return rgb(mix(mix(offline, online, present), mix(counted, missed, lost), asked));
  };
  const blended = picture.width > 1 || group.clients_a_row > 1;
  const stateOf = (code) => {
    if (code >= shades) return (blended ? "mostly " : "") + others[code - shades];
    const [present, asked, lost] = shares(code);
    if (!blended) return lost ? "asked and missed" : asked ? "asked and counted" : present ? "online, not asked" : "offline";
    if (!present && !asked) return "offline";
    const outcome = !asked ? "not asked" : !lost ? "asked and counted" : `asked, and missed about ${percent(lost)}`;
    return `online about ${percent(present)} of the time<br>${outcome}`;
  };
  byId("picture").style.minHeight = group.rows.length <= 30 ? `${80 + LINE * group.rows.length}px` : "";
  const states = Array.from({ length: codes }, (_, code) => stateOf(code));
  const z = group.rows.map((_, row) => cells.slice(row * columns, (row + 1) * columns));
  const rounds = Array.from({ length: columns }, (_, column) => picture.first + column * picture.width)
    .map((first) => (picture.width > 1 ? `rounds ${count(first)} to ${count(first + picture.width - 1)}` : `round ${count(first)}`));
  return draw("picture", [{
    type: "heatmap", z, x0: picture.first + (picture.width - 1) / 2, dx: picture.width,
    zmin: 0, zmax: codes - 1, showscale: false,
    colorscale: Array.from({ length: codes }, (_, code) => [code / (codes - 1), colourOf(code)]),
    text: group.rows.map((_, row) => Array(columns).fill(`${rowName(group, row)}<br>${targetOf(group, row)}`)),
    customdata: z.map((row) => row.map((code, column) => `${rounds[column]}: ${states[code]}`)),
    hovertemplate: "%{text}<br>%{customdata}<extra></extra>",
  }], {
    xaxis: { title: title("Round"), range: [picture.first - 0.5, picture.first - 0.5 + columns * picture.width], showgrid: false, showline: true, mirror: true, whole: true },
    yaxis: { ...clientAxis(group, zoom.ranges.yaxis, Math.floor((byId("picture").clientHeight - 80) / LINE)), range: [group.rows.length - 0.5, -0.5], showline: true, mirror: true },
    key: shownStates.map((name) => ({ name, mode: "markers", marker: { symbol: "square", size: 12, color: colour(stateColour(name)), line: { color: colour("--soft"), width: 1 } } })),
    ...changeMarks(group.changes),
  }, zoom);
}

function drawWeights(group, zoom) {
  const name = group.memory ? "effective" : "realised";
  return draw("weights", [
    {
      type: "bar", name, y: group.realised, marker: { color: colour(group.colour, 0.75), line: { width: 0 } },
      hovertext: group.realised.map((share, row) => `${rowName(group, row)}<br>${name} ${percent(share)}, ${targetOf(group, row)}`),
      hovertemplate: "%{hovertext}<extra></extra>",
    },
    {
      name: "target", mode: "lines", line: { color: colour("--ink"), width: 1.5 }, hoverinfo: "skip",
      x: group.target.flatMap((_, row) => [row - 0.5, row + 0.5]), y: group.target.flatMap((weight) => [weight, weight]),
    },
  ], {
    showlegend: true, bargap: group.rows.length > 60 ? 0 : 0.2, hovermode: "x",
    xaxis: { ...clientsAcross("weights", group, zoom), hoverformat: "d" },
    yaxis: { title: title("Share of the weight"), tickformat: ".4~%", rangemode: "tozero", fixedrange: true },
  }, zoom);
}

function drawValues(group, [name, values], zoom) {
  const known = values.filter((value) => value !== null), wide = least(known) > 0 && greatest(known) > 30 * least(known);
  const scale = wide ? { type: "log", range: logRange(known) } : { type: "linear", rangemode: "tozero" };
  return draw("values", [{
    y: values, mode: "markers", cliponaxis: false, marker: { color: colour(group.colour), size: values.length > 60 ? 5 : 9 },
    hovertext: values.map((_, row) => `${rowName(group, row)}<br>${targetOf(group, row)}<br>${escaped(name)}`),
    hovertemplate: "%{hovertext} %{y:.4~g}<extra></extra>",
  }], { xaxis: clientsAcross("values", group, zoom), yaxis: { ...scale, title: title(wrapped(name)), fixedrange: true } }, zoom);
}

function drawImbalance(group) {
  const sampling = group.periods.map((period) => group.sampling / period), soft = colour("--soft");
  const values = [...group.imbalance, ...group.imbalance_of_replies, ...group.imbalance_unscaled, ...sampling].filter((value) => value > 0);
  const floor = least([...values, 0.1]) / 3;
  const line = (name, values, color) => ({
    name, x: group.periods, y: values.map((value) => value || floor), customdata: values, mode: "lines+markers",
    line: { color, width: 1.7 }, marker: { size: values.map((value) => (value ? 5 : 9)), symbol: values.map((value) => (value ? "circle" : "triangle-down")) },
    hovertemplate: `${name}, P = %{x:,}: %{customdata:.3~g}<extra></extra>`,
  });
  const traces = [line(group.memory ? "effective" : "realised", group.imbalance, colour(group.colour))];
  if (group.memory) traces.push(line("replies alone", group.imbalance_of_replies, colour("--soft", 0.6)));
  if (group.imbalance_unscaled.some((value, at) => Math.abs(value - group.imbalance[at]) > 0.01)) {
    traces.push(line("not scaled", group.imbalance_unscaled, colour("--soft", 0.4)));
  }
  if (group.sampling) {
    traces.push({ name: "chance, all online", x: group.periods, y: sampling, mode: "lines", line: { color: colour("--ink"), width: 1, dash: "dot" }, hoverinfo: "skip" });
  }
  const mark = { text: `cycle: ${group.cycle}`, textposition: "end", textangle: 0, xanchor: group.cycle ** 2 > group.periods.at(-1) ? "right" : "left", yanchor: "top", padding: 4 };
  return draw("imbalance", traces, {
    showlegend: true,
    shapes: group.cycle ? [{ type: "line", x0: group.cycle, x1: group.cycle, yref: "paper", y0: 0, y1: 1, line: { color: soft, width: 1 }, label: mark }] : [],
    xaxis: { type: "log", whole: true, range: logRange([1, ...group.periods]), title: title("P, in rounds") },
    yaxis: { type: "log", range: logRange([floor, ...values, 0.1]), title: title("Imbalance") },
  });
}
