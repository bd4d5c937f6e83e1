import { Problem, call, url } from "./api.js";
import { strip } from "./chart.js";
import { h, redraw, svg } from "./dom.js";
import { NONE, count, plural, rough, span } from "./format.js";
import { groupButtons, reset } from "./group-actions.js";
import { MARGIN_HINT, ageCell, isInDanger, lostCell, marginCell, stateBadges } from "./groups.js";
import { MEMBER_COLUMNS, memberName } from "./members.js";
import { topicLink } from "./route.js";
import { numbers, table } from "./table.js";
import { findAbilities, readableTopics } from "./user.js";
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
  /** @type {string[]} Those of its topics that the caller may read. */
  let topics = [];
  const readable = readableTopics(visit);
  const resetButton = (/** @type {Lag} */ one) =>
    topics.includes(one.topic) &&
    button("Reset", () => reset(group, topics, one), {
      class: "quiet",
      "aria-label": `Reset ${one.topic} ${one.partition}`,
    });
  /** @type {Map<string | null, string>} The members' names, by their ids. */
  let names = new Map();
  const owner = (/** @type {Lag} */ one) => names.get(one.member) ?? null;
  const warnings = h("div");
  const partitions = table(visit, {
    name: "partitions",
    columns: partitionColumns(resetButton, owner).filter((column) => mayReset || column.title !== "Action"),
    none: () =>
      empty(
        group.is_all_hidden
          ? "Its partitions are all in topics that you may not see."
          : "It has no offsets yet. They appear when a member commits, or with Reset offsets.",
      ),
    text: (one) => `${one.topic} ${one.partition} ${owner(one) ?? ""}`,
  });
  const members = table(visit, {
    name: "members",
    columns: MEMBER_COLUMNS,
    none: () => empty("No consumer is connected."),
  });

  /** @type {() => Promise<Group>} */
  async function load() {
    /** @type {Group} */
    const loaded = await call("GET", url`v1/groups/${name}`, visit);
    if (mayReset) topics = await readable(loaded.partitions.map((one) => one.topic));
    return loaded;
  }

  /** @type {(loaded: Group) => void} */
  function draw(loaded) {
    group = loaded;
    names = new Map(group.member_details.map((member) => [member.id, memberName(member)]));
    redraw(
      about,
      stateBadges(group),
      group.members > 0 && ` ${group.type} protocol`,
      group.assignor && [", ", h("bdi", {}, group.assignor), " assignor"],
    );
    redraw(actions, groupButtons(group, caller, topics));
    redraw(warnings, warningsOf(group));
    redraw(tiles, tilesOf(group));
    partitions.show(group.partitions);
    members.show(group.member_details);
  }

  await watch(visit, load, draw);
  const key = legend(
    ["lost", "Lost to retention"],
    ["read", "Margin: read, and still kept"],
    ["behind", "Lag: not yet read"],
  );
  return [
    heading(h("bdi", {}, name), about, actions),
    warnings,
    tiles,
    section("Partitions", partitions.element, key),
    section("Members", members.element),
  ];
}

/**
 * What the figures leave out, or would not make plain.
 * @type {(group: Group) => Child}
 */
function warningsOf({ partitions_past_end: pastEnd, hidden_topics: hidden, uncounted }) {
  const sentences = [
    pastEnd > 0 &&
      `Its offset is past the end of ${plural(pastEnd, "partition")}, where it may skip records unnoticed. Reset it there.`,
    hidden > 0 && `It reads ${plural(hidden, "topic")} that you may not see. Lag and losses there are left out.`,
    uncounted > 0 &&
      `The figures leave out ${plural(uncounted, "record")} in partitions where it has no commit, which it may have chosen to skip.`,
  ];
  return sentences.map((sentence) => sentence && h("p", { class: "warning" }, sentence));
}

/** @type {(group: Group, isWhole: boolean) => string} */
function lagNote({ lag, lag_gone: gone, lag_seconds: age, partitions_past_end: pastEnd }, isWhole) {
  if (!lag) return isWhole && pastEnd === 0 ? "nothing is unread" : "of what can be counted";
  if (gone === lag) return "all gone before they were read";
  return gone > 0 ? `${count(gone)} gone; the oldest left is ${span(age)} old` : `the oldest is ${span(age)} old`;
}

/** @type {(group: Group) => Child} */
function tilesOf(group) {
  const margin = group.margin_seconds;
  const isNear = isInDanger({ ...group, lost: 0 });
  const isWhole = group.hidden_topics === 0 && group.uncounted === 0;
  const safe = isWhole ? "retention threatens nothing" : "retention threatens nothing that is counted";
  const figures = [
    tile("Lag", count(group.lag), lagNote(group, isWhole)),
    tile("Margin", span(margin), margin === null ? safe : "until an unread record goes", isNear ? "bad" : undefined),
    tile("Lost", count(group.lost), "removed before they were read", group.lost > 0 ? "bad" : undefined),
  ];
  return [
    group.is_all_hidden ? ["Lag", "Margin", "Lost"].map((label) => tile(label, NONE, "hidden from you")) : figures,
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
function bar({ start_offset: start, end_offset: end, committed, unread_from: from, lost }) {
  const position = Math.min(Math.max(from ?? start, start), end);
  const lostShare = lost === 0 ? 0 : Math.min(Math.max(lost / (lost + end - start), LOST_SHARE.least), LOST_SHARE.most);
  const readShare = end === start ? 1 - lostShare : ((position - start) / (end - start)) * (1 - lostShare);
  const where = committed === null ? "no offset is committed" : `the group is at ${count(committed)}`;
  const label = `Offsets ${count(start)} to ${count(end)}; ${where}${lost > 0 ? `; ${plural(lost, "record")} lost` : ""}`;
  const x = `${(lostShare + readShare) * 100}%`;
  const mark = committed !== null && svg("line", { class: "position", x1: x, x2: x, y1: 0, y2: 16 });
  const tones = from === null || end === start ? ["track", "track"] : [committed === null ? "track" : "read", "behind"];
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

/** @type {(action: (lag: Lag) => Child, owner: (lag: Lag) => string | null) => Column<Lag>[]} */
function partitionColumns(action, owner) {
  /** @type {(lag: Lag) => Child} */
  const link = ({ topic, partition, unread_from: from }) => {
    const place = {
      view: "oldest",
      partition: String(partition),
      ...(from !== null && { from: String(from) }),
    };
    return h(
      "a",
      { href: topicLink(topic, place), title: "Read what the group will read next" },
      `${topic} ${partition}`,
    );
  };
  /** @type {(lag: Lag) => Child} */
  const title = (one) => [
    link(one),
    (one.committed ?? 0) > one.end_offset && h("small", { class: "below failure" }, "offset past the end"),
    one.member !== null && h("small", { class: "below" }, h("bdi", {}, owner(one))),
  ];
  return [
    { title: "Partition", value: (one) => `${one.topic} ${one.partition}`, cell: title, style: "name" },
    { title: "From retention's edge to the head", cell: bar, style: "bar" },
    numbers("Lag", (one) => one.lag, count),
    numbers("Behind by", (one) => one.lag_seconds, span, { cell: ageCell, style: "minor" }),
    numbers("Margin", (one) => one.margin_seconds, span, { cell: marginCell, hint: MARGIN_HINT }),
    numbers("Lost", (one) => one.lost, count, { cell: lostCell }),
    { title: "Action", cell: action, style: "number minor" },
  ];
}
