// Turns the API's preview of an operation into sentences that say which records it removes and which groups it affects.

import { h } from "./dom.js";
import { formatBytes, formatCount, plural, formatTime } from "./format.js";

/** @type {(timeMs: number | null) => string} */
const upTo = (timeMs) => (timeMs === null ? "" : `, dated up to ${formatTime(timeMs).slice(0, 19)} UTC`);

/** @type {(lines: Child[]) => HTMLElement[]} */
export const paragraphs = (lines) => lines.filter(Boolean).map((line) => h("p", {}, line));

/**
 * @param {Preview} preview
 * @param {string} [outcome] The phrase that says what happens to the records.
 * @returns {HTMLElement[]} The paragraphs, of which there are none if the operation has no such effect.
 */
export function describePreview(preview, outcome = "will be removed for good") {
  const { records, uncounted_records: uncounted, stricter_settings: stricter } = preview;
  const topics = [...new Set(preview.partitions.map((partition) => partition.topic))].join(", ");
  const where = topics && ` in ${plural(preview.partitions.length, "partition")} of ${topics}`;
  const removal = `${plural(records, "record")}${where} ${outcome}`;
  /** @type {(number: number, noun: string, reason: string) => Child} */
  const compacted = (number, noun, reason) => number > 0 && `Key compaction removes ${plural(number, noun)} ${reason}.`;
  return paragraphs([
    stricter.some((setting) => setting.name === "cleanup.policy") &&
      "Key compaction keeps only the latest record of each key, and no record that lacks a key.",
    uncounted > 0
      ? `At least ${removal}. The topic is too large to count, and ${formatCount(uncounted)} more may go too.`
      : records > 0 && `${removal}${upTo(preview.newest_timestamp)}.`,
    compacted(preview.superseded_records, "record", "that a later one with the same key replaces"),
    compacted(preview.keyless_records, "record", "with no key"),
    compacted(preview.expired_tombstones, "tombstone", "older than delete.retention.ms"),
    preview.unblocked_records > 0 &&
      `That includes ${plural(preview.unblocked_records, "old record")} that retention takes once the younger ones before them have gone.`,
    records + uncounted === 0 && stricter.length > 0 && "No record goes yet, but from now on records go sooner.",
    preview.held_bytes > 0 && `Holds will keep ${formatBytes(preview.held_bytes)} for now.`,
    ...Object.entries(preview.groups).flatMap(([name, impact]) => groupLines(name, impact)),
    ...Object.entries(preview.tables).flatMap(([name, impact]) => tableLines(name, impact)),
    preview.has_hidden_topics &&
      "In topics that you may not see, records will be removed or passed over. They are not counted here.",
    preview.has_hidden_groups && "This also affects groups that you may not see.",
  ]);
}

/** @type {(name: string, impact: GroupImpact) => Child[]} */
function groupLines(name, impact) {
  /** @type {(records: number, verb: string, ending?: string) => Child} */
  const line = (records, verb, ending = "") =>
    records > 0 && ["The group ", h("bdi", {}, name), ` ${verb} ${plural(records, "unread record")}${ending}.`];
  return [
    line(impact.lost_records + impact.compacted_records, "will lose"),
    line(impact.uncounted_records, "may lose up to", " among those that were not counted"),
    line(impact.held_records, "has", " that only a hold keeps"),
    line(impact.skipped_records, "will pass over", upTo(impact.newest_skipped_timestamp)),
    line(impact.soon_lost_records, "will lose", " within ten minutes, unless it reads on"),
  ];
}

/** @type {(name: string, impact: TableImpact) => Child[]} */
function tableLines(name, { missed_records: missed, held_records: held, pending_records: pending }) {
  return [
    missed > 0 && `The table ${name} will miss ${plural(missed, "record")} that it has not read.`,
    held > 0 && `Of those that go, ${plural(held, "record")} will stay until the table ${name} has caught up.`,
    pending > 0 &&
      `The table ${name} has yet to read ${plural(pending, "record")}, which it can do until the topic is purged.`,
    missed + held + pending === 0 && `The table ${name} has read every record, and keeps its rows.`,
  ];
}
