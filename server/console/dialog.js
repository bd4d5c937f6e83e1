// Shows a form in a modal dialog. If the action can remove data, the dialog first shows a preview of what would be
// lost, and asks for confirmation.

import { ApiError, messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { navigate } from "./route.js";
import { announce, button } from "./widgets.js";

/** The button is disabled for this long once a preview appears, so that a double click cannot confirm it unread. */
const CONFIRM_DELAY_MS = 750;
/**
 * On confirmation the preview is fetched again, and if it has changed the user must confirm once more. Within this time
 * of the last preview, a change in its numbers alone is ignored, since on a busy topic they change all the time.
 */
const PREVIEW_FRESH_MS = 60_000;

/** @type {(text: string | null) => string | undefined} */
const withoutNumbers = (text) => text?.replace(/\d[\d,.]*/g, "");

/** @type {{signal: AbortSignal, update: () => boolean} | undefined} */
let updater;

/**
 * Registers a way to update the page after a dialog's action, for a page that would lose state if it were rebuilt.
 * @param {PageContext} context
 * @param {() => boolean} update Brings the page up to date, or returns false to have it rebuilt.
 * @returns {void}
 */
export function updateInPlace({ signal }, update) {
  if (!signal.aborted) updater = { signal, update };
}

/**
 * Opens a dialog. When its action has succeeded, the dialog closes and the page is updated.
 * @param {object} options
 * @param {string} options.title
 * @param {Child} options.fields
 * @param {string} options.action The button's label.
 * @param {() => Promise<string>} options.submit Performs the action, and returns the notice to show.
 * @param {() => Promise<Child>} [options.preview] Returns what the user must confirm first, if anything.
 * @param {boolean} [options.previewsOnOpen] The preview ignores the fields, and is shown when the dialog opens.
 * @param {boolean} [options.submitsPreview] `submit` sends what was previewed, so a recent preview is not repeated.
 * @param {[RegExp, string][]} [options.errorRewrites] Rewrites the API's error messages in the form's terms.
 * @param {() => string} [options.next] Returns the page to open afterwards. By default, the current one is rebuilt.
 * @param {boolean} [options.isDestructive] Gives the button a warning colour.
 * @returns {void}
 */
export function openDialog({
  title,
  fields,
  action,
  submit,
  preview,
  errorRewrites = [],
  next,
  isDestructive,
  ...options
}) {
  const { previewsOnOpen, submitsPreview } = options;
  const previewArea = h("div", { class: "preview", role: "status", tabindex: -1 });
  const failure = h("p", { class: "failure", role: "alert" });
  const confirm = h("button", { class: isDestructive ? "destructive" : "primary" }, action);
  let [editCount, previewedAt, isBusy] = [0, -Infinity, false];

  const oninput = () => {
    if (previewsOnOpen) return;
    [editCount, previewedAt] = [editCount + 1, -Infinity];
    redraw(previewArea);
    confirm.textContent = action;
  };

  /**
   * Fetches and shows the preview. Returns true if the action may go ahead, because there is nothing to warn of or the
   * user has already seen it.
   * @returns {Promise<boolean>}
   */
  async function showPreview() {
    const isRecent = performance.now() - previewedAt < PREVIEW_FRESH_MS;
    if (!preview || (isRecent && submitsPreview)) return true;
    const [editCountAtRequest, previousText] = [editCount, previewArea.textContent];
    confirm.textContent = "Checking…";
    const warning = await preview()
      .catch(warnOfDamage)
      .finally(() => (confirm.textContent = action));
    if (editCountAtRequest !== editCount || !dialog.open) return false;
    redraw(previewArea, warning);
    previewedAt = performance.now();
    const currentText = previewArea.textContent;
    if (
      !warning ||
      currentText === previousText ||
      (isRecent && withoutNumbers(currentText) === withoutNumbers(previousText))
    )
      return true;
    if (previousText) failure.textContent = "This has changed since it was shown, so nothing was done. Read it again.";
    confirm.textContent = previewsOnOpen ? action : "Confirm";
    confirm.disabled = true;
    setTimeout(() => (confirm.disabled = false), CONFIRM_DELAY_MS);
    // The focus must leave the field and the button, or a second Enter would confirm a preview that nobody has read.
    previewArea.focus();
    return false;
  }

  /** @returns {Promise<void>} */
  async function confirmAndSubmit() {
    if (!(await showPreview())) return;
    announce(await submit());
    dialog.close();
    if (next || !updater || updater.signal.aborted || !updater.update()) navigate(next?.());
  }

  /**
   * Runs a step unless another is in progress. A failure is shown in the dialog, or as a notice if that has closed.
   * @type {(step: () => Promise<unknown>) => Promise<void>}
   */
  async function runStep(step) {
    if (isBusy) return;
    isBusy = true;
    failure.textContent = "";
    confirm.setAttribute("aria-disabled", "true");
    try {
      await step();
    } catch (error) {
      const message = errorRewrites.reduce((text, [from, to]) => text.replace(from, to), messageOf(error));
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
    runStep(confirmAndSubmit);
  }

  const actions = h(
    "div",
    { class: "actions" },
    button("Cancel", () => dialog.close()),
    confirm,
  );
  const form = h("form", { onsubmit, oninput }, h("h2", {}, title), fields, previewArea, failure, actions);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  if (previewsOnOpen) runStep(showPreview);
}

/**
 * Turns a preview that failed on damaged data into a warning, and rethrows any other error. Damage must not block the
 * action, which may be the way to remove the damaged records.
 * @type {(error: unknown) => Child}
 */
function warnOfDamage(error) {
  if (!(error instanceof ApiError && error.code === "damaged")) throw error;
  return h("p", {}, `Records may go, and it cannot be told which. ${error.message}`);
}
