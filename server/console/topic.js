// The page of one topic: its totals, its actions, and tabs for its records, partitions, groups and settings.

import { ApiError, callApi, url } from "./api.js";
import { costNote } from "./bill.js";
import { skewChart } from "./chart.js";
import { updateInPlace } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { formatBytes, formatCount, formatDollars, formatRatio, formatRetention } from "./format.js";
import { groupColumns } from "./groups.js";
import { openProduceDialog } from "./produce.js";
import { recordsTab } from "./records.js";
import { navigate, currentRoute, topicLink } from "./route.js";
import { settingsTab } from "./settings.js";
import { subjectLinksOfTopic } from "./subjects.js";
import { numberColumn, table } from "./table.js";
import { tableLinksOfTopic } from "./tables.js";
import { openAddPartitionsDialog, openDeleteDialog } from "./topic-actions.js";
import { skewOf, tierName, tierColorClass } from "./topics.js";
import { ifWriter, fetchPermissions, user } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { button, emptyState, heading, legend, section, tile } from "./widgets.js";

/** @type {Record<string, (context: PageContext, name: string, permissions: UserPermissions) => Promise<Child>>} */
const TABS = { records: recordsTab, partitions: partitionsTab, groups: groupsTab, settings: settingsTab };
/**
 * The ACL operation that each tab needs, for the tabs that need more than describe.
 * @type {Record<string, string>}
 */
const TAB_OPERATIONS = { records: "read", settings: "describe-configs" };

/** @type {(context: PageContext, name: string) => Promise<Child>} */
export async function topicPage(context, name) {
  const permissions = await fetchPermissions(context, { topic: name });
  const may = (/** @type {string} */ operation) => permissions.topic_operations.includes(operation);
  const allowedTabs = Object.keys(TABS).filter(
    (tabName) => !(tabName in TAB_OPERATIONS) || may(TAB_OPERATIONS[tabName]),
  );
  const tab = Object.keys(TABS).find((tabName) => tabName === context.params.get("tab")) ?? allowedTabs[0];
  const [subtitle, replaced, tiles] = [h("span"), h("div"), h("dl", { class: "tiles" })];
  /** @type {TopicUsage} */
  let usage;
  /**
   * The id of the topic that the page was opened for. That topic may be deleted, and a newer one take its name.
   * @type {string}
   */
  let id;

  /** @type {(usages: TopicUsage[]) => void} */
  function draw(usages) {
    [usage] = usages;
    id ??= usage.id;
    redraw(replaced, usage.id !== id && replacementWarning());
    redraw(subtitle, `Kept: ${formatRetention(usage)}`);
    redraw(
      tiles,
      tile("Records", formatCount(usage.records), `${formatBytes(usage.retained_bytes)} as produced`),
      tile(
        "Partitions",
        formatCount(usage.partitions),
        usage.skew !== null && `the largest is ${skewOf(usage)} the mean`,
      ),
      tile("Stored", formatBytes(usage.stored_bytes), legend(...usage.tiers.map(tierEntry))),
      tile("Ratio", formatRatio(usage.stored_ratio), ratioNote(usage)),
      tile("A month", formatDollars(usage.dollars_per_month), costNote(usage)),
    );
  }

  /** @type {() => Promise<TopicUsage[]>} */
  const load = () => callApi("GET", url`v1/usage?topic=${name}`, context);
  await keepRefreshed(context, load, draw);
  // Rebuilding the page after a dialog would restart the Live view and lose its rows.
  updateInPlace(context, () => {
    const isLive = tab === "records" && currentRoute().params.get("view") === "live";
    // A failure is ignored here, because the next refresh either draws the totals or reports the error.
    if (isLive) load().then(draw, () => {});
    return isLive;
  });
  const links = allowedTabs.map((tabName) => {
    const href = topicLink(name, tabName === "records" ? {} : { tab: tabName });
    return h("a", { href, "aria-current": tabName === tab && "page" }, tabName[0].toUpperCase() + tabName.slice(1));
  });
  const actions = ifWriter(
    permissions,
    may("write") && button("Produce", () => openProduceDialog(name, id), { class: "primary" }),
    may("alter") && button("Add partitions", () => openAddPartitionsDialog(usage)),
    may("delete") && button("Delete", () => openDeleteDialog(usage)),
  );
  const tabs = h("nav", { class: "tabs", "aria-label": "Views of the topic" }, links);
  const content = await TABS[tab](context, name, permissions).catch((error) => {
    if (error instanceof ApiError && error.code === "denied") return emptyState(error.message);
    throw error;
  });
  const related = [subjectLinksOfTopic(context, name), tableLinksOfTopic(context, name)];
  return [heading(name, [subtitle, related], actions), replaced, tiles, tabs, content];
}

/** @type {() => HTMLElement} */
const replacementWarning = () =>
  h(
    "p",
    { class: "warning" },
    "This topic has been deleted since the page was opened, and the figures are those of a newer one of its name. ",
    button("Show the newer topic", () => navigate()),
  );

/** @type {(usage: TopicUsage) => string} */
function ratioNote({ retained_bytes: retained, repacked_bytes: repacked, unrepacked_bytes: unrepacked }) {
  const meaning = "of the size as produced, after the producers' own compression";
  if (repacked + unrepacked === 0) return meaning;
  // The share is rounded down, so that 100% means that nothing is left.
  return `${meaning}; ${Math.floor(100 * (repacked / retained))}% is repacked`;
}

/** @type {(tier: Tier) => [string, string]} */
const tierEntry = (tier) => [
  tierColorClass(tier),
  `${tierName(tier).replace(", STANDARD", "")} ${formatBytes(tier.stored_bytes)}`.replace(/^./, (first) =>
    first.toLowerCase(),
  ),
];

/** @type {(context: PageContext, name: string) => Promise<Child>} */
async function partitionsTab(context, name) {
  const link = (/** @type {Partition} */ partition) =>
    h("a", { href: topicLink(name, { partition: String(partition.partition) }) }, String(partition.partition));
  /** @type {Column<Partition>[]} */
  const columns = [
    { title: "Partition", value: (partition) => partition.partition, cell: link },
    numberColumn("Start offset", (partition) => partition.start_offset, formatCount, { style: "minor" }),
    numberColumn("End offset", (partition) => partition.end_offset, formatCount),
    numberColumn("Records", (partition) => partition.records, formatCount),
    numberColumn("Stored", (partition) => partition.stored_bytes, formatBytes),
  ];
  const [chart, rows] = [h("div"), table(context, { name: "partitions", columns, whenEmpty: () => null })];
  await keepRefreshed(
    context,
    () => callApi("GET", url`v1/topics/${name}`, context),
    (/** @type {Topic} */ { partitions }) => {
      redraw(chart, partitions.length > 1 && skewChart(partitions));
      rows.show(partitions);
    },
  );
  return [chart, rows.element];
}

/** @type {(context: PageContext, name: string) => Promise<Child>} */
async function groupsTab(context, name) {
  const which = user.limited ? "consumer group that you may see" : "consumer group";
  const whenEmpty = () => emptyState(`No ${which} has an offset or a member in this topic.`);
  const rows = table(context, {
    name: "groups",
    columns: groupColumns(),
    whenEmpty,
    filterText: (group) => group.group,
  });
  await keepRefreshed(context, () => callApi("GET", url`v1/groups?brief=true&topic=${name}`, context), rows.show);
  return section("Lag and margin in this topic", rows.element);
}
