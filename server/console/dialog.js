// A form in a modal dialog. One that can take something away shows what, and asks again.

import { messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { go } from "./route.js";
import { announce, button } from "./widgets.js";

/**
 * @param {object} plan
 * @param {string} plan.title
 * @param {Child} plan.fields
 * @param {string} plan.action The button's label.
 * @param {() => Promise<string>} plan.submit Gives what to tell the user.
 * @param {() => Promise<Child>} [plan.preview] Gives what the user must see first, if anything.
 * @param {() => string} [plan.next] The page to go on to. By default, this one anew.
 * @param {boolean} [plan.isGrave]
 * @returns {void}
 */
export function ask({ title, fields, action, submit, preview, next, isGrave }) {
  const outlook = h("div", { class: "outlook", role: "status", tabindex: -1 });
  const failure = h("p", { class: "failure", role: "alert" });
  const confirm = h("button", { class: isGrave ? "grave" : "primary" }, action);
  let [edits, seenEdits, isBusy] = [0, -1, false];

  const oninput = () => {
    edits += 1;
    redraw(outlook);
    confirm.textContent = action;
  };

  /** @type {(event: Event) => Promise<void>} */
  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    failure.textContent = "";
    confirm.setAttribute("aria-disabled", "true");
    try {
      const asked = edits;
      const warning = seenEdits !== edits && (await preview?.());
      if (asked !== edits || !dialog.open) return;
      if (warning) {
        redraw(outlook, warning);
        seenEdits = edits;
        confirm.textContent = "Confirm";
        // Off the field and the button, or a second Enter would confirm what has not been read.
        outlook.focus();
        return;
      }
      announce(await submit());
      dialog.close();
      go(next?.());
    } catch (error) {
      if (dialog.open) failure.textContent = messageOf(error);
      else announce(messageOf(error));
    } finally {
      isBusy = false;
      confirm.removeAttribute("aria-disabled");
    }
  }

  const actions = h(
    "div",
    { class: "actions" },
    button("Cancel", () => dialog.close()),
    confirm,
  );
  const form = h("form", { onsubmit, oninput }, h("h2", {}, title), fields, outlook, failure, actions);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
