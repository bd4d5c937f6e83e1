// The record viewer.

import { Problem, call, messageOf, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, plural, time } from "./format.js";
import { glimpse, payloadOf, payloadView } from "./payload.js";
import { remember, topicLink } from "./route.js";
import { curlExample } from "./topics.js";
import { button, empty, field, input, switcher } from "./widgets.js";

/** @typedef {{from?: string, partition?: string, key?: string, text?: string}} Query */
/** @typedef {{topic: string, query: Query, signal: AbortSignal, list: HTMLElement, status: HTMLElement}} Viewing */

const VIEWS = ["Newest", "Oldest", "Live"];
const PAGE_RECORDS = 50;
const LIVE_RECORDS = 200;
const LIVE_FRAME_MS = 200;
const SHOWN_HEADERS = 100;

/** @type {(visit: Visit, topic: string) => Promise<Child>} */
export async function recordsTab({ params, signal }, topic) {
  let view = VIEWS.find((one) => one.toLowerCase() === params.get("view")) ?? VIEWS[0];
  let search = new AbortController();
  const inputs = {
    text: input({ type: "search", value: params.get("text"), placeholder: "Anywhere; case matters" }),
    key: input({ value: params.get("key"), placeholder: "Exactly" }),
    from: input({ value: params.get("from"), placeholder: "Offset, 2026-01-31 08:00, -2h" }),
    partition: input({ type: "number", min: 0, value: params.get("partition"), placeholder: "All" }),
  };
  const typed = () =>
    Object.fromEntries(
      Object.entries(inputs).map(([name, one]) => [name, name === "from" ? one.value.trim() : one.value]),
    );
  const results = h("div");

  /** @returns {void} */
  function run() {
    search.abort();
    search = new AbortController();
    const query = Object.fromEntries(Object.entries(typed()).filter(([, value]) => value !== ""));
    const [list, status] = [h("div", { class: "list" }), h("div", { class: "status", role: "status" })];
    const titles = ["Time (UTC)", "Partition", "Offset", "Key", "Value"].map((title) => h("span", {}, title));
    const card = h(
      "div",
      { class: "card records" },
      h("div", { class: "titles", "aria-hidden": "true" }, titles),
      list,
    );
    const viewing = { topic, query, signal: AbortSignal.any([signal, search.signal]), list, status };
    results.replaceChildren(...(view === "Live" ? [status, card] : [card, status]));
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

/**
 * Adds a page of records, however many requests it takes to find them.
 * @type {(viewing: Viewing, order: string, cursor: string | null) => Promise<void>}
 */
async function browse(viewing, order, cursor) {
  const { topic, query, signal, list, status } = viewing;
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
      const partition = query.partition === undefined ? null : Number(query.partition);
      const body = { ...query, partition, order, cursor, limit: wanted - list.childElementCount };
      /** @type {Found} */
      const found = await call("POST", url`v1/topics/${topic}/search`, { body, signal });
      list.append(...found.records.map(recordRow));
      ({ cursor, unsearched } = found);
      progress.textContent = `Searching… ${plural(unsearched, "offset")} to go`;
    } while (cursor !== null && list.childElementCount < wanted && !isStopped);
  } catch (error) {
    progress.replaceChildren(h("span", { class: "failure" }, messageOf(error)));
    return offer("Try again", () => browse(viewing, order, cursor));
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

/**
 * Shows the latest records as they come. The list stands still while one is open, or the user has paused it.
 * @type {(viewing: Viewing) => void}
 */
function follow({ topic, query, signal, list, status }) {
  const path = `${url`v1/topics/${topic}/tail`}?${new URLSearchParams(query)}`;
  const [source, progress] = [new EventSource(path), h("span", { "aria-live": "off" }, "Connecting…")];
  /** @type {string[]} */
  let waiting = [];
  let [seen, isPaused] = [0, false];
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume" : "Pause";
  });

  /** @returns {void} */
  function draw() {
    const isStill = isPaused || list.querySelector("details[open]") !== null;
    if (!isStill && waiting.length > 0) {
      list.prepend(
        ...waiting
          .slice(-LIVE_RECORDS)
          .reverse()
          .map((json) => recordRow(JSON.parse(json))),
      );
      while (list.childElementCount > LIVE_RECORDS) list.lastElementChild?.remove();
      waiting = [];
    }
    const state = source.readyState !== EventSource.OPEN ? "Connecting…" : isStill ? "Paused." : "Live.";
    const kept = seen > LIVE_RECORDS ? `; the last ${LIVE_RECORDS} are kept` : "";
    progress.textContent = `${state} ${seen === 0 ? "Waiting for records." : `${plural(seen, "record")} so far${kept}.`}`;
  }

  const timer = setInterval(draw, LIVE_FRAME_MS);
  const end = () => {
    source.close();
    clearInterval(timer);
  };
  /** @type {(error: unknown) => void} */
  const fail = (error) => {
    draw();
    end();
    redraw(status, h("span", { class: "failure" }, messageOf(error)));
  };
  signal.addEventListener("abort", end);
  source.addEventListener("message", ({ data }) => {
    seen += 1;
    if (waiting.push(data) >= 2 * LIVE_RECORDS) waiting = waiting.slice(-LIVE_RECORDS);
  });
  source.addEventListener("problem", ({ data }) => fail(new Problem("ended", JSON.parse(data).detail)));
  source.addEventListener("error", () => {
    // It reconnects by itself unless it was refused, and then does not tell why.
    if (source.readyState !== EventSource.CLOSED) return;
    const ended = () => fail("The stream has ended. Press Search to start it again.");
    call("GET", `${path}&limit=1&wait=0`, { signal }).then(ended, (error) =>
      error instanceof Problem ? fail(error) : ended(),
    );
  });
  status.append(progress, pause);
}

/** @type {(record: StoredRecord) => HTMLElement} */
function recordRow(record) {
  const [key, value] = [payloadOf(record, "key"), payloadOf(record, "value")];
  const cells = [time(record.timestamp), String(record.partition), count(record.offset), glimpse(key), glimpse(value)];
  const row = h(
    "details",
    {},
    h(
      "summary",
      {},
      cells.map((cell) => h("span", {}, cell)),
    ),
  );
  const open = () => {
    const headers = record.headers
      .slice(0, SHOWN_HEADERS)
      .map((one) => payloadView(["Header ", glimpse(payloadOf(one, "key"))], payloadOf(one, "value")));
    const unshown =
      record.headers.length > SHOWN_HEADERS &&
      h("p", {}, `And ${plural(record.headers.length - SHOWN_HEADERS, "more header")}.`);
    const place = { view: "oldest", partition: String(record.partition), from: String(record.offset) };
    const link = h("a", { href: topicLink(record.topic, place) }, "Read on from this record");
    row.append(
      h("div", { class: "inside" }, payloadView("Key", key), payloadView("Value", value), headers, unshown, link),
    );
  };
  row.addEventListener("toggle", open, { once: true });
  return row;
}
