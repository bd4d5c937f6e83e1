// A group's members: which partitions each has, and how far behind it is in them.

import { h } from "./dom.js";
import { NONE, count, rough, span, time } from "./format.js";
import { numbers } from "./table.js";

const ID_ENDING_LENGTH = 8;

/**
 * Most members of a group have the same client id, so the end of the member's id tells them apart.
 * @type {(member: Member) => string}
 */
export const memberName = ({ id, instance_id: instance, client_id: client }) =>
  instance ?? `${client} ${id.slice(-ID_ENDING_LENGTH)}`.trim();

/**
 * As in `0–3, 7`.
 * @type {(partitions: number[]) => string}
 */
function ranges(partitions) {
  const firsts = partitions.filter((one, at) => partitions[at - 1] !== one - 1);
  const lasts = partitions.filter((one, at) => partitions[at + 1] !== one + 1);
  return firsts.map((first, at) => (first === lasts[at] ? first : `${first}–${lasts[at]}`)).join(", ");
}

/** @type {(member: Member) => Child} */
function assignment(member) {
  const topics = Object.entries(member.assignment);
  const hidden = member.partitions - topics.reduce((sum, [, partitions]) => sum + partitions.length, 0);
  return [
    topics.map(([topic, partitions]) => h("span", { class: "below" }, `${topic} ${ranges(partitions)}`)),
    hidden > 0 && h("small", { class: "below" }, `${count(hidden)} not shown`),
    member.partitions === 0 && NONE,
  ];
}

/** @type {Column<Member>[]} */
export const MEMBER_COLUMNS = [
  {
    title: "Member",
    value: memberName,
    cell: (one) => [
      h("bdi", {}, memberName(one)),
      h("small", { class: "below" }, h("code", {}, one.host), h("bdi", { class: "minor" }, ` ${one.id}`)),
    ],
    style: "name",
  },
  { title: "Partitions", value: (one) => one.partitions, cell: assignment, style: "name" },
  numbers("Lag", (one) => (Object.keys(one.assignment).length > 0 ? one.lag : null), count),
  numbers("Behind by", (one) => one.lag_seconds, span, { style: "minor" }),
  numbers("Rate", (one) => one.commit_rate, rough, { style: "minor", hint: "Offsets committed in a second" }),
  numbers(
    "Last commit (UTC)",
    (one) => one.committed_at,
    (timeMs) => time(timeMs).slice(0, 19),
    { style: "minor", hint: "When the offset of one of its partitions last changed" },
  ),
];
