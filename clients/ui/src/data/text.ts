// What the daemon sends is shown with its control characters escaped, as the command line shows it.

/** A direction override would otherwise reorder the text around it, and the others would be invisible. */
const CONTROLS = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;
const NAMED: Record<string, string> = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

const escaped = (text: string): string =>
  text.replace(CONTROLS, (found) => NAMED[found] ?? `\\u{${found.charCodeAt(0).toString(16)}}`);

/** Reads JSON, and escapes each string in it. */
export const parseForDisplay = (json: string): unknown =>
  JSON.parse(json, (_, value: unknown) => (typeof value === "string" ? escaped(value) : value));
