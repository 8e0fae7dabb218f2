// Each site's results: against training alone, and how well its probabilities are calibrated.
"use strict";

const MODELS = {
  alone: { prefix: "alone_", name: "trained alone", shade: "--run-1", symbol: "diamond-open" },
  shared: { prefix: "shared_", name: "shared", shade: "--soft", symbol: "circle-open" },
  delivered: { prefix: "", name: "delivered", shade: "--accent", symbol: "circle" },
};
const GIVEN = { shared: "shared", tuned: "fine-tuned", alone: "trained alone" };
const SITE_HEIGHT = 26, MOST_LABELLED = 30;

const scoredSites = (group) => group.sites.each.filter((site) => "loss" in site);
const intervalText = (key, site) => site.intervals?.[key]?.map((end) => formatValue(key, end)).join(" to ") ?? "";
const siteMetrics = (group) => [...(scoredSites(group).some((site) => "gain" in site) ? ["gain"] : []), ...group.sites.metrics];

// A row for each site. Those that gain least come first.
function drawSites(group, metric, zoom) {
  const sites = scoredSites(group).sort((a, b) => (a.gain ?? 0) - (b.gain ?? 0) || b.loss - a.loss), few = sites.length <= MOST_LABELLED;
  const models = Object.values(MODELS).filter(({ prefix }) => sites.some((site) => prefix + metric in site && (prefix !== "shared_" || site.model !== "shared")));
  const traces = models.map(({ prefix, name, shade, symbol }, place) => {
    const key = prefix + metric, reach = (end, sign) => sites.map((site) => sign * ((site.intervals?.[key]?.[end] ?? site[key]) - site[key]) || 0);
    return {
      name, mode: "markers", x: sites.map((site) => site[key] ?? null), y: sites.map((_, row) => row + 0.24 * (place - (models.length - 1) / 2)),
      marker: { color: colour(shade), symbol, size: few ? 7 : 4 },
      error_x: { array: reach(1, 1), arrayminus: reach(0, -1), width: 0, thickness: 1.2, color: colour(shade, 0.6) },
      hovertext: sites.map((site) => [wrapped(`client ${site.id}`), `${name}: ${key in site ? formatValue(key, site[key]) : ""}`, intervalText(key, site)].filter(Boolean).join("<br>")),
      hovertemplate: "%{hovertext}<extra></extra>",
    };
  });
  byId("gains").style.height = `${110 + SITE_HEIGHT * Math.max(5, Math.min(sites.length, MOST_LABELLED))}px`;
  const room = Math.max(0.5, sites.length / 80), range = zoom.ranges.yaxis, ticks = { ticks: sites.map((site) => site.tick), clients_a_row: 1 };
  return draw("gains", traces, {
    showlegend: true, hovermode: "closest",
    xaxis: {
      title: title(metric === "gain" ? "← alone is better · gain · alone is worse →" : escaped(metric)), tickformat: metric.endsWith("accuracy") ? ".4~%" : "",
      ...(metric === "gain" && { zeroline: true, zerolinecolor: colour("--run-1"), zerolinewidth: 1.5, rangemode: "tozero" }),
    },
    yaxis: { ...clientAxis(ticks, range, Math.floor((byId("gains").clientHeight - 100) / LINE)), range: [sites.length - 1 + room, -room] },
  }, zoom);
}

function drawCalibration(calibration) {
  const traces = Object.entries(MODELS).filter(([model]) => calibration[model]?.length).map(([model, { name, shade, symbol }]) => ({
    name, mode: "lines+markers", cliponaxis: false, x: calibration[model].map((bin) => bin.score), y: calibration[model].map((bin) => bin.rate),
    line: { color: colour(shade), width: 1.3 }, marker: { symbol, size: 7 }, customdata: calibration[model].map((bin) => bin.rows),
    hovertemplate: `${name}<br>predicted %{x:.0%}, observed %{y:.0%}<br>%{customdata:,} examples<extra></extra>`,
  }));
  const axis = (text) => ({ title: title(text), range: [0, 1], dtick: 0.25, tickformat: ".0%" });
  return draw("calibration", traces, {
    showlegend: true, xaxis: axis("Predicted"), yaxis: axis("Observed"),
    shapes: [{ type: "line", x0: 0, y0: 0, x1: 1, y1: 1, line: { color: colour("--soft"), width: 1, dash: "dot" } }],
  });
}
