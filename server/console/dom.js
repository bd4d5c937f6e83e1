// Makes elements. A string is only ever a text node, and the page's content security policy forbids anything else.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes] A function is a listener, under a name such as `onclick`.
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} Made
 * @param {Made} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {Made}
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, String(value));
  }
  for (const child of children) {
    if (Array.isArray(child)) fill(element, {}, child);
    else if (child) element.append(child);
  }
  return element;
}

/**
 * Replaces what `holder` has, and keeps the keyboard's place in it.
 * @param {HTMLElement} holder
 * @param {Child[]} children
 * @returns {void}
 */
export function redraw(holder, ...children) {
  const fresh = fill(/** @type {HTMLElement} */ (holder.cloneNode(false)), {}, children);
  if (fresh.isEqualNode(holder)) return;
  const active = document.activeElement;
  const key = active && holder.contains(active) ? focusKey(active) : null;
  holder.replaceChildren(...fresh.childNodes);
  if (key === null) return;
  const heir = [...holder.querySelectorAll("a, button, summary")].find((one) => focusKey(one) === key);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/** @type {(element: Element) => string | null} */
const focusKey = (element) => element.getAttribute("aria-label") ?? element.getAttribute("href") ?? element.textContent;
