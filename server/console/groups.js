import { call } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, plural, span } from "./format.js";
import { groupLink } from "./route.js";
import { numbers, table } from "./table.js";
import { noneVisible } from "./user.js";
import { watch } from "./watch.js";
import { badge, empty, heading } from "./widgets.js";

/** @type {(visit: Visit) => Promise<Child>} */
export async function groupsPage(visit) {
  const about = h("span");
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
      redraw(about, `${plural(groups.length, "group")} · ${count(groups.filter(isInDanger).length)} in danger`);
      rows.show(groups);
    },
  );
  return [heading("Groups", about), rows.element];
}

/**
 * It has lost records, or is nearer to retention's edge than to the head.
 * @type {(standing: Standing) => boolean}
 */
export const isInDanger = ({ lost, margin_seconds: margin, lag_seconds: lag }) =>
  lost > 0 || (margin !== null && margin <= (lag ?? 0));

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
  const link = (/** @type {Group} */ one) => h("a", { href: groupLink(one.group) }, h("bdi", {}, one.group));
  return [
    { title: "Group", value: (one) => one.group, cell: link, style: "name" },
    { title: "State", value: (one) => one.state, cell: stateBadges, style: "minor" },
    numbers("Members", (one) => one.members, count, { style: "minor" }),
    numbers("Lag", (one) => one.lag, count, { hint: "Records not yet read" }),
    numbers("Behind by", (one) => one.lag_seconds, span, {
      style: "minor",
      hint: "The age of the oldest unread record",
    }),
    numbers("Margin", (one) => one.margin_seconds, span, { cell: marginCell, hint: MARGIN_HINT }),
    numbers("Lost", (one) => one.lost, count, {
      cell: lostCell,
      hint: "Records that retention took before they were read",
    }),
  ];
}
