// Draws charts as SVG. A drawing stretches to any width, which would distort text, so its labels are HTML outside it.

import { h, svg } from "./dom.js";
import { formatBytes, formatCount, formatTime } from "./format.js";

const MAX_COLUMNS = 240;
const MIN_WINDOW_MS = 60_000;

/**
 * Puts marks on a 1000 by 100 grid, with a caption above it and a label under each end of the x axis.
 * @type {(label: string, summary: string, axisLabels: string[], ...marks: Child[]) => HTMLElement}
 */
function chartFrame(label, summary, axisLabels, ...marks) {
  const gridLines = [0, 50, 100].map((y) => svg("line", { class: "rule", x1: 0, x2: 1000, y1: y, y2: y }));
  const drawing = svg(
    "svg",
    { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": `${label}; ${summary}` },
    gridLines,
    marks,
  );
  const caption = h("figcaption", {}, h("span", {}, label), h("small", {}, summary));
  return h(
    "figure",
    { class: "card chart" },
    caption,
    drawing,
    h(
      "div",
      { class: "ends" },
      axisLabels.map((axisLabel) => h("small", {}, axisLabel)),
    ),
  );
}

/**
 * Plots a rate in bytes a second over time.
 * @param {string} label
 * @param {ThroughputSample[]} samples
 * @param {(sample: ThroughputSample) => number} value
 * @param {string} colorClass The CSS class that colours the line.
 * @returns {HTMLElement}
 */
export function rateChart(label, samples, value, colorClass) {
  if (samples.length < 2) return chartFrame(label, "measuring…", ["", ""]);
  const peak = Math.max(...samples.map(value));
  const last = samples[samples.length - 1].time_ms;
  const first = Math.min(samples[0].time_ms, last - MIN_WINDOW_MS);
  const x = (/** @type {ThroughputSample} */ sample) => (((sample.time_ms - first) / (last - first)) * 1000).toFixed(1);
  const points = samples
    .map((sample) => `${x(sample)},${(100 - (value(sample) / (peak || 1)) * 100).toFixed(1)}`)
    .join(" ");
  const area = svg("polygon", { class: `area ${colorClass}`, points: `${x(samples[0])},100 ${points} 1000,100` });
  const axisLabels = [first, last].map((timeMs) => `${formatTime(timeMs).slice(11, 19)} UTC`);
  return chartFrame(
    label,
    `peak ${formatBytes(peak)}/s`,
    axisLabels,
    area,
    svg("polyline", { class: `line ${colorClass}`, points }),
  );
}

/**
 * Plots the number of records in each partition. With more than `MAX_COLUMNS` partitions, a column shows the largest of
 * several neighbours, so that no hot partition is hidden.
 * @type {(partitions: Partition[]) => HTMLElement}
 */
export function skewChart(partitions) {
  const partitionsPerColumn = Math.ceil(partitions.length / MAX_COLUMNS);
  const columns = Array.from({ length: Math.ceil(partitions.length / partitionsPerColumn) }, (_, index) =>
    partitions
      .slice(index * partitionsPerColumn, (index + 1) * partitionsPerColumn)
      .reduce((a, b) => (b.records > a.records ? b : a)),
  );
  const peak = Math.max(...columns.map((partition) => partition.records));
  const mean = partitions.reduce((sum, partition) => sum + partition.records, 0) / partitions.length;
  const [width, y] = [1000 / columns.length, (/** @type {number} */ records) => 100 - (records / (peak || 1)) * 100];
  const bars = columns.map(({ partition, records }, index) => {
    const thickness = Math.min(width * 0.76, 60);
    const geometry = {
      x: (index + 0.5) * width - thickness / 2,
      width: thickness,
      y: y(records),
      height: 100 - y(records),
    };
    const colorClass = records > 2 * mean ? "behind" : "read";
    return svg(
      "rect",
      { class: colorClass, ...geometry },
      svg("title", {}, `Partition ${partition}: ${formatCount(records)}`),
    );
  });
  const label =
    partitionsPerColumn > 1
      ? `Records in the largest of every ${partitionsPerColumn} partitions`
      : "Records in each partition";
  const line = svg("line", { class: "mean", x1: 0, x2: 1000, y1: y(mean), y2: y(mean) });
  return chartFrame(
    label,
    `most ${formatCount(peak)}, mean ${formatCount(mean)}`,
    ["0", formatCount(partitions.length - 1)],
    bars,
    line,
  );
}

/**
 * Draws a horizontal bar that is divided in proportion to `parts`, each of which is a CSS class and a size.
 * @type {(label: string, parts: [string, number][], ...marks: Child[]) => SVGElement}
 */
export function stackedBar(label, parts, ...marks) {
  const total = parts.reduce((sum, [, size]) => sum + size, 0);
  let runningTotal = 0;
  const rects = parts
    .filter(([, size]) => size > 0)
    .map(([colorClass, size]) => {
      runningTotal += size;
      return svg("rect", {
        class: colorClass,
        x: `${((runningTotal - size) / total) * 100}%`,
        width: `${(size / total) * 100}%`,
        y: 3,
        height: 10,
      });
    });
  const track = svg("rect", { class: "track", width: "100%", y: 3, height: 10 });
  return svg("svg", { class: "strip", role: "img", "aria-label": label }, svg("title", {}, label), track, rects, marks);
}
