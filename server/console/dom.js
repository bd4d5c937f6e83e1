// Builds DOM elements. A string only ever becomes a text node, so data cannot inject markup. The page's content
// security policy enforces the same rule.

/**
 * Creates an HTML element. Attributes and children that are false, null or undefined are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes] A function, under a name such as `onclick`, is added as an event listener.
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  return populate(document.createElement(tag), attributes, children);
}

/**
 * Creates an SVG element, in the same way as `h`.
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes = {}, ...children) {
  return populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} Target
 * @param {Target} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {Target}
 */
function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, String(value));
  }
  for (const child of children) {
    if (Array.isArray(child)) populate(element, {}, child);
    else if (child) element.append(child);
  }
  return element;
}

/**
 * Replaces the children of `container`, unless the new ones are equal to them. If the keyboard focus was inside, it
 * moves to the corresponding new element.
 * @param {HTMLElement} container
 * @param {Child[]} children
 * @returns {void}
 */
export function redraw(container, ...children) {
  const fresh = populate(/** @type {HTMLElement} */ (container.cloneNode(false)), {}, children);
  if (fresh.isEqualNode(container)) return;
  const active = document.activeElement;
  const key = active && container.contains(active) ? focusKey(active) : null;
  container.replaceChildren(...fresh.childNodes);
  if (key === null) return;
  const replacement = [...container.querySelectorAll("a, button, summary")].find(
    (element) => focusKey(element) === key,
  );
  if (replacement instanceof HTMLElement) replacement.focus({ preventScroll: true });
}

/**
 * Identifies a control across redraws.
 * @type {(element: Element) => string | null}
 */
const focusKey = (element) => element.getAttribute("aria-label") ?? element.getAttribute("href") ?? element.textContent;
