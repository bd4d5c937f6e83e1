// The page of one Iceberg table: how fresh and how large it is, what is wrong with it, the lines that query it, and its
// columns.

import { ApiError, callApi, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { NONE, formatBytes, formatCount, formatDuration, formatExactDuration, formatTime, plural } from "./format.js";
import { absoluteUrl, updateUrlParams } from "./route.js";
import { table } from "./table.js";
import { topicOfTable } from "./tables.js";
import { keepRefreshed } from "./watch.js";
import { emptyState, heading, section, switcher, tile } from "./widgets.js";

/** @type {Column<TableColumn>[]} */
const COLUMNS = [
  { title: "Column", value: ({ name }) => name, cell: ({ name }) => h("bdi", {}, name), style: "name" },
  { title: "Type", value: ({ type }) => type, cell: ({ type }) => h("code", {}, type) },
];

/** @type {(context: PageContext, name: string) => Promise<Child>} */
export async function tablePage(context, name) {
  const [subtitle, notices, tiles] = [h("span", { class: "wraps" }), h("div"), h("dl", { class: "tiles" })];
  const whenEmpty = () => emptyState("The columns are not known yet.");
  const columns = table(context, { name: "columns", columns: COLUMNS, whenEmpty, filterText: ({ name }) => name });
  const queries = querySection(context);
  const details = h("div", {}, queries.element, section("Columns", columns.element));
  const hidden = emptyState("The columns and the queries are left out, because you may not read this table's topic.");

  /** @type {(report: TableSummary | TableDescription) => void} */
  function draw(report) {
    redraw(subtitle, describeSettings(report));
    redraw(notices, noticesOf(report));
    redraw(tiles, tilesOf(report));
    [details.hidden, hidden.hidden] = [!("columns" in report), "columns" in report];
    if (!("columns" in report)) return;
    columns.show(report.columns);
    queries.show(report);
  }

  await keepRefreshed(context, () => fetchTable(context, name), draw);
  return [heading(name, subtitle), notices, tiles, details, hidden];
}

/**
 * Fetches a table's description, or its summary for a user who may describe its topic but not read it.
 * @type {(context: PageContext, name: string) => Promise<TableSummary | TableDescription>}
 */
async function fetchTable(context, name) {
  try {
    return await callApi("GET", url`v1/tables/${name}?catalog_url=${absoluteUrl("iceberg")}`, context);
  } catch (error) {
    if (!(error instanceof ApiError && error.code === "denied")) throw error;
    /** @type {TableSummary[]} */
    const summaries = await callApi("GET", "v1/tables", context);
    const summary = summaries.find((other) => other.name === name);
    if (!summary) throw error;
    return summary;
  }
}

/** @type {(summary: TableSummary) => Child} */
const describeSettings = (summary) => [
  summary.upsert ? `The latest row of each key, by ${summary.order_by}, of ` : "A row for each record of ",
  topicOfTable(summary),
  summary.partition_by === "none" ? " · Not partitioned" : ` · Partitioned by ${summary.partition_by}`,
  ` · Synced every ${formatExactDuration(summary.every_ms)}`,
  ` · Kept: ${summary.retention_ms === null ? "for ever" : formatExactDuration(summary.retention_ms)}`,
];

/** @type {(report: TableSummary | TableDescription) => Child} */
function noticesOf(report) {
  const missed = `${plural(report.missed_offsets, "offset")} left the topic before this table had read that far.`;
  const warnings = [
    report.version === 0 &&
      report.problem === null &&
      "This table cannot be queried before its first sync, which a compactor or `siltlog table sync` makes.",
    report.missed_offsets > 0 && missed,
    ...("warnings" in report ? report.warnings.map((text) => text.replace(/^./, (first) => first.toUpperCase())) : []),
  ];
  return [
    report.problem !== null &&
      h("p", { class: "warning problem" }, h("strong", {}, "This table cannot go on: "), report.problem),
    warnings.map((text) => text && h("p", { class: "warning" }, text)),
  ];
}

/** @type {(summary: TableSummary) => Child} */
function tilesOf({ lag, lag_seconds, problem, committed_at, ...size }) {
  const deleteFiles = size.delete_files > 0 && ` and ${plural(size.delete_files, "delete file")}`;
  const [day, time] = committed_at === null ? [] : formatTime(committed_at).slice(0, 19).split(" ");
  return [
    tile(
      "Behind by",
      lag > 0 ? formatDuration(lag_seconds) : problem === null ? "Nothing" : NONE,
      lag === 0 ? "no record is waiting" : `${plural(lag, "record")} still to come`,
      problem === null ? undefined : "bad",
    ),
    tile("Last commit", time ?? "None", day && `UTC, on ${day}`),
    tile("Rows", formatCount(size.rows)),
    tile("Size", formatBytes(size.bytes), [plural(size.data_files, "data file"), deleteFiles]),
    tile(
      "Stayed raw",
      formatCount(size.raw_records),
      size.raw_records > 0 ? ["kept whole in ", h("code", {}, "_value")] : "records",
    ),
  ];
}

/**
 * Makes the section with the lines to paste into an engine. Call `show` to give it the table, and again whenever that
 * changes. The chosen engine and the way to the table are kept in the URL.
 * @type {(context: PageContext) => {element: HTMLElement, show: (description: TableDescription) => void}}
 */
function querySection({ params }) {
  const [choosers, body] = [h("div", { class: "actions choosers" }), h("div")];
  let [engine, via] = [params.get("engine"), params.get("via") === "Path" ? "Path" : "Catalog"];
  /** @type {TableDescription} */
  let shown;

  /** @returns {void} */
  function draw() {
    const examples = via === "Path" ? shown.queries.path : shown.queries.catalog;
    const example = examples.find((other) => other.engine === engine) ?? examples[0];
    const note =
      via === "Path"
        ? "This needs no node. After a compactor has crashed, it may show an older snapshot than the catalog does."
        : "The catalog always gives the newest snapshot.";
    redraw(
      body,
      h("pre", { class: "card schema" }, example.code),
      h("p", { class: "note wraps" }, note, " The engine needs its own access to ", h("code", {}, shown.location), "."),
    );
    if (choosers.hasChildNodes()) return;
    const engines = examples.map((other) => other.engine);
    choosers.append(
      switcher("Engine", engines, example.engine, (name) => choose(name, via)),
      switcher("Find the table by", ["Catalog", "Path"], via, (name) => choose(engine, name)),
    );
  }

  /** @type {(newEngine: string | null, newVia: string) => void} */
  function choose(newEngine, newVia) {
    [engine, via] = [newEngine, newVia];
    updateUrlParams({ engine: engine ?? "", via: via === "Path" ? via : "" });
    draw();
  }

  /** @type {(description: TableDescription) => void} */
  function show(description) {
    shown = description;
    draw();
  }

  return { element: section("Query it", choosers, body), show };
}
