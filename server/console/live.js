// The Live view of the record viewer. It parses the tail's event stream itself, because an EventSource gives up
// permanently when a proxy answers 502, and hides the comment that marks the end of a catch-up.

import { ApiError, callApi, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { formatCount, plural } from "./format.js";
import { recordRow } from "./payload.js";
import { button } from "./widgets.js";

/** @typedef {import("./records.js").SearchContext} SearchContext */
/** @typedef {{name: string, data: string | null, id: string | null, isCaughtUp: boolean}} TailEvent */
/**
 * The error with which a node ends a tail. With the code "out_of_range" it gives a partition and its offsets.
 * @typedef {{code: string, detail: string, partition?: number, start_offset?: number, end_offset?: number}} TailError
 */
/** @typedef {{record: StoredRecord, characters: number, row?: HTMLElement}} LiveRecord */

const LIVE_RECORDS = 200;
const FRAME_MS = 200;
const RETRY_MS = { min: 250, max: 4000 };
/** A node sends something at least every 15 s, so a connection that is silent for this long is dead. */
const IDLE_TIMEOUT_MS = 35_000;
/** The first request has a longer timeout, because the node may have to look up a time in every partition. */
const FIRST_RESPONSE_TIMEOUT_MS = 120_000;
/** After these failures the same request may succeed, at this node or at another. */
const TRANSIENT_CODES = ["unreachable", "unavailable", "overloaded"];
/** When a catch-up has buffered this much JSON, all but its newest `LIVE_RECORDS` records are dropped. */
const BACKLOG_CHARACTERS = 16 << 20;

/**
 * Shows the newest records as they arrive. The list is frozen while a record is expanded or the user has paused it.
 * @type {(context: SearchContext) => void}
 */
export function followTopic(context) {
  const { signal, list, status, explain } = context;
  const [newest, progress] = [new NewestRecords(), h("span", { "aria-live": "off" })];
  const tail = new Tail(context, newest);
  let isPaused = false;
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume" : "Pause";
  });

  /** @returns {void} */
  function draw() {
    const isFrozen = isPaused || list.querySelector("details[open]") !== null;
    if (!isFrozen) showRows(list, newest.entries());
    const state = tail.connectionStatus ?? (isFrozen ? "Paused." : tail.isBehind ? "Catching up…" : "Live.");
    const shown = newest.seen > LIVE_RECORDS ? `; the newest ${LIVE_RECORDS} are kept` : "";
    const summary = newest.seen === 0 ? "Waiting for records." : `${plural(newest.seen, "record")} so far${shown}.`;
    redraw(progress, `${state} ${summary}`);
  }

  /** @returns {Promise<void>} */
  async function run() {
    const hadFocus = status.contains(document.activeElement);
    status.replaceChildren(progress, pause);
    if (hadFocus) pause.focus();
    try {
      await tail.run();
    } catch (error) {
      // The error replaces the Resume button, so unpause, or the records that arrived meanwhile would stay hidden.
      [isPaused, pause.textContent] = [false, "Pause"];
      const { message, isRetriable } = explain(error);
      status.replaceChildren(h("span", { class: "failure" }, message), isRetriable ? button("Try again", run) : "");
    }
  }

  const timer = setInterval(draw, FRAME_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  if (signal.aborted) clearInterval(timer);
  run();
  draw();
}

/**
 * Makes the list show `entries`. Rows that remain are not moved, so that they keep the focus and any selected text.
 * @type {(list: HTMLElement, entries: LiveRecord[]) => void}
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
 * Holds the records that the Live view shows. A catch-up delivers many records of one partition after another, so its
 * records are merged by time, as in the Newest view. Records that arrive after a catch-up go above it whatever their
 * timestamps, or a backfill would never be seen.
 */
class NewestRecords {
  seen = 0;
  /**
   * The records that arrived before the tail last caught up, newest first.
   * @type {LiveRecord[]}
   */
  #settled = [];
  /**
   * For each partition, the latest of the records that have arrived since the tail last caught up, oldest first.
   * @type {Map<number, LiveRecord[]>}
   */
  #backlog = new Map();
  /** @type {Map<number, number>} */
  #nextOffsets = new Map();
  #characters = 0;
  #maxCharacters = BACKLOG_CHARACTERS;

  /** @type {(json: string) => void} */
  add(json) {
    /** @type {StoredRecord} */
    const record = JSON.parse(json);
    // With more than 128 partitions not every event has an id, so a tail that resumes may repeat records.
    if (record.offset < (this.#nextOffsets.get(record.partition) ?? 0)) return;
    this.#nextOffsets.set(record.partition, record.offset + 1);
    this.seen += 1;
    this.#addToBacklog({ record, characters: json.length });
    if (this.#characters <= this.#maxCharacters) return;
    const kept = this.#merge().reverse();
    this.#clearBacklog();
    for (const entry of kept) this.#addToBacklog(entry);
    this.#maxCharacters = Math.max(BACKLOG_CHARACTERS, 2 * this.#characters);
  }

  /**
   * Fixes the order of the records so far. Whatever arrives later is shown above them.
   * @returns {void}
   */
  settle() {
    this.#settled = this.entries();
    this.#clearBacklog();
  }

  /**
   * Returns the records to show, newest first.
   * @returns {LiveRecord[]}
   */
  entries() {
    return [...this.#merge(), ...this.#settled].slice(0, LIVE_RECORDS);
  }

  /** @type {(entry: LiveRecord) => void} */
  #addToBacklog(entry) {
    const records = this.#backlog.get(entry.record.partition) ?? [];
    this.#backlog.set(entry.record.partition, records);
    this.#characters += entry.characters;
    if (records.push(entry) > LIVE_RECORDS) this.#characters -= records.shift()?.characters ?? 0;
  }

  /** @returns {void} */
  #clearBacklog() {
    this.#backlog.clear();
    this.#characters = 0;
  }

  /**
   * Returns the backlog's newest records, newest first. The records of a partition stay in the order of their offsets.
   * @returns {LiveRecord[]}
   */
  #merge() {
    const ranked = [...this.#backlog.values()].flatMap((records) => {
      // A record must not be listed above a later offset of its partition, so its rank is the least timestamp among
      // itself and those later records.
      let rank = Infinity;
      return records.toReversed().map((entry) => ({ entry, rank: (rank = Math.min(rank, entry.record.timestamp)) }));
    });
    ranked.sort((a, b) => b.rank - a.rank || b.entry.record.partition - a.entry.record.partition);
    return ranked.slice(0, LIVE_RECORDS).map(({ entry }) => entry);
  }
}

/** Follows a topic, and after each lost connection resumes from the last event, possibly at another node. */
class Tail {
  /** @type {string | null} The status to show while there is no connection. It is null while there is one. */
  connectionStatus = "Connecting…";
  /** Whether the node is known to have more to send. */
  isBehind = false;
  /**
   * The id of the last complete event. It is a cursor, which holds the position in every partition.
   * @type {string | null}
   */
  #lastId = null;
  #context;
  #query;
  #newest;

  /**
   * @param {SearchContext} context
   * @param {NewestRecords} newest
   */
  constructor(context, newest) {
    this.#context = context;
    this.#query = { ...context.query };
    this.#newest = newest;
  }

  /**
   * Reads until the user leaves. It throws on a failure that is not transient, after which another call resumes from
   * the same position.
   * @returns {Promise<void>}
   */
  async run() {
    this.connectionStatus = "Connecting…";
    for (
      let backoffMs = RETRY_MS.min;
      !this.#context.signal.aborted;
      backoffMs = Math.min(2 * backoffMs, RETRY_MS.max)
    ) {
      const [began, seen] = [performance.now(), this.#newest.seen];
      let cause = "";
      try {
        const tailError = await this.#read();
        if (tailError?.code === "out_of_range") await this.#skipRemoved(tailError);
        else if (tailError) throw new ApiError(tailError.code, tailError.detail);
      } catch (error) {
        if (!(error instanceof ApiError && TRANSIENT_CODES.includes(error.code))) throw error;
        cause = `${error.message} `;
      }
      this.connectionStatus = `${cause}${this.#lastId === null ? "Connecting" : "Reconnecting"}…`;
      if (this.#newest.seen > seen || performance.now() - began > RETRY_MS.max) backoffMs = RETRY_MS.min;
      await new Promise((resolve) => setTimeout(resolve, backoffMs));
    }
  }

  /**
   * Reads one connection to its end. Returns the error with which the node ended it, if there was one.
   * @returns {Promise<TailError | null>}
   */
  async #read() {
    const { topic, signal } = this.#context;
    const query = new URLSearchParams(Object.entries(this.#query).map(([name, value]) => [name, String(value)]));
    const connection = new AbortController();
    let watchdog = 0;
    const resetWatchdog = (/** @type {number} */ ms) => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => connection.abort(), ms);
    };
    /** @returns {never} */
    const throwUnreachable = () => {
      throw new ApiError("unreachable", "the node does not answer");
    };
    try {
      resetWatchdog(this.#lastId === null ? FIRST_RESPONSE_TIMEOUT_MS : IDLE_TIMEOUT_MS);
      const response = await fetch(`${url`v1/topics/${topic}/tail`}?${query}`, {
        signal: AbortSignal.any([signal, connection.signal]),
        headers: this.#lastId === null ? {} : { "last-event-id": this.#lastId },
      }).catch(throwUnreachable);
      const type = response.headers.get("content-type") ?? "";
      if (type === "application/problem+json") return await response.json().catch(throwUnreachable);
      if (!response.ok || !response.body || !type.startsWith("text/event-stream"))
        throw new ApiError("unreachable", `something between here and the node answered ${response.status}`);
      [this.connectionStatus, this.isBehind] = [null, false];
      const [chunks, parse] = [response.body.pipeThrough(new TextDecoderStream()).getReader(), eventParser()];
      for (;;) {
        resetWatchdog(IDLE_TIMEOUT_MS);
        const { done, value } = await chunks.read().catch(throwUnreachable);
        if (done) return null;
        for (const event of parse(value)) {
          if (event.name === "problem") return JSON.parse(event.data ?? "");
          this.#handleEvent(event);
        }
      }
    } finally {
      clearTimeout(watchdog);
      connection.abort();
    }
  }

  /** @type {(event: TailEvent) => void} */
  #handleEvent({ name, data, id, isCaughtUp }) {
    if (data !== null && name === "removed") this.#context.warnOfRemoved(JSON.parse(data), "from");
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
   * Moves the position past records that retention or a trim has removed, and tells the user.
   * @type {(error: TailError) => Promise<void>}
   */
  async #skipRemoved({ partition = 0, start_offset: start = 0, end_offset: end = 0 }) {
    const { topic, signal, warnOfRemoved } = this.#context;
    if (this.#lastId === null) {
      if (Number(this.#query.from?.replaceAll(",", "")) > end)
        throw new Error(`From must be at most ${formatCount(end)}, which is where partition ${partition} ends.`);
      this.#query.from = String(start);
      return warnOfRemoved([{ partition, start_offset: start, start_timestamp: null }], "from");
    }
    // The error names one partition, but retention has probably advanced in the others too.
    /** @type {Topic} */
    const { partitions } = await callApi("GET", url`v1/topics/${topic}`, { signal });
    const followed = partitions.filter((current) => current.partition === (this.#query.partition ?? current.partition));
    // `records/src/cursor.rs` defines the id's format. The id has no offset for a partition that was added after it.
    const [topicId, first, list, ...times] = this.#lastId.split(":");
    const offsets = list.split(",").map(Number);
    const removed = followed.filter((current, index) => (offsets[index] ?? 0) < current.start_offset);
    if (followed.some((current, index) => offsets[index] > current.end_offset))
      throw new Error("The topic now ends before the place that Live had reached. Press Search to start again.");
    const moved = followed.map((current, index) => Math.max(offsets[index] ?? 0, current.start_offset));
    this.#lastId = [topicId, first, moved.join(","), ...times].join(":");
    warnOfRemoved(
      removed.map((current) => ({ ...current, start_timestamp: null })),
      "unread",
    );
  }
}

/**
 * Returns a function that takes the event stream chunk by chunk, and returns the events that each chunk completes. An
 * event that is cut off is never returned, so its id cannot move the position past a record that was not shown.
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
