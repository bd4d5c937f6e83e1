// The list of topics, the list of deleted topics that can be restored, and the help that is shown when there are none.

import { callApi, url } from "./api.js";
import { stackedBar } from "./chart.js";
import { h, redraw } from "./dom.js";
import {
  NONE,
  formatBytes,
  formatCount,
  formatDollars,
  formatRatio,
  formatRetention,
  formatTime,
  plural,
} from "./format.js";
import { topicLink } from "./route.js";
import { numberColumn, table } from "./table.js";
import { openCreateDialog, openRestoreDialog } from "./topic-actions.js";
import { ifWriter, fetchPermissions, noneVisible, user } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { button, command, emptyState, heading, legend, section } from "./widgets.js";

/** @type {(context: PageContext) => Promise<Child>} */
export async function topicsPage(context) {
  const [subtitle, tierLegend, deletedSection] = [h("span"), h("div"), h("div")];
  const permissions = await fetchPermissions(context);
  const live = table(context, {
    name: "topics",
    columns: COLUMNS,
    whenEmpty: () => noTopicsHelp(context, permissions, null),
    filterText: (usage) => usage.name,
  });
  /** @type {Set<string>} */
  const restorable = new Set();
  const deleted = table(context, { name: "deleted", columns: deletedColumns(restorable), whenEmpty: () => null });
  deletedSection.append(section("Deleted, and can be restored", deleted.element));

  /** @type {(usages: TopicUsage[]) => void} */
  function draw(usages) {
    const topics = usages.filter((usage) => usage.deleted_at === null);
    const sum = (/** @type {(topic: TopicUsage) => number} */ valueOf) =>
      topics.reduce((total, topic) => total + valueOf(topic), 0);
    redraw(
      subtitle,
      `${plural(topics.length, "topic")} · ${formatBytes(sum((topic) => topic.stored_bytes))} · ${formatDollars(sum((topic) => topic.dollars_per_month))} a month on S3`,
    );
    redraw(
      tierLegend,
      topics.length > 0 && legend(["behind", "Fresh"], ["read", "Sealed"], ["cold", "Sealed, in a colder class"]),
    );
    live.show(topics);
    const deletedTopics = usages.filter((usage) => usage.deleted_at !== null);
    deleted.show(deletedTopics.sort((a, b) => (b.deleted_at ?? 0) - (a.deleted_at ?? 0)));
    deletedSection.hidden = topics.length === usages.length;
  }

  /** @returns {Promise<TopicUsage[]>} */
  async function load() {
    /** @type {TopicUsage[]} */
    const usages = await callApi("GET", "v1/usage", context);
    const mayRestoreSome = permissions.node_is_writer && permissions.may_create_topics;
    for (const { name } of usages.filter((topic) => mayRestoreSome && topic.deleted_at !== null)) {
      if (!user.limited || (await fetchPermissions(context, { topic: name })).topic_operations.includes("delete")) {
        restorable.add(name);
      }
    }
    return usages;
  }

  await keepRefreshed(context, load, draw);
  const creation =
    permissions.may_create_topics && button("New topic", () => openCreateDialog(context), { class: "primary" });
  return [heading("Topics", subtitle, ifWriter(permissions, creation)), live.element, tierLegend, deletedSection];
}

/** @type {(tier: Tier) => string} */
export const tierName = (tier) => (tier.sealed ? `Sealed, ${tier.storage_class}` : "Fresh");

/** @type {(tier: Tier) => string} */
export const tierColorClass = (tier) => (!tier.sealed ? "behind" : tier.storage_class === "STANDARD" ? "read" : "cold");

/** @type {(usage: TopicUsage) => Child} */
function tierBar({ tiers }) {
  const label =
    tiers.map((tier) => `${tierName(tier)}: ${formatBytes(tier.stored_bytes)}`).join("; ") || "Nothing is stored";
  return stackedBar(
    label,
    tiers.map((tier) => [tierColorClass(tier), tier.stored_bytes]),
  );
}

/** @type {(usage: TopicUsage) => string} */
export const skewOf = ({ skew }) => (skew === null ? NONE : `${skew.toFixed(1)}×`);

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
  numberColumn("Skew", (topic) => topic.skew, String, {
    cell: skewOf,
    style: "minor",
    hint: "The largest partition over the mean",
  }),
  numberColumn("Stored", (topic) => topic.stored_bytes, formatBytes),
  numberColumn("Ratio", (topic) => topic.stored_ratio, formatRatio, {
    style: "minor",
    hint: "The stored size over the size as produced, which is after the producers' own compression",
  }),
  { title: "Tiers", cell: tierBar, style: "minor tiers" },
  { title: "Kept", cell: formatRetention, style: "minor" },
  numberColumn("A month", (topic) => topic.dollars_per_month, formatDollars, {
    hint: "Storage, at S3's prices in us-east-1",
  }),
];

/** @type {(restorable: Set<string>) => Column<TopicUsage>[]} */
const deletedColumns = (restorable) => [
  { title: "Topic", cell: (topic) => [topic.name, h("small", { class: "below" }, topic.id)], style: "name" },
  { title: "Deleted (UTC)", cell: (topic) => formatTime(topic.deleted_at ?? -1).slice(0, 19), style: "minor" },
  numberColumn("Records", (topic) => topic.records, formatCount),
  {
    title: "Action",
    cell: (topic) =>
      restorable.has(topic.name) &&
      button("Restore", () => openRestoreDialog(topic), { "aria-label": `Restore ${topic.name}` }),
    style: "number",
  },
];

/** @type {(topic: string) => HTMLElement} */
export function curlExample(topic) {
  const login = user.name === null ? "" : "--user NAME ";
  return command(
    `curl ${login}${new URL(url`v1/topics/${topic}/records`, location.href)} \\\n  -d '{"key": "a", "value": {"hello": "world"}}'`,
  );
}

/**
 * Returns what to show when the user sees no topics: how to create one, or why they cannot.
 * @type {(context: PageContext, permissions: UserPermissions, kafkaAddress: string | null) => HTMLElement}
 */
export function noTopicsHelp(context, permissions, kafkaAddress) {
  if (user.limited)
    return emptyState(noneVisible("topics"), h("p", {}, "An admin grants rights with siltlog acl add."));
  if (!permissions.node_is_writer) return emptyState("There are no topics yet. Create one at a node that is a writer.");
  const client = kafkaAddress && h("p", {}, "Kafka clients connect to ", h("code", {}, kafkaAddress), ".");
  return emptyState(
    "There are no topics yet. Create one, or send a first record:",
    curlExample("orders"),
    client,
    button("Create a topic", () => openCreateDialog(context)),
  );
}
