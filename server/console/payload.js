// Shows a record, and its key, value and headers as JSON laid out, as text, or as hex.

import { h, redraw } from "./dom.js";
import { bytes, count, plural, time } from "./format.js";
import { topicLink } from "./route.js";
import { button, switcher } from "./widgets.js";

/** Of text, and of a dump. More is shown when asked for. */
const SHOWN_CHARACTERS = 64 << 10;
const SHOWN_BYTES = 4 << 10;
const GLIMPSE_CHARACTERS = 240;
const SHOWN_HEADERS = 100;
const MAX_INDENT = 24;
// eslint-disable-next-line no-control-regex -- they are what tells bytes from text
const CONTROLS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f]/;
const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"(?:\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s{}[\],"]+/g;

/** @typedef {{text: string | null, isBinary: boolean, raw: () => Uint8Array}} Payload */

/** @type {(record: StoredRecord) => HTMLElement} */
export function recordRow(record) {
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
    const sought = keyToSearchBy(key);
    const links = h(
      "span",
      {},
      h("a", { href: topicLink(record.topic, place) }, "Read on from this record"),
      sought && [" · ", h("a", { href: topicLink(record.topic, { key: sought }) }, "Find records with this key")],
    );
    row.append(
      h("div", { class: "inside" }, payloadView("Key", key), payloadView("Value", value), headers, unshown, links),
    );
  };
  row.addEventListener("toggle", open, { once: true });
  return row;
}

/**
 * What finds this key in the field Key. A row shows only the beginning of a long one, and a field takes no line break.
 * @type {(key: Payload | null) => string | null}
 */
function keyToSearchBy(key) {
  if (key === null || key.raw().length > SHOWN_BYTES) return null;
  return key.text === null || key.isBinary || /[\r\n]/.test(key.text) ? hex(key.raw()) : key.text;
}

/** @type {(pair: Pair, name: "key" | "value") => Payload | null} */
function payloadOf(pair, name) {
  const [text, base64] = [pair[name], pair[`${name}_base64`]];
  if (base64 !== undefined)
    return { text: null, isBinary: true, raw: () => Uint8Array.from(atob(base64), (one) => one.charCodeAt(0)) };
  return text == null ? null : { text, isBinary: CONTROLS.test(text), raw: () => new TextEncoder().encode(text) };
}

/** @type {(raw: Uint8Array) => string} */
const hex = (raw) => Array.from(raw, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

/**
 * Its beginning, for one line.
 * @type {(payload: Payload | null) => Child}
 */
function glimpse(payload) {
  if (payload === null || payload.text === "") return h("em", {}, payload ? "empty" : "null");
  if (payload.text !== null && !payload.isBinary) return h("bdi", {}, payload.text.slice(0, GLIMPSE_CHARACTERS));
  return h("span", { class: "binary" }, hex(payload.raw().subarray(0, GLIMPSE_CHARACTERS / 3)));
}

/** @type {(label: Child, payload: Payload | null) => HTMLElement} */
function payloadView(label, payload) {
  if (payload === null || payload.text === "")
    return h("div", { class: "payload" }, h("header", {}, h("b", {}, label), glimpse(payload)));
  const [{ text }, raw, body] = [payload, payload.raw(), h("div")];
  const forms =
    text === null ? ["Hex"] : payload.isBinary ? ["Hex", "Text"] : [...(isJson(text) ? ["JSON"] : []), "Text", "Hex"];

  /** @type {(form: string, isWhole?: boolean) => void} */
  function show(form, isWhole = false) {
    const [length, most] = form === "Hex" ? [raw.length, SHOWN_BYTES] : [text?.length ?? 0, SHOWN_CHARACTERS];
    const end = isWhole ? length : most;
    const content =
      form === "Hex" ? dump(raw.subarray(0, end)) : form === "JSON" ? layOut(text ?? "", end) : text?.slice(0, end);
    const more = length > end && button(`Show ${count(length - end)} more`, () => show(form, true));
    redraw(body, h("pre", { class: form.toLowerCase(), tabindex: 0 }, content), more);
  }

  show(forms[0]);
  const header = h(
    "header",
    {},
    h("b", {}, label),
    h("small", {}, bytes(raw.length)),
    forms.length > 1 && switcher("Show as", forms, forms[0], show),
  );
  return h("div", { class: "payload" }, header, body);
}

/** @type {(text: string) => boolean} */
function isJson(text) {
  try {
    return /^\s*[{[]/.test(text) && Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}

/**
 * Only adds space. Parsing and printing would round large numbers, and reorder or drop keys.
 * @type {(json: string, end: number) => Child[]}
 */
function layOut(json, end) {
  /** @type {Child[]} */
  const pieces = [];
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  for (const { 0: whole, index } of json.matchAll(TOKENS)) {
    if (index >= end) break;
    const token = whole.slice(0, end - index);
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if ("{[,".includes(token) && token.length === 1) pieces.push(token + newLine());
    else if (token === "}" || token === "]") pieces.push(newLine() + token);
    else if (/^[{[]/.test(token)) pieces.push(token.replace(/\s/g, ""));
    else if (whole.endsWith(":")) pieces.push(h("span", { class: "json-name" }, token.replace(/\s*:$/, "")), ": ");
    else pieces.push(h("span", { class: token.startsWith('"') ? "json-string" : "json-literal" }, token));
  }
  return pieces;
}

/**
 * The positions and the letters cannot be selected, so a copy of several lines is hex that can be pasted into a field.
 * @type {(raw: Uint8Array) => Child[]}
 */
function dump(raw) {
  /** @type {(text: string) => HTMLElement} */
  function aside(text) {
    const span = h("span", {}, text);
    // Safari knows only the prefixed name, and every other browser knows that too.
    span.style.setProperty("-webkit-user-select", "none");
    return span;
  }

  /** @type {Child[]} */
  const lines = [];
  for (let at = 0; at < raw.length; at += 16) {
    const row = raw.subarray(at, at + 16);
    const letters = Array.from(row, (byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : "·")).join("");
    const position = at.toString(16).padStart(6, "0");
    lines.push([at > 0 && "\n", aside(`${position}  `), hex(row).padEnd(47), aside(`  ${letters}`)]);
  }
  return lines;
}
