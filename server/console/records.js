// A topic's Records tab: the search form, and the Newest and Oldest views. live.js has the Live view.

import { ApiError, callApi, messageOf, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { formatCount, plural, asRelativeTime, formatTime, parseWholeNumber } from "./format.js";
import { followTopic } from "./live.js";
import { recordRow } from "./payload.js";
import { updateUrlParams } from "./route.js";
import { curlExample } from "./topics.js";
import { emptyState, field, input, switcher } from "./widgets.js";

/** @typedef {{from?: string, partition?: number, key?: string, text?: string, hex?: boolean, decode: boolean}} Query */
/** @typedef {{partition: number, start_offset: number, start_timestamp: number | null}} TrimmedPartition */
/** @typedef {keyof typeof REMOVAL_MESSAGES} RemovalKind */
/**
 * One search: its query, and the elements that show its results. `signal` fires when another replaces it.
 * @typedef {object} SearchContext
 * @property {string} topic
 * @property {Query} query
 * @property {AbortSignal} signal
 * @property {HTMLElement} list
 * @property {HTMLElement} status
 * @property {(removed: TrimmedPartition[], kind: RemovalKind) => void} warnOfRemoved
 * @property {typeof explain} explain
 */

const VIEWS = ["Newest", "Oldest", "Live"];
const PAGE_RECORDS = 50;
const MAX_PARTITION = 2 ** 31 - 1;
const MAX_LISTED_PARTITIONS = 4;
const REMOVAL_MESSAGES = {
  from: "The place in From is no longer kept, so records may be missing. Retention or a trim has removed earlier ones.",
  unread: "Retention or a trim has removed records before this page could read them.",
};
/**
 * Matches the API's errors that a retry would only repeat, and rewrites each in the form's terms.
 * @type {[RegExp, string][]}
 */
const ERROR_REWRITES = [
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

/** @type {(context: PageContext, topic: string) => Promise<Child>} */
export async function recordsTab({ params, signal }, topic) {
  let view = VIEWS.find((title) => title.toLowerCase() === params.get("view")) ?? VIEWS[0];
  let currentSearch = new AbortController();
  const inputs = {
    text: input({ type: "search", value: params.get("text"), placeholder: "Anywhere; case matters" }),
    key: input({ value: params.get("key"), placeholder: "Exactly" }),
    from: input({ value: params.get("from"), placeholder: "Offset, 2026-01-31 08:00, -2h" }),
    partition: input({ inputmode: "numeric", value: params.get("partition"), placeholder: "All" }),
  };
  const typed = () =>
    Object.fromEntries(
      Object.entries(inputs).map(([name, control]) => [
        name,
        ["key", "text"].includes(name) ? control.value : control.value.trim(),
      ]),
    );
  const results = h("div");

  /** @returns {void} */
  function startSearch() {
    currentSearch.abort();
    currentSearch = new AbortController();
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
    const combinedSignal = AbortSignal.any([signal, currentSearch.signal]);
    const context = { topic, query, signal: combinedSignal, list, status, warnOfRemoved, explain };
    if (view === "Live") followTopic(context);
    else loadPage(context, view.toLowerCase(), null);
  }

  /** @type {(chosen: string) => void} */
  function apply(chosen) {
    view = chosen;
    updateUrlParams({ view: view === VIEWS[0] ? "" : view.toLowerCase(), ...typed() }, "pushState");
    startSearch();
  }

  /** @type {(event: Event) => void} */
  function onsubmit(event) {
    event.preventDefault();
    apply(view);
  }

  startSearch();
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
  const index = parseWholeNumber(partition, "Partition");
  return {
    decode: true,
    ...(text && { text }),
    ...(key && { key }),
    // Binary fields are shown as hex, so that is what the user has to search by.
    ...((text || key) && { hex: true }),
    ...(from && { from: fromParameter(from, view) }),
    // The error for an unknown partition gives the valid range, but only if the number is small enough to parse.
    ...(index !== null && { partition: Math.min(index, MAX_PARTITION) }),
  };
}

/**
 * Converts the text of the From field, which may have been copied from the console, to the API's `from` parameter.
 * @type {(typed: string, view: string) => string}
 */
function fromParameter(typed, view) {
  // A backward search excludes the time that it starts from, but a user who pastes a record's time expects to find that
  // record. So the Newest view starts a millisecond later.
  const printed = typed.replace(/ UTC$/, "");
  const timeMs = printed.startsWith("@") ? Number(printed.slice(1)) : Date.parse(`${printed.replace(" ", "T")}Z`);
  return view === "Newest" && timeMs >= 0 && formatTime(timeMs) === printed
    ? formatTime(timeMs + 1)
    : asRelativeTime(typed);
}

/**
 * Rewrites an error in the form's terms, and says whether the same request may succeed later.
 * @type {(error: unknown) => {message: string, isRetriable: boolean}}
 */
function explain(error) {
  const message = messageOf(error);
  if (!(error instanceof ApiError)) return { message, isRetriable: false };
  // A retry can succeed, because the topic may be restored.
  if (error.code === "no_such_topic") return { message: "This topic has been deleted.", isRetriable: true };
  const [from, to] = ERROR_REWRITES.find(([pattern]) => pattern.test(message)) ?? [];
  return from && to ? { message: message.replace(from, to), isRetriable: false } : { message, isRetriable: true };
}

/**
 * Makes the area that warns of records that were removed before the search could read them.
 * @returns {{warnings: HTMLElement, warnOfRemoved: SearchContext["warnOfRemoved"]}}
 */
function removalWarnings() {
  const warnings = h("div", { role: "alert" });
  /**
   * For each kind of warning, the latest reported start of each partition.
   * @type {Map<RemovalKind, Map<number, TrimmedPartition>>}
   */
  const reports = new Map();

  /** @type {(trimmed: TrimmedPartition) => string} */
  const startOf = ({ partition, start_offset: offset, start_timestamp: timeMs }) =>
    `Partition ${partition} now starts at offset ${formatCount(offset)}${timeMs === null ? "" : ` (${formatTime(timeMs)} UTC)`}.`;

  /** @type {(report: [RemovalKind, Map<number, TrimmedPartition>]) => HTMLElement} */
  function warning([kind, starts]) {
    const named = [...starts.values()].sort((a, b) => a.partition - b.partition).slice(0, MAX_LISTED_PARTITIONS);
    const others = starts.size - named.length;
    const rest = others > 0 ? [`Records have also gone from ${plural(others, "more partition")}.`] : [];
    return h("p", { class: "warning" }, [REMOVAL_MESSAGES[kind], ...named.map(startOf), ...rest].join(" "));
  }

  /** @type {SearchContext["warnOfRemoved"]} */
  function warnOfRemoved(removed, kind) {
    if (removed.length === 0) return;
    const starts = reports.get(kind) ?? new Map();
    for (const trimmed of removed) starts.set(trimmed.partition, trimmed);
    reports.set(kind, starts);
    redraw(warnings, [...reports].map(warning));
  }

  return { warnings, warnOfRemoved };
}

/**
 * Appends a page of matching records to the list, using as many requests as it takes to find them.
 * @type {(context: SearchContext, order: string, cursor: string | null) => Promise<void>}
 */
async function loadPage(context, order, cursor) {
  const { topic, query, signal, list, status, warnOfRemoved } = context;
  const [targetCount, progress] = [list.childElementCount + PAGE_RECORDS, h("span", {}, "Reading…")];
  let [isStopped, unsearched] = [false, 0];
  // Stop, Show more and Try again are the same button, so that it keeps the keyboard focus.
  const action = status.querySelector("button") ?? h("button", { type: "button" });
  /** @type {(label: string, onclick: () => void) => void} */
  const setAction = (label, onclick) => void Object.assign(action, { textContent: label, onclick });
  setAction("Stop", () => (isStopped = true));
  if (action.isConnected) status.firstElementChild?.replaceWith(progress);
  else status.replaceChildren(progress, action);
  try {
    do {
      const body = { ...query, order, cursor, limit: targetCount - list.childElementCount };
      /** @type {SearchResult & {removed: TrimmedPartition[]}} */
      const found = await callApi("POST", url`v1/topics/${topic}/search`, { body, signal });
      list.append(...found.records.map(recordRow));
      warnOfRemoved(found.removed, cursor === null && query.from ? "from" : "unread");
      ({ cursor, unsearched } = found);
      progress.textContent = `Searching… ${plural(unsearched, "offset")} to go`;
    } while (cursor !== null && list.childElementCount < targetCount && !isStopped);
  } catch (error) {
    const { message, isRetriable } = explain(error);
    progress.replaceChildren(h("span", { class: "failure" }, message));
    return isRetriable ? setAction("Try again", () => loadPage(context, order, cursor)) : action.remove();
  }
  const shown = plural(list.childElementCount, "record");
  if (cursor !== null) {
    progress.textContent = `${shown}; ${plural(unsearched, "offset")} not yet read.`;
    return setAction("Show more", () => loadPage(context, order, cursor));
  }
  if (list.childElementCount > 0) return status.replaceChildren(`${shown}, and there are no more.`);
  const isAll = Object.keys(query).every((name) => name === "decode");
  redraw(
    status,
    isAll
      ? emptyState("This topic has no records. Press Produce, or send one:", curlExample(topic))
      : emptyState("No record matches."),
  );
}
