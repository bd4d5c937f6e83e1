// The dialogs that change a group.

import { call, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { plural, span } from "./format.js";
import { field, input, select, tick } from "./widgets.js";

/** @type {[string, string][]} */
const PLACES = [
  ["start", "The oldest record that is kept"],
  ["end", "The head, skipping what is unread"],
  ["", "An offset or a time"],
  ["current", "Where it is: only clear the losses"],
];

/** @type {(group: Group) => {box: HTMLInputElement, element: Child}} */
function eviction({ members }) {
  const box = input({ type: "checkbox" });
  return { box, element: members > 0 && tick(`Put its ${plural(members, "member")} out of the group first`, box) };
}

/** @type {(group: Group, only: Lag | null) => void} */
export function reset(group, only) {
  const topics = [...new Set(group.partitions.map((one) => one.topic))].sort();
  const topic =
    topics.length > 0
      ? select(
          topics.map((name) => [name, name]),
          only?.topic,
        )
      : input({ required: true });
  const partition = input({ type: "number", min: 0, value: only?.partition, placeholder: "All" });
  const place = input({ required: true, disabled: true });
  const placeField = field("Offset or time", place, "Such as 1200, 2026-01-31 08:00 (UTC) or -2h.");
  const to = select(PLACES, "start", { oninput: () => (place.disabled = placeField.hidden = to.value !== "") });
  const force = eviction(group);
  placeField.hidden = true;

  /** @type {(isDry: boolean) => Promise<ResetPlan>} */
  function send(isDry) {
    const where = { topic: topic.value, partition: partition.value === "" ? null : partition.valueAsNumber };
    const body = { ...where, to: to.value || place.value.trim(), force: force.box.checked, dry_run: isDry };
    return call("POST", url`v1/groups/${group.group}/offsets`, { body });
  }

  ask({
    title: "Reset offsets",
    fields: [
      h("div", { class: "row" }, field("Topic", topic), field("Partition", partition)),
      field("Move to", to),
      placeField,
      force.element,
    ],
    action: "Preview",
    async preview() {
      const { partitions, skipped, repeated } = await send(true);
      const moved = partitions.filter((one) => one.offset !== one.committed).length;
      const lost = partitions.reduce((sum, one) => sum + one.lost, 0);
      const lines = [
        `${plural(moved, "partition")} of ${partitions.length} will move.`,
        skipped > 0 && `The group will skip ${plural(skipped, "offset")} unread.`,
        repeated > 0 && `It will read ${plural(repeated, "offset")} again.`,
        lost > 0 && `Its count of ${plural(lost, "lost record")} will be cleared.`,
      ];
      return lines.map((line) => line && h("p", {}, line));
    },
    submit: async () => `Reset ${plural((await send(false)).partitions.length, "partition")}.`,
  });
}

/** @type {(group: Group) => void} */
export function hold(group) {
  const most = input({
    required: true,
    value: group.hold_seconds === null ? "7d" : span(group.hold_seconds).replaceAll(",", ""),
  });
  const hasOffsets = group.partitions.some((one) => one.committed !== null);
  ask({
    title: "Make retention wait",
    fields: [
      h(
        "p",
        {},
        "Retention keeps what this group has not read, in the topics where it has an offset.",
        !hasOffsets && " It has none yet, so nothing is kept until it commits.",
      ),
      field("At most", most, "How much longer than the topic's retention, such as 12h or 30d."),
    ],
    action: "Hold",
    async submit() {
      await call("PUT", url`v1/groups/${group.group}/hold`, { body: { max: most.value.trim() } });
      return `Retention waits for this group, by ${most.value.trim()} at most.`;
    },
  });
}

/** @type {(group: Group) => Child} */
function heldWarning({ hold_seconds: held, margin_seconds: margin }) {
  const isHolding = held !== null && margin !== null && margin <= held;
  return (
    isHolding &&
    h(
      "p",
      { class: "failure" },
      "Its hold is keeping unread records. Without it, the compactor's next pass may remove them for good.",
    )
  );
}

/** @type {(group: Group) => void} */
export function release(group) {
  ask({
    title: "Release the hold",
    fields: [h("p", {}, "Retention will no longer wait for this group."), heldWarning(group)],
    action: "Release",
    isGrave: true,
    async submit() {
      await call("DELETE", url`v1/groups/${group.group}/hold`);
      return "The hold is released.";
    },
  });
}

/** @type {(group: Group) => void} */
export function remove(group) {
  const force = eviction(group);
  ask({
    title: "Delete the group",
    fields: [
      h("p", {}, "Its offsets and its hold go with it. This cannot be undone."),
      heldWarning(group),
      force.element,
    ],
    action: "Delete",
    isGrave: true,
    async submit() {
      await call("DELETE", url`v1/groups/${group.group}?force=${String(force.box.checked)}`);
      return "The group is deleted.";
    },
    next: () => "#/groups",
  });
}
