// The Live view of the record viewer. It reads the tail itself, because an EventSource gives up for good when a proxy
// answers 502, and hides the comment that marks the end of a catch-up.

import { Problem, call, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, plural } from "./format.js";
import { recordRow } from "./payload.js";
import { button } from "./widgets.js";

/** @typedef {import("./records.js").Viewing} Viewing */
/** @typedef {{name: string, data: string | null, id: string | null, isCaughtUp: boolean}} TailEvent */
/** @typedef {{code: string, detail: string, partition?: number, start_offset?: number, end_offset?: number}} Refusal */
/** @typedef {{record: StoredRecord, characters: number, row?: HTMLElement}} Entry */

const LIVE_RECORDS = 200;
const FRAME_MS = 200;
const RETRY_MS = { least: 250, most: 4000 };
/** A node sends something every 15 s, so a connection that is silent for this long is dead. */
const SILENCE_MS = 35_000;
/** The first request may have to find a time in every partition. */
const FIRST_ANSWER_MS = 120_000;
/** After these failures the same request may succeed, at this node or at another. */
const TRANSIENT_CODES = ["unreachable", "unavailable", "overloaded"];
/** How much JSON a catch-up holds before it drops the records that are not among the newest so far. */
const BACKLOG_CHARACTERS = 16 << 20;

/**
 * Shows the newest records as they come. The list stands still while one is open, or the user has paused it.
 * @type {(viewing: Viewing) => void}
 */
export function follow(viewing) {
  const { signal, list, status, explain } = viewing;
  const [newest, progress] = [new NewestRecords(), h("span", { "aria-live": "off" })];
  const tail = new Tail(viewing, newest);
  let isPaused = false;
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume" : "Pause";
  });

  /** @returns {void} */
  function draw() {
    const isStill = isPaused || list.querySelector("details[open]") !== null;
    if (!isStill) showRows(list, newest.entries());
    const state = tail.outage ?? (isStill ? "Paused." : tail.isBehind ? "Catching up…" : "Live.");
    const shown = newest.seen > LIVE_RECORDS ? `; the newest ${LIVE_RECORDS} are kept` : "";
    const sum = newest.seen === 0 ? "Waiting for records." : `${plural(newest.seen, "record")} so far${shown}.`;
    redraw(progress, `${state} ${sum}`);
  }

  /** @returns {Promise<void>} */
  async function run() {
    const hadFocus = status.contains(document.activeElement);
    status.replaceChildren(progress, pause);
    if (hadFocus) pause.focus();
    try {
      await tail.run();
    } catch (error) {
      // The button for resuming goes, so the records that came during a pause must not wait for it.
      [isPaused, pause.textContent] = [false, "Pause"];
      const { message, mayPass } = explain(error);
      status.replaceChildren(h("span", { class: "failure" }, message), mayPass ? button("Try again", run) : "");
    }
  }

  const timer = setInterval(draw, FRAME_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  if (signal.aborted) clearInterval(timer);
  run();
  draw();
}

/**
 * Leaves the rows that stay where they are, so that they keep the focus and any selected text.
 * @type {(list: HTMLElement, entries: Entry[]) => void}
 */
function showRows(list, entries) {
  /** @type {Set<Element>} */
  const rows = new Set(entries.map((entry) => (entry.row ??= recordRow(entry.record))));
  for (const row of [...list.children]) if (!rows.has(row)) row.remove();
  let next = list.firstElementChild;
  for (const row of rows) {
    if (row === next) next = row.nextElementSibling;
    else list.insertBefore(row, next);
  }
}

/**
 * The records to show. A catch-up brings long runs of one partition after another, so its records are merged by time, as
 * in the view Newest. Those that come later go above them whatever their timestamps, or a backfill would never be seen.
 */
class NewestRecords {
  seen = 0;
  /** @type {Entry[]} Those from before the tail last caught up, newest first. */
  #settled = [];
  /** @type {Map<number, Entry[]>} The last of those that have come since, for each partition, oldest first. */
  #backlog = new Map();
  /** @type {Map<number, number>} */
  #nextOffsets = new Map();
  #characters = 0;
  #mostCharacters = BACKLOG_CHARACTERS;

  /** @type {(json: string) => void} */
  add(json) {
    /** @type {StoredRecord} */
    const record = JSON.parse(json);
    // Above 128 partitions not every event has an id, so a tail that resumes may repeat some.
    if (record.offset < (this.#nextOffsets.get(record.partition) ?? 0)) return;
    this.#nextOffsets.set(record.partition, record.offset + 1);
    this.seen += 1;
    this.#hold({ record, characters: json.length });
    if (this.#characters <= this.#mostCharacters) return;
    const kept = this.#merge().reverse();
    this.#clearBacklog();
    for (const entry of kept) this.#hold(entry);
    this.#mostCharacters = Math.max(BACKLOG_CHARACTERS, 2 * this.#characters);
  }

  /** @returns {void} */
  settle() {
    this.#settled = this.entries();
    this.#clearBacklog();
  }

  /** @returns {Entry[]} Newest first. */
  entries() {
    return [...this.#merge(), ...this.#settled].slice(0, LIVE_RECORDS);
  }

  /** @type {(entry: Entry) => void} */
  #hold(entry) {
    const held = this.#backlog.get(entry.record.partition) ?? [];
    this.#backlog.set(entry.record.partition, held);
    this.#characters += entry.characters;
    if (held.push(entry) > LIVE_RECORDS) this.#characters -= held.shift()?.characters ?? 0;
  }

  /** @returns {void} */
  #clearBacklog() {
    this.#backlog.clear();
    this.#characters = 0;
  }

  /** @returns {Entry[]} The newest of the backlog, newest first. Each partition keeps the order of its offsets. */
  #merge() {
    const ranked = [...this.#backlog.values()].flatMap((held) => {
      // A record cannot come before a later one of its partition, so it ranks no higher than any of those.
      let rank = Infinity;
      return held.toReversed().map((entry) => ({ entry, rank: (rank = Math.min(rank, entry.record.timestamp)) }));
    });
    ranked.sort((a, b) => b.rank - a.rank || b.entry.record.partition - a.entry.record.partition);
    return ranked.slice(0, LIVE_RECORDS).map(({ entry }) => entry);
  }
}

/** One reading of a topic, over as many connections and nodes as it takes. */
class Tail {
  /** @type {string | null} What to say while there is no connection. */
  outage = "Connecting…";
  /** Whether the node is known to have more to send. */
  isBehind = false;
  /** @type {string | null} The id of the last whole event, which holds the place in every partition. */
  #lastId = null;
  #viewing;
  #query;
  #newest;

  /**
   * @param {Viewing} viewing
   * @param {NewestRecords} newest
   */
  constructor(viewing, newest) {
    this.#viewing = viewing;
    this.#query = { ...viewing.query };
    this.#newest = newest;
  }

  /** @returns {Promise<void>} Once the user has left. After a failure, another call goes on from the same place. */
  async run() {
    this.outage = "Connecting…";
    for (let restMs = RETRY_MS.least; !this.#viewing.signal.aborted; restMs = Math.min(2 * restMs, RETRY_MS.most)) {
      const [began, seen] = [performance.now(), this.#newest.seen];
      let cause = "";
      try {
        const refusal = await this.#read();
        if (refusal?.code === "out_of_range") await this.#skipRemoved(refusal);
        else if (refusal) throw new Problem(refusal.code, refusal.detail);
      } catch (error) {
        if (!(error instanceof Problem && TRANSIENT_CODES.includes(error.code))) throw error;
        cause = `${error.message} `;
      }
      this.outage = `${cause}${this.#lastId === null ? "Connecting" : "Reconnecting"}…`;
      if (this.#newest.seen > seen || performance.now() - began > RETRY_MS.most) restMs = RETRY_MS.least;
      await new Promise((resolve) => setTimeout(resolve, restMs));
    }
  }

  /** @returns {Promise<Refusal | null>} Why the connection has ended, if the node has said. */
  async #read() {
    const { topic, signal } = this.#viewing;
    const query = new URLSearchParams(Object.entries(this.#query).map(([name, value]) => [name, String(value)]));
    const connection = new AbortController();
    let watchdog = 0;
    const allowSilence = (/** @type {number} */ ms) => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => connection.abort(), ms);
    };
    /** @returns {never} */
    const cutOff = () => {
      throw new Problem("unreachable", "the node does not answer");
    };
    try {
      allowSilence(this.#lastId === null ? FIRST_ANSWER_MS : SILENCE_MS);
      const response = await fetch(`${url`v1/topics/${topic}/tail`}?${query}`, {
        signal: AbortSignal.any([signal, connection.signal]),
        headers: this.#lastId === null ? {} : { "last-event-id": this.#lastId },
      }).catch(cutOff);
      const type = response.headers.get("content-type") ?? "";
      if (type === "application/problem+json") return await response.json().catch(cutOff);
      if (!response.ok || !response.body || !type.startsWith("text/event-stream"))
        throw new Problem("unreachable", `something between here and the node answered ${response.status}`);
      [this.outage, this.isBehind] = [null, false];
      const [chunks, parse] = [response.body.pipeThrough(new TextDecoderStream()).getReader(), eventParser()];
      for (;;) {
        allowSilence(SILENCE_MS);
        const { done, value } = await chunks.read().catch(cutOff);
        if (done) return null;
        for (const event of parse(value)) {
          if (event.name === "problem") return JSON.parse(event.data ?? "");
          this.#take(event);
        }
      }
    } finally {
      clearTimeout(watchdog);
      connection.abort();
    }
  }

  /** @type {(event: TailEvent) => void} */
  #take({ name, data, id, isCaughtUp }) {
    if (data !== null && name === "removed") this.#viewing.warnOfRemoved(JSON.parse(data), "from");
    if (data !== null && name === "message") {
      this.#newest.add(data);
      this.isBehind = true;
    }
    if (isCaughtUp) {
      this.#newest.settle();
      this.isBehind = false;
    }
    this.#lastId = id ?? this.#lastId;
  }

  /**
   * Moves the place past records that are no longer kept, and tells the user.
   * @type {(refusal: Refusal) => Promise<void>}
   */
  async #skipRemoved({ partition = 0, start_offset: start = 0, end_offset: end = 0 }) {
    const { topic, signal, warnOfRemoved } = this.#viewing;
    if (this.#lastId === null) {
      if (Number(this.#query.from?.replaceAll(",", "")) > end)
        throw new Error(`From must be at most ${count(end)}, which is where partition ${partition} ends.`);
      this.#query.from = String(start);
      return warnOfRemoved([{ partition, start_offset: start, start_timestamp: null }], "from");
    }
    // A refusal names one partition, but retention has probably moved on in the others too.
    /** @type {Topic} */
    const { partitions } = await call("GET", url`v1/topics/${topic}`, { signal });
    const read = partitions.filter((one) => one.partition === (this.#query.partition ?? one.partition));
    // `admin/src/bookmark.rs` defines the id. It lacks any partition that has been added since.
    const [topicId, first, list, ...times] = this.#lastId.split(":");
    const offsets = list.split(",").map(Number);
    const removed = read.filter((one, at) => (offsets[at] ?? 0) < one.start_offset);
    if (read.some((one, at) => offsets[at] > one.end_offset))
      throw new Error("The topic now ends before the place that Live had reached. Press Search to start again.");
    const moved = read.map((one, at) => Math.max(offsets[at] ?? 0, one.start_offset));
    this.#lastId = [topicId, first, moved.join(","), ...times].join(":");
    warnOfRemoved(
      removed.map((one) => ({ ...one, start_timestamp: null })),
      "unread",
    );
  }
}

/**
 * Makes a function that takes a node's stream piece by piece, and gives the events that each piece completes. An event
 * that is cut off is never given, and neither is its id.
 * @returns {(text: string) => TailEvent[]}
 */
function eventParser() {
  /** @type {() => TailEvent} */
  const blank = () => ({ name: "message", data: null, id: null, isCaughtUp: false });
  let [event, unfinished] = [blank(), ""];
  return (text) => {
    const [lines, events] = [text.split("\n"), /** @type {TailEvent[]} */ ([])];
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "") {
        events.push(event);
        event = blank();
      } else if (line.startsWith("data: ")) event.data = line.slice("data: ".length);
      else if (line.startsWith("id: ")) event.id = line.slice("id: ".length);
      else if (line.startsWith("event: ")) event.name = line.slice("event: ".length);
      else if (line === ": caught up") event.isCaughtUp = true;
    }
    return events;
  };
}
