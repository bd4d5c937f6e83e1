// Shows the page that the URL names.

import { Problem, messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { groupPage } from "./group.js";
import { groupsPage } from "./groups.js";
import { overviewPage } from "./overview.js";
import { go, here } from "./route.js";
import { setUpTheme } from "./theme.js";
import { topicPage } from "./topic.js";
import { topicsPage } from "./topics.js";
import { findUser, user } from "./user.js";
import { button, empty, heading } from "./widgets.js";

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

const page = byId("page");
/** @type {AbortController | undefined} */
let stay;
let shownPath = "";

/** @type {(section: string, name: string | null, visit: Visit) => Promise<Child>} */
async function build(section, name, visit) {
  if (section === "") return overviewPage(visit);
  if (section === "topics") return name === null ? topicsPage(visit) : topicPage(visit, name);
  if (section === "groups") return name === null ? groupsPage(visit) : groupPage(visit, name);
  throw new Problem("no_such_page", "the console has no such page");
}

/** @type {(error: unknown, section: string) => Child} */
function failure(error, section) {
  if (!(error instanceof Problem && error.code.startsWith("no_such_"))) {
    return [
      heading("This page cannot be shown", null),
      empty(
        messageOf(error),
        button("Try again", () => go()),
      ),
    ];
  }
  const list = ["topics", "groups"].includes(section) ? section : "";
  return [
    heading("Not found", null),
    empty(error.message, h("a", { href: `#/${list}` }, `Go to the ${list || "overview"}`)),
  ];
}

/** @returns {Promise<void>} */
async function show() {
  const isFirst = stay === undefined;
  stay?.abort();
  const { signal } = (stay = new AbortController());
  const { section, name, params } = here();
  page.setAttribute("aria-busy", "true");
  await findUser();
  byId("user").textContent = user.name;
  const content = await build(section, name, { params, signal }).catch((error) => failure(error, section));
  if (signal.aborted) return;

  const path = `${section}/${name}`;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  // Even a page that looks the same has new listeners.
  page.append("");
  redraw(page, content);
  page.removeAttribute("aria-busy");
  document.title = `${page.querySelector("h1")?.textContent} · Siltlog`;
  for (const link of document.querySelectorAll("#bar nav a")) {
    link.setAttribute("aria-current", link.getAttribute("href") === `#/${section}` ? "page" : "false");
  }
  if (path !== shownPath) scrollTo(0, 0);
  if (!isFirst && (path !== shownPath || document.activeElement === document.body)) page.focus({ preventScroll: true });
  shownPath = path;
}

setUpTheme(byId("theme"));
byId("skip").addEventListener("click", () => page.focus());
addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof Element && event.target.closest("input, textarea, select, dialog");
  const filter = page.querySelector("input[type=search]");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping || !(filter instanceof HTMLElement)) return;
  event.preventDefault();
  filter.focus();
});
addEventListener("hashchange", show);
show();
