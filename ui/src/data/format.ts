const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TIME = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });

export function size(bytes: number): string {
  let [value, unit] = [bytes, 0];
  for (; value >= 1023.5 && unit < UNITS.length - 1; unit++) value /= 1024;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${UNITS[unit] ?? ""}`;
}

export const time = (text: string): string => TIME.format(new Date(text));

export const capitalized = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);
