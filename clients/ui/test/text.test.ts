import assert from "node:assert/strict";
import { test } from "node:test";

import { parseForDisplay } from "../src/data/text";

test("control characters in any string of a reply are escaped", () => {
  const reply = JSON.stringify({ cpus: 1, labels: { a: "é\n\u001b\u009b\u202e" } });
  assert.deepEqual(parseForDisplay(reply), { cpus: 1, labels: { a: "é\\n\\u{1b}\\u{9b}\\u{202e}" } });
});
