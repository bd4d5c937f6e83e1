// A table that draws one page of its rows. Its filter, order and page are in the URL.

import { h, redraw } from "./dom.js";
import { count } from "./format.js";
import { remember } from "./route.js";
import { button, empty, input } from "./widgets.js";

const PAGE_ROWS = 50;
const COLLATOR = new Intl.Collator("en", { numeric: true });

/**
 * @template Row
 * @param {Visit} visit
 * @param {object} plan
 * @param {string} plan.name What the rows are. It is also in the URL.
 * @param {Column<Row>[]} plan.columns
 * @param {() => Child} plan.none Stands in for a table with no rows.
 * @param {(row: Row) => string} [plan.text] What a filter looks at.
 * @returns {{element: HTMLElement, show: (rows: Row[]) => void}}
 */
export function table({ params }, { name, columns, none, text }) {
  /** @type {Row[]} */
  let all = [];
  let sort = params.get(`${name}.sort`) ?? "";
  let page = Math.max(parseInt(params.get(`${name}.page`) ?? "") || 1, 1);
  const body = h("div");
  const filter = input({
    type: "search",
    class: "filter",
    placeholder: `Filter ${name}`,
    "aria-label": `Filter ${name}`,
    value: params.get(`${name}.filter`),
    oninput: () => change(sort, 1),
  });

  /** @type {(newSort: string, newPage: number) => void} */
  function change(newSort, newPage) {
    [sort, page] = [newSort, newPage];
    remember({
      [`${name}.filter`]: filter.value,
      [`${name}.sort`]: sort,
      [`${name}.page`]: page > 1 ? String(page) : "",
    });
    draw();
  }

  /** @returns {Row[]} */
  function chosen() {
    const wanted = filter.value.trim().toLowerCase();
    const rows = all.filter((row) => !text || text(row).toLowerCase().includes(wanted));
    const value = columns.find((column) => column.title === sort.replace(/^-/, ""))?.value;
    const sign = sort.startsWith("-") ? -1 : 1;
    return value ? rows.sort((a, b) => compare(value(a), value(b), sign)) : rows;
  }

  /** @type {(column: Column<Row>) => HTMLElement} */
  function head({ title, value, style, hint }) {
    const order = sort === title ? "ascending" : sort === `-${title}` && "descending";
    const [first, second] = style?.includes("number") ? [`-${title}`, title] : [title, `-${title}`];
    const label = value
      ? button(title, () => change(sort === first ? second : sort === second ? "" : first, 1))
      : title;
    return h("th", { scope: "col", class: style, title: hint, "aria-sort": order }, label);
  }

  /** @returns {void} */
  function draw() {
    const rows = chosen();
    const pages = Math.max(Math.ceil(rows.length / PAGE_ROWS), 1);
    page = Math.min(page, pages);
    filter.hidden = !text || (all.length < 2 && !filter.value);
    if (rows.length === 0) return redraw(body, all.length === 0 ? none() : empty(`No ${name} match the filter.`));
    const [from, until] = [(page - 1) * PAGE_ROWS, Math.min(page * PAGE_ROWS, rows.length)];
    const lines = rows.slice(from, until).map((row) =>
      h(
        "tr",
        {},
        columns.map((one) => h("td", { class: one.style }, one.cell(row))),
      ),
    );
    /** @type {(label: string, to: number) => HTMLElement} */
    const turn = (label, to) => {
      const exists = to >= 1 && to <= pages;
      return button(label, () => exists && change(sort, to), { "aria-disabled": String(!exists) });
    };
    const grid = h(
      "table",
      { "aria-label": name },
      h("thead", {}, h("tr", {}, columns.map(head))),
      h("tbody", {}, lines),
    );
    const place = h("span", {}, `${count(from + 1)}–${count(until)} of ${count(rows.length)}`);
    const pager = pages > 1 && h("div", { class: "pager" }, place, turn("Previous", page - 1), turn("Next", page + 1));
    redraw(body, h("div", { class: "card scroll" }, grid), pager);
  }

  /** @type {(rows: Row[]) => void} */
  function show(rows) {
    all = rows;
    draw();
  }

  return { element: h("div", {}, filter, body), show };
}

/**
 * What has no value goes last either way.
 * @type {(a: string | number | null, b: string | number | null, sign: number) => number}
 */
function compare(a, b, sign) {
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  return sign * (typeof a === "number" && typeof b === "number" ? a - b : COLLATOR.compare(String(a), String(b)));
}

/**
 * A column of numbers.
 * @template Row
 * @param {string} title
 * @param {(row: Row) => number | null} value
 * @param {(value: number) => string} format
 * @param {Partial<Column<Row>>} [rest]
 * @returns {Column<Row>}
 */
export function numbers(title, value, format, rest = {}) {
  const cell = (/** @type {Row} */ row) => {
    const number = value(row);
    return number === null ? count(null) : format(number);
  };
  return { title, value, cell, ...rest, style: `number ${rest.style ?? ""}` };
}
