import { call, url } from "./api.js";
import { strip } from "./chart.js";
import { h, redraw } from "./dom.js";
import { NONE, bytes, count, dollars, plural, retention, time } from "./format.js";
import { topicLink } from "./route.js";
import { numbers, table } from "./table.js";
import { create, restore } from "./topic-actions.js";
import { atWriter, findAbilities, noneVisible, user } from "./user.js";
import { watch } from "./watch.js";
import { button, command, empty, heading, legend, section } from "./widgets.js";

/** @type {(visit: Visit) => Promise<Child>} */
export async function topicsPage(visit) {
  const [about, key, graves] = [h("span"), h("div"), h("div")];
  const caller = await findAbilities(visit);
  const live = table(visit, {
    name: "topics",
    columns: COLUMNS,
    none: () => firstTopic(visit, caller, null),
    text: (usage) => usage.name,
  });
  /** @type {Set<string>} */
  const restorable = new Set();
  const deleted = table(visit, { name: "deleted", columns: deletedColumns(restorable), none: () => null });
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
    const gone = usages.filter((usage) => usage.deleted_at !== null);
    deleted.show(gone.sort((a, b) => (b.deleted_at ?? 0) - (a.deleted_at ?? 0)));
    graves.hidden = topics.length === usages.length;
  }

  /** @returns {Promise<Usage[]>} */
  async function load() {
    /** @type {Usage[]} */
    const usages = await call("GET", "v1/usage", visit);
    const mayRestoreSome = caller.node_is_writer && caller.may_create_topics;
    for (const { name } of usages.filter((one) => mayRestoreSome && one.deleted_at !== null)) {
      if (!user.limited || (await findAbilities(visit, { topic: name })).topic_operations.includes("delete")) {
        restorable.add(name);
      }
    }
    return usages;
  }

  await watch(visit, load, draw);
  const creation = caller.may_create_topics && button("New topic", () => create(visit), { class: "primary" });
  return [heading("Topics", about, atWriter(caller, creation)), live.element, key, graves];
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

/** @type {(restorable: Set<string>) => Column<Usage>[]} */
const deletedColumns = (restorable) => [
  { title: "Topic", cell: (one) => [one.name, h("small", { class: "below" }, one.id)], style: "name" },
  { title: "Deleted (UTC)", cell: (one) => time(one.deleted_at ?? -1).slice(0, 19), style: "minor" },
  numbers("Records", (one) => one.records, count),
  {
    title: "Action",
    cell: (one) =>
      restorable.has(one.name) && button("Restore", () => restore(one), { "aria-label": `Restore ${one.name}` }),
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

/** @type {(visit: Visit, caller: Caller, kafkaAddress: string | null) => HTMLElement} */
export function firstTopic(visit, caller, kafkaAddress) {
  if (user.limited) return empty(noneVisible("topics"), h("p", {}, "An admin grants rights with siltlog acl add."));
  if (!caller.node_is_writer) return empty("There are no topics yet. Create one at a node that is a writer.");
  const client = kafkaAddress && h("p", {}, "Kafka clients connect to ", h("code", {}, kafkaAddress), ".");
  return empty(
    "There are no topics yet. Create one, or send a first record:",
    curlExample("orders"),
    client,
    button("Create a topic", () => create(visit)),
  );
}
