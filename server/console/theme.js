// Switches between the light, the dark and the system's theme. The choice is kept in the browser, not in the URL, so
// that a shared link does not carry it.

const THEMES = ["auto", "light", "dark"];
const STORAGE_KEY = "siltlog-theme";

/** @type {(button: HTMLElement) => void} */
export function setUpTheme(button) {
  let index = Math.max(THEMES.indexOf(storage()?.getItem(STORAGE_KEY) ?? ""), 0);
  const apply = () => {
    document.documentElement.dataset.theme = THEMES[index];
    button.textContent = `Theme: ${THEMES[index]}`;
  };
  button.addEventListener("click", () => {
    index = (index + 1) % THEMES.length;
    apply();
    storage()?.setItem(STORAGE_KEY, THEMES[index]);
  });
  apply();
}

/**
 * Returns local storage, or null if the user has blocked it.
 * @returns {Storage | null}
 */
function storage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}
