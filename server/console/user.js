// Who is looking, and what they can do at this node.

import { call } from "./api.js";
import { h } from "./dom.js";

/** @type {{name: string | null, limited: boolean}} */
export let user = { name: null, limited: false };
let isKnown = false;

/** If it fails, the page's own requests will say why. @type {() => Promise<void>} */
export async function findUser() {
  if (isKnown) return;
  try {
    user = await call("GET", "v1/user");
    isKnown = true;
  } catch {
    // It is asked again for the next page.
  }
}

/** What an empty listing says, since ACLs may be hiding things. @type {(things: string) => string} */
export const noneVisible = (things) =>
  user.limited ? `There are no ${things} that you may see.` : `There are no ${things} yet.`;

/**
 * Asks afresh, since rights can change and a proxy may lead to another node.
 * @type {(visit: Visit, about?: {topic?: string, group?: string}) => Promise<Caller>}
 */
export const findAbilities = (visit, about = {}) => call("GET", `v1/user?${new URLSearchParams(about)}`, visit);

/**
 * Makes a function that gives those of some topics that the user may read, sorted. It asks about each topic once.
 * @type {(visit: Visit) => (topics: string[]) => Promise<string[]>}
 */
export function readableTopics(visit) {
  /** @type {Map<string, boolean>} */
  const isReadable = new Map();
  return async (topics) => {
    const names = [...new Set(topics)].sort();
    for (const topic of names.filter((name) => !isReadable.has(name))) {
      isReadable.set(topic, !user.limited || (await findAbilities(visit, { topic })).topic_operations.includes("read"));
    }
    return names.filter((name) => isReadable.get(name));
  };
}

/**
 * The buttons that change something, or at a node that changes nothing, a note in their place.
 * @type {(caller: Caller, ...buttons: Child[]) => Child}
 */
export const atWriter = (caller, ...buttons) =>
  caller.node_is_writer ? buttons : h("small", {}, "This node is not a writer, so nothing can be changed here.");
