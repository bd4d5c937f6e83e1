// A topic's Settings tab, and the dialog that changes a setting.

import { callApi, url } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { formatSetting, parseSetting } from "./format.js";
import { describePreview, paragraphs } from "./preview.js";
import { table } from "./table.js";
import { keepRefreshed } from "./watch.js";
import { badge, button, emptyState, field, input } from "./widgets.js";

/** The API describes a setting with this phrase if it accepts the setting and ignores it. */
const NO_MEANING = "has no meaning here";
const LISTED_FIRST = ["retention.ms", "retention.bytes", "cleanup.policy"];
/**
 * A limit below these values is most likely a number whose unit was forgotten.
 * @type {Record<string, number>}
 */
const LOW_LIMITS = { "retention.ms": 60_000, "retention.bytes": 1 << 20 };

/** @type {(context: PageContext, name: string, permissions: UserPermissions) => Promise<Child>} */
export async function settingsTab(context, name, permissions) {
  if (!permissions.topic_operations.includes("describe-configs")) {
    return emptyState("Seeing these takes the right describe-configs on the topic.");
  }
  /** @type {Setting[]} */
  const settings = await callApi("GET", "v1/settings", context);
  /** @type {Topic} */
  let topic;
  const valueOf = (/** @type {Setting} */ setting) => topic.config[setting.name] ?? setting.default;

  /** @type {(setting: Setting) => Child} */
  function valueCell(setting) {
    const [value, reason] = [valueOf(setting), whyNotInForce(topic, setting.name)];
    const text = h("span", { title: value }, formatSetting(setting.name, value) || value);
    if (reason) return [h("s", {}, text), h("small", { class: "below" }, reason)];
    return [text, " ", value !== setting.default && badge("set", "good")];
  }

  /** @type {Column<Setting>[]} */
  const columns = [
    {
      title: "Setting",
      cell: (setting) => [h("code", {}, setting.name), h("small", { class: "below" }, setting.meaning)],
      style: "name",
    },
    { title: "Value", cell: valueCell },
  ];
  if (permissions.node_is_writer && permissions.topic_operations.includes("alter-configs")) {
    /** @type {(setting: Setting) => Child} */
    const cell = (setting) =>
      button("Change", () => openChangeDialog(topic, setting, valueOf(setting)), {
        "aria-label": `Change ${setting.name}`,
      });
    columns.push({ title: "Action", cell, style: "number" });
  }
  const rank = (/** @type {Setting} */ setting) =>
    LISTED_FIRST.includes(setting.name) ? LISTED_FIRST.indexOf(setting.name) : LISTED_FIRST.length;
  const rows = table(context, {
    name: "settings",
    columns,
    whenEmpty: () => null,
    filterText: (setting) => setting.name,
  });

  /** @type {(loaded: Topic) => void} */
  function draw(loaded) {
    topic = loaded;
    const shown = settings.filter((setting) => setting.name in topic.config || !setting.meaning.includes(NO_MEANING));
    rows.show(shown.sort((a, b) => rank(a) - rank(b)));
  }

  await keepRefreshed(context, () => callApi("GET", url`v1/topics/${name}`, context), draw);
  return rows.element;
}

/** @type {(topic: Topic, name: string) => string | false} */
const whyNotInForce = ({ not_in_force: lacking }, name) =>
  name in lacking && `Not in force, because cleanup.policy lacks ${lacking[name]}.`;

/**
 * Returns a warning if a retention limit is so low that it is most likely a mistake.
 * @type {(name: string, value: string | null) => string | false}
 */
export function warnOfLowLimit(name, value) {
  const amount = Number(value || -1);
  const isLow = amount >= 0 && amount < (LOW_LIMITS[name] ?? 0);
  const size = amount === 0 ? "zero" : `only ${formatSetting(name, String(amount))}`;
  const when = name === "retention.ms" ? "almost at once" : "almost as soon as others follow them";
  return isLow && `That is ${size}, so new records will be removed ${when}.`;
}

/** @type {(topic: Topic, setting: Setting, before: string) => void} */
function openChangeDialog(topic, { name, meaning, default: defaultValue }, before) {
  const value = input({ value: before, placeholder: defaultValue });
  const units = name.endsWith(".ms")
    ? "Milliseconds, or such as 90m, 12h or 14d. "
    : name.endsWith(".bytes")
      ? "Bytes, or such as 10GiB. "
      : "";
  const parsedValue = () => parseSetting(name, value.value) || null;
  const body = () => ({ id: topic.id, config: { [name]: parsedValue() } });
  const reason = whyNotInForce(topic, name);
  openDialog({
    title: `Change ${name}`,
    fields: [paragraphs([meaning, reason]), field("Value", value, `${units}Leave it empty for the default.`)],
    action: "Change",
    async preview() {
      /** @type {Preview} */
      const preview = await callApi("POST", url`v1/topics/${topic.name}/preview`, { body: body() });
      return (
        preview.needs_confirmation && [describePreview(preview), paragraphs([warnOfLowLimit(name, parsedValue())])]
      );
    },
    async submit() {
      await callApi("PATCH", url`v1/topics/${topic.name}`, { body: body() });
      return `${name} is now ${formatSetting(name, parsedValue() ?? defaultValue) || (parsedValue() ?? defaultValue)}. ${reason || ""}`;
    },
  });
}
