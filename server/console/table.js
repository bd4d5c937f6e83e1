// A table that can be filtered and sorted, and shows one page of rows. Its filter, order and page are kept in the URL.

import { h, redraw } from "./dom.js";
import { formatCount } from "./format.js";
import { updateUrlParams } from "./route.js";
import { button, emptyState, input } from "./widgets.js";

const PAGE_ROWS = 50;
const COLLATOR = new Intl.Collator("en", { numeric: true });

/**
 * Makes an empty table. Call `show` to give it its rows, and again whenever they change.
 * @template Row
 * @param {PageContext} context
 * @param {object} options
 * @param {string} options.name A plural noun for the rows. It also prefixes the table's parameters in the URL.
 * @param {Column<Row>[]} options.columns
 * @param {() => Child} options.whenEmpty Returns what to show in place of a table with no rows.
 * @param {(row: Row) => string} [options.filterText] Returns the text to filter by. Without it there is no filter.
 * @returns {{element: HTMLElement, show: (rows: Row[]) => void}}
 */
export function table({ params }, { name, columns, whenEmpty, filterText }) {
  /** @type {Row[]} */
  let allRows = [];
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
    updateUrlParams({
      [`${name}.filter`]: filter.value,
      [`${name}.sort`]: sort,
      [`${name}.page`]: page > 1 ? String(page) : "",
    });
    draw();
  }

  /** @returns {Row[]} */
  function filteredAndSorted() {
    const wanted = filter.value.trim().toLowerCase();
    const rows = allRows.filter((row) => !filterText || filterText(row).toLowerCase().includes(wanted));
    const value = columns.find((column) => column.title === sort.replace(/^-/, ""))?.value;
    const sign = sort.startsWith("-") ? -1 : 1;
    return value ? rows.sort((a, b) => compare(value(a), value(b), sign)) : rows;
  }

  /** @type {(column: Column<Row>) => HTMLElement} */
  function headerCell({ title, value, style, hint }) {
    const order = sort === title ? "ascending" : sort === `-${title}` && "descending";
    const [first, second] = style?.includes("number") ? [`-${title}`, title] : [title, `-${title}`];
    const label = value
      ? button(title, () => change(sort === first ? second : sort === second ? "" : first, 1))
      : title;
    return h("th", { scope: "col", class: style, title: hint, "aria-sort": order }, label);
  }

  /** @returns {void} */
  function draw() {
    const rows = filteredAndSorted();
    const pages = Math.max(Math.ceil(rows.length / PAGE_ROWS), 1);
    page = Math.min(page, pages);
    filter.hidden = !filterText || (allRows.length < 2 && !filter.value);
    if (rows.length === 0)
      return redraw(body, allRows.length === 0 ? whenEmpty() : emptyState(`No ${name} match the filter.`));
    const [from, until] = [(page - 1) * PAGE_ROWS, Math.min(page * PAGE_ROWS, rows.length)];
    const lines = rows.slice(from, until).map((row) =>
      h(
        "tr",
        {},
        columns.map((column) => h("td", { class: column.style }, column.cell(row))),
      ),
    );
    /** @type {(label: string, to: number) => HTMLElement} */
    const pageButton = (label, to) => {
      const exists = to >= 1 && to <= pages;
      return button(label, () => exists && change(sort, to), { "aria-disabled": String(!exists) });
    };
    const grid = h(
      "table",
      { "aria-label": name },
      h("thead", {}, h("tr", {}, columns.map(headerCell))),
      h("tbody", {}, lines),
    );
    const rowRange = h("span", {}, `${formatCount(from + 1)}–${formatCount(until)} of ${formatCount(rows.length)}`);
    const pager =
      pages > 1 &&
      h("div", { class: "pager" }, rowRange, pageButton("Previous", page - 1), pageButton("Next", page + 1));
    redraw(body, h("div", { class: "card scroll" }, grid), pager);
  }

  /** @type {(rows: Row[]) => void} */
  function show(rows) {
    allRows = rows;
    draw();
  }

  return { element: h("div", {}, filter, body), show };
}

/**
 * Compares two cells in the direction of `sign`. Nulls sort last in either direction.
 * @type {(a: string | number | null, b: string | number | null, sign: number) => number}
 */
function compare(a, b, sign) {
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  return sign * (typeof a === "number" && typeof b === "number" ? a - b : COLLATOR.compare(String(a), String(b)));
}

/**
 * Defines a right-aligned, sortable column of numbers.
 * @template Row
 * @param {string} title
 * @param {(row: Row) => number | null} value
 * @param {(value: number) => string} format
 * @param {Partial<Column<Row>>} [overrides]
 * @returns {Column<Row>}
 */
export function numberColumn(title, value, format, overrides = {}) {
  const cell = (/** @type {Row} */ row) => {
    const number = value(row);
    return number === null ? formatCount(null) : format(number);
  };
  return { title, value, cell, ...overrides, style: `number ${overrides.style ?? ""}` };
}
