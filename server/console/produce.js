// Writes one record from a form.

import { call, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { count, wholeNumber } from "./format.js";
import { button, field, input, select } from "./widgets.js";

/** @type {[RegExp, string][]} */
const WORDING = [
  [/^The record at index 0, which begins on line 1: /, ""],
  [/^key_base64 is not base64/, "Key is not Base64"],
  [/^value_base64 is not base64/, "Value is not Base64"],
  [/^the topic is compacted, .*/i, "Key must be filled in, since the topic is compacted."],
  [/^the topic has no partition .* 0 to 0\.$/i, "Partition must be 0, since the topic has only one."],
  [/^the topic has no partition .* 0 to (\d+)\.$/i, "Partition must be from 0 to $1."],
  [
    /^(?:a record of )?(\d+) bytes is more than the topic's (\S+) of (\d+)\.$/i,
    "Key, Value and the headers make a record of $1 bytes, and $2 in the topic's Settings allows $3.",
  ],
  [/^a string has half of a surrogate pair.*/, "A field has half of a character, such as a piece of an emoji."],
  [/^There is no topic .*/, "This topic has been deleted, so it takes no records."],
  [
    /^The topic that is now called .*/,
    "This topic has been deleted, so it takes no records. A newer one has its name; reload the page to produce to that.",
  ],
  [
    /^The outcome is unknown: (.*)\.$/,
    "The record may or may not have been stored ($1). Sending it again from this form is safe.",
  ],
];
const MAX_PARTITION = 2 ** 31 - 1;

/**
 * The id keeps the record out of any other topic of this name, and keeps the node from creating one.
 * @type {(topic: string, id: string) => void}
 */
export function produce(topic, id) {
  const key = bytesField("Key", input({ placeholder: "None" }), null);
  const value = bytesField("Value", h("textarea", { rows: 7, spellcheck: "false" }), "");
  const partition = input({ inputmode: "numeric", placeholder: "Chosen by the key" });
  const headers = h("div");
  // The same form sent twice, as after an answer that was lost, is stored once.
  let [sent, idempotencyKey] = ["", ""];

  /** @returns {void} */
  function addHeader() {
    const name = input({ required: true });
    const row = h(
      "div",
      { class: "row" },
      field("Header name", name),
      field("Header value", input()),
      button("Remove", () => row.remove()),
    );
    headers.append(row);
    name.focus();
  }

  ask({
    title: `Produce to ${topic}`,
    fields: [key.element, value.element, headers, button("Add a header", addHeader), field("Partition", partition)],
    action: "Produce",
    wording: WORDING,
    async submit() {
      const index = wholeNumber(partition.value, "Partition");
      const pairs = [...headers.children].map((row) => [...row.querySelectorAll("input")].map((one) => one.value));
      const body = {
        ...key.read(),
        ...value.read(),
        headers: pairs.map(([key, value]) => ({ key, value })),
        partition: index === null ? null : Math.min(index, MAX_PARTITION),
      };
      if (JSON.stringify(body) !== sent)
        [sent, idempotencyKey] = [JSON.stringify(body), crypto.getRandomValues(new Uint32Array(4)).join("-")];
      /** @type {{offsets: {partition: number, offset: number}[]}} */
      const {
        offsets: [landing],
      } = await call("POST", url`v1/topics/${topic}/records?topic_id=${id}`, {
        body,
        headers: { "idempotency-key": idempotencyKey },
      });
      return `Stored in partition ${landing.partition} at offset ${count(landing.offset)}.`;
    },
  });
}

/**
 * @param {string} label
 * @param {HTMLInputElement | HTMLTextAreaElement} control
 * @param {string | null} blank What it is when no text is typed.
 * @returns {{element: HTMLElement, read: () => Pair}}
 */
function bytesField(label, control, blank) {
  const name = label.toLowerCase();
  const oninput = () => (control.disabled = form.value === "null");
  const form = select(
    [
      ["text", "Text"],
      ["hex", "Hex"],
      ["base64", "Base64"],
      ["null", "Null"],
    ],
    "text",
    { oninput, "aria-label": `Form of the ${name}` },
  );

  /** @returns {Pair} */
  function read() {
    const packed = control.value.replace(/\s/g, "");
    if (form.value === "null") return { [name]: null };
    if (form.value === "text") return { [name]: control.value || blank };
    if (form.value === "base64") return { [`${name}_base64`]: packed };
    if (/[^0-9a-f]/i.test(packed) || packed.length % 2 === 1)
      throw new Error(`${label} is not hex: each byte is two of 0–9 and a–f.`);
    return { [`${name}_base64`]: btoa(packed.replace(/../g, (pair) => String.fromCharCode(parseInt(pair, 16)))) };
  }

  return { element: h("div", { class: "row" }, field(label, control), form), read };
}
