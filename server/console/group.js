import { Problem, call, url } from "./api.js";
import { strip } from "./chart.js";
import { h, redraw, svg } from "./dom.js";
import { NONE, count, plural, rough, span } from "./format.js";
import { groupButtons, reset } from "./group-actions.js";
import { MARGIN_HINT, isInDanger, lostCell, marginCell, stateBadges } from "./groups.js";
import { topicLink } from "./route.js";
import { numbers, table } from "./table.js";
import { findAbilities } from "./user.js";
import { watch } from "./watch.js";
import { button, empty, heading, legend, section, tile } from "./widgets.js";

/** However few records were lost, or many, that part of a bar is seen and leaves room for the rest. */
const LOST_SHARE = { least: 0.02, most: 0.3 };

/** @type {(visit: Visit, name: string) => Promise<Child>} */
export async function groupPage(visit, name) {
  if (name === "." || name === "..") {
    throw new Problem("no_such_url", "a browser cannot put this name in a URL; use siltlog group describe");
  }
  const [about, actions, tiles] = [h("span"), h("div", { class: "actions" }), h("dl", { class: "tiles" })];
  const caller = await findAbilities(visit, { group: name });
  const mayReset = caller.node_is_writer && caller.group_operations.includes("read");
  /** @type {Group} */
  let group;
  const partitions = table(visit, {
    name: "partitions",
    columns: partitionColumns((one) => reset(group, one)).filter((column) => mayReset || column.title !== "Action"),
    none: () => empty("It has no offsets yet. They appear when a member commits, or with Reset offsets."),
    text: (one) => `${one.topic} ${one.partition}`,
  });
  const members = table(visit, {
    name: "members",
    columns: MEMBER_COLUMNS,
    none: () => empty("No consumer is connected."),
  });

  /** @type {(loaded: Group) => void} */
  function draw(loaded) {
    group = loaded;
    redraw(
      about,
      stateBadges(group),
      group.members > 0 && ` ${group.type} protocol`,
      group.assignor && [", ", h("bdi", {}, group.assignor), " assignor"],
    );
    redraw(actions, groupButtons(group, caller));
    redraw(tiles, tilesOf(group));
    partitions.show(group.partitions);
    members.show(group.member_details);
  }

  await watch(visit, () => call("GET", url`v1/groups/${name}`, visit), draw);
  const key = legend(
    ["lost", "Lost to retention"],
    ["read", "Margin: read, and still kept"],
    ["behind", "Lag: not yet read"],
  );
  return [
    heading(h("bdi", {}, name), about, actions),
    tiles,
    section("Partitions", partitions.element, key),
    section("Members", members.element),
  ];
}

/** @type {(group: Group) => Child} */
function tilesOf(group) {
  const margin = group.margin_seconds;
  const isNear = isInDanger({ ...group, lost: 0 });
  return [
    tile("Lag", count(group.lag), group.lag ? `the oldest is ${span(group.lag_seconds)} old` : "nothing is unread"),
    tile(
      "Margin",
      span(margin),
      margin === null ? "retention threatens nothing" : "until an unread record goes",
      isNear ? "bad" : undefined,
    ),
    tile("Lost", count(group.lost), "removed before they were read", group.lost > 0 ? "bad" : undefined),
    tile(
      "Members",
      count(group.members),
      `${group.idle_members > 0 ? `${count(group.idle_members)} idle, ` : ""}${rough(group.commit_rate)} offsets a second`,
    ),
  ];
}

/**
 * From retention's edge to the head, with the group's position on it.
 * @type {(lag: Lag) => Child}
 */
function bar({ start_offset: start, end_offset: end, committed, lost }) {
  const position = Math.min(Math.max(committed ?? start, start), end);
  const lostShare = lost === 0 ? 0 : Math.min(Math.max(lost / (lost + end - start), LOST_SHARE.least), LOST_SHARE.most);
  const readShare = end === start ? 1 - lostShare : ((position - start) / (end - start)) * (1 - lostShare);
  const where = committed === null ? "no offset is committed" : `the group is at ${count(committed)}`;
  const label = `Offsets ${count(start)} to ${count(end)}; ${where}${lost > 0 ? `; ${plural(lost, "record")} lost` : ""}`;
  const x = `${(lostShare + readShare) * 100}%`;
  const mark = committed !== null && svg("line", { class: "position", x1: x, x2: x, y1: 0, y2: 16 });
  const tones = committed === null || end === start ? ["track", "track"] : ["read", "behind"];
  const drawing = strip(
    label,
    [
      ["lost", lostShare],
      [tones[0], readShare],
      [tones[1], 1 - lostShare - readShare],
    ],
    mark,
  );
  const ends = [count(start), committed === null ? "no commit" : `committed ${count(committed)}`, count(end)];
  return [
    drawing,
    h(
      "div",
      { class: "ends", "aria-hidden": "true" },
      ends.map((text) => h("small", {}, text)),
    ),
  ];
}

/** @type {(resetOne: (lag: Lag) => void) => Column<Lag>[]} */
function partitionColumns(resetOne) {
  /** @type {(lag: Lag) => Child} */
  const link = ({ topic, partition, committed }) => {
    const place = {
      view: "oldest",
      partition: String(partition),
      ...(committed !== null && { from: String(committed) }),
    };
    return h(
      "a",
      { href: topicLink(topic, place), title: "Read what the group will read next" },
      `${topic} ${partition}`,
    );
  };
  const action = (/** @type {Lag} */ one) =>
    button("Reset", () => resetOne(one), { class: "quiet", "aria-label": `Reset ${one.topic} ${one.partition}` });
  return [
    { title: "Partition", value: (one) => `${one.topic} ${one.partition}`, cell: link, style: "name" },
    { title: "From retention's edge to the head", cell: bar, style: "bar" },
    numbers("Lag", (one) => one.lag, count),
    numbers("Behind by", (one) => one.lag_seconds, span, { style: "minor" }),
    numbers("Margin", (one) => one.margin_seconds, span, { cell: marginCell, hint: MARGIN_HINT }),
    numbers("Lost", (one) => one.lost, count, { cell: lostCell, style: "minor" }),
    { title: "Action", cell: action, style: "number minor" },
  ];
}

/** @type {Column<Member>[]} */
const MEMBER_COLUMNS = [
  {
    title: "Client",
    value: (one) => one.client_id,
    cell: (one) => [h("bdi", {}, one.client_id || NONE), h("small", { class: "below" }, h("bdi", {}, one.id))],
    style: "name",
  },
  { title: "Instance", cell: (one) => h("bdi", {}, one.instance_id ?? NONE), style: "minor" },
  { title: "Host", value: (one) => one.host, cell: (one) => h("code", {}, one.host) },
  numbers("Partitions", (one) => one.partitions, count),
];
