// Reports problems with the connection to the node. They are shown in a banner, and also inside an open dialog, because
// a dialog covers the banner.

import { h } from "./dom.js";

/**
 * The current problem of each source that has reported one.
 * @type {Map<object, {text: string, isForDialog: boolean}>}
 */
const problems = new Map();

/**
 * Sets or clears the problem that `source` has, and shows the most important one of all sources.
 * @param {object} source Identifies the reporter, whose next report replaces this one.
 * @param {string | null} text The message, or null to clear it.
 * @param {boolean} [isForDialog] Whether to show it in an open dialog too. Such a report takes priority.
 * @returns {void}
 */
export function reportConnectionStatus(source, text, isForDialog = false) {
  if (text === null) problems.delete(source);
  else problems.set(source, { text, isForDialog });
  const all = [...problems.values()];
  // The longest message wins, because it is the one that warns that a change may still be made.
  const [urgent] = all.filter((problem) => problem.isForDialog).sort((a, b) => b.text.length - a.text.length);
  setText(/** @type {HTMLElement} */ (document.getElementById("connection-status")), (urgent ?? all[0])?.text ?? "");
  for (const dialog of document.querySelectorAll("dialog[open]")) {
    const line = dialog.querySelector(".connection-status");
    if (!urgent) line?.remove();
    else setText(line ?? dialog.appendChild(h("p", { class: "connection-status", role: "alert" })), urgent.text);
  }
}

/**
 * Sets the text only if it differs, because a screen reader announces an alert every time that its text is set.
 * @type {(element: Element, text: string) => void}
 */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
