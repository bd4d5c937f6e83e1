// Compares two texts line by line, and shows what has changed with a few lines around it.

import { h } from "./dom.js";
import { plural } from "./format.js";

const CONTEXT_LINES = 4;
/** The search takes time and memory that grow with the square of this. Texts that differ more count as replaced. */
const MAX_EDITS = 2000;

/**
 * Returns the lines of both texts, with the fewest marked as removed or added. A comma at the end of a line is ignored,
 * because appending to a JSON list would otherwise also change the element before.
 * @type {(before: string[], after: string[]) => DiffLine[]}
 */
export function diffLines(before, after) {
  const [left, right] = [before, after].map((lines) => lines.map((line) => line.replace(/,$/, "")));
  // This is Myers's algorithm. `reach[edits][added]` is the furthest line of `before` that so many edits can get to, if
  // `added` of them are additions.
  /** @type {number[][]} */
  const reach = [];
  for (let edits = 0; edits <= MAX_EDITS; edits++) {
    reach.push([]);
    for (let added = 0; added <= edits; added++) {
      let at = lastEdit(reach, edits, added).end;
      const shift = added - (edits - added);
      while (at < left.length && left[at] === right[at + shift]) at++;
      reach[edits].push(at);
      if (at === left.length && at + shift === right.length) return traceBack(reach, added, before, after);
    }
  }
  return [...before.map((text) => line("removed", text)), ...after.map((text) => line("added", text))];
}

/** @type {(change: DiffLine["change"], text: string) => DiffLine} */
const line = (change, text) => ({ change, text });

/**
 * Chooses the edit that gets furthest, and returns the line of `before` at which it ends.
 * @type {(reach: number[][], edits: number, added: number) => {isAddition: boolean, end: number}}
 */
function lastEdit(reach, edits, added) {
  if (edits === 0) return { isAddition: false, end: 0 };
  const [byAdding, byRemoving] = [reach[edits - 1][added - 1] ?? -1, (reach[edits - 1][added] ?? -2) + 1];
  return { isAddition: byAdding >= byRemoving, end: Math.max(byAdding, byRemoving) };
}

/** @type {(reach: number[][], added: number, before: string[], after: string[]) => DiffLine[]} */
function traceBack(reach, added, before, after) {
  /** @type {DiffLine[]} */
  const lines = [];
  for (let edits = reach.length - 1; edits >= 0; edits--) {
    const [{ isAddition, end }, shift] = [lastEdit(reach, edits, added), added - (edits - added)];
    for (let at = reach[edits][added] - 1; at >= end; at--) lines.push(line("kept", after[at + shift]));
    if (edits > 0) lines.push(isAddition ? line("added", after[end + shift - 1]) : line("removed", before[end - 1]));
    if (isAddition) added--;
  }
  return lines.reverse();
}

/**
 * Returns an element for each line that is changed or near a change, and one for each run of other lines.
 * @type {(lines: DiffLine[]) => HTMLElement[]}
 */
export function diffElements(lines) {
  const isShown = (/** @type {number} */ at) =>
    lines.slice(Math.max(at - CONTEXT_LINES, 0), at + CONTEXT_LINES + 1).some(({ change }) => change !== "kept");
  /** @type {HTMLElement[]} */
  const elements = [];
  let skipped = 0;
  lines.forEach(({ change, text }, at) => {
    if (isShown(at)) {
      elements.push(h(change === "kept" ? "span" : change === "added" ? "ins" : "del", {}, `${text}\n`));
      skipped = 0;
    } else {
      if (skipped++ === 0) elements.push(h("em"));
      elements[elements.length - 1].textContent = plural(skipped, "unchanged line");
    }
  });
  return elements;
}
