// A form in a modal dialog. One that can take something away shows what, and asks again.

import { Problem, messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { go } from "./route.js";
import { announce, button } from "./widgets.js";

/** The button is disabled for this long once a preview appears, so that a double click cannot confirm it unread. */
const READING_MS = 750;
/**
 * A preview is made again as it is confirmed, and shown again if it has changed. For this long, a change in its figures
 * alone does not count, since on a busy topic they change all the time.
 */
const PREVIEW_LIFE_MS = 60_000;

/** @type {(text: string | null) => string | undefined} */
const withoutFigures = (text) => text?.replace(/\d[\d,.]*/g, "");

/** @type {{signal: AbortSignal, update: () => boolean} | undefined} */
let updater;

/**
 * Lets a page keep what it would lose if it were drawn anew after a dialog's action.
 * @param {Visit} visit
 * @param {() => boolean} update Brings the page up to date, or gives false to have it drawn anew.
 * @returns {void}
 */
export function updateInPlace({ signal }, update) {
  if (!signal.aborted) updater = { signal, update };
}

/**
 * @param {object} plan
 * @param {string} plan.title
 * @param {Child} plan.fields
 * @param {string} plan.action The button's label.
 * @param {() => Promise<string>} plan.submit Gives what to tell the user.
 * @param {() => Promise<Child>} [plan.preview] Gives what the user must see first, if anything.
 * @param {boolean} [plan.previewsAtOnce] The preview does not depend on the fields, and is shown as the dialog opens.
 * @param {boolean} [plan.submitsPreview] What is submitted is the last preview itself, which cannot go out of date.
 * @param {[RegExp, string][]} [plan.wording] Puts the form's own words for the API's in an error.
 * @param {() => string} [plan.next] The page to go on to. By default, this one anew.
 * @param {boolean} [plan.isGrave]
 * @returns {void}
 */
export function ask({ title, fields, action, submit, preview, wording = [], next, isGrave, ...plan }) {
  const { previewsAtOnce, submitsPreview } = plan;
  const outlook = h("div", { class: "outlook", role: "status", tabindex: -1 });
  const failure = h("p", { class: "failure", role: "alert" });
  const confirm = h("button", { class: isGrave ? "grave" : "primary" }, action);
  let [edits, previewedAt, isBusy] = [0, -Infinity, false];

  const oninput = () => {
    if (previewsAtOnce) return;
    [edits, previewedAt] = [edits + 1, -Infinity];
    redraw(outlook);
    confirm.textContent = action;
  };

  /** @returns {Promise<boolean>} Whether the user has seen all that there is to see. */
  async function showPreview() {
    const isRecent = performance.now() - previewedAt < PREVIEW_LIFE_MS;
    if (!preview || (isRecent && submitsPreview)) return true;
    const [asked, seen] = [edits, outlook.textContent];
    confirm.textContent = "Checking…";
    const warning = await preview()
      .catch(warnOfDamage)
      .finally(() => (confirm.textContent = action));
    if (asked !== edits || !dialog.open) return false;
    redraw(outlook, warning);
    previewedAt = performance.now();
    const said = outlook.textContent;
    if (!warning || said === seen || (isRecent && withoutFigures(said) === withoutFigures(seen))) return true;
    if (seen) failure.textContent = "This has changed since it was shown, so nothing was done. Read it again.";
    confirm.textContent = previewsAtOnce ? action : "Confirm";
    confirm.disabled = true;
    setTimeout(() => (confirm.disabled = false), READING_MS);
    // Off the field and the button, or a second Enter would confirm what has not been read.
    outlook.focus();
    return false;
  }

  /** @returns {Promise<void>} */
  async function finish() {
    if (!(await showPreview())) return;
    announce(await submit());
    dialog.close();
    if (next || !updater || updater.signal.aborted || !updater.update()) go(next?.());
  }

  /** @type {(step: () => Promise<unknown>) => Promise<void>} */
  async function attempt(step) {
    if (isBusy) return;
    isBusy = true;
    failure.textContent = "";
    confirm.setAttribute("aria-disabled", "true");
    try {
      await step();
    } catch (error) {
      const message = wording.reduce((text, [from, to]) => text.replace(from, to), messageOf(error));
      if (dialog.open) failure.textContent = message;
      else announce(message);
    } finally {
      isBusy = false;
      confirm.removeAttribute("aria-disabled");
    }
  }

  /** @type {(event: Event) => void} */
  function onsubmit(event) {
    event.preventDefault();
    attempt(finish);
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
  if (previewsAtOnce) attempt(showPreview);
}

/**
 * Damage is no reason to refuse a step, which may be how the damaged records are to go.
 * @type {(error: unknown) => Child}
 */
function warnOfDamage(error) {
  if (!(error instanceof Problem && error.code === "damaged")) throw error;
  return h("p", {}, `Records may go, and it cannot be told which. ${error.message}`);
}
