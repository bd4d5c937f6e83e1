// Who is looking.

import { call } from "./api.js";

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
