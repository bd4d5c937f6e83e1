// Finds out who is logged in, and what they may do at this node.

import { callApi } from "./api.js";
import { h } from "./dom.js";

/**
 * The user who is logged in. If `limited` is true, ACLs may hide topics and groups from them.
 * @type {{name: string | null, limited: boolean}}
 */
export let user = { name: null, limited: false };
let isKnown = false;

/**
 * Loads `user`, unless that has been done. A failure is ignored, because the page's own requests will report it.
 * @type {() => Promise<void>}
 */
export async function loadUser() {
  if (isKnown) return;
  try {
    user = await callApi("GET", "v1/user");
    isKnown = true;
  } catch {
    // The next page tries again.
  }
}

/**
 * Returns the message for an empty list. It does not claim that there are none if ACLs may be hiding some.
 * @type {(things: string) => string}
 */
export const noneVisible = (things) =>
  user.limited ? `There are no ${things} that you may see.` : `There are no ${things} yet.`;

/**
 * Fetches the user's permissions. They are never cached, since ACLs can change and a proxy may lead to another node.
 * @type {(context: PageContext, resource?: {topic?: string, group?: string}) => Promise<UserPermissions>}
 */
export const fetchPermissions = (context, resource = {}) =>
  callApi("GET", `v1/user?${new URLSearchParams(resource)}`, context);

/**
 * Returns a function that filters topics down to those that the user may read, and sorts them. It asks the node about
 * each topic only once.
 * @type {(context: PageContext) => (topics: string[]) => Promise<string[]>}
 */
export function readableTopics(context) {
  /** @type {Map<string, boolean>} */
  const isReadable = new Map();
  return async (topics) => {
    const names = [...new Set(topics)].sort();
    for (const topic of names.filter((name) => !isReadable.has(name))) {
      isReadable.set(
        topic,
        !user.limited || (await fetchPermissions(context, { topic })).topic_operations.includes("read"),
      );
    }
    return names.filter((name) => isReadable.get(name));
  };
}

/**
 * Returns the buttons if this node is a writer. Any other node can change nothing, so it gets a note in their place.
 * @type {(permissions: UserPermissions, ...buttons: Child[]) => Child}
 */
export const ifWriter = (permissions, ...buttons) =>
  permissions.node_is_writer ? buttons : h("small", {}, "This node is not a writer, so nothing can be changed here.");
