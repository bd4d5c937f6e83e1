// The table of a group's members: which partitions each is assigned, and its lag in them.

import { h } from "./dom.js";
import { NONE, formatCount, formatRounded, formatDuration, formatTime } from "./format.js";
import { numberColumn } from "./table.js";

const ID_SUFFIX_LENGTH = 8;

/**
 * Names a member by its instance id, or else by its client id. Most members of a group share a client id, so the end of
 * the member id is added to tell them apart.
 * @type {(member: Member) => string}
 */
export const memberName = ({ id, instance_id: instance, client_id: client }) =>
  instance ?? `${client} ${id.slice(-ID_SUFFIX_LENGTH)}`.trim();

/**
 * Formats sorted partition numbers as ranges, such as `0–3, 7`.
 * @type {(partitions: number[]) => string}
 */
function formatRanges(partitions) {
  const firsts = partitions.filter((partition, index) => partitions[index - 1] !== partition - 1);
  const lasts = partitions.filter((partition, index) => partitions[index + 1] !== partition + 1);
  return firsts.map((first, index) => (first === lasts[index] ? first : `${first}–${lasts[index]}`)).join(", ");
}

/** @type {(member: Member) => Child} */
function assignmentCell(member) {
  const topics = Object.entries(member.assignment);
  const hidden = member.partitions - topics.reduce((sum, [, partitions]) => sum + partitions.length, 0);
  return [
    topics.map(([topic, partitions]) => h("span", { class: "below" }, `${topic} ${formatRanges(partitions)}`)),
    hidden > 0 && h("small", { class: "below" }, `${formatCount(hidden)} not shown`),
    member.partitions === 0 && NONE,
  ];
}

/** @type {Column<Member>[]} */
export const MEMBER_COLUMNS = [
  {
    title: "Member",
    value: memberName,
    cell: (member) => [
      h("bdi", {}, memberName(member)),
      h("small", { class: "below" }, h("code", {}, member.host), h("bdi", { class: "minor" }, ` ${member.id}`)),
    ],
    style: "name",
  },
  { title: "Partitions", value: (member) => member.partitions, cell: assignmentCell, style: "name" },
  numberColumn("Lag", (member) => (Object.keys(member.assignment).length > 0 ? member.lag : null), formatCount),
  numberColumn("Behind by", (member) => member.lag_seconds, formatDuration, { style: "minor" }),
  numberColumn("Rate", (member) => member.commit_rate, formatRounded, {
    style: "minor",
    hint: "Offsets committed in a second",
  }),
  numberColumn(
    "Last commit (UTC)",
    (member) => member.committed_at,
    (timeMs) => formatTime(timeMs).slice(0, 19),
    { style: "minor", hint: "When the offset of one of its partitions last changed" },
  ),
];
