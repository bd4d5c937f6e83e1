// The record viewer.

import { Problem, call, messageOf, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, plural, signedSpan, time, wholeNumber } from "./format.js";
import { follow } from "./live.js";
import { recordRow } from "./payload.js";
import { remember } from "./route.js";
import { curlExample } from "./topics.js";
import { empty, field, input, switcher } from "./widgets.js";

/** @typedef {{from?: string, partition?: number, key?: string, text?: string, hex?: boolean}} Query */
/** @typedef {{partition: number, start_offset: number, start_timestamp: number | null}} Removed */
/** @typedef {keyof typeof REMOVALS} Removal */
/**
 * One press of Search.
 * @typedef {object} Viewing
 * @property {string} topic
 * @property {Query} query
 * @property {AbortSignal} signal
 * @property {HTMLElement} list
 * @property {HTMLElement} status
 * @property {(removed: Removed[], what: Removal) => void} warnOfRemoved
 * @property {typeof explain} explain
 */

const VIEWS = ["Newest", "Oldest", "Live"];
const PAGE_RECORDS = 50;
const MAX_PARTITION = 2 ** 31 - 1;
const NAMED_PARTITIONS = 4;
const REMOVALS = {
  from: "The place in From is no longer kept, so records may be missing. Retention or a trim has removed earlier ones.",
  unread: "Retention or a trim has removed records before this page could read them.",
};
/** @type {[RegExp, string][]} The API's errors that the same request would get again, and the page's words for them. */
const WORDING = [
  [
    /^From: .*/,
    "From must be an offset (1,485), a time (2026-01-31 08:00), a date, a span back from now (-2h), start or end.",
  ],
  [/^The topic has no partition .* 0 to 0\.$/, "Partition must be 0, since the topic has only one."],
  [/^The topic has no partition .* 0 to (\d+)\.$/, "Partition must be from 0 to $1."],
  [/^A tail covers at most (\d+) .*/, "Live follows at most $1 partitions, so fill in Partition."],
  [
    /^(Cursor:|Last-Event-ID) .*/,
    "Reading cannot go on from here, usually because the topic has been deleted and a newer one has its name. Press Search to start again.",
  ],
];

/** @type {(visit: Visit, topic: string) => Promise<Child>} */
export async function recordsTab({ params, signal }, topic) {
  let view = VIEWS.find((one) => one.toLowerCase() === params.get("view")) ?? VIEWS[0];
  let search = new AbortController();
  const inputs = {
    text: input({ type: "search", value: params.get("text"), placeholder: "Anywhere; case matters" }),
    key: input({ value: params.get("key"), placeholder: "Exactly" }),
    from: input({ value: params.get("from"), placeholder: "Offset, 2026-01-31 08:00, -2h" }),
    partition: input({ inputmode: "numeric", value: params.get("partition"), placeholder: "All" }),
  };
  const typed = () =>
    Object.fromEntries(
      Object.entries(inputs).map(([name, one]) => [
        name,
        ["key", "text"].includes(name) ? one.value : one.value.trim(),
      ]),
    );
  const results = h("div");

  /** @returns {void} */
  function run() {
    search.abort();
    search = new AbortController();
    const [list, status] = [h("div", { class: "list" }), h("div", { class: "status", role: "status" })];
    const titles = ["Time (UTC)", "Partition", "Offset", "Key", "Value"].map((title) => h("span", {}, title));
    const card = h(
      "div",
      { class: "card records" },
      h("div", { class: "titles", "aria-hidden": "true" }, titles),
      list,
    );
    const { warnings, warnOfRemoved } = removalWarnings();
    results.replaceChildren(warnings, ...(view === "Live" ? [status, card] : [card, status]));
    let query;
    try {
      query = queryOf(typed(), view);
    } catch (error) {
      return status.append(h("span", { class: "failure" }, messageOf(error)));
    }
    const either = AbortSignal.any([signal, search.signal]);
    const viewing = { topic, query, signal: either, list, status, warnOfRemoved, explain };
    if (view === "Live") follow(viewing);
    else browse(viewing, view.toLowerCase(), null);
  }

  /** @type {(chosen: string) => void} */
  function apply(chosen) {
    view = chosen;
    remember({ view: view === VIEWS[0] ? "" : view.toLowerCase(), ...typed() }, "pushState");
    run();
  }

  /** @type {(event: Event) => void} */
  function onsubmit(event) {
    event.preventDefault();
    apply(view);
  }

  run();
  const fields = [
    field("Text", inputs.text),
    field("Key", inputs.key),
    field("From", inputs.from),
    field("Partition", inputs.partition),
  ];
  return [
    h("form", { class: "query", onsubmit }, switcher("Order", VIEWS, view, apply), fields, h("button", {}, "Search")),
    results,
  ];
}

/** @type {(typed: Record<string, string>, view: string) => Query} */
function queryOf({ text, key, from, partition }, view) {
  const index = wholeNumber(partition, "Partition");
  return {
    ...(text && { text }),
    ...(key && { key }),
    // Binary fields are shown as hex, so that is what the user has to search by.
    ...((text || key) && { hex: true }),
    ...(from && { from: placeOf(from, view) }),
    // The node answers a partition that it lacks with those that it has, unless the number is too large to parse.
    ...(index !== null && { partition: Math.min(index, MAX_PARTITION) }),
  };
}

/**
 * The API's `from` for what is in From, which may have been copied from a page.
 * @type {(typed: string, view: string) => string}
 */
function placeOf(typed, view) {
  // Going back, the API leaves out the time itself, but whoever pastes a record's time expects to find that record.
  const printed = typed.replace(/ UTC$/, "");
  const timeMs = printed.startsWith("@") ? Number(printed.slice(1)) : Date.parse(`${printed.replace(" ", "T")}Z`);
  return view === "Newest" && timeMs >= 0 && time(timeMs) === printed ? time(timeMs + 1) : signedSpan(typed);
}

/**
 * An error in the page's words, and whether the same request may succeed later.
 * @type {(error: unknown) => {message: string, mayPass: boolean}}
 */
function explain(error) {
  const message = messageOf(error);
  if (!(error instanceof Problem)) return { message, mayPass: false };
  // It may be restored.
  if (error.code === "no_such_topic") return { message: "This topic has been deleted.", mayPass: true };
  const [from, to] = WORDING.find(([pattern]) => pattern.test(message)) ?? [];
  return from && to ? { message: message.replace(from, to), mayPass: false } : { message, mayPass: true };
}

/** @returns {{warnings: HTMLElement, warnOfRemoved: Viewing["warnOfRemoved"]}} */
function removalWarnings() {
  const warnings = h("div", { role: "alert" });
  /** @type {Map<Removal, Map<number, Removed>>} The latest start of each partition that has been reported. */
  const reports = new Map();

  /** @type {(one: Removed) => string} */
  const startOf = ({ partition, start_offset: offset, start_timestamp: timeMs }) =>
    `Partition ${partition} now starts at offset ${count(offset)}${timeMs === null ? "" : ` (${time(timeMs)} UTC)`}.`;

  /** @type {(report: [Removal, Map<number, Removed>]) => HTMLElement} */
  function warning([what, starts]) {
    const named = [...starts.values()].sort((a, b) => a.partition - b.partition).slice(0, NAMED_PARTITIONS);
    const others = starts.size - named.length;
    const rest = others > 0 ? [`Records have also gone from ${plural(others, "more partition")}.`] : [];
    return h("p", { class: "warning" }, [REMOVALS[what], ...named.map(startOf), ...rest].join(" "));
  }

  /** @type {Viewing["warnOfRemoved"]} */
  function warnOfRemoved(removed, what) {
    if (removed.length === 0) return;
    const starts = reports.get(what) ?? new Map();
    for (const one of removed) starts.set(one.partition, one);
    reports.set(what, starts);
    redraw(warnings, [...reports].map(warning));
  }

  return { warnings, warnOfRemoved };
}

/**
 * Adds a page of records, however many requests it takes to find them.
 * @type {(viewing: Viewing, order: string, cursor: string | null) => Promise<void>}
 */
async function browse(viewing, order, cursor) {
  const { topic, query, signal, list, status, warnOfRemoved } = viewing;
  const [wanted, progress] = [list.childElementCount + PAGE_RECORDS, h("span", {}, "Reading…")];
  let [isStopped, unsearched] = [false, 0];
  // One button throughout, so that the keyboard keeps its place.
  const action = status.querySelector("button") ?? h("button", { type: "button" });
  /** @type {(label: string, onclick: () => void) => void} */
  const offer = (label, onclick) => void Object.assign(action, { textContent: label, onclick });
  offer("Stop", () => (isStopped = true));
  if (action.isConnected) status.firstElementChild?.replaceWith(progress);
  else status.replaceChildren(progress, action);
  try {
    do {
      const body = { ...query, order, cursor, limit: wanted - list.childElementCount };
      /** @type {Found & {removed: Removed[]}} */
      const found = await call("POST", url`v1/topics/${topic}/search`, { body, signal });
      list.append(...found.records.map(recordRow));
      warnOfRemoved(found.removed, cursor === null && query.from ? "from" : "unread");
      ({ cursor, unsearched } = found);
      progress.textContent = `Searching… ${plural(unsearched, "offset")} to go`;
    } while (cursor !== null && list.childElementCount < wanted && !isStopped);
  } catch (error) {
    const { message, mayPass } = explain(error);
    progress.replaceChildren(h("span", { class: "failure" }, message));
    return mayPass ? offer("Try again", () => browse(viewing, order, cursor)) : action.remove();
  }
  const shown = plural(list.childElementCount, "record");
  if (cursor !== null) {
    progress.textContent = `${shown}; ${plural(unsearched, "offset")} not yet read.`;
    return offer("Show more", () => browse(viewing, order, cursor));
  }
  if (list.childElementCount > 0) return status.replaceChildren(`${shown}, and there are no more.`);
  const isAll = Object.keys(query).length === 0;
  redraw(
    status,
    isAll
      ? empty("This topic has no records. Press Produce, or send one:", curlExample(topic))
      : empty("No record matches."),
  );
}
