// Charts. They stretch to any width, so their labels are outside the drawing.

import { h, svg } from "./dom.js";
import { bytes, count, time } from "./format.js";

const MAX_COLUMNS = 240;
const LEAST_WINDOW_MS = 60_000;

/** @type {(label: string, top: string, ends: string[], ...marks: Child[]) => HTMLElement} */
function frame(label, top, ends, ...marks) {
  const rules = [0, 50, 100].map((y) => svg("line", { class: "rule", x1: 0, x2: 1000, y1: y, y2: y }));
  const drawing = svg(
    "svg",
    { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": `${label}; ${top}` },
    rules,
    marks,
  );
  const caption = h("figcaption", {}, h("span", {}, label), h("small", {}, top));
  return h(
    "figure",
    { class: "card chart" },
    caption,
    drawing,
    h(
      "div",
      { class: "ends" },
      ends.map((end) => h("small", {}, end)),
    ),
  );
}

/**
 * Bytes a second over time.
 * @type {(label: string, samples: Rates[], value: (rates: Rates) => number, tone: string) => HTMLElement}
 */
export function rateChart(label, samples, value, tone) {
  if (samples.length < 2) return frame(label, "measuring…", ["", ""]);
  const peak = Math.max(...samples.map(value));
  const last = samples[samples.length - 1].time_ms;
  const first = Math.min(samples[0].time_ms, last - LEAST_WINDOW_MS);
  const x = (/** @type {Rates} */ rates) => (((rates.time_ms - first) / (last - first)) * 1000).toFixed(1);
  const points = samples
    .map((rates) => `${x(rates)},${(100 - (value(rates) / (peak || 1)) * 100).toFixed(1)}`)
    .join(" ");
  const area = svg("polygon", { class: `area ${tone}`, points: `${x(samples[0])},100 ${points} 1000,100` });
  const ends = [first, last].map((at) => `${time(at).slice(11, 19)} UTC`);
  return frame(label, `peak ${bytes(peak)}/s`, ends, area, svg("polyline", { class: `line ${tone}`, points }));
}

/**
 * Where there are more partitions than columns, a column is the largest of its run, so none that is hot is hidden.
 * @type {(partitions: Partition[]) => HTMLElement}
 */
export function skewChart(partitions) {
  const run = Math.ceil(partitions.length / MAX_COLUMNS);
  const columns = Array.from({ length: Math.ceil(partitions.length / run) }, (_, at) =>
    partitions.slice(at * run, (at + 1) * run).reduce((a, b) => (b.records > a.records ? b : a)),
  );
  const peak = Math.max(...columns.map((one) => one.records));
  const mean = partitions.reduce((sum, one) => sum + one.records, 0) / partitions.length;
  const [width, y] = [1000 / columns.length, (/** @type {number} */ records) => 100 - (records / (peak || 1)) * 100];
  const bars = columns.map(({ partition, records }, at) => {
    const thickness = Math.min(width * 0.76, 60);
    const shape = { x: (at + 0.5) * width - thickness / 2, width: thickness, y: y(records), height: 100 - y(records) };
    const tone = records > 2 * mean ? "behind" : "read";
    return svg("rect", { class: tone, ...shape }, svg("title", {}, `Partition ${partition}: ${count(records)}`));
  });
  const label = run > 1 ? `Records in the largest of every ${run} partitions` : "Records in each partition";
  const line = svg("line", { class: "mean", x1: 0, x2: 1000, y1: y(mean), y2: y(mean) });
  return frame(label, `most ${count(peak)}, mean ${count(mean)}`, ["0", count(partitions.length - 1)], bars, line);
}

/**
 * Parts of a whole, side by side.
 * @type {(label: string, parts: [string, number][], ...marks: Child[]) => SVGElement}
 */
export function strip(label, parts, ...marks) {
  const whole = parts.reduce((sum, [, size]) => sum + size, 0);
  let before = 0;
  const rects = parts
    .filter(([, size]) => size > 0)
    .map(([tone, size]) => {
      before += size;
      return svg("rect", {
        class: tone,
        x: `${((before - size) / whole) * 100}%`,
        width: `${(size / whole) * 100}%`,
        y: 3,
        height: 10,
      });
    });
  const track = svg("rect", { class: "track", width: "100%", y: 3, height: 10 });
  return svg("svg", { class: "strip", role: "img", "aria-label": label }, svg("title", {}, label), track, rects, marks);
}
