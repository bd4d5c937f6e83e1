// The first page of a user who may not describe the cluster: the topics and groups that they may see.

import { call } from "./api.js";
import { dangerSection } from "./danger.js";
import { h, redraw } from "./dom.js";
import { bytes, count, dollars, plural } from "./format.js";
import { topicLink } from "./route.js";
import { numbers, table } from "./table.js";
import { firstTopic } from "./topics.js";
import { findAbilities } from "./user.js";
import { watch } from "./watch.js";
import { heading, section, tile } from "./widgets.js";

/** @type {Column<Usage>[]} */
const COLUMNS = [
  {
    title: "Topic",
    value: (one) => one.name,
    cell: (one) => h("a", { href: topicLink(one.name) }, one.name),
    style: "name",
  },
  numbers("Partitions", (one) => one.partitions, count, { style: "minor" }),
  numbers("Records", (one) => one.records, count),
  numbers("Stored", (one) => one.stored_bytes, bytes),
];

/**
 * @param {Visit} visit
 * @param {string} denial What the node said when it refused the cluster's overview.
 * @returns {Promise<Child>}
 */
export async function limitedOverview(visit, denial) {
  const tiles = h("dl", { class: "tiles" });
  const caller = await findAbilities(visit);
  const none = () => firstTopic(visit, caller, null);
  const rows = table(visit, { name: "topics", columns: COLUMNS, none, text: (one) => one.name });

  /** @type {(usages: Usage[]) => void} */
  function draw(usages) {
    const topics = usages.filter((usage) => usage.deleted_at === null);
    const sum = (/** @type {(usage: Usage) => number} */ part) => topics.reduce((total, one) => total + part(one), 0);
    const [partitions, size] = [sum((one) => one.partitions), sum((one) => one.stored_bytes)];
    redraw(
      tiles,
      tile("Your topics", count(topics.length), plural(partitions, "partition")),
      tile("Records", count(sum((one) => one.records)), "in those topics"),
      tile("Stored", bytes(size), `${dollars(sum((one) => one.dollars_per_month))} a month on S3`),
    );
    rows.show(topics);
  }

  await watch(visit, () => call("GET", "v1/usage", visit), draw);
  return [
    heading("Overview", "The topics and groups that you may see"),
    tiles,
    dangerSection(visit, () => null),
    section("Your topics", rows.element),
    h("p", { class: "note" }, `The nodes, their throughput and the bill are left out. ${denial}`),
  ];
}
