// The list of Iceberg tables, and the links to them from a topic's page.

import { callApi, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { formatBytes, formatCount, formatDuration, plural } from "./format.js";
import { tableLink, topicLink } from "./route.js";
import { numberColumn, table } from "./table.js";
import { noneVisible } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { badge, command, emptyState, heading } from "./widgets.js";

/** @type {(name: string) => HTMLElement} */
const link = (name) => h("a", { href: tableLink(name) }, name);

/**
 * A deleted topic gets no link, because its name may lead to another topic by now.
 * @type {(summary: TableSummary) => Child}
 */
export const topicOfTable = ({ topic, topic_deleted }) =>
  topic_deleted ? [topic, " ", badge("deleted")] : h("a", { href: topicLink(topic) }, topic);

/** @type {(summary: TableSummary) => Child} */
const nameCell = ({ name, upsert, version, problem }) => [
  link(name),
  " ",
  upsert && badge("upsert"),
  problem !== null ? badge("cannot go on", "bad") : version === 0 && badge("not synced yet"),
];

/** @type {Column<TableSummary>[]} */
const COLUMNS = [
  { title: "Table", value: ({ name }) => name, cell: nameCell, style: "name" },
  { title: "Topic", value: ({ topic }) => topic, cell: topicOfTable, style: "name minor" },
  numberColumn("Rows", ({ rows }) => rows, formatCount),
  numberColumn("Size", ({ bytes }) => bytes, formatBytes, { style: "minor" }),
  numberColumn("Raw", ({ raw_records }) => raw_records, formatCount, {
    style: "minor",
    hint: "Records whose values could not be given columns",
  }),
  numberColumn("Lag", ({ lag }) => lag, formatCount, { hint: "Records of the topic that the table does not have yet" }),
  numberColumn("Behind by", ({ lag_seconds }) => lag_seconds, formatDuration, {
    style: "minor",
    hint: "How long ago the oldest of those records was written",
  }),
];

/** @type {(context: PageContext) => Promise<Child>} */
export async function tablesPage(context) {
  const subtitle = h("span");
  const whenEmpty = () =>
    emptyState(
      noneVisible("tables"),
      h("p", {}, "A table lets DuckDB, Spark, Polars and pyiceberg query a topic's whole history:"),
      command("siltlog table create TOPIC"),
    );
  const filterText = (/** @type {TableSummary} */ { name, topic }) => `${name} ${topic}`;
  const rows = table(context, { name: "tables", columns: COLUMNS, whenEmpty, filterText });

  /** @type {(tables: TableSummary[]) => void} */
  function draw(tables) {
    const stuckCount = tables.filter(({ problem }) => problem !== null).length;
    redraw(subtitle, plural(tables.length, "table"), stuckCount > 0 && ` · ${formatCount(stuckCount)} cannot go on`);
    rows.show(tables);
  }

  await keepRefreshed(context, () => callApi("GET", "v1/tables", context), draw);
  return [heading("Tables", subtitle), rows.element];
}

/**
 * Returns an element that will have links to a topic's tables. It stays empty if there are none, or if they cannot be
 * loaded.
 * @type {(context: PageContext, topic: string) => HTMLElement}
 */
export function tableLinksOfTopic(context, topic) {
  const links = h("span", { class: "wraps" });
  /** @type {(tables: TableSummary[]) => void} */
  const draw = (tables) =>
    redraw(
      links,
      tables.map(({ name }, at) => [at === 0 ? " · Tables: " : ", ", link(name)]),
    );
  callApi("GET", url`v1/tables?topic=${topic}`, context).then(draw, () => {});
  return links;
}
