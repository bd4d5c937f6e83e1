// The console's state is the part of the URL after the #: a path and a query.

/** @type {(name: string, params?: Record<string, string>) => string} */
export const topicLink = (name, params = {}) =>
  withQuery(`#/topics/${encodeURIComponent(name)}`, new URLSearchParams(params));

/** @type {(name: string) => string} */
export const groupLink = (name) => `#/groups/${encodeURIComponent(name)}`;

/** @type {(path: string, params: URLSearchParams) => string} */
const withQuery = (path, params) => (params.size > 0 ? `${path}?${params}` : path);

/** @returns {{section: string, name: string | null, params: URLSearchParams}} */
export function here() {
  const [, section = "", name, query] = /^#\/([^/?]*)(?:\/([^?]*))?(?:\?(.*))?$/s.exec(location.hash) ?? [];
  return { section, name: name ? unescaped(name) : null, params: new URLSearchParams(query) };
}

/** @type {(text: string) => string} */
function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/**
 * Notes a change that the page has already shown. An empty value removes its name.
 * @param {Record<string, string>} changes
 * @param {"replaceState" | "pushState"} [how] With the second, the browser's Back undoes it.
 * @returns {void}
 */
export function remember(changes, how = "replaceState") {
  const { params } = here();
  for (const [name, value] of Object.entries(changes)) {
    if (value) params.set(name, value);
    else params.delete(name);
  }
  const hash = withQuery(location.hash.split("?")[0] || "#/", params);
  if (hash !== location.hash) history[how](null, "", hash);
}

/**
 * Draws a page anew, even if it is the one that is shown.
 * @param {string} [hash]
 * @returns {void}
 */
export function go(hash = location.hash) {
  if (hash === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = hash;
}
