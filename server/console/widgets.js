// Small UI components that several pages share.

import { h } from "./dom.js";

const NOTICE_MS = 8000;
let noticeTimer = 0;

/** @type {(label: string, onclick: () => void, attributes?: Attributes) => HTMLButtonElement} */
export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

/** @type {(title: Child, subtitle: Child, ...actions: Child[]) => HTMLElement} */
export const heading = (title, subtitle, ...actions) =>
  h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), h("p", {}, subtitle)),
    h("div", { class: "actions" }, actions),
  );

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);

/** @type {(label: string, value: Child, note?: Child, colorClass?: string) => HTMLElement} */
export const tile = (label, value, note, colorClass) =>
  h("div", { class: colorClass }, h("dt", {}, label), h("dd", {}, h("strong", {}, value), h("small", {}, note)));

/** @type {(text: string, colorClass?: string) => HTMLElement} */
export const badge = (text, colorClass = "") => h("span", { class: `badge ${colorClass}` }, text);

/** @type {(message: string, ...help: Child[]) => HTMLElement} */
export const emptyState = (message, ...help) => h("div", { class: "empty" }, h("p", {}, message), help);

/** @type {(text: string) => HTMLElement} */
export const command = (text) => h("pre", { class: "command", tabindex: 0 }, text);

/** @type {(...entries: [string, string][]) => HTMLElement} */
export const legend = (...entries) =>
  h(
    "p",
    { class: "legend" },
    entries.map(([colorClass, text]) => h("span", {}, h("i", { class: colorClass }), text)),
  );

/** @type {(label: string, control: HTMLElement, hint?: string) => HTMLElement} */
export const field = (label, control, hint) =>
  h("div", { class: "field" }, h("label", {}, h("span", {}, label), control), hint && h("small", {}, hint));

/** @type {(attributes?: Attributes) => HTMLInputElement} */
export const input = (attributes = {}) =>
  h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @type {(label: string, box: HTMLInputElement) => HTMLElement} */
export const checkboxField = (label, box) => h("label", { class: "tick" }, box, label);

/** @type {(options: [string, string][], chosen?: string, attributes?: Attributes) => HTMLSelectElement} */
export const select = (options, chosen, attributes = {}) =>
  h(
    "select",
    attributes,
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );

/**
 * Makes a row of toggle buttons, of which exactly one is pressed.
 * @type {(label: string, names: string[], chosen: string, choose: (name: string) => void) => HTMLElement}
 */
export function switcher(label, names, chosen, choose) {
  const buttons = names.map((name) => {
    const press = () => {
      for (const other of buttons) other.setAttribute("aria-pressed", String(other.textContent === name));
      choose(name);
    };
    return button(name, press, { "aria-pressed": String(name === chosen) });
  });
  return h("div", { class: "switcher", role: "group", "aria-label": label }, buttons);
}

/**
 * Shows a notice for a few seconds, such as the result of an action.
 * @type {(text: string) => void}
 */
export function announce(text) {
  const notice = /** @type {HTMLElement} */ (document.getElementById("notice"));
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_MS);
}
