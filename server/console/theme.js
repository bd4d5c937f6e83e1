// Light, dark, or whichever the system has. The choice is the browser's, not the link's, so it is not in the URL.

const THEMES = ["auto", "light", "dark"];
const KEY = "siltlog-theme";

/** @type {(button: HTMLElement) => void} */
export function setUpTheme(button) {
  let at = Math.max(THEMES.indexOf(storage()?.getItem(KEY) ?? ""), 0);
  const apply = () => {
    document.documentElement.dataset.theme = THEMES[at];
    button.textContent = `Theme: ${THEMES[at]}`;
  };
  button.addEventListener("click", () => {
    at = (at + 1) % THEMES.length;
    apply();
    storage()?.setItem(KEY, THEMES[at]);
  });
  apply();
}

/** @returns {Storage | null} Nothing where the user has blocked it. */
function storage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}
