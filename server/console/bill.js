// Shows the cluster's bill for the month, and says what the bill leaves out.

import { h } from "./dom.js";
import { formatForecast, formatCount, formatDollars, plural, formatDuration, formatTime } from "./format.js";
import { tile } from "./widgets.js";

/** @type {(bill: Bill) => HTMLElement} */
export function billTile(bill) {
  const pace = `${formatForecast(bill.storage_per_month + bill.requests_per_month)} a month at this pace`;
  const omittedNote = bill.nodes_left_out > 0 ? `, without ${plural(bill.nodes_left_out, "node")}` : "";
  return tile("This month so far", formatDollars(bill.storage_so_far + bill.requests_so_far), pace + omittedNote);
}

/** @type {(overview: Overview) => Child} */
export function billDetails({ bill, is_directory: isDirectory }) {
  const minute = (/** @type {number} */ timeMs) => `${formatTime(timeMs).slice(0, 16)} UTC`;
  const listedAtMs = bill.storage_listed_ms;
  const stored =
    listedAtMs === null
      ? "the topics' records, since the bucket has not been listed yet"
      : `the whole bucket as of ${minute(listedAtMs)}, as siltlog cost has it`;
  const requests = `${plural(bill.write_requests, "write")} and ${plural(bill.read_requests, "read")} since ${minute(bill.requests_since_ms)}`;
  /** @type {(name: string, what: string, soFar: number, perMonth: number) => HTMLElement} */
  const row = (name, what, soFar, perMonth) =>
    h(
      "tr",
      {},
      h("td", { class: "name" }, name, h("small", { class: "below" }, what)),
      [soFar, perMonth].map((amount) => h("td", { class: "number" }, formatDollars(amount))),
    );
  const titles = ["So far", "A month"].map((title) => h("th", { scope: "col", class: "number" }, title));
  const grid = h(
    "table",
    { "aria-label": "bill" },
    h("thead", {}, h("tr", {}, h("th", { scope: "col" }, "The whole cluster's"), titles)),
    h(
      "tbody",
      {},
      row("Storage", stored, bill.storage_so_far, bill.storage_per_month),
      row("Requests", requests, bill.requests_so_far, bill.requests_per_month),
    ),
  );
  const omittedNodes = bill.nodes_left_out;
  const notes = [
    isDirectory
      ? "A directory costs nothing; this is what S3 would charge in us-east-1."
      : "These are S3's prices in us-east-1.",
    "Storage so far is what keeping today's bytes since the month began would have cost.",
    `A month of requests is at the pace of the last ${formatDuration(Math.round(bill.pace_seconds))}.`,
    "Left out are requests before the time shown, those of commands such as siltlog compact and of nodes that are not listed here, data transfer, and what colder storage classes charge extra for requests and retrieval.",
  ];
  return [
    omittedNodes > 0 &&
      h(
        "p",
        { class: "warning" },
        `This leaves out requests of ${formatCount(omittedNodes)} of the nodes below. A node reports none while it is out of reach or runs an older version.`,
      ),
    h("div", { class: "card scroll" }, grid),
    h("p", { class: "note" }, notes.join(" ")),
  ];
}

/**
 * Returns the note under a topic's monthly cost, which warns if its storage class costs more than STANDARD would.
 * @type {(usage: TopicUsage) => Child}
 */
export const costNote = ({ storage_class: storageClass }) =>
  storageClass?.costs_more_than_standard
    ? h("span", { class: "failure" }, `${storageClass.name} costs more than STANDARD here`)
    : "for storage on S3";
