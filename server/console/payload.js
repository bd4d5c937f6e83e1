// Shows a record as an expandable row. Its key, value and headers can be viewed as indented JSON, as text or as hex.
// A key or value that has a schema is first shown decoded.

import { h, redraw } from "./dom.js";
import { formatBytes, formatCount, plural, formatTime } from "./format.js";
import { topicLink } from "./route.js";
import { button, switcher } from "./widgets.js";

/** Text is cut off at this length, and a hex dump at `SHOWN_BYTES`, until the user asks for more. */
const SHOWN_CHARACTERS = 64 << 10;
const SHOWN_BYTES = 4 << 10;
const EXCERPT_CHARACTERS = 240;
const SHOWN_HEADERS = 100;
const MAX_INDENT = 24;
// eslint-disable-next-line no-control-regex -- control characters are what tells binary data from text
const CONTROL_CHARACTERS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f]/;
const JSON_TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"(?:\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s{}[\],"]+/g;

/** @typedef {{text: string | null, isBinary: boolean, raw: () => Uint8Array, decoded?: Decoded}} Payload */

/**
 * Returns a record's row. Its details are built only when it is first expanded.
 * @type {(record: StoredRecord) => HTMLElement}
 */
export function recordRow(record) {
  const [key, value] = [partOf(record, "key"), partOf(record, "value")];
  const cells = [
    formatTime(record.timestamp),
    String(record.partition),
    formatCount(record.offset),
    excerpt(key),
    excerpt(value),
  ];
  const row = h(
    "details",
    {},
    h(
      "summary",
      {},
      cells.map((cell) => h("span", {}, cell)),
    ),
  );
  const buildDetails = () => {
    const headers = record.headers
      .slice(0, SHOWN_HEADERS)
      .map((header) => payloadView(["Header ", excerpt(payloadOf(header, "key"))], payloadOf(header, "value")));
    const unshown =
      record.headers.length > SHOWN_HEADERS &&
      h("p", {}, `And ${plural(record.headers.length - SHOWN_HEADERS, "more header")}.`);
    const params = { view: "oldest", partition: String(record.partition), from: String(record.offset) };
    const searchKey = keyToSearchBy(key);
    const links = h(
      "span",
      {},
      h("a", { href: topicLink(record.topic, params) }, "Read on from this record"),
      searchKey && [" · ", h("a", { href: topicLink(record.topic, { key: searchKey }) }, "Find records with this key")],
    );
    row.append(
      h("div", { class: "inside" }, payloadView("Key", key), payloadView("Value", value), headers, unshown, links),
    );
  };
  row.addEventListener("toggle", buildDetails, { once: true });
  return row;
}

/**
 * Returns the text that finds this key when it is put in the Key field, or null if the key is null or too long. A row's
 * own text will not do, because it shows only the beginning of a long key. A key with a line break is given as hex,
 * because the field cannot hold one.
 * @type {(key: Payload | null) => string | null}
 */
function keyToSearchBy(key) {
  if (key === null || (key.decoded?.json ?? key.raw()).length > SHOWN_BYTES) return null;
  if (key.decoded?.json !== undefined) return key.decoded.json;
  return key.text === null || key.isBinary || /[\r\n]/.test(key.text) ? hex(key.raw()) : key.text;
}

/** @type {(record: StoredRecord, name: "key" | "value") => Payload | null} */
function partOf(record, name) {
  const payload = payloadOf(record, name);
  return payload && { ...payload, decoded: record[`${name}_decoded`] };
}

/** @type {(pair: KeyValue, name: "key" | "value") => Payload | null} */
function payloadOf(pair, name) {
  const [text, base64] = [pair[name], pair[`${name}_base64`]];
  if (base64 !== undefined)
    return {
      text: null,
      isBinary: true,
      raw: () => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0)),
    };
  return text == null
    ? null
    : { text, isBinary: CONTROL_CHARACTERS.test(text), raw: () => new TextEncoder().encode(text) };
}

/** @type {(raw: Uint8Array) => string} */
const hex = (raw) => Array.from(raw, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

/**
 * Shows the beginning of a payload on one line.
 * @type {(payload: Payload | null) => Child}
 */
function excerpt(payload) {
  if (payload?.decoded?.json !== undefined) return h("bdi", {}, payload.decoded.json.slice(0, EXCERPT_CHARACTERS));
  if (payload === null || payload.text === "") return h("em", {}, payload ? "empty" : "null");
  if (payload.text !== null && !payload.isBinary) return h("bdi", {}, payload.text.slice(0, EXCERPT_CHARACTERS));
  return h("span", { class: "binary" }, hex(payload.raw().subarray(0, EXCERPT_CHARACTERS / 3)));
}

/** @type {(label: Child, payload: Payload | null) => HTMLElement} */
function payloadView(label, payload) {
  if (payload === null || (payload.text === "" && !payload.decoded))
    return h("div", { class: "payload" }, h("header", {}, h("b", {}, label), excerpt(payload)));
  const [{ text: stored, decoded }, raw, body] = [payload, payload.raw(), h("div")];
  const storedFormats =
    stored === null ? ["Hex"] : payload.isBinary ? ["Hex", "Text"] : [...(isJson(stored) ? ["JSON"] : []), "Text", "Hex"];
  const formats = decoded?.json === undefined ? storedFormats : ["Decoded", ...storedFormats];

  /** @type {(format: string, showsAll?: boolean) => void} */
  function show(format, showsAll = false) {
    const [text, style] = format === "Decoded" ? [decoded?.json, "json"] : [stored, format.toLowerCase()];
    const [length, limit] = format === "Hex" ? [raw.length, SHOWN_BYTES] : [text?.length ?? 0, SHOWN_CHARACTERS];
    const end = showsAll ? length : limit;
    const content =
      format === "Hex"
        ? hexDump(raw.subarray(0, end))
        : style === "json"
          ? indentJson(text ?? "", end)
          : text?.slice(0, end);
    const more = length > end && button(`Show ${formatCount(length - end)} more`, () => show(format, true));
    redraw(body, h("pre", { class: style, tabindex: 0 }, content), more);
  }

  show(formats[0]);
  const header = h(
    "header",
    {},
    h("b", {}, label),
    h("small", {}, formatBytes(raw.length)),
    formats.length > 1 && switcher("Show as", formats, formats[0], show),
  );
  return h("div", { class: "payload" }, header, decoded && h("small", {}, schemaNote(decoded)), body);
}

/** @type {(decoded: Decoded) => string} */
function schemaNote({ error, schema_id: id, schema_name: name }) {
  return error === undefined ? `${name}${id === null ? "" : ` (schema ${id})`}` : `Not decoded, since ${error}`;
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
 * Indents and highlights the first `end` characters of a JSON text, changing only its whitespace. Parsing and printing
 * it again would round large numbers, and reorder or drop keys.
 * @type {(json: string, end: number) => Child[]}
 */
export function indentJson(json, end) {
  /** @type {Child[]} */
  const pieces = [];
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  for (const { 0: fullToken, index } of json.matchAll(JSON_TOKENS)) {
    if (index >= end) break;
    const token = fullToken.slice(0, end - index);
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if ("{[,".includes(token) && token.length === 1) pieces.push(token + newLine());
    else if (token === "}" || token === "]") pieces.push(newLine() + token);
    else if (/^[{[]/.test(token)) pieces.push(token.replace(/\s/g, ""));
    else if (fullToken.endsWith(":")) pieces.push(h("span", { class: "json-name" }, token.replace(/\s*:$/, "")), ": ");
    else pieces.push(h("span", { class: token.startsWith('"') ? "json-string" : "json-literal" }, token));
  }
  return pieces;
}

/**
 * Makes a hex dump. Its offset and ASCII columns cannot be selected, so copying several lines gives plain hex that can
 * be pasted into a field.
 * @type {(raw: Uint8Array) => Child[]}
 */
function hexDump(raw) {
  /** @type {(text: string) => HTMLElement} */
  function unselectable(text) {
    const span = h("span", {}, text);
    // Safari supports only the prefixed property, and every other browser supports that too.
    span.style.setProperty("-webkit-user-select", "none");
    return span;
  }

  /** @type {Child[]} */
  const lines = [];
  for (let offset = 0; offset < raw.length; offset += 16) {
    const row = raw.subarray(offset, offset + 16);
    const ascii = Array.from(row, (byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : "·")).join("");
    const position = offset.toString(16).padStart(6, "0");
    lines.push([offset > 0 && "\n", unselectable(`${position}  `), hex(row).padEnd(47), unselectable(`  ${ascii}`)]);
  }
  return lines;
}
