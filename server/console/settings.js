// A topic's settings.

import { call, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { gloss, plainValue } from "./format.js";
import { describe, paragraphs } from "./preview.js";
import { table } from "./table.js";
import { watch } from "./watch.js";
import { badge, button, empty, field, input } from "./widgets.js";

/** The server says this of a setting that it only accepts. */
const NO_MEANING = "has no meaning here";
const FIRST = ["retention.ms", "retention.bytes", "cleanup.policy"];
/** @type {Record<string, number>} Less than this is most likely a number that lacks its unit. */
const SUSPECT = { "retention.ms": 60_000, "retention.bytes": 1 << 20 };

/** @type {(visit: Visit, name: string, caller: Caller) => Promise<Child>} */
export async function settingsTab(visit, name, caller) {
  if (!caller.topic_operations.includes("describe-configs")) {
    return empty("Seeing these takes the right describe-configs on the topic.");
  }
  /** @type {Setting[]} */
  const settings = await call("GET", "v1/settings", visit);
  /** @type {Topic} */
  let topic;
  const valueOf = (/** @type {Setting} */ one) => topic.config[one.name] ?? one.default;

  /** @type {(one: Setting) => Child} */
  function valueCell(one) {
    const [value, reason] = [valueOf(one), whyNotInForce(topic, one.name)];
    const text = h("span", { title: value }, gloss(one.name, value) || value);
    if (reason) return [h("s", {}, text), h("small", { class: "below" }, reason)];
    return [text, " ", value !== one.default && badge("set", "good")];
  }

  /** @type {Column<Setting>[]} */
  const columns = [
    {
      title: "Setting",
      cell: (one) => [h("code", {}, one.name), h("small", { class: "below" }, one.meaning)],
      style: "name",
    },
    { title: "Value", cell: valueCell },
  ];
  if (caller.node_is_writer && caller.topic_operations.includes("alter-configs")) {
    /** @type {(one: Setting) => Child} */
    const cell = (one) =>
      button("Change", () => change(topic, one, valueOf(one)), { "aria-label": `Change ${one.name}` });
    columns.push({ title: "Action", cell, style: "number" });
  }
  const rank = (/** @type {Setting} */ one) => (FIRST.includes(one.name) ? FIRST.indexOf(one.name) : FIRST.length);
  const rows = table(visit, { name: "settings", columns, none: () => null, text: (one) => one.name });

  /** @type {(loaded: Topic) => void} */
  function draw(loaded) {
    topic = loaded;
    const shown = settings.filter((one) => one.name in topic.config || !one.meaning.includes(NO_MEANING));
    rows.show(shown.sort((a, b) => rank(a) - rank(b)));
  }

  await watch(visit, () => call("GET", url`v1/topics/${name}`, visit), draw);
  return rows.element;
}

/** @type {(topic: Topic, name: string) => string | false} */
const whyNotInForce = ({ not_in_force: lacking }, name) =>
  name in lacking && `Not in force, because cleanup.policy lacks ${lacking[name]}.`;

/**
 * A warning for a limit so low that it is most likely a slip.
 * @type {(name: string, value: string | null) => string | false}
 */
export function warnOfLowLimit(name, value) {
  const amount = Number(value || -1);
  const isLow = amount >= 0 && amount < (SUSPECT[name] ?? 0);
  const size = amount === 0 ? "zero" : `only ${gloss(name, String(amount))}`;
  const fate = name === "retention.ms" ? "almost at once" : "almost as soon as others follow them";
  return isLow && `That is ${size}, so new records will be removed ${fate}.`;
}

/** @type {(topic: Topic, setting: Setting, before: string) => void} */
function change(topic, { name, meaning, default: standard }, before) {
  const value = input({ value: before, placeholder: standard });
  const units = name.endsWith(".ms")
    ? "Milliseconds, or such as 90m, 12h or 14d. "
    : name.endsWith(".bytes")
      ? "Bytes, or such as 10GiB. "
      : "";
  const plain = () => plainValue(name, value.value) || null;
  const body = () => ({ id: topic.id, config: { [name]: plain() } });
  const reason = whyNotInForce(topic, name);
  ask({
    title: `Change ${name}`,
    fields: [paragraphs([meaning, reason]), field("Value", value, `${units}Leave it empty for the default.`)],
    action: "Change",
    async preview() {
      /** @type {Preview} */
      const preview = await call("POST", url`v1/topics/${topic.name}/preview`, { body: body() });
      return preview.needs_confirmation && [describe(preview), paragraphs([warnOfLowLimit(name, plain())])];
    },
    async submit() {
      await call("PATCH", url`v1/topics/${topic.name}`, { body: body() });
      return `${name} is now ${gloss(name, plain() ?? standard) || (plain() ?? standard)}. ${reason || ""}`;
    },
  });
}
