// A topic's settings.

import { call, url } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { bytes, gloss, plainValue, plural } from "./format.js";
import { table } from "./table.js";
import { badge, button, empty, field, input } from "./widgets.js";

/** The server says this of a setting that it only accepts. */
const NO_MEANING = "has no meaning here";
const FIRST = ["retention.ms", "retention.bytes", "cleanup.policy"];
/** @type {Record<string, number>} Less than this is most likely a number that lacks its unit. */
const SUSPECT = { "retention.ms": 60_000, "retention.bytes": 1 << 20 };

/** @type {(visit: Visit, name: string) => Promise<Child>} */
export async function settingsTab(visit, name) {
  /** @type {[Topic, Setting[]]} */
  const [{ config }, settings] = await Promise.all([
    call("GET", url`v1/topics/${name}`, visit),
    call("GET", "v1/settings", visit),
  ]);
  // A topic always shows its retention, to those who may see it.
  if (Object.keys(config).length === 0) return empty("Seeing these takes the right describe-configs on the topic.");
  const valueOf = (/** @type {Setting} */ one) => config[one.name] ?? one.default;

  /** @type {(one: Setting) => Child} */
  function valueCell(one) {
    const [value, meaning] = [valueOf(one), gloss(one.name, valueOf(one))];
    return [h("span", { title: value }, meaning || value), " ", value !== one.default && badge("set", "good")];
  }

  /** @type {Column<Setting>[]} */
  const columns = [
    {
      title: "Setting",
      cell: (one) => [h("code", {}, one.name), h("small", { class: "below" }, one.meaning)],
      style: "name",
    },
    { title: "Value", cell: valueCell },
    {
      title: "Action",
      cell: (one) => button("Change", () => change(name, one, valueOf(one)), { "aria-label": `Change ${one.name}` }),
      style: "number",
    },
  ];
  const rank = (/** @type {Setting} */ one) => (FIRST.includes(one.name) ? FIRST.indexOf(one.name) : FIRST.length);
  const rows = table(visit, { name: "settings", columns, none: () => null, text: (one) => one.name });
  rows.show(
    settings.filter((one) => one.name in config || !one.meaning.includes(NO_MEANING)).sort((a, b) => rank(a) - rank(b)),
  );
  return rows.element;
}

/** @type {(topic: string, setting: Setting, before: string) => void} */
function change(topic, { name, meaning, default: standard }, before) {
  const value = input({ value: before, placeholder: standard });
  const units = name.endsWith(".ms")
    ? "Milliseconds, or such as 90m, 12h or 14d. "
    : name.endsWith(".bytes")
      ? "Bytes, or such as 10GiB. "
      : "";
  const plain = () => plainValue(name, value.value) || null;
  const body = () => ({ config: { [name]: plain() } });
  ask({
    title: `Change ${name}`,
    fields: [h("p", {}, meaning), field("Value", value, `${units}Leave it empty for the default.`)],
    action: "Change",
    async preview() {
      if (!FIRST.includes(name)) return null;
      const warnings = losses(await call("POST", url`v1/topics/${topic}/preview`, { body: body() }));
      const amount = Number(plain() ?? -1);
      if (amount >= 0 && amount < (SUSPECT[name] ?? 0)) {
        warnings.push(
          `That is only ${gloss(name, String(amount)) || 0}, so new records will be removed almost at once.`,
        );
      }
      if (name === "cleanup.policy" && plain()?.includes("compact") && !before.includes("compact")) {
        warnings.push("All but the latest record of each key will be removed for good.");
      }
      return warnings.length > 0 && warnings.map((text) => h("p", {}, text));
    },
    async submit() {
      await call("PATCH", url`v1/topics/${topic}`, { body: body() });
      return `${name} is now ${gloss(name, plain() ?? standard) || (plain() ?? standard)}.`;
    },
  });
}

/** @type {(outlook: Outlook) => string[]} */
function losses({ offsets, held_bytes: heldBytes, groups }) {
  const lines = [
    offsets > 0 && `The compactor's next pass will remove ${plural(offsets, "offset")} for good.`,
    heldBytes > 0 && `Holds will keep ${bytes(heldBytes)} for now.`,
    ...Object.entries(groups).map(
      ([group, { lost_records: lost }]) => lost > 0 && `The group ${group} will lose ${plural(lost, "unread record")}.`,
    ),
  ];
  return lines.filter((line) => line !== false);
}
