import type { JSX } from "preact";
import { useState } from "preact/hooks";

const NAME = "ramet.theme";
const system = matchMedia("(prefers-color-scheme: dark)");

const isDark = (): boolean => (localStorage.getItem(NAME) ?? (system.matches ? "dark" : "light")) === "dark";

export function applyStoredTheme(): void {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  system.onchange = applyStoredTheme;
}

export function ThemeButton(): JSX.Element {
  const [dark, setDark] = useState(isDark);
  const toggle = (): void => {
    const wanted = !isDark();
    // Choosing the system's theme is to follow the system again.
    if (wanted === system.matches) localStorage.removeItem(NAME);
    else localStorage.setItem(NAME, wanted ? "dark" : "light");
    applyStoredTheme();
    setDark(wanted);
  };
  return (
    <button class="quiet" onClick={toggle}>
      {dark ? "Light theme" : "Dark theme"}
    </button>
  );
}
