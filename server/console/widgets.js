// Small parts that several pages have.

import { h } from "./dom.js";

const NOTICE_MS = 8000;
let noticeTimer = 0;

/** @type {(label: string, onclick: () => void, attributes?: Attributes) => HTMLButtonElement} */
export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

/** @type {(title: Child, about: Child, ...actions: Child[]) => HTMLElement} */
export const heading = (title, about, ...actions) =>
  h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), h("p", {}, about)),
    h("div", { class: "actions" }, actions),
  );

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const section = (title, ...children) => h("section", {}, h("h2", {}, title), children);

/** @type {(label: string, value: Child, note?: Child, tone?: string) => HTMLElement} */
export const tile = (label, value, note, tone) =>
  h("div", { class: tone }, h("dt", {}, label), h("dd", {}, h("strong", {}, value), h("small", {}, note)));

/** @type {(text: string, tone?: string) => HTMLElement} */
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

/** @type {(message: string, ...help: Child[]) => HTMLElement} */
export const empty = (message, ...help) => h("div", { class: "empty" }, h("p", {}, message), help);

/** @type {(text: string) => HTMLElement} */
export const command = (text) => h("pre", { class: "command", tabindex: 0 }, text);

/** @type {(...entries: [string, string][]) => HTMLElement} */
export const legend = (...entries) =>
  h(
    "p",
    { class: "legend" },
    entries.map(([tone, text]) => h("span", {}, h("i", { class: tone }), text)),
  );

/** @type {(label: string, control: HTMLElement, hint?: string) => HTMLElement} */
export const field = (label, control, hint) =>
  h("div", { class: "field" }, h("label", {}, h("span", {}, label), control), hint && h("small", {}, hint));

/** @type {(attributes?: Attributes) => HTMLInputElement} */
export const input = (attributes = {}) =>
  h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** @type {(label: string, box: HTMLInputElement) => HTMLElement} */
export const tick = (label, box) => h("label", { class: "tick" }, box, label);

/** @type {(options: [string, string][], chosen?: string, attributes?: Attributes) => HTMLSelectElement} */
export const select = (options, chosen, attributes = {}) =>
  h(
    "select",
    attributes,
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );

/**
 * Buttons of which one is down.
 * @type {(label: string, names: string[], chosen: string, choose: (name: string) => void) => HTMLElement}
 */
export function switcher(label, names, chosen, choose) {
  const buttons = names.map((name) => {
    const press = () => {
      for (const one of buttons) one.setAttribute("aria-pressed", String(one.textContent === name));
      choose(name);
    };
    return button(name, press, { "aria-pressed": String(name === chosen) });
  });
  return h("div", { class: "switcher", role: "group", "aria-label": label }, buttons);
}

/**
 * Says what has just been done.
 * @type {(text: string) => void}
 */
export function announce(text) {
  const notice = /** @type {HTMLElement} */ (document.getElementById("notice"));
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_MS);
}
