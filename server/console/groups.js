// The list of consumer groups, and the columns and cells that other pages also use to show a group's lag.

import { callApi } from "./api.js";
import { h, redraw } from "./dom.js";
import { NONE, formatCount, plural, formatDuration } from "./format.js";
import { groupLink } from "./route.js";
import { numberColumn, table } from "./table.js";
import { noneVisible } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { badge, emptyState, heading } from "./widgets.js";

/** @type {(context: PageContext) => Promise<Child>} */
export async function groupsPage(context) {
  const [subtitle, warnings] = [h("span"), h("div")];
  const help = h(
    "p",
    {},
    "One appears when a Kafka consumer with a ",
    h("code", {}, "group.id"),
    " joins, or commits an offset.",
  );
  const whenEmpty = () => emptyState(noneVisible("consumer groups"), help);
  const rows = table(context, {
    name: "groups",
    columns: groupColumns(),
    whenEmpty,
    filterText: (group) => group.group,
  });
  await keepRefreshed(
    context,
    () => callApi("GET", "v1/groups?brief=true", context),
    (/** @type {Group[]} */ groups) => {
      const known = groups.some((group) => group.hidden_topics > 0) ? "known to be " : "";
      const endangered = formatCount(groups.filter(needsAttention).length);
      redraw(subtitle, `${plural(groups.length, "group")} · ${endangered} ${known}in danger`);
      redraw(warnings, hiddenWarning(groups, 0));
      rows.show(groups);
    },
  );
  return [heading("Groups", subtitle), warnings, rows.element];
}

/**
 * Whether a group or partition has lost records, or is at least as near to retention's edge as to the head.
 * @type {(figures: LagFigures) => boolean}
 */
export const isInDanger = ({ lost, margin_seconds: margin, lag_seconds: lag }) =>
  lost > 0 || (margin !== null && margin <= (lag ?? 0));

/**
 * Whether a group is in danger from retention, or may skip records because its offset is past a partition's end.
 * @type {(group: Group) => boolean}
 */
export const needsAttention = (group) => isInDanger(group) || group.partitions_past_end > 0;

/**
 * Returns a warning about what the user's permissions hide from a list of groups, if they hide anything.
 * @param {Group[]} groups
 * @param {number} hiddenGroupCount How many of the cluster's groups are missing from the list.
 * @returns {Child}
 */
export function hiddenWarning(groups, hiddenGroupCount) {
  const partial = groups.filter((group) => group.hidden_topics > 0).length;
  const sentences = [
    partial > 0 &&
      `${plural(partial, "group")} ${partial === 1 ? "reads" : "read"} topics that you may not see. Lag and losses there are left out.`,
    hiddenGroupCount > 0 &&
      `${plural(hiddenGroupCount, "group")} that you may not see ${hiddenGroupCount === 1 ? "is" : "are"} left out.`,
  ].filter(Boolean);
  return sentences.length > 0 && h("p", { class: "warning" }, sentences.join(" "));
}

/**
 * Shows the age of the oldest unread record. If all the unread records have been removed, their age is unknown.
 * @type {(figures: LagFigures) => string}
 */
export const ageCell = (figures) =>
  figures.lag_gone > 0 && figures.lag_gone === figures.lag ? "all gone" : formatDuration(figures.lag_seconds);

/** @type {(figures: LagFigures) => Child} */
export const marginCell = (figures) =>
  h("span", { class: isInDanger({ ...figures, lost: 0 }) && "failure" }, formatDuration(figures.margin_seconds));

/** @type {(figures: LagFigures) => Child} */
export const lostCell = (figures) => h("span", { class: figures.lost > 0 && "failure" }, formatCount(figures.lost));

export const MARGIN_HINT = "Until retention takes the first unread record";

/** @type {(group: Group) => Child} */
export const stateBadges = (group) => [
  badge(group.state, group.state === "Stable" ? "good" : ""),
  group.hold_seconds !== null && badge(`hold ${formatDuration(group.hold_seconds)}`),
];

/** @returns {Column<Group>[]} */
export function groupColumns() {
  /** @type {(group: Group) => Child} */
  const link = (group) => [
    h("a", { href: groupLink(group.group) }, h("bdi", {}, group.group)),
    group.partitions_past_end > 0 && h("small", { class: "below failure" }, "offset past the end"),
    group.hidden_topics > 0 && h("small", { class: "below" }, `without ${plural(group.hidden_topics, "hidden topic")}`),
    group.uncounted > 0 && h("small", { class: "below" }, `lag leaves out ${plural(group.uncounted, "record")}`),
  ];
  return [
    { title: "Group", value: (group) => group.group, cell: link, style: "name" },
    { title: "State", value: (group) => group.state, cell: stateBadges, style: "minor" },
    numberColumn("Members", (group) => group.members, formatCount, { style: "minor" }),
    numberColumn("Lag", (group) => (group.is_all_hidden ? null : group.lag), formatCount, {
      hint: "Records not yet read",
    }),
    numberColumn("Behind by", (figures) => figures.lag_seconds, formatDuration, {
      cell: ageCell,
      style: "minor",
      hint: "The age of the oldest unread record",
    }),
    numberColumn("Margin", (figures) => figures.margin_seconds, formatDuration, {
      cell: marginCell,
      hint: MARGIN_HINT,
    }),
    numberColumn("Lost", (group) => group.lost, formatCount, {
      cell: (group) => (group.is_all_hidden ? NONE : lostCell(group)),
      hint: "Records that retention took before they were read",
    }),
  ];
}
