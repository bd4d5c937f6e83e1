// The dialogs that change a group.

import { Problem, call, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { count, exactSpan, plural, signedSpan, wholeNumber } from "./format.js";
import { describe, paragraphs } from "./preview.js";
import { atWriter } from "./user.js";
import { button, field, input, select, tick } from "./widgets.js";

/** @type {[string, string][]} */
const PLACES = [
  ["start", "The oldest record that is kept"],
  ["end", "The head, skipping what is unread"],
  ["", "An offset or a time"],
  ["current", "Where it is: only clear the losses"],
];

/** @type {[RegExp, string][]} */
const WORDING = [
  [/^To: there must be one offset .*/, "The topic has gained partitions since the preview. Open this dialog again."],
  [/^To: /, "Offset or time: "],
  [/^Max: /, "At most: "],
  [/say end/, "move to the head"],
  [/or use force/, "or tick the box that puts them out"],
  [/^There is no group .*/s, "This group has been deleted."],
];

/**
 * @param {Group} group
 * @param {Caller} caller
 * @param {string[]} topics Those of the group's topics that the caller may read, which a reset needs.
 * @returns {Child}
 */
export function groupButtons(group, caller, topics) {
  const may = (/** @type {string} */ operation) => caller.group_operations.includes(operation);
  const isHeld = group.hold_seconds !== null;
  const mayReset = may("read") && (topics.length > 0 || group.partitions.length === 0);
  return atWriter(
    caller,
    mayReset && button("Reset offsets", () => reset(group, topics, null), { class: "primary" }),
    may("alter-configs") && button(isHeld ? "Change hold" : "Hold", () => hold(group)),
    may("alter-configs") && isHeld && button("Release", () => release(group)),
    may("delete") && button("Delete", () => remove(group)),
  );
}

/**
 * A box to tick. It is hidden until the group is known to have members, which a refusal may be the first to show.
 * @type {(group: Group) => {box: HTMLInputElement, element: HTMLElement, reveal: (error: unknown) => never}}
 */
function eviction({ members }) {
  const box = input({ type: "checkbox" });
  const element = tick(`Put its ${members > 0 ? plural(members, "member") : "members"} out of the group first`, box);
  element.hidden = members === 0;
  /** @type {(error: unknown) => never} */
  function reveal(error) {
    if (error instanceof Problem && error.code === "group_active") element.hidden = false;
    throw error;
  }
  return { box, element, reveal };
}

/** @type {(group: Group, topics: string[], only: Lag | null) => void} */
export function reset(group, topics, only) {
  const topic =
    topics.length > 0
      ? select(
          topics.map((name) => [name, name]),
          only?.topic,
        )
      : input({ required: true });
  const partition = input({ inputmode: "numeric", value: only?.partition, placeholder: "All" });
  const place = input({ required: true, disabled: true });
  const placeField = field("Offset or time", place, "Such as 1200, 2026-01-31 08:00 (UTC) or -2h.");
  const to = select(PLACES, "start", { oninput: () => (place.disabled = placeField.hidden = to.value !== "") });
  const force = eviction(group);
  placeField.hidden = true;

  /** @type {(number | null)[] | undefined} The head and a span back from now have moved on by the time of Confirm. */
  let shown;

  /** @type {(isDry: boolean) => Promise<ResetPlan>} */
  function send(isDry) {
    const where = { topic: topic.value, partition: wholeNumber(partition.value, "Partition") };
    const how = { force: force.box.checked, create: false, dry_run: isDry };
    const asked = to.value || signedSpan(place.value.trim());
    const body = { ...where, ...how, to: isDry || asked === "current" ? asked : (shown ?? asked) };
    return call("POST", url`v1/groups/${group.group}/offsets`, { body }).catch(force.reveal);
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
    wording: WORDING,
    submitsPreview: true,
    async preview() {
      shown = undefined;
      const { partitions, repeated, preview } = await send(true);
      shown = partitions.map((one) => one.offset);
      const moved = partitions.filter((one) => one.offset !== one.committed);
      const unkept = partitions.filter((one) => one.is_no_longer_kept).length;
      const lost = partitions.reduce((sum, one) => sum + one.lost, 0);
      return [
        paragraphs([
          `${plural(moved.length, "partition")} of ${count(partitions.length)} will move.`,
          unkept > 0 &&
            `In ${plural(unkept, "partition")} that place is no longer kept, so the group goes to the oldest record.`,
          repeated > 0 && `It will read ${plural(repeated, "offset")} again.`,
          lost > 0 && `Its count of ${plural(lost, "lost record")} will be cleared.`,
        ]),
        describe(preview),
        moved.length > 0 && offsetTable(moved),
      ];
    },
    submit: async () => `Reset ${plural((await send(false)).partitions.length, "partition")}.`,
  });
}

/** @type {(partitions: PartitionReset[]) => HTMLElement} */
function offsetTable(partitions) {
  /** @type {(tag: "th" | "td", texts: string[]) => HTMLElement} */
  const row = (tag, texts) => h("tr", {}, ...texts.map((text) => h(tag, { class: "number" }, text)));
  const rows = partitions.map(({ partition, committed, offset, end_offset: end }) =>
    row("td", [String(partition), committed === null ? "no commit" : count(committed), count(offset), count(end)]),
  );
  const head = h("thead", {}, row("th", ["Partition", "From", "To", "Head"]));
  const table = h("table", { "aria-label": "new offsets" }, head, h("tbody", {}, rows));
  return h("div", { class: "offsets", tabindex: 0 }, table);
}

/** @type {(group: Group) => void} */
function hold(group) {
  const held = group.hold_seconds;
  const most = input({ required: true, value: held === null ? "7d" : exactSpan(Math.round(held * 1000)) });
  const hasOffsets = group.hidden_topics > 0 || group.partitions.some((one) => one.committed !== null);
  /** @type {(isDry: boolean) => Promise<Preview>} */
  const send = (isDry) =>
    call("PUT", url`v1/groups/${group.group}/hold`, { body: { max: most.value.trim(), dry_run: isDry } });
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
    wording: WORDING,
    async preview() {
      const lines = describe(await send(true));
      return lines.length > 0 && lines;
    },
    async submit() {
      await send(false);
      return `Retention waits for this group, by ${most.value.trim()} at most.`;
    },
  });
}

/** @type {(path: string) => Promise<Child>} */
async function previewDeletion(path) {
  const lines = describe(await call("DELETE", path));
  return lines.length > 0 ? lines : h("p", {}, "No record is removed or passed over by this.");
}

/** @type {(group: Group) => void} */
function release(group) {
  const path = url`v1/groups/${group.group}/hold`;
  ask({
    title: "Release the hold",
    fields: h("p", {}, "Retention will no longer wait for this group."),
    action: "Release",
    isGrave: true,
    wording: WORDING,
    previewsAtOnce: true,
    preview: () => previewDeletion(`${path}?dry_run=true`),
    async submit() {
      await call("DELETE", path);
      return "The hold is released.";
    },
  });
}

/** @type {(group: Group) => void} */
function remove(group) {
  const [path, force] = [url`v1/groups/${group.group}`, eviction(group)];
  const consequence =
    "A consumer that comes back begins where its auto.offset.reset says, which by default is the head.";
  ask({
    title: "Delete the group",
    fields: [h("p", {}, `Its offsets and its hold go with it. This cannot be undone. ${consequence}`), force.element],
    action: "Delete",
    isGrave: true,
    wording: WORDING,
    previewsAtOnce: true,
    preview: () => previewDeletion(`${path}?force=true&dry_run=true`),
    async submit() {
      await call("DELETE", `${path}?force=${force.box.checked}`).catch(force.reveal);
      return "The group is deleted.";
    },
    next: () => "#/groups",
  });
}
