// Says what is wrong with the connection to the node: in a banner, and in an open dialog, which covers the banner.

import { h } from "./dom.js";

/** @type {Map<object, {text: string, isForDialog: boolean}>} What is wrong, for each source of reports. */
const troubles = new Map();

/**
 * @param {object} source Its next report replaces this one.
 * @param {string | null} text Null once all is well.
 * @param {boolean} [isForDialog] Whether it matters to someone who is filling in a dialog. Such a report comes first.
 * @returns {void}
 */
export function report(source, text, isForDialog = false) {
  if (text === null) troubles.delete(source);
  else troubles.set(source, { text, isForDialog });
  const all = [...troubles.values()];
  // The longest says the most, which is that a change is in doubt.
  const [urgent] = all.filter((one) => one.isForDialog).sort((a, b) => b.text.length - a.text.length);
  setText(/** @type {HTMLElement} */ (document.getElementById("trouble")), (urgent ?? all[0])?.text ?? "");
  for (const dialog of document.querySelectorAll("dialog[open]")) {
    const line = dialog.querySelector(".trouble");
    if (!urgent) line?.remove();
    else setText(line ?? dialog.appendChild(h("p", { class: "trouble", role: "alert" })), urgent.text);
  }
}

/**
 * A screen reader reads an alert out whenever its text is set, even to the same.
 * @type {(element: Element, text: string) => void}
 */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
