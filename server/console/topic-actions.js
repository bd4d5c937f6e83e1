// The dialogs that create, delete and restore a topic, and add partitions to it.

import { callApi, messageOf, url } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, formatSetting, parseSetting, plural, formatTime, parseWholeNumber } from "./format.js";
import { describePreview, paragraphs } from "./preview.js";
import { topicLink } from "./route.js";
import { warnOfLowLimit } from "./settings.js";
import { announce, field, input, select } from "./widgets.js";

const FOREVER = /^(for ?ever|-1)$/i;

/** @type {(context: PageContext) => Promise<void>} */
export async function openCreateDialog(context) {
  try {
    /** @type {Setting[]} */
    const settings = await callApi("GET", "v1/settings", context);
    const retention = settings.find((setting) => setting.name === "retention.ms");
    // A double click gets here twice, and must not open two dialogs.
    if (!document.querySelector("dialog")) showCreateForm(retention?.new_topic_default ?? "-1");
  } catch (error) {
    if (!context.signal.aborted) announce(messageOf(error));
  }
}

/** @type {(defaultRetention: string) => void} */
function showCreateForm(defaultRetention) {
  const name = input({ required: true, maxlength: 249 });
  const partitions = input({ inputmode: "numeric", placeholder: "The node's default" });
  const defaultLabel =
    defaultRetention === "-1" ? "For ever" : `${formatSetting("retention.ms", defaultRetention)}, this node's default`;
  const retentionInput = input({ placeholder: defaultLabel });
  const policy = select(
    [
      ["delete", "Every record"],
      ["compact", "The latest record of each key"],
    ],
    "delete",
    { oninput: () => (retentionInput.placeholder = policy.value === "compact" ? "For ever" : defaultLabel) },
  );

  /** @returns {Record<string, string>} */
  function config() {
    const [text, compacts] = [retentionInput.value.trim(), policy.value === "compact"];
    if (text === "" || FOREVER.test(text)) {
      // A compacted topic must not inherit the node's default retention, which would start to remove records as soon as
      // someone added delete to its cleanup.policy.
      const overrides = defaultRetention !== "-1" && (compacts || text !== "");
      return { ...(compacts && { "cleanup.policy": "compact" }), ...(overrides && { "retention.ms": "-1" }) };
    }
    if (!/[a-z]$/i.test(text)) throw new Error("Give the retention a unit, as in 14d.");
    const limit = parseSetting("retention.ms", text);
    return { ...(compacts && { "cleanup.policy": "compact,delete" }), "retention.ms": limit };
  }

  openDialog({
    title: "New topic",
    fields: [
      field("Name", name, "Letters, digits, dots, hyphens and underscores."),
      field("Partitions", partitions, "They can be added later, but keys then move."),
      field("Keep", policy),
      field("Retention", retentionInput, "Such as 90m, 12h, 14d or for ever."),
    ],
    action: "Create",
    async preview() {
      const warning = warnOfLowLimit("retention.ms", config()["retention.ms"]);
      return warning && paragraphs([warning]);
    },
    async submit() {
      await callApi("POST", "v1/topics", {
        body: {
          name: name.value.trim(),
          partitions: parseWholeNumber(partitions.value, "Partitions"),
          config: config(),
        },
      });
      return `Created ${name.value.trim()}.`;
    },
    next: () => topicLink(name.value.trim()),
  });
}

/** @type {(usage: TopicUsage) => void} */
export function openRestoreDialog({ name: topic, id, records, deleted_at: deletedAt }) {
  const name = input({ required: true, value: topic });
  const description = `It was deleted at ${formatTime(deletedAt ?? -1).slice(0, 19)} UTC, and has ${plural(records, "record")}.`;
  openDialog({
    title: `Restore ${topic}`,
    fields: [h("p", {}, description), field("Name", name)],
    action: "Restore",
    errorRewrites: [
      [/already exists\.$/, "already exists, so give this one another name."],
      [/^There is no deleted topic .*/, "This topic has been restored or purged meanwhile."],
    ],
    async submit() {
      await callApi("POST", url`v1/topics/${topic}/restore`, { body: { id, as: name.value.trim() } });
      return `Restored ${name.value.trim()}.`;
    },
    next: () => topicLink(name.value.trim()),
  });
}

/** @type {(usage: TopicUsage) => void} */
export function openAddPartitionsDialog({ name, id, partitions }) {
  const total = input({ inputmode: "numeric", required: true });
  openDialog({
    title: `Add partitions to ${name}`,
    fields: [
      field("New total", total, `It has ${formatCount(partitions)} now.`),
      h(
        "p",
        {},
        "This cannot be undone. Keys will move to other partitions, so a key's new records may be read before its old ones.",
      ),
    ],
    action: "Add",
    async submit() {
      const wanted = parseWholeNumber(total.value, "New total") ?? 0;
      if (wanted <= partitions)
        throw new Error(`New total must be more than the ${formatCount(partitions)} that it has.`);
      await callApi("PATCH", url`v1/topics/${name}`, { body: { id, partitions: wanted } });
      return `${name} has ${plural(wanted, "partition")}.`;
    },
  });
}

/** @type {(usage: TopicUsage) => void} */
export function openDeleteDialog({ name, id }) {
  const path = url`v1/topics/${name}?id=${id}`;
  openDialog({
    title: `Delete ${name}`,
    fields: h("p", {}, "It can be restored from the list of topics for a day, and is then gone for good."),
    action: "Delete",
    isDestructive: true,
    previewsOnOpen: true,
    async preview() {
      const lines = describePreview(await callApi("DELETE", `${path}&dry_run=true`), "will go with it");
      return lines.length > 0 ? lines : h("p", {}, "It has no records.");
    },
    async submit() {
      await callApi("DELETE", path);
      return `Deleted ${name}.`;
    },
    next: () => "#/topics",
  });
}
