// Refreshes a page while it is visible, and tells the user when it may be out of date.

import { messageOf } from "./api.js";
import { reportConnectionStatus } from "./connection-status.js";

const REFRESH_DELAY_MS = { min: 5000, max: 30000 };

/**
 * Draws what `load` returns, and repeats that until the user leaves. The delay is ten times as long as the last refresh
 * took, within `REFRESH_DELAY_MS`, so that a costly page is loaded less often.
 * @template Loaded
 * @param {PageContext} context
 * @param {() => Promise<Loaded>} load
 * @param {(loaded: Loaded) => void} draw
 * @param {(error: unknown) => void} [drawFailure] Shows a failure of the first load, which is then retried. Without
 *   it, that failure is thrown.
 * @returns {Promise<void>} Resolves after the first attempt to load and draw.
 */
export async function keepRefreshed({ signal }, load, draw, drawFailure) {
  let hasDrawn = false;
  /** @type {(text: string | null) => void} */
  const setStatus = (text) => reportConnectionStatus(load, signal.aborted ? null : text);
  signal.addEventListener("abort", () => setStatus(null));

  /** @type {(error: unknown) => void} */
  function fail(error) {
    if (hasDrawn) setStatus(`${messageOf(error)} This page may be out of date.`);
    else if (drawFailure) drawFailure(error);
    else throw error;
  }

  /** @returns {Promise<void>} */
  async function refresh() {
    const loaded = await load();
    // Redrawing would clear the selection, which the user may be about to copy.
    const isPaused = hasDrawn && getSelection()?.isCollapsed === false;
    setStatus(isPaused ? "This page is not updated while text is selected." : null);
    if (isPaused || (hasDrawn && signal.aborted)) return;
    draw(loaded);
    hasDrawn = true;
  }

  /** @returns {Promise<void>} */
  async function refreshAndSchedule() {
    const began = performance.now();
    if (!(hasDrawn && document.hidden)) await refresh().catch(fail);
    const delayMs = Math.min(Math.max(10 * (performance.now() - began), REFRESH_DELAY_MS.min), REFRESH_DELAY_MS.max);
    setTimeout(() => signal.aborted || refreshAndSchedule(), delayMs);
  }

  await refreshAndSchedule();
}
