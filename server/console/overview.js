// The console's first page: the cluster's throughput, storage, groups in danger, bill and nodes.

import { ApiError, callApi } from "./api.js";
import { billDetails, billTile } from "./bill.js";
import { rateChart } from "./chart.js";
import { dangerSection } from "./danger.js";
import { h, redraw } from "./dom.js";
import { NONE, formatBytes, plural, formatRounded, formatDuration } from "./format.js";
import { limitedOverview } from "./limited.js";
import { table } from "./table.js";
import { noTopicsHelp } from "./topics.js";
import { fetchPermissions } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { badge, heading, section, tile } from "./widgets.js";

const SAMPLE_SECONDS = 5;
const OUT_OF_REACH =
  "A node that is out of reach has stopped, hangs, or cannot talk to this one. Beyond loopback or with --auth, every node needs the same --peer-secret-file, compactors too.";

/** @type {(context: PageContext) => Promise<Child>} */
export async function overviewPage(context) {
  const permissions = await fetchPermissions(context);
  const [subtitle, gettingStarted, tiles] = [h("span"), h("div"), h("dl", { class: "tiles" })];
  const [charts, bill, advice] = [h("div", { class: "pair" }), h("div"), h("div")];
  let [groupCount, ownNodeId] = [0, ""];
  const nodes = table(context, { name: "nodes", columns: nodeColumns(() => ownNodeId), whenEmpty: () => null });

  /** @type {(overview: Overview) => void} */
  function draw(overview) {
    [groupCount, ownNodeId] = [overview.groups, overview.nodes[0].id];
    redraw(subtitle, h("code", {}, overview.store), ` · version ${overview.version}`);
    redraw(
      gettingStarted,
      overview.topics === 0 && noTopicsHelp(context, permissions, overview.nodes[0].kafka_address),
    );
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
    await keepRefreshed(context, () => callApi("GET", "v1/overview", context), draw);
  } catch (error) {
    if (!(error instanceof ApiError && error.code === "denied")) throw error;
    return limitedOverview(context, error.message);
  }
  return [
    heading("Overview", subtitle),
    gettingStarted,
    tiles,
    charts,
    dangerSection(context, () => groupCount),
    section("The month's bill", bill),
    section("Nodes", nodes.element, advice),
  ];
}

/** @type {(overview: Overview) => Child} */
function tilesOf({ throughput, cache_hit_rate: hitRate, bill, ...overview }) {
  const latest = throughput.at(-1);
  const hits = hitRate === null ? NONE : `${Math.floor(hitRate * 1000) / 10}%`;
  const deleted = overview.deleted_topics > 0 ? `, and ${plural(overview.deleted_topics, "deleted topic")}` : "";
  const period = formatDuration(
    Math.round(((latest?.time_ms ?? 0) - (throughput[0]?.time_ms ?? 0)) / 1000) + SAMPLE_SECONDS,
  );
  return [
    tile(
      "Produced",
      latest ? `${formatBytes(latest.produced_bytes)}/s` : NONE,
      latest && `${formatRounded(latest.produced_records)} records a second`,
    ),
    tile(
      "Stored",
      formatBytes(overview.stored_bytes),
      `${plural(overview.topics, "topic")}, ${plural(overview.partitions, "partition")}${deleted}`,
    ),
    tile("Not yet sealed", formatBytes(overview.fresh_bytes), "awaits the compactor"),
    tile("Cache hit rate", hits, `${hitRate === null ? "no reads here in" : "at this node, over"} the last ${period}`),
    billTile(bill),
  ];
}

/** @type {(ownNodeId: () => string) => Column<NodeReport>[]} */
function nodeColumns(ownNodeId) {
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
        node.id === ownNodeId() && h("small", {}, " this one"),
      ],
    },
    { title: "Roles", cell: roles },
    { title: "Kafka", cell: (node) => h("code", {}, node.kafka_address ?? NONE) },
    { title: "HTTP", cell: (node) => h("code", {}, node.http_address ?? NONE), style: "minor" },
  ];
}
