// Reads and writes the console's state, which is the URL's fragment: a path and a query.

/** @type {(name: string, params?: Record<string, string>) => string} */
export const topicLink = (name, params = {}) =>
  withQuery(`#/topics/${encodeURIComponent(name)}`, new URLSearchParams(params));

/** @type {(name: string) => string} */
export const groupLink = (name) => `#/groups/${encodeURIComponent(name)}`;

/** @type {(name: string, params?: Record<string, string>) => string} */
export const subjectLink = (name, params = {}) =>
  withQuery(`#/schemas/${encodeURIComponent(name)}`, new URLSearchParams(params));

/** @type {(name: string) => string} */
export const tableLink = (name) => `#/tables/${encodeURIComponent(name)}`;

/**
 * The URL at which other programs reach a path of this node. It has no login, even if the page's own URL has one.
 * @type {(path: string) => string}
 */
export const absoluteUrl = (path) => new URL(path, location.href).href.replace(/\/\/[^/]*@/, "//");

/** @type {(path: string, params: URLSearchParams) => string} */
const withQuery = (path, params) => (params.size > 0 ? `${path}?${params}` : path);

/** @returns {{section: string, name: string | null, params: URLSearchParams}} */
export function currentRoute() {
  const [, section = "", name, query] = /^#\/([^/?]*)(?:\/([^?]*))?(?:\?(.*))?$/s.exec(location.hash) ?? [];
  return { section, name: name ? decodeOrKeep(name) : null, params: new URLSearchParams(query) };
}

/**
 * Decodes a part of a URL, or returns it unchanged if its escapes are malformed.
 * @type {(text: string) => string}
 */
function decodeOrKeep(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/**
 * Records in the URL a change that the page already shows. An empty value removes its parameter.
 * @param {Record<string, string>} changes
 * @param {"replaceState" | "pushState"} [method] With "pushState", the browser's Back button undoes the change.
 * @returns {void}
 */
export function updateUrlParams(changes, method = "replaceState") {
  const { params } = currentRoute();
  for (const [name, value] of Object.entries(changes)) {
    if (value) params.set(name, value);
    else params.delete(name);
  }
  const hash = withQuery(location.hash.split("?")[0] || "#/", params);
  if (hash !== location.hash) history[method](null, "", hash);
}

/**
 * Opens a page. If it is the current page, it is rebuilt.
 * @param {string} [hash]
 * @returns {void}
 */
export function navigate(hash = location.hash) {
  if (hash === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = hash;
}
