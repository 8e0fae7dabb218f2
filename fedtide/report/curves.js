// The two charts of learning curves, which share their axes and their zoom.
"use strict";

const metricLabel = (metric) => (metric === "train_loss" ? "training loss" : metric);
const MOST_NAMED = 6, MOST_COMPARED = 200, SAMPLES = 40;
// Curves that are closer than this share of the chart's height look like one.
const TOUCHING = 0.006;

function axisTitle(x, lines) {
  if (x !== "time") return { round: "Round", steps: "Local steps, all clients" }[x];
  const simulated = lines.filter(({ group }) => group.simulated_clock).length;
  return !simulated ? "Seconds" : simulated === lines.length ? "Simulated seconds" : "Seconds, simulated in some runs";
}

// One range for both models, so that they can be compared, and not stretched by a run that diverged.
function valueAxis(metric, series) {
  const axis = { title: title(escaped(metricLabel(metric))), type: "linear" };
  if (!series.length) return { ...axis, range: [0, 1] };
  const low = least(series.flatMap((one) => one.low));
  let high = greatest(series.flatMap((one) => one.high));
  const start = least(series.map((one) => one.high[0]));
  if (metric.endsWith("loss") && start > 0 && high > 1000 * start) high = 10 * start;
  if (metric.endsWith("loss") && low > 0 && high > 10 * low) {
    return { ...axis, type: "log", range: logRange([low, high]) };
  }
  const room = 0.04 * (high - low || 1);
  return { ...axis, range: [low - room, high + room], tickformat: metric.endsWith("accuracy") ? ".4~%" : "" };
}

function spanOf(lines, x) {
  if (!lines.length) return [0, 1];
  const first = least(lines.map(({ series }) => series[x][0])), last = greatest(lines.map(({ series }) => series[x].at(-1)));
  const room = 0.01 * (last - first) || 1;
  return [first - room, last + room];
}

// A curve's heights across the chart, from 0 at the bottom to 1 at the top, at its points and between them.
function heights(xs, ys, [left, right], yaxis) {
  const [bottom, top] = yaxis.range;
  const scaled = ys.map((y) => ((yaxis.type === "log" ? Math.log10(Math.max(y, 1e-300)) : y) - bottom) / (top - bottom));
  const sampled = Array.from({ length: SAMPLES }, (_, sample) => {
    const x = left + ((right - left) * (sample + 0.5)) / SAMPLES, next = xs.findIndex((own) => own >= x);
    if (next < 1) return NaN;
    return scaled[next - 1] + ((scaled[next] - scaled[next - 1]) * (x - xs[next - 1])) / (xs[next] - xs[next - 1]);
  });
  return { sampled, all: [...scaled.filter((_, at) => left <= xs[at] && xs[at] <= right), ...sampled.filter(Number.isFinite)] };
}

// Says which curves cannot be seen, and why. A curve that lies on another one is marked, and is then drawn dashed.
function explainUnseen(lines, metric, x, xrange, yaxis, zoomed) {
  const notes = [];
  for (const line of lines) Object.assign(line, heights(line.series[x], line.series.mean, xrange, yaxis), { dashes: 0 });
  lines.forEach((line, place) => {
    const { group, series, sampled, all } = line, inside = all.filter((height) => height >= 0 && height <= 1);
    if (!all.length) return notes.push(`${group.label} has no point in this range.`);
    if (!inside.length && !(least(all) < 0 && greatest(all) > 1)) {
      return notes.push(`${group.label} is ${all[0] > 1 ? "above" : "below"} the axis, and ends at ${formatValue(metric, series.mean.at(-1))}.`);
    }
    if (!zoomed && greatest(all) > 1) notes.push(`${group.label} goes above the axis, up to ${formatValue(metric, greatest(series.mean))}.`);
    const seen = sampled.flatMap((height, at) => (height >= 0 && height <= 1 ? [at] : []));
    const covers = (other) => (seen.length
      ? seen.filter((at) => Math.abs(other.sampled[at] - sampled[at]) < TOUCHING).length >= 0.8 * seen.length
      : other.series[x][0] === series[x][0] && Math.abs(other.all[0] - all[0]) < TOUCHING);
    const cover = lines.length <= MOST_COMPARED && lines.slice(place + 1).find(covers);
    if (cover) {
      cover.dashes = line.dashes + 1;
      notes.push(`${group.label} lies under ${cover.group.label}, which is dashed.`);
    }
  });
  return notes;
}

function drawCurves(id, lines, { metric, x, xaxis, yaxis, changes, missing }, zoom) {
  const shownAxis = { ...yaxis, range: zoom.ranges.yaxis ?? yaxis.range };
  const notes = [
    ...explainUnseen(lines, metric, x, zoom.ranges.xaxis ?? xaxis.range, shownAxis, "yaxis" in zoom.ranges),
    ...missing.map((group) => `${group.label} has no such values here.`),
  ];
  const more = notes.length > MOST_NAMED ? [`There are ${notes.length - MOST_NAMED} more such curves.`] : [];
  byId(`${id}-note`).textContent = [...notes.slice(0, MOST_NAMED), ...more].join("\n");
  const bands = lines.filter(({ series }) => series.low.some((low, at) => low < series.high[at]));
  const lineOf = ({ group, dashes }) => ({ color: colour(group.colour), width: 1.7, dash: dashes ? `${Math.max(2, 10 - 3 * dashes)}px,${4 + 3 * dashes}px` : "solid" });
  const key = lines.map((line) => ({ name: line.group.label, mode: "lines", line: lineOf(line) }));
  const across = { round: "round %{x:,}", steps: "%{x:,} steps", time: "%{x:,.4~r} s" }[x];
  return draw(id, [
    ...bands.map(({ group, series }) => ({
      x: [...series[x], ...series[x].toReversed()], y: [...series.high, ...series.low.toReversed()],
      mode: "lines", fill: "toself", fillcolor: colour(group.colour, 0.18), line: { width: 0 }, hoverinfo: "skip",
    })),
    ...lines.map(({ group, series, dashes }) => ({
      x: series[x], y: series.mean, mode: series.mean.length < 12 ? "lines+markers" : "lines",
      line: lineOf({ group, dashes }),
      marker: { size: dashes ? 3 : 6 },
      text: series.mean.map(() => wrapped(group.label)),
      hovertemplate: `%{text}<br>${series.width > 1 ? "around " : ""}${across}: %{y:${metric.endsWith("accuracy") ? ".1%" : ".4~g"}}<extra></extra>`,
    })),
  ], { xaxis, yaxis, key, ...changeMarks(changes) }, zoom);
}
