import { Problem, call } from "./api.js";
import { billDetails, billTile } from "./bill.js";
import { rateChart } from "./chart.js";
import { dangerSection } from "./danger.js";
import { h, redraw } from "./dom.js";
import { NONE, bytes, plural, rough, span } from "./format.js";
import { limitedOverview } from "./limited.js";
import { table } from "./table.js";
import { firstTopic } from "./topics.js";
import { findAbilities } from "./user.js";
import { watch } from "./watch.js";
import { badge, heading, section, tile } from "./widgets.js";

const SAMPLE_SECONDS = 5;
const OUT_OF_REACH =
  "A node that is out of reach has stopped, hangs, or cannot talk to this one. Beyond loopback or with --auth, every node needs the same --peer-secret-file, compactors too.";

/** @type {(visit: Visit) => Promise<Child>} */
export async function overviewPage(visit) {
  const caller = await findAbilities(visit);
  const [about, start, tiles] = [h("span"), h("div"), h("dl", { class: "tiles" })];
  const [charts, bill, advice] = [h("div", { class: "pair" }), h("div"), h("div")];
  let [groupCount, self] = [0, ""];
  const nodes = table(visit, { name: "nodes", columns: nodeColumns(() => self), none: () => null });

  /** @type {(overview: Overview) => void} */
  function draw(overview) {
    [groupCount, self] = [overview.groups, overview.nodes[0].id];
    redraw(about, h("code", {}, overview.store), ` · version ${overview.version}`);
    redraw(start, overview.topics === 0 && firstTopic(visit, caller, overview.nodes[0].kafka_address));
    redraw(tiles, tilesOf(overview));
    redraw(
      charts,
      rateChart("Produced, through every writer", overview.throughput, (rates) => rates.produced_bytes, "read"),
      rateChart("Fetched, through this node", overview.throughput, (rates) => rates.fetched_bytes, "behind"),
    );
    redraw(bill, billDetails(overview));
    redraw(advice, overview.nodes.some((node) => !node.is_reachable) && h("p", { class: "note" }, OUT_OF_REACH));
    nodes.show(overview.nodes);
  }

  try {
    await watch(visit, () => call("GET", "v1/overview", visit), draw);
  } catch (error) {
    if (!(error instanceof Problem && error.code === "denied")) throw error;
    return limitedOverview(visit, error.message);
  }
  return [
    heading("Overview", about),
    start,
    tiles,
    charts,
    dangerSection(visit, () => groupCount),
    section("The month's bill", bill),
    section("Nodes", nodes.element, advice),
  ];
}

/** @type {(overview: Overview) => Child} */
function tilesOf({ throughput, cache_hit_rate: hitRate, bill, ...overview }) {
  const now = throughput.at(-1);
  const hits = hitRate === null ? NONE : `${Math.floor(hitRate * 1000) / 10}%`;
  const deleted = overview.deleted_topics > 0 ? `, and ${plural(overview.deleted_topics, "deleted topic")}` : "";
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
      `${plural(overview.topics, "topic")}, ${plural(overview.partitions, "partition")}${deleted}`,
    ),
    tile("Not yet sealed", bytes(overview.fresh_bytes), "awaits the compactor"),
    tile("Cache hit rate", hits, `${hitRate === null ? "no reads here in" : "at this node, over"} the last ${period}`),
    billTile(bill),
  ];
}

/** @type {(self: () => string) => Column<NodeReport>[]} */
function nodeColumns(self) {
  /** @type {(node: NodeReport) => Child} */
  const roles = (node) => [
    node.is_sequencer && badge("sequencer", "good"),
    node.is_writer && badge("writer"),
    node.is_reader && badge("reader"),
    node.is_compactor && badge("compactor"),
    !node.is_reachable && badge("out of reach", "bad"),
    !node.is_in_bill && badge("not in the bill"),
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
