// The dialogs that reset a group's offsets, set or release its hold, and delete it.

import { ApiError, callApi, url } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, formatExactDuration, plural, asRelativeTime, parseWholeNumber } from "./format.js";
import { describePreview, paragraphs } from "./preview.js";
import { ifWriter } from "./user.js";
import { button, field, input, select, checkboxField } from "./widgets.js";

/** @type {[string, string][]} */
const RESET_TARGETS = [
  ["start", "The oldest record that is kept"],
  ["end", "The head, skipping what is unread"],
  ["", "An offset or a time"],
  ["current", "Where it is: only clear the losses"],
];

/** @type {[RegExp, string][]} */
const ERROR_REWRITES = [
  [/^To: there must be one offset .*/, "The topic has gained partitions since the preview. Open this dialog again."],
  [/^To: /, "Offset or time: "],
  [/^Max: /, "At most: "],
  [/say end/, "move to the head"],
  [/or use force/, "or tick the box that puts them out"],
  [/^There is no group .*/s, "This group has been deleted."],
];

/**
 * Returns a button for each action that the user may take on the group.
 * @param {Group} group
 * @param {UserPermissions} permissions
 * @param {string[]} topics The group's topics that the user may read. Only these can be reset.
 * @returns {Child}
 */
export function groupButtons(group, permissions, topics) {
  const may = (/** @type {string} */ operation) => permissions.group_operations.includes(operation);
  const isHeld = group.hold_seconds !== null;
  const mayReset = may("read") && (topics.length > 0 || group.partitions.length === 0);
  return ifWriter(
    permissions,
    mayReset && button("Reset offsets", () => openResetDialog(group, topics, null), { class: "primary" }),
    may("alter-configs") && button(isHeld ? "Change hold" : "Hold", () => openHoldDialog(group)),
    may("alter-configs") && isHeld && button("Release", () => openReleaseDialog(group)),
    may("delete") && button("Delete", () => openDeleteDialog(group)),
  );
}

/**
 * Makes the checkbox that removes the group's members before the action. It is hidden while the group seems to have
 * none. `reveal` shows it if the API refuses the action because members have joined since.
 * @type {(group: Group) => {box: HTMLInputElement, element: HTMLElement, reveal: (error: unknown) => never}}
 */
function forceCheckbox({ members }) {
  const box = input({ type: "checkbox" });
  const element = checkboxField(
    `Put its ${members > 0 ? plural(members, "member") : "members"} out of the group first`,
    box,
  );
  element.hidden = members === 0;
  /** @type {(error: unknown) => never} */
  function reveal(error) {
    if (error instanceof ApiError && error.code === "group_active") element.hidden = false;
    throw error;
  }
  return { box, element, reveal };
}

/**
 * Opens the dialog that resets offsets. If a partition is `preselected`, the form starts with its topic and number.
 * @type {(group: Group, topics: string[], preselected: PartitionLag | null) => void}
 */
export function openResetDialog(group, topics, preselected) {
  const topic =
    topics.length > 0
      ? select(
          topics.map((name) => [name, name]),
          preselected?.topic,
        )
      : input({ required: true });
  const partition = input({ inputmode: "numeric", value: preselected?.partition, placeholder: "All" });
  const position = input({ required: true, disabled: true });
  const positionField = field("Offset or time", position, "Such as 1200, 2026-01-31 08:00 (UTC) or -2h.");
  const to = select(RESET_TARGETS, "start", {
    oninput: () => (position.disabled = positionField.hidden = to.value !== ""),
  });
  const force = forceCheckbox(group);
  positionField.hidden = true;

  /**
   * The offsets that the last preview showed. Confirm sends these, because the head, or a time relative to now, would
   * have moved on since the user saw them.
   * @type {(number | null)[] | undefined}
   */
  let previewedOffsets;

  /** @type {(isDryRun: boolean) => Promise<ResetPlan>} */
  function send(isDryRun) {
    const scope = { topic: topic.value, partition: parseWholeNumber(partition.value, "Partition") };
    const flags = { force: force.box.checked, create: false, dry_run: isDryRun };
    const target = to.value || asRelativeTime(position.value.trim());
    const body = { ...scope, ...flags, to: isDryRun || target === "current" ? target : (previewedOffsets ?? target) };
    return callApi("POST", url`v1/groups/${group.group}/offsets`, { body }).catch(force.reveal);
  }

  openDialog({
    title: "Reset offsets",
    fields: [
      h("div", { class: "row" }, field("Topic", topic), field("Partition", partition)),
      field("Move to", to),
      positionField,
      force.element,
    ],
    action: "Preview",
    errorRewrites: ERROR_REWRITES,
    submitsPreview: true,
    async preview() {
      previewedOffsets = undefined;
      const { partitions, repeated, preview } = await send(true);
      previewedOffsets = partitions.map((reset) => reset.offset);
      const moved = partitions.filter((reset) => reset.offset !== reset.committed);
      const noLongerKept = partitions.filter((reset) => reset.is_no_longer_kept).length;
      const lost = partitions.reduce((sum, reset) => sum + reset.lost, 0);
      return [
        paragraphs([
          `${plural(moved.length, "partition")} of ${formatCount(partitions.length)} will move.`,
          noLongerKept > 0 &&
            `In ${plural(noLongerKept, "partition")} that place is no longer kept, so the group goes to the oldest record.`,
          repeated > 0 && `It will read ${plural(repeated, "offset")} again.`,
          lost > 0 && `Its count of ${plural(lost, "lost record")} will be cleared.`,
        ]),
        describePreview(preview),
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
    row("td", [
      String(partition),
      committed === null ? "no commit" : formatCount(committed),
      formatCount(offset),
      formatCount(end),
    ]),
  );
  const head = h("thead", {}, row("th", ["Partition", "From", "To", "Head"]));
  const table = h("table", { "aria-label": "new offsets" }, head, h("tbody", {}, rows));
  return h("div", { class: "offsets", tabindex: 0 }, table);
}

/** @type {(group: Group) => void} */
function openHoldDialog(group) {
  const holdSeconds = group.hold_seconds;
  const maxHold = input({
    required: true,
    value: holdSeconds === null ? "7d" : formatExactDuration(Math.round(holdSeconds * 1000)),
  });
  const hasOffsets = group.hidden_topics > 0 || group.partitions.some((lag) => lag.committed !== null);
  /** @type {(isDryRun: boolean) => Promise<Preview>} */
  const send = (isDryRun) =>
    callApi("PUT", url`v1/groups/${group.group}/hold`, { body: { max: maxHold.value.trim(), dry_run: isDryRun } });
  openDialog({
    title: "Make retention wait",
    fields: [
      h(
        "p",
        {},
        "Retention keeps what this group has not read, in the topics where it has an offset.",
        !hasOffsets && " It has none yet, so nothing is kept until it commits.",
      ),
      field("At most", maxHold, "How much longer than the topic's retention, such as 12h or 30d."),
    ],
    action: "Hold",
    errorRewrites: ERROR_REWRITES,
    async preview() {
      const lines = describePreview(await send(true));
      return lines.length > 0 && lines;
    },
    async submit() {
      await send(false);
      return `Retention waits for this group, by ${maxHold.value.trim()} at most.`;
    },
  });
}

/** @type {(path: string) => Promise<Child>} */
async function previewDeletion(path) {
  const lines = describePreview(await callApi("DELETE", path));
  return lines.length > 0 ? lines : h("p", {}, "No record is removed or passed over by this.");
}

/** @type {(group: Group) => void} */
function openReleaseDialog(group) {
  const path = url`v1/groups/${group.group}/hold`;
  openDialog({
    title: "Release the hold",
    fields: h("p", {}, "Retention will no longer wait for this group."),
    action: "Release",
    isDestructive: true,
    errorRewrites: ERROR_REWRITES,
    previewsOnOpen: true,
    preview: () => previewDeletion(`${path}?dry_run=true`),
    async submit() {
      await callApi("DELETE", path);
      return "The hold is released.";
    },
  });
}

/** @type {(group: Group) => void} */
function openDeleteDialog(group) {
  const [path, force] = [url`v1/groups/${group.group}`, forceCheckbox(group)];
  const consequence =
    "A consumer that comes back begins where its auto.offset.reset says, which by default is the head.";
  openDialog({
    title: "Delete the group",
    fields: [h("p", {}, `Its offsets and its hold go with it. This cannot be undone. ${consequence}`), force.element],
    action: "Delete",
    isDestructive: true,
    errorRewrites: ERROR_REWRITES,
    previewsOnOpen: true,
    preview: () => previewDeletion(`${path}?force=true&dry_run=true`),
    async submit() {
      await callApi("DELETE", `${path}?force=${force.box.checked}`).catch(force.reveal);
      return "The group is deleted.";
    },
    next: () => "#/groups",
  });
}
