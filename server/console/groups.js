import { call } from "./api.js";
import { h, redraw } from "./dom.js";
import { NONE, count, plural, span } from "./format.js";
import { groupLink } from "./route.js";
import { numbers, table } from "./table.js";
import { noneVisible } from "./user.js";
import { watch } from "./watch.js";
import { badge, empty, heading } from "./widgets.js";

/** @type {(visit: Visit) => Promise<Child>} */
export async function groupsPage(visit) {
  const [about, gaps] = [h("span"), h("div")];
  const help = h(
    "p",
    {},
    "One appears when a Kafka consumer with a ",
    h("code", {}, "group.id"),
    " joins, or commits an offset.",
  );
  const none = () => empty(noneVisible("consumer groups"), help);
  const rows = table(visit, { name: "groups", columns: groupColumns(), none, text: (one) => one.group });
  await watch(
    visit,
    () => call("GET", "v1/groups?brief=true", visit),
    (/** @type {Group[]} */ groups) => {
      const known = groups.some((group) => group.hidden_topics > 0) ? "known to be " : "";
      const endangered = count(groups.filter(needsAttention).length);
      redraw(about, `${plural(groups.length, "group")} · ${endangered} ${known}in danger`);
      redraw(gaps, omissions(groups, 0));
      rows.show(groups);
    },
  );
  return [heading("Groups", about), gaps, rows.element];
}

/**
 * It has lost records, or is nearer to retention's edge than to the head.
 * @type {(standing: Standing) => boolean}
 */
export const isInDanger = ({ lost, margin_seconds: margin, lag_seconds: lag }) =>
  lost > 0 || (margin !== null && margin <= (lag ?? 0));

/**
 * It is in danger from retention, or may skip records because an offset of its is past the end.
 * @type {(group: Group) => boolean}
 */
export const needsAttention = (group) => isInDanger(group) || group.partitions_past_end > 0;

/**
 * Says what the user's rights leave out of a list of groups.
 * @param {Group[]} groups
 * @param {number} unseen How many more the cluster has.
 * @returns {Child}
 */
export function omissions(groups, unseen) {
  const partial = groups.filter((group) => group.hidden_topics > 0).length;
  const sentences = [
    partial > 0 &&
      `${plural(partial, "group")} ${partial === 1 ? "reads" : "read"} topics that you may not see. Lag and losses there are left out.`,
    unseen > 0 && `${plural(unseen, "group")} that you may not see ${unseen === 1 ? "is" : "are"} left out.`,
  ].filter(Boolean);
  return sentences.length > 0 && h("p", { class: "warning" }, sentences.join(" "));
}

/**
 * The age of the oldest unread record. That of a removed record is not known.
 * @type {(standing: Standing) => string}
 */
export const ageCell = (one) => (one.lag_gone > 0 && one.lag_gone === one.lag ? "all gone" : span(one.lag_seconds));

/** @type {(standing: Standing) => Child} */
export const marginCell = (one) =>
  h("span", { class: isInDanger({ ...one, lost: 0 }) && "failure" }, span(one.margin_seconds));

/** @type {(standing: Standing) => Child} */
export const lostCell = (one) => h("span", { class: one.lost > 0 && "failure" }, count(one.lost));

export const MARGIN_HINT = "Until retention takes the first unread record";

/** @type {(group: Group) => Child} */
export const stateBadges = (group) => [
  badge(group.state, group.state === "Stable" ? "good" : ""),
  group.hold_seconds !== null && badge(`hold ${span(group.hold_seconds)}`),
];

/** @returns {Column<Group>[]} */
export function groupColumns() {
  /** @type {(group: Group) => Child} */
  const link = (one) => [
    h("a", { href: groupLink(one.group) }, h("bdi", {}, one.group)),
    one.partitions_past_end > 0 && h("small", { class: "below failure" }, "offset past the end"),
    one.hidden_topics > 0 && h("small", { class: "below" }, `without ${plural(one.hidden_topics, "hidden topic")}`),
    one.uncounted > 0 && h("small", { class: "below" }, `lag leaves out ${plural(one.uncounted, "record")}`),
  ];
  return [
    { title: "Group", value: (one) => one.group, cell: link, style: "name" },
    { title: "State", value: (one) => one.state, cell: stateBadges, style: "minor" },
    numbers("Members", (one) => one.members, count, { style: "minor" }),
    numbers("Lag", (one) => (one.is_all_hidden ? null : one.lag), count, { hint: "Records not yet read" }),
    numbers("Behind by", (one) => one.lag_seconds, span, {
      cell: ageCell,
      style: "minor",
      hint: "The age of the oldest unread record",
    }),
    numbers("Margin", (one) => one.margin_seconds, span, { cell: marginCell, hint: MARGIN_HINT }),
    numbers("Lost", (one) => one.lost, count, {
      cell: (one) => (one.is_all_hidden ? NONE : lostCell(one)),
      hint: "Records that retention took before they were read",
    }),
  ];
}
