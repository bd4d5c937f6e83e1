import { Problem, call, messageOf } from "./api.js";
import { rateChart } from "./chart.js";
import { h, redraw } from "./dom.js";
import { NONE, bytes, dollars, plural, rough, span, time } from "./format.js";
import { groupColumns, isInDanger } from "./groups.js";
import { table } from "./table.js";
import { firstTopic } from "./topics.js";
import { findAbilities, noneVisible } from "./user.js";
import { watch } from "./watch.js";
import { badge, empty, heading, section, tile } from "./widgets.js";

const SAMPLE_SECONDS = 5;

/** @type {(visit: Visit) => Promise<Child>} */
export async function overviewPage(visit) {
  const caller = await findAbilities(visit);
  const [about, start, tiles] = [h("span"), h("div"), h("dl", { class: "tiles" })];
  const [charts, smallPrint] = [h("div", { class: "pair" }), h("p", { class: "note" })];
  const danger = h("div", {}, empty("Looking at the groups…"));
  let [groupCount, self] = [0, ""];
  const endangered = table(visit, { name: "groups", columns: groupColumns(), none: () => noDanger(groupCount) });
  const nodes = table(visit, { name: "nodes", columns: nodeColumns(() => self), none: () => null });

  /** @type {(overview: Overview) => void} */
  function draw(overview) {
    self = overview.nodes[0].id;
    redraw(about, h("code", {}, overview.store), ` · version ${overview.version}`);
    redraw(start, overview.topics === 0 && firstTopic(visit, caller, overview.nodes[0].kafka_address));
    redraw(tiles, tilesOf(overview));
    redraw(
      charts,
      rateChart("Produced, through every writer", overview.throughput, (rates) => rates.produced_bytes, "read"),
      rateChart("Fetched, through this node", overview.throughput, (rates) => rates.fetched_bytes, "behind"),
    );
    redraw(smallPrint, billNote(overview));
    nodes.show(overview.nodes);
  }

  /** @type {(groups: Group[]) => void} */
  function drawGroups(groups) {
    groupCount = groups.length;
    endangered.show(groups.filter(isInDanger));
    if (!danger.contains(endangered.element)) danger.replaceChildren(endangered.element);
  }

  try {
    await watch(visit, () => call("GET", "v1/overview", visit), draw);
  } catch (error) {
    if (!(error instanceof Problem && error.code === "denied")) throw error;
    return [heading("Overview", null), empty(error.message, h("a", { href: "#/topics" }, "Go to your topics"))];
  }
  // They can take long, or fail, and the rest is worth seeing meanwhile.
  const loadGroups = () => call("GET", "v1/groups?brief=true", visit);
  watch(visit, loadGroups, drawGroups, (error) => danger.replaceChildren(empty(messageOf(error))));
  return [
    heading("Overview", about),
    start,
    tiles,
    charts,
    section("Groups in danger", danger),
    section("Nodes", nodes.element),
    smallPrint,
  ];
}

/** @type {(overview: Overview) => Child} */
function tilesOf({ throughput, cache_hit_rate: hitRate, bill, ...overview }) {
  const now = throughput.at(-1);
  const hits = hitRate === null ? NONE : `${Math.floor(hitRate * 1000) / 10}%`;
  const pace = `${dollars(bill.storage_per_month + bill.requests_per_month)} a month at this pace`;
  const whose = overview.nodes.length > 1 ? ", without the other nodes' requests" : "";
  const period = span(Math.round(((now?.time_ms ?? 0) - (throughput[0]?.time_ms ?? 0)) / 1000) + SAMPLE_SECONDS);
  return [
    tile(
      "Produced",
      now ? `${bytes(now.produced_bytes)}/s` : NONE,
      now && `${rough(now.produced_records)} records a second`,
    ),
    tile(
      "Stored",
      bytes(overview.stored_bytes),
      `${plural(overview.topics, "topic")}, ${plural(overview.partitions, "partition")}`,
    ),
    tile("Not yet sealed", bytes(overview.fresh_bytes), "awaits the compactor"),
    tile("Cache hit rate", hits, `${hitRate === null ? "no reads in" : "over"} the last ${period}`),
    tile("This month so far", dollars(bill.storage_so_far + bill.requests_so_far), pace + whose),
  ];
}

/** @type {(overview: Overview) => string} */
function billNote({ bill, is_directory: isDirectory }) {
  const prices = isDirectory
    ? "A directory costs nothing; the bill is what S3 would charge in us-east-1"
    : "The bill is at S3's prices in us-east-1";
  const since = time(bill.requests_since_ms).slice(0, 16);
  return `${prices}: ${dollars(bill.storage_so_far)} for keeping what is stored now since the month began, and ${dollars(bill.requests_so_far)} for this node's requests since ${since} UTC.`;
}

/** @type {(groups: number) => Child} */
function noDanger(groups) {
  if (groups === 0) return empty(noneVisible("consumer groups"));
  const why = "None has lost a record, and none is nearer to retention's edge than to the head.";
  return empty(why, h("a", { href: "#/groups" }, `See ${plural(groups, "group")}`));
}

/** @type {(self: () => string) => Column<NodeReport>[]} */
function nodeColumns(self) {
  /** @type {(node: NodeReport) => Child} */
  const roles = (node) => [
    node.is_sequencer && badge("sequencer", "good"),
    node.is_writer && badge("writer"),
    node.is_reader && badge("reader"),
    !node.is_writer && !node.is_reader && badge("compactor"),
    !node.is_reachable && badge("out of reach", "bad"),
  ];
  return [
    {
      title: "Node",
      cell: (node) => [
        h("code", { title: node.id }, node.id.slice(-8)),
        node.id === self() && h("small", {}, " this one"),
      ],
    },
    { title: "Roles", cell: roles },
    { title: "Kafka", cell: (node) => h("code", {}, node.kafka_address ?? NONE) },
    { title: "HTTP", cell: (node) => h("code", {}, node.http_address ?? NONE), style: "minor" },
  ];
}
