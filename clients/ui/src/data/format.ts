const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });
const MOMENT = new Intl.DateTimeFormat([], { dateStyle: "short", timeStyle: "medium" });

export function size(bytes: number): string {
  let [value, unit] = [bytes, 0];
  for (; value >= 1023.5 && unit < UNITS.length - 1; unit++) value /= 1024;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${UNITS[unit] ?? ""}`;
}

export const time = (text: string): string => TIME.format(new Date(text));

export const moment = (text: string): string => MOMENT.format(new Date(text));

export function duration(ms: number): string {
  const seconds = Math.floor(ms / 1000);
  if (seconds < 1) return `${Math.round(ms)} ms`;
  if (seconds < 60) return `${Math.floor(ms / 100) / 10} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

export const capitalized = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);
