// Keeps a page up to date while it is looked at.

import { messageOf } from "./api.js";

const LEAST_REST_MS = 5000;

/**
 * Draws what `load` gives, and again from time to time. It takes a tenth of the node's time at most.
 * @template Loaded
 * @param {Visit} visit
 * @param {() => Promise<Loaded>} load
 * @param {(loaded: Loaded) => void} draw
 * @returns {Promise<void>} Once it has drawn for the first time.
 */
export async function watch({ signal }, load, draw) {
  const trouble = /** @type {HTMLElement} */ (document.getElementById("trouble"));
  let began = performance.now();
  const rest = () => setTimeout(again, Math.max(LEAST_REST_MS, 10 * (performance.now() - began)));
  const again = async () => {
    if (signal.aborted) return;
    began = performance.now();
    try {
      if (!document.hidden) {
        const loaded = await load();
        // Drawing would take away what the user is about to copy.
        if (!signal.aborted && getSelection()?.isCollapsed !== false) draw(loaded);
        trouble.textContent = "";
      }
    } catch (error) {
      if (!signal.aborted) trouble.textContent = `${messageOf(error)} This page may be out of date.`;
    }
    rest();
  };
  draw(await load());
  rest();
}
