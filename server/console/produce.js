// Writes one record from a form.

import { call, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { button, field, input, select } from "./widgets.js";

/** @type {(topic: string, partitions: number) => void} */
export function produce(topic, partitions) {
  const key = bytesField("Key", input({ placeholder: "None" }), null);
  const value = bytesField("Value", h("textarea", { rows: 7, spellcheck: "false" }), "");
  const partition = input({ type: "number", min: 0, max: partitions - 1, placeholder: "Chosen by the key" });
  const headers = h("div");
  // The same form sent twice, as after an answer that was lost, is stored once.
  let [sent, ticket] = ["", ""];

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
    async submit() {
      const pairs = [...headers.children].map((row) => [...row.querySelectorAll("input")].map((one) => one.value));
      const body = {
        ...key.read(),
        ...value.read(),
        headers: pairs.map(([key, value]) => ({ key, value })),
        partition: partition.value === "" ? null : partition.valueAsNumber,
      };
      if (JSON.stringify(body) !== sent)
        [sent, ticket] = [JSON.stringify(body), crypto.getRandomValues(new Uint32Array(4)).join("-")];
      /** @type {{offsets: {partition: number, offset: number}[]}} */
      const {
        offsets: [landing],
      } = await call("POST", url`v1/topics/${topic}/records`, { body, headers: { "idempotency-key": ticket } });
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
      throw new Error(`The ${name} is not hex: each byte is two of 0–9 and a–f.`);
    return { [`${name}_base64`]: btoa(packed.replace(/../g, (pair) => String.fromCharCode(parseInt(pair, 16)))) };
  }

  return { element: h("div", { class: "row" }, field(label, control), form), read };
}
