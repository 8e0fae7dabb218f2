// The table of all clients, which can be searched and sorted. It has several views, and all of them are printed.
"use strict";

const ROWS_AT_FIRST = 25, MOST_PRINTED = 500;
const PARTICIPATION = {
  rows: count, target: percent, realised: percent, lowered: percent, online: percent, counted: count, missed: count,
  staleness: (value) => value.toFixed(1), delay: (value) => value.toFixed(1), norm: (value) => formatValue("norm", value), loss: (value) => formatValue("loss", value),
};
const OUTCOMES = { better: "better", worse: "⚠ worse", unclear: "no clear difference", same: "the same model" };
const listing = { view: 0, sort: null, sign: 1, rows: ROWS_AT_FIRST };
const comparable = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().trim();
const byName = new Intl.Collator("en", { numeric: true }).compare;

// Each view is a list of columns. A column has a value for each client, and one without a `format` holds words.
function viewsOf(group) {
  const { ids, notes, columns } = group.clients, found = new Map(group.sites.each.map((site) => [site.id, site]));
  const sites = ids.map((id) => found.get(id) ?? {});
  const words = (name, values) => ({ name, values: values.map((value) => value || null) });
  const score = (name, key) => ({
    name, values: sites.map((site) => site[key] ?? null), format: (value) => formatValue(key, value), under: (row) => intervalText(key, sites[row]),
  });
  const given = words("given", sites.map((site) => (site.missing ? `no results: ${site.missing}` : GIVEN[site.model])));
  const views = {
    "Delivered model": found.size && [given, { ...score("examples", "examples"), format: count }, ...group.sites.metrics.map((key) => score(key.replaceAll("_", " "), key))],
    "Against training alone": sites.some((site) => site.outcome) && [
      words("delivered model is", sites.map((site) => OUTCOMES[site.outcome])), score("gain", "gain"), score("loss", "loss"),
      score("shared loss", "shared_loss"), score("fine-tuned loss", "tuned_loss"), score("loss alone", "alone_loss"),
    ],
    Participation: (group.pictures || !found.size) && [
      ...Object.entries(PARTICIPATION).filter(([key]) => columns[key])
        .map(([key, format]) => ({ name: key === "realised" && group.memory ? "effective" : key, values: columns[key], format })),
      words("note", notes),
    ],
  };
  return Object.entries(views).filter(([, own]) => own)
    .map(([name, own]) => ({ name, columns: [words("client", ids), ...own.filter(({ values }) => values.some((value) => value !== null))] }));
}

// The clients that match, in order. An exact match comes first, and a client without a value last.
function listedRows(ids, views) {
  const wanted = comparable(byId("client-search").value), { sort, sign } = listing;
  const texts = views.flatMap((view) => view.columns.filter((column) => !column.format));
  const rows = ids.map((_, row) => row).filter((row) => !wanted || texts.some(({ values }) => comparable(values[row] ?? "").includes(wanted)));
  if (!sort) return wanted ? rows.sort((a, b) => (comparable(ids[b]) === wanted) - (comparable(ids[a]) === wanted)) : rows;
  const { values } = sort, order = sort.format ? (a, b) => a - b : byName;
  return rows.sort((a, b) => (values[a] === null) - (values[b] === null) || (values[a] === null ? 0 : sign * order(values[a], values[b])));
}

function tableOf({ name, columns }, rows, redraw) {
  const head = (column) => element("th", { scope: "col", className: column.format ? "" : "words", ariaSort: listing.sort !== column ? null : listing.sign > 0 ? "ascending" : "descending" },
    element("button", { type: "button", onclick: () => {
      Object.assign(listing, { sort: column, sign: listing.sort === column ? -listing.sign : 1 });
      redraw();
      document.querySelector("#client-tables [aria-sort] button").focus({ preventScroll: true });
    } }, column.name));
  const cell = ({ values, format, under }, place, row) => element(place ? "td" : "th", { className: format ? "" : `words ${place && values[row]?.startsWith("⚠") ? "warn" : ""}` },
    values[row] === null ? (format ? "–" : "") : format?.(values[row]) ?? values[row], ...(under?.(row) ? [" ", element("small", {}, under(row))] : []));
  return element("div", { className: "scroll" }, element("table", {},
    element("caption", { hidden: !isPrinting() }, name),
    element("thead", {}, element("tr", {}, ...columns.map(head))),
    element("tbody", {}, ...rows.map((row) => element("tr", {}, ...columns.map((column, place) => cell(column, place, row)))))));
}

function drawTable(group) {
  const { ids, all } = group.clients, views = (group.views ??= viewsOf(group)), rows = listedRows(ids, views);
  const shown = rows.slice(0, isPrinting() ? MOST_PRINTED : listing.rows), left = byId("client-tables").firstChild?.scrollLeft;
  byId("client-tables").replaceChildren(...(isPrinting() ? views : [views[listing.view]]).map((view) => tableOf(view, shown, () => drawTable(group))));
  byId("client-tables").firstChild.scrollLeft = left;
  byId("client-more").hidden = shown.length === rows.length;
  byId("client-count").textContent = [
    rows.length ? `${count(shown.length)} of ${count(rows.length)} ${rows.length < ids.length ? "that match" : "clients"}.` : "No client matches.",
    byId("client-tables").querySelector("small") ? "Under a value is its 95% interval." : "",
    ids.length < all ? `The roster has ${count(all)}, of which the report holds those furthest from their targets. \`fedtide diagnose --json\` has all.` : "",
  ].join(" ").trim();
}
