// Keeps a page up to date while it is looked at, and says when it is not.

import { messageOf } from "./api.js";
import { report } from "./trouble.js";

const REST_MS = { least: 5000, most: 30000 };

/**
 * Draws what `load` gives, and again from time to time, less often the longer it takes.
 * @template Loaded
 * @param {Visit} visit
 * @param {() => Promise<Loaded>} load
 * @param {(loaded: Loaded) => void} draw
 * @param {(error: unknown) => void} [drawFailure] With this, a first load that fails is shown so, and tried again.
 * @returns {Promise<void>} Once it has drawn for the first time.
 */
export async function watch({ signal }, load, draw, drawFailure) {
  let hasDrawn = false;
  /** @type {(text: string | null) => void} */
  const say = (text) => report(load, signal.aborted ? null : text);
  signal.addEventListener("abort", () => say(null));

  /** @type {(error: unknown) => void} */
  function fail(error) {
    if (hasDrawn) say(`${messageOf(error)} This page may be out of date.`);
    else if (drawFailure) drawFailure(error);
    else throw error;
  }

  /** @returns {Promise<void>} */
  async function refresh() {
    const loaded = await load();
    // Drawing would take away what the user is about to copy.
    const isPaused = hasDrawn && getSelection()?.isCollapsed === false;
    say(isPaused ? "This page is not updated while text is selected." : null);
    if (isPaused || (hasDrawn && signal.aborted)) return;
    draw(loaded);
    hasDrawn = true;
  }

  /** @returns {Promise<void>} */
  async function round() {
    const began = performance.now();
    if (!(hasDrawn && document.hidden)) await refresh().catch(fail);
    const rest = Math.min(Math.max(10 * (performance.now() - began), REST_MS.least), REST_MS.most);
    setTimeout(() => signal.aborted || round(), rest);
  }

  await round();
}
