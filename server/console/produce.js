// The dialog that produces one record.

import { callApi, url } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { formatCount, parseWholeNumber } from "./format.js";
import { button, field, input, select } from "./widgets.js";

/** @type {[RegExp, string][]} */
const ERROR_REWRITES = [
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
 * Opens the dialog. The request carries the topic's id, so that the record cannot land in a newer topic of the same
 * name, and so that the node does not create one.
 * @type {(topic: string, id: string) => void}
 */
export function openProduceDialog(topic, id) {
  const key = bytesField("Key", input({ placeholder: "None" }), null);
  const value = bytesField("Value", h("textarea", { rows: 7, spellcheck: "false" }), "");
  const partition = input({ inputmode: "numeric", placeholder: "Chosen by the key" });
  const headers = h("div");
  // The idempotency key changes only when the record does, so a retry after a lost response is stored once.
  let [lastBody, idempotencyKey] = ["", ""];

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

  openDialog({
    title: `Produce to ${topic}`,
    fields: [key.element, value.element, headers, button("Add a header", addHeader), field("Partition", partition)],
    action: "Produce",
    errorRewrites: ERROR_REWRITES,
    async submit() {
      const index = parseWholeNumber(partition.value, "Partition");
      const pairs = [...headers.children].map((row) =>
        [...row.querySelectorAll("input")].map((control) => control.value),
      );
      const body = {
        ...key.read(),
        ...value.read(),
        headers: pairs.map(([key, value]) => ({ key, value })),
        partition: index === null ? null : Math.min(index, MAX_PARTITION),
      };
      if (JSON.stringify(body) !== lastBody)
        [lastBody, idempotencyKey] = [JSON.stringify(body), crypto.getRandomValues(new Uint32Array(4)).join("-")];
      /** @type {{offsets: {partition: number, offset: number}[]}} */
      const {
        offsets: [stored],
      } = await callApi("POST", url`v1/topics/${topic}/records?topic_id=${id}`, {
        body,
        headers: { "idempotency-key": idempotencyKey },
      });
      return `Stored in partition ${stored.partition} at offset ${formatCount(stored.offset)}.`;
    },
  });
}

/**
 * Makes a field for a key or a value, which can be entered as text, hex, Base64 or null.
 * @param {string} label
 * @param {HTMLInputElement | HTMLTextAreaElement} control
 * @param {string | null} emptyValue The value to send when the text is left empty.
 * @returns {{element: HTMLElement, read: () => KeyValue}}
 */
function bytesField(label, control, emptyValue) {
  const name = label.toLowerCase();
  const oninput = () => (control.disabled = encoding.value === "null");
  const encoding = select(
    [
      ["text", "Text"],
      ["hex", "Hex"],
      ["base64", "Base64"],
      ["null", "Null"],
    ],
    "text",
    { oninput, "aria-label": `Form of the ${name}` },
  );

  /** @returns {KeyValue} */
  function read() {
    const packed = control.value.replace(/\s/g, "");
    if (encoding.value === "null") return { [name]: null };
    if (encoding.value === "text") return { [name]: control.value || emptyValue };
    if (encoding.value === "base64") return { [`${name}_base64`]: packed };
    if (/[^0-9a-f]/i.test(packed) || packed.length % 2 === 1)
      throw new Error(`${label} is not hex: each byte is two of 0–9 and a–f.`);
    return { [`${name}_base64`]: btoa(packed.replace(/../g, (pair) => String.fromCharCode(parseInt(pair, 16)))) };
  }

  return { element: h("div", { class: "row" }, field(label, control), encoding), read };
}
