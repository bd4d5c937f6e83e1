import { Problem, call, url } from "./api.js";
import { costNote } from "./bill.js";
import { skewChart } from "./chart.js";
import { updateInPlace } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { bytes, count, dollars, retention } from "./format.js";
import { groupColumns } from "./groups.js";
import { produce } from "./produce.js";
import { recordsTab } from "./records.js";
import { go, here, topicLink } from "./route.js";
import { settingsTab } from "./settings.js";
import { numbers, table } from "./table.js";
import { addPartitions, remove } from "./topic-actions.js";
import { skewOf, tierName, tierTone } from "./topics.js";
import { atWriter, findAbilities, user } from "./user.js";
import { watch } from "./watch.js";
import { button, empty, heading, legend, section, tile } from "./widgets.js";

/** @type {Record<string, (visit: Visit, name: string, caller: Caller) => Promise<Child>>} */
const TABS = { records: recordsTab, partitions: partitionsTab, groups: groupsTab, settings: settingsTab };
/** @type {Record<string, string>} The right that a tab takes, where describe is not enough. */
const TAB_RIGHTS = { records: "read", settings: "describe-configs" };

/** @type {(visit: Visit, name: string) => Promise<Child>} */
export async function topicPage(visit, name) {
  const caller = await findAbilities(visit, { topic: name });
  const may = (/** @type {string} */ operation) => caller.topic_operations.includes(operation);
  const offered = Object.keys(TABS).filter((one) => !(one in TAB_RIGHTS) || may(TAB_RIGHTS[one]));
  const tab = Object.keys(TABS).find((one) => one === visit.params.get("tab")) ?? offered[0];
  const [about, replaced, tiles] = [h("span"), h("div"), h("dl", { class: "tiles" })];
  /** @type {Usage} */
  let usage;
  /** @type {string} The topic that the page was opened for. Another may take its name. */
  let id;

  /** @type {(usages: Usage[]) => void} */
  function draw(usages) {
    [usage] = usages;
    id ??= usage.id;
    redraw(replaced, usage.id !== id && replacementWarning());
    redraw(about, `Kept: ${retention(usage)}`);
    redraw(
      tiles,
      tile("Records", count(usage.records), `${bytes(usage.retained_bytes)} as consumers get them`),
      tile("Partitions", count(usage.partitions), usage.skew !== null && `the largest is ${skewOf(usage)} the mean`),
      tile("Stored", bytes(usage.stored_bytes), legend(...usage.tiers.map(tierEntry))),
      tile("A month", dollars(usage.dollars_per_month), costNote(usage)),
    );
  }

  /** @type {() => Promise<Usage[]>} */
  const load = () => call("GET", url`v1/usage?topic=${name}`, visit);
  await watch(visit, load, draw);
  // Drawing the page anew would start Live again, with no rows.
  updateInPlace(visit, () => {
    const isLive = tab === "records" && here().params.get("view") === "live";
    // If this fails, the next refresh draws the figures or says why it cannot.
    if (isLive) load().then(draw, () => {});
    return isLive;
  });
  const links = offered.map((one) => {
    const href = topicLink(name, one === "records" ? {} : { tab: one });
    return h("a", { href, "aria-current": one === tab && "page" }, one[0].toUpperCase() + one.slice(1));
  });
  const actions = atWriter(
    caller,
    may("write") && button("Produce", () => produce(name, id), { class: "primary" }),
    may("alter") && button("Add partitions", () => addPartitions(usage)),
    may("delete") && button("Delete", () => remove(usage)),
  );
  const tabs = h("nav", { class: "tabs", "aria-label": "Views of the topic" }, links);
  const content = await TABS[tab](visit, name, caller).catch((error) => {
    if (error instanceof Problem && error.code === "denied") return empty(error.message);
    throw error;
  });
  return [heading(name, about, actions), replaced, tiles, tabs, content];
}

/** @type {() => HTMLElement} */
const replacementWarning = () =>
  h(
    "p",
    { class: "warning" },
    "This topic has been deleted since the page was opened, and the figures are those of a newer one of its name. ",
    button("Show the newer topic", () => go()),
  );

/** @type {(tier: Tier) => [string, string]} */
const tierEntry = (tier) => [
  tierTone(tier),
  `${tierName(tier).replace(", STANDARD", "")} ${bytes(tier.stored_bytes)}`.replace(/^./, (first) =>
    first.toLowerCase(),
  ),
];

/** @type {(visit: Visit, name: string) => Promise<Child>} */
async function partitionsTab(visit, name) {
  const link = (/** @type {Partition} */ one) =>
    h("a", { href: topicLink(name, { partition: String(one.partition) }) }, String(one.partition));
  /** @type {Column<Partition>[]} */
  const columns = [
    { title: "Partition", value: (one) => one.partition, cell: link },
    numbers("Start offset", (one) => one.start_offset, count, { style: "minor" }),
    numbers("End offset", (one) => one.end_offset, count),
    numbers("Records", (one) => one.records, count),
    numbers("Stored", (one) => one.stored_bytes, bytes),
  ];
  const [chart, rows] = [h("div"), table(visit, { name: "partitions", columns, none: () => null })];
  await watch(
    visit,
    () => call("GET", url`v1/topics/${name}`, visit),
    (/** @type {Topic} */ { partitions }) => {
      redraw(chart, partitions.length > 1 && skewChart(partitions));
      rows.show(partitions);
    },
  );
  return [chart, rows.element];
}

/** @type {(visit: Visit, name: string) => Promise<Child>} */
async function groupsTab(visit, name) {
  const which = user.limited ? "consumer group that you may see" : "consumer group";
  const none = () => empty(`No ${which} has an offset or a member in this topic.`);
  const rows = table(visit, { name: "groups", columns: groupColumns(), none, text: (one) => one.group });
  await watch(visit, () => call("GET", url`v1/groups?brief=true&topic=${name}`, visit), rows.show);
  return section("Lag and margin in this topic", rows.element);
}
