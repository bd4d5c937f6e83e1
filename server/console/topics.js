import { call, url } from "./api.js";
import { strip } from "./chart.js";
import { ask } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { NONE, bytes, count, dollars, plainValue, plural, retention, time } from "./format.js";
import { topicLink } from "./route.js";
import { numbers, table } from "./table.js";
import { noneVisible, user } from "./user.js";
import { watch } from "./watch.js";
import { button, command, empty, field, heading, input, legend, section, select } from "./widgets.js";

/** @type {(visit: Visit) => Promise<Child>} */
export async function topicsPage(visit) {
  const [about, key, graves] = [h("span"), h("div"), h("div")];
  const live = table(visit, {
    name: "topics",
    columns: COLUMNS,
    none: () => firstTopic(null),
    text: (usage) => usage.name,
  });
  const deleted = table(visit, { name: "deleted", columns: DELETED_COLUMNS, none: () => null });
  graves.append(section("Deleted, and can be restored", deleted.element));

  /** @type {(usages: Usage[]) => void} */
  function draw(usages) {
    const topics = usages.filter((usage) => usage.deleted_at === null);
    const sum = (/** @type {(usage: Usage) => number} */ part) => topics.reduce((total, one) => total + part(one), 0);
    redraw(
      about,
      `${plural(topics.length, "topic")} · ${bytes(sum((one) => one.stored_bytes))} · ${dollars(sum((one) => one.dollars_per_month))} a month on S3`,
    );
    redraw(
      key,
      topics.length > 0 && legend(["behind", "Fresh"], ["read", "Sealed"], ["cold", "Sealed, in a colder class"]),
    );
    live.show(topics);
    deleted.show(usages.filter((usage) => usage.deleted_at !== null));
    graves.hidden = topics.length === usages.length;
  }

  await watch(visit, () => call("GET", "v1/usage", visit), draw);
  return [heading("Topics", about, button("New topic", create, { class: "primary" })), live.element, key, graves];
}

/** @type {(tier: Tier) => string} */
export const tierName = (tier) => (tier.sealed ? `Sealed, ${tier.storage_class}` : "Fresh");

/** @type {(tier: Tier) => string} */
export const tierTone = (tier) => (!tier.sealed ? "behind" : tier.storage_class === "STANDARD" ? "read" : "cold");

/** @type {(usage: Usage) => Child} */
function tierStrip({ tiers }) {
  const label = tiers.map((tier) => `${tierName(tier)}: ${bytes(tier.stored_bytes)}`).join("; ") || "Nothing is stored";
  return strip(
    label,
    tiers.map((tier) => [tierTone(tier), tier.stored_bytes]),
  );
}

/** @type {(usage: Usage) => string} */
export const skewOf = ({ skew }) => (skew === null ? NONE : `${skew.toFixed(1)}×`);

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
  numbers("Skew", (one) => one.skew, String, {
    cell: skewOf,
    style: "minor",
    hint: "The largest partition over the mean",
  }),
  numbers("Stored", (one) => one.stored_bytes, bytes),
  { title: "Tiers", cell: tierStrip, style: "minor tiers" },
  { title: "Kept", cell: retention, style: "minor" },
  numbers("A month", (one) => one.dollars_per_month, dollars, { hint: "Storage, at S3's prices in us-east-1" }),
];

/** @type {Column<Usage>[]} */
const DELETED_COLUMNS = [
  { title: "Topic", cell: (one) => one.name, style: "name" },
  { title: "Deleted (UTC)", cell: (one) => time(one.deleted_at ?? -1).slice(0, 19), style: "minor" },
  numbers("Records", (one) => one.records, count),
  {
    title: "Action",
    cell: (one) => button("Restore", () => restore(one.name), { "aria-label": `Restore ${one.name}` }),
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

/** @type {(kafkaAddress: string | null) => HTMLElement} */
export function firstTopic(kafkaAddress) {
  if (user.limited) return empty(noneVisible("topics"), h("p", {}, "An admin grants rights with siltlog acl add."));
  const client = kafkaAddress && h("p", {}, "Kafka clients connect to ", h("code", {}, kafkaAddress), ".");
  return empty(
    "There are no topics yet. Create one, or send a first record:",
    curlExample("orders"),
    client,
    button("Create a topic", create),
  );
}

/** @returns {void} */
function create() {
  const name = input({ required: true, maxlength: 249 });
  const partitions = input({ type: "number", min: 1, max: 100000, placeholder: "The node's default" });
  const keep = input({ placeholder: "For ever" });
  const policy = select([
    ["delete", "Every record"],
    ["compact", "The latest record of each key"],
  ]);
  ask({
    title: "New topic",
    fields: [
      field("Name", name, "Letters, digits, dots, hyphens and underscores."),
      field("Partitions", partitions, "They can be added later, but keys then move."),
      field("Keep", policy),
      field("Retention", keep, "Such as 90m, 12h or 14d."),
    ],
    action: "Create",
    async submit() {
      const limit = plainValue("retention.ms", keep.value);
      if (limit && !/[a-z]$/.test(keep.value.trim())) throw new Error("Give the retention a unit, as in 14d.");
      const compaction = policy.value === "compact" && { "cleanup.policy": limit ? "compact,delete" : "compact" };
      const config = { ...compaction, ...(limit && { "retention.ms": limit }) };
      await call("POST", "v1/topics", {
        body: { name: name.value.trim(), partitions: partitions.valueAsNumber || null, config },
      });
      return `Created ${name.value.trim()}.`;
    },
    next: () => topicLink(name.value.trim()),
  });
}

/** @type {(topic: string) => void} */
function restore(topic) {
  const name = input({ required: true, value: topic });
  ask({
    title: `Restore ${topic}`,
    fields: field("Name", name, "If several were deleted under one name, the last comes back."),
    action: "Restore",
    async submit() {
      await call("POST", url`v1/topics/${topic}/restore`, { body: { as: name.value.trim() } });
      return `Restored ${name.value.trim()}.`;
    },
    next: () => topicLink(name.value.trim()),
  });
}
