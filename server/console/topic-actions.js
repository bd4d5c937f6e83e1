// The dialogs that create, widen, delete and restore a topic.

import { call, messageOf, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { count, gloss, plainValue, plural, time, wholeNumber } from "./format.js";
import { describe, paragraphs } from "./preview.js";
import { topicLink } from "./route.js";
import { warnOfLowLimit } from "./settings.js";
import { announce, field, input, select } from "./widgets.js";

const FOR_EVER = /^(for ?ever|-1)$/i;

/** @type {(visit: Visit) => Promise<void>} */
export async function create(visit) {
  try {
    /** @type {Setting[]} */
    const settings = await call("GET", "v1/settings", visit);
    const retention = settings.find((one) => one.name === "retention.ms");
    // A double click asks twice.
    if (!document.querySelector("dialog")) askForTopic(retention?.new_topic_default ?? "-1");
  } catch (error) {
    if (!visit.signal.aborted) announce(messageOf(error));
  }
}

/** @type {(defaultRetention: string) => void} */
function askForTopic(defaultRetention) {
  const name = input({ required: true, maxlength: 249 });
  const partitions = input({ inputmode: "numeric", placeholder: "The node's default" });
  const standard =
    defaultRetention === "-1" ? "For ever" : `${gloss("retention.ms", defaultRetention)}, this node's default`;
  const keep = input({ placeholder: standard });
  const policy = select(
    [
      ["delete", "Every record"],
      ["compact", "The latest record of each key"],
    ],
    "delete",
    { oninput: () => (keep.placeholder = policy.value === "compact" ? "For ever" : standard) },
  );

  /** @returns {Record<string, string>} */
  function config() {
    const [text, compacts] = [keep.value.trim(), policy.value === "compact"];
    if (text === "" || FOR_EVER.test(text)) {
      // The node's default must not lie in wait on a compacted topic, for whoever adds delete to its policy.
      const overrides = defaultRetention !== "-1" && (compacts || text !== "");
      return { ...(compacts && { "cleanup.policy": "compact" }), ...(overrides && { "retention.ms": "-1" }) };
    }
    if (!/[a-z]$/i.test(text)) throw new Error("Give the retention a unit, as in 14d.");
    const limit = plainValue("retention.ms", text);
    return { ...(compacts && { "cleanup.policy": "compact,delete" }), "retention.ms": limit };
  }

  ask({
    title: "New topic",
    fields: [
      field("Name", name, "Letters, digits, dots, hyphens and underscores."),
      field("Partitions", partitions, "They can be added later, but keys then move."),
      field("Keep", policy),
      field("Retention", keep, "Such as 90m, 12h, 14d or for ever."),
    ],
    action: "Create",
    async preview() {
      const warning = warnOfLowLimit("retention.ms", config()["retention.ms"]);
      return warning && paragraphs([warning]);
    },
    async submit() {
      await call("POST", "v1/topics", {
        body: { name: name.value.trim(), partitions: wholeNumber(partitions.value, "Partitions"), config: config() },
      });
      return `Created ${name.value.trim()}.`;
    },
    next: () => topicLink(name.value.trim()),
  });
}

/** @type {(usage: Usage) => void} */
export function restore({ name: topic, id, records, deleted_at: deletedAt }) {
  const name = input({ required: true, value: topic });
  const which = `It was deleted at ${time(deletedAt ?? -1).slice(0, 19)} UTC, and has ${plural(records, "record")}.`;
  ask({
    title: `Restore ${topic}`,
    fields: [h("p", {}, which), field("Name", name)],
    action: "Restore",
    wording: [
      [/already exists\.$/, "already exists, so give this one another name."],
      [/^There is no deleted topic .*/, "This topic has been restored or purged meanwhile."],
    ],
    async submit() {
      await call("POST", url`v1/topics/${topic}/restore`, { body: { id, as: name.value.trim() } });
      return `Restored ${name.value.trim()}.`;
    },
    next: () => topicLink(name.value.trim()),
  });
}

/** @type {(usage: Usage) => void} */
export function addPartitions({ name, id, partitions }) {
  const total = input({ inputmode: "numeric", required: true });
  ask({
    title: `Add partitions to ${name}`,
    fields: [
      field("New total", total, `It has ${count(partitions)} now.`),
      h(
        "p",
        {},
        "This cannot be undone. Keys will move to other partitions, so a key's new records may be read before its old ones.",
      ),
    ],
    action: "Add",
    async submit() {
      const wanted = wholeNumber(total.value, "New total") ?? 0;
      if (wanted <= partitions) throw new Error(`New total must be more than the ${count(partitions)} that it has.`);
      await call("PATCH", url`v1/topics/${name}`, { body: { id, partitions: wanted } });
      return `${name} has ${plural(wanted, "partition")}.`;
    },
  });
}

/** @type {(usage: Usage) => void} */
export function remove({ name, id }) {
  const path = url`v1/topics/${name}?id=${id}`;
  ask({
    title: `Delete ${name}`,
    fields: h("p", {}, "It can be restored from the list of topics for a day, and is then gone for good."),
    action: "Delete",
    isGrave: true,
    previewsAtOnce: true,
    async preview() {
      const lines = describe(await call("DELETE", `${path}&dry_run=true`), "will go with it");
      return lines.length > 0 ? lines : h("p", {}, "It has no records.");
    },
    async submit() {
      await call("DELETE", path);
      return `Deleted ${name}.`;
    },
    next: () => "#/topics",
  });
}
