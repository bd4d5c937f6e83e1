// The overview for a user who may not describe the cluster. It shows only the topics and groups that they may see.

import { callApi } from "./api.js";
import { dangerSection } from "./danger.js";
import { h, redraw } from "./dom.js";
import { formatBytes, formatCount, formatDollars, plural } from "./format.js";
import { topicLink } from "./route.js";
import { numberColumn, table } from "./table.js";
import { noTopicsHelp } from "./topics.js";
import { fetchPermissions } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { heading, section, tile } from "./widgets.js";

/** @type {Column<TopicUsage>[]} */
const COLUMNS = [
  {
    title: "Topic",
    value: (topic) => topic.name,
    cell: (topic) => h("a", { href: topicLink(topic.name) }, topic.name),
    style: "name",
  },
  numberColumn("Partitions", (topic) => topic.partitions, formatCount, { style: "minor" }),
  numberColumn("Records", (topic) => topic.records, formatCount),
  numberColumn("Stored", (topic) => topic.stored_bytes, formatBytes),
];

/**
 * @param {PageContext} context
 * @param {string} denial The error message with which the node refused the full overview.
 * @returns {Promise<Child>}
 */
export async function limitedOverview(context, denial) {
  const tiles = h("dl", { class: "tiles" });
  const permissions = await fetchPermissions(context);
  const whenEmpty = () => noTopicsHelp(context, permissions, null);
  const rows = table(context, { name: "topics", columns: COLUMNS, whenEmpty, filterText: (topic) => topic.name });

  /** @type {(usages: TopicUsage[]) => void} */
  function draw(usages) {
    const topics = usages.filter((usage) => usage.deleted_at === null);
    const sum = (/** @type {(topic: TopicUsage) => number} */ valueOf) =>
      topics.reduce((total, topic) => total + valueOf(topic), 0);
    const [partitions, size] = [sum((topic) => topic.partitions), sum((topic) => topic.stored_bytes)];
    redraw(
      tiles,
      tile("Your topics", formatCount(topics.length), plural(partitions, "partition")),
      tile("Records", formatCount(sum((topic) => topic.records)), "in those topics"),
      tile("Stored", formatBytes(size), `${formatDollars(sum((topic) => topic.dollars_per_month))} a month on S3`),
    );
    rows.show(topics);
  }

  await keepRefreshed(context, () => callApi("GET", "v1/usage", context), draw);
  return [
    heading("Overview", "The topics and groups that you may see"),
    tiles,
    dangerSection(context, () => null),
    section("Your topics", rows.element),
    h("p", { class: "note" }, `The nodes, their throughput and the bill are left out. ${denial}`),
  ];
}
