// The console's entry point. It shows the page that the URL names, and sets up the keyboard shortcut for filtering.

import { ApiError, messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { groupPage } from "./group.js";
import { groupsPage } from "./groups.js";
import { overviewPage } from "./overview.js";
import { navigate, currentRoute } from "./route.js";
import { subjectPage } from "./subject.js";
import { subjectsPage } from "./subjects.js";
import { tablePage } from "./table-page.js";
import { tablesPage } from "./tables.js";
import { setUpTheme } from "./theme.js";
import { topicPage } from "./topic.js";
import { topicsPage } from "./topics.js";
import { loadUser, user } from "./user.js";
import { button, emptyState, heading } from "./widgets.js";

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

const page = byId("page");
/**
 * Aborts the current page's requests and timers when the user navigates away.
 * @type {AbortController | undefined}
 */
let currentPage;
let shownPath = "";

/** @type {(section: string, name: string | null, context: PageContext) => Promise<Child>} */
async function buildPage(section, name, context) {
  if (section === "") return overviewPage(context);
  if (section === "topics") return name === null ? topicsPage(context) : topicPage(context, name);
  if (section === "groups") return name === null ? groupsPage(context) : groupPage(context, name);
  if (section === "tables") return name === null ? tablesPage(context) : tablePage(context, name);
  if (section === "schemas") return name === null ? subjectsPage(context) : subjectPage(context, name);
  throw new ApiError("no_such_page", "the console has no such page");
}

/** @type {(error: unknown, section: string) => Child} */
function errorPage(error, section) {
  if (!(error instanceof ApiError && error.code.startsWith("no_such_"))) {
    return [
      heading("This page cannot be shown", null),
      emptyState(
        messageOf(error),
        button("Try again", () => navigate()),
      ),
    ];
  }
  const list = ["topics", "groups", "tables", "schemas"].includes(section) ? section : "";
  return [
    heading("Not found", null),
    emptyState(error.message, h("a", { href: `#/${list}` }, `Go to the ${list || "overview"}`)),
  ];
}

/** @returns {Promise<void>} */
async function showPage() {
  const isFirst = currentPage === undefined;
  currentPage?.abort();
  const { signal } = (currentPage = new AbortController());
  const { section, name, params } = currentRoute();
  page.setAttribute("aria-busy", "true");
  await loadUser();
  byId("user").textContent = user.name;
  const content = await buildPage(section, name, { params, signal }).catch((error) => errorPage(error, section));
  if (signal.aborted) return;

  const path = `${section}/${name}`;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  // An empty text node stops `redraw` from keeping a page that looks the same, whose listeners would be stale.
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
addEventListener("hashchange", showPage);
showPage();
