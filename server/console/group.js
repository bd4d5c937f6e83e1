// The page of one consumer group: its lag, margin and losses, in total and for each partition, and its members.

import { ApiError, callApi, url } from "./api.js";
import { stackedBar } from "./chart.js";
import { h, redraw, svg } from "./dom.js";
import { NONE, formatCount, plural, formatRounded, formatDuration } from "./format.js";
import { groupButtons, openResetDialog } from "./group-actions.js";
import { MARGIN_HINT, ageCell, isInDanger, lostCell, marginCell, stateBadges } from "./groups.js";
import { MEMBER_COLUMNS, memberName } from "./members.js";
import { topicLink } from "./route.js";
import { numberColumn, table } from "./table.js";
import { fetchPermissions, readableTopics } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { button, emptyState, heading, legend, section, tile } from "./widgets.js";

/** Bounds the fraction of a bar that shows lost records, so that a few are visible and many leave room for the rest. */
const LOST_SHARE = { min: 0.02, max: 0.3 };

/** @type {(context: PageContext, name: string) => Promise<Child>} */
export async function groupPage(context, name) {
  if (name === "." || name === "..") {
    throw new ApiError("no_such_url", "a browser cannot put this name in a URL; use siltlog group describe");
  }
  const [subtitle, actions, tiles] = [h("span"), h("div", { class: "actions" }), h("dl", { class: "tiles" })];
  const permissions = await fetchPermissions(context, { group: name });
  const mayReset = permissions.node_is_writer && permissions.group_operations.includes("read");
  /** @type {Group} */
  let group;
  /**
   * The group's topics that the user may read.
   * @type {string[]}
   */
  let topics = [];
  const readable = readableTopics(context);
  const resetButton = (/** @type {PartitionLag} */ lag) =>
    topics.includes(lag.topic) &&
    button("Reset", () => openResetDialog(group, topics, lag), {
      class: "quiet",
      "aria-label": `Reset ${lag.topic} ${lag.partition}`,
    });
  /**
   * The members' display names, by member id.
   * @type {Map<string | null, string>}
   */
  let memberNames = new Map();
  const owner = (/** @type {PartitionLag} */ lag) => memberNames.get(lag.member) ?? null;
  const warnings = h("div");
  const partitions = table(context, {
    name: "partitions",
    columns: partitionColumns(resetButton, owner).filter((column) => mayReset || column.title !== "Action"),
    whenEmpty: () =>
      emptyState(
        group.is_all_hidden
          ? "Its partitions are all in topics that you may not see."
          : "It has no offsets yet. They appear when a member commits, or with Reset offsets.",
      ),
    filterText: (lag) => `${lag.topic} ${lag.partition} ${owner(lag) ?? ""}`,
  });
  const members = table(context, {
    name: "members",
    columns: MEMBER_COLUMNS,
    whenEmpty: () => emptyState("No consumer is connected."),
  });

  /** @type {() => Promise<Group>} */
  async function load() {
    /** @type {Group} */
    const loaded = await callApi("GET", url`v1/groups/${name}`, context);
    if (mayReset) topics = await readable(loaded.partitions.map((lag) => lag.topic));
    return loaded;
  }

  /** @type {(loaded: Group) => void} */
  function draw(loaded) {
    group = loaded;
    memberNames = new Map(group.member_details.map((member) => [member.id, memberName(member)]));
    redraw(
      subtitle,
      stateBadges(group),
      group.members > 0 && ` ${group.type} protocol`,
      group.assignor && [", ", h("bdi", {}, group.assignor), " assignor"],
    );
    redraw(actions, groupButtons(group, permissions, topics));
    redraw(warnings, warningsOf(group));
    redraw(tiles, tilesOf(group));
    partitions.show(group.partitions);
    members.show(group.member_details);
  }

  await keepRefreshed(context, load, draw);
  const barLegend = legend(
    ["lost", "Lost to retention"],
    ["read", "Margin: read, and still kept"],
    ["behind", "Lag: not yet read"],
  );
  return [
    heading(h("bdi", {}, name), subtitle, actions),
    warnings,
    tiles,
    section("Partitions", partitions.element, barLegend),
    section("Members", members.element),
  ];
}

/**
 * Warns of offsets past the end of a partition, and of whatever the totals leave out.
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

/** @type {(group: Group, isComplete: boolean) => string} */
function lagNote({ lag, lag_gone: gone, lag_seconds: age, partitions_past_end: pastEnd }, isComplete) {
  if (!lag) return isComplete && pastEnd === 0 ? "nothing is unread" : "of what can be counted";
  if (gone === lag) return "all gone before they were read";
  return gone > 0
    ? `${formatCount(gone)} gone; the oldest left is ${formatDuration(age)} old`
    : `the oldest is ${formatDuration(age)} old`;
}

/** @type {(group: Group) => Child} */
function tilesOf(group) {
  const margin = group.margin_seconds;
  const isNear = isInDanger({ ...group, lost: 0 });
  const isComplete = group.hidden_topics === 0 && group.uncounted === 0;
  const safe = isComplete ? "retention threatens nothing" : "retention threatens nothing that is counted";
  const tables = group.held_by_tables.join(", ");
  const threat = tables ? `unread records stay only until read into ${tables}` : "until an unread record goes";
  const figures = [
    tile("Lag", formatCount(group.lag), lagNote(group, isComplete)),
    tile("Margin", formatDuration(margin), margin === null ? safe : threat, isNear ? "bad" : undefined),
    tile("Lost", formatCount(group.lost), "removed before they were read", group.lost > 0 ? "bad" : undefined),
  ];
  return [
    group.is_all_hidden ? ["Lag", "Margin", "Lost"].map((label) => tile(label, NONE, "hidden from you")) : figures,
    tile(
      "Members",
      formatCount(group.members),
      `${group.idle_members > 0 ? `${formatCount(group.idle_members)} idle, ` : ""}${formatRounded(group.commit_rate)} offsets a second`,
    ),
  ];
}

/**
 * Draws a partition from its oldest retained record to its head, and marks the group's committed offset on it.
 * @type {(lag: PartitionLag) => Child}
 */
function positionBar({ start_offset: start, end_offset: end, committed, unread_from: from, lost }) {
  const position = Math.min(Math.max(from ?? start, start), end);
  const lostShare = lost === 0 ? 0 : Math.min(Math.max(lost / (lost + end - start), LOST_SHARE.min), LOST_SHARE.max);
  const readShare = end === start ? 1 - lostShare : ((position - start) / (end - start)) * (1 - lostShare);
  const where = committed === null ? "no offset is committed" : `the group is at ${formatCount(committed)}`;
  const label = `Offsets ${formatCount(start)} to ${formatCount(end)}; ${where}${lost > 0 ? `; ${plural(lost, "record")} lost` : ""}`;
  const x = `${(lostShare + readShare) * 100}%`;
  const positionMarker = committed !== null && svg("line", { class: "position", x1: x, x2: x, y1: 0, y2: 16 });
  const colorClasses =
    from === null || end === start ? ["track", "track"] : [committed === null ? "track" : "read", "behind"];
  const drawing = stackedBar(
    label,
    [
      ["lost", lostShare],
      [colorClasses[0], readShare],
      [colorClasses[1], 1 - lostShare - readShare],
    ],
    positionMarker,
  );
  const axisLabels = [
    formatCount(start),
    committed === null ? "no commit" : `committed ${formatCount(committed)}`,
    formatCount(end),
  ];
  return [
    drawing,
    h(
      "div",
      { class: "ends", "aria-hidden": "true" },
      axisLabels.map((text) => h("small", {}, text)),
    ),
  ];
}

/**
 * @param {(lag: PartitionLag) => Child} action Returns the cell of the Action column.
 * @param {(lag: PartitionLag) => string | null} owner Returns the name of the member that has the partition.
 * @returns {Column<PartitionLag>[]}
 */
function partitionColumns(action, owner) {
  /** @type {(lag: PartitionLag) => Child} */
  const link = ({ topic, partition, unread_from: from }) => {
    const params = {
      view: "oldest",
      partition: String(partition),
      ...(from !== null && { from: String(from) }),
    };
    return h(
      "a",
      { href: topicLink(topic, params), title: "Read what the group will read next" },
      `${topic} ${partition}`,
    );
  };
  /** @type {(lag: PartitionLag) => Child} */
  const title = (lag) => [
    link(lag),
    (lag.committed ?? 0) > lag.end_offset && h("small", { class: "below failure" }, "offset past the end"),
    lag.member !== null && h("small", { class: "below" }, h("bdi", {}, owner(lag))),
  ];
  return [
    { title: "Partition", value: (lag) => `${lag.topic} ${lag.partition}`, cell: title, style: "name" },
    { title: "From retention's edge to the head", cell: positionBar, style: "bar" },
    numberColumn("Lag", (lag) => lag.lag, formatCount),
    numberColumn("Behind by", (figures) => figures.lag_seconds, formatDuration, { cell: ageCell, style: "minor" }),
    numberColumn("Margin", (figures) => figures.margin_seconds, formatDuration, {
      cell: marginCell,
      hint: MARGIN_HINT,
    }),
    numberColumn("Lost", (figures) => figures.lost, formatCount, { cell: lostCell }),
    { title: "Action", cell: action, style: "number minor" },
  ];
}
