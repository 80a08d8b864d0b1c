// The packed SDK, as it is installed in an empty project.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { ALL } from "./support.mjs";

const { PROJECT, RAMET_HOME, PATH } = process.env;
const here = (path) => fileURLToPath(new URL(path, import.meta.url));

/** With no URL and no key, so the SDK has to find the daemon. */
async function node(...args) {
  const run = promisify(execFile)(process.execPath, args, { cwd: PROJECT, env: { RAMET_HOME, PATH } });
  return (await run.catch((error) => assert.fail(`${error.message}${error.stdout}`))).stdout;
}

function examples(withSlow) {
  const readme = readFileSync(join(PROJECT, "node_modules/ramet/README.md"), "utf8");
  const blocks = [...readme.matchAll(/(<!-- slow -->\n)?```js\n([^]*?)```/g)];
  return blocks
    .filter(([, isSlow]) => withSlow || !isSlow)
    .map(([, , code]) => code)
    .join("\n");
}

test("the README's examples print what they say", async () => {
  const program = examples(ALL);
  const expected = [...program.matchAll(/\/\/ => (.*)/g)].map(([, line]) => line);
  assert.ok(expected.length > 10);
  writeFileSync(join(PROJECT, "readme.mjs"), program);
  assert.deepEqual((await node("readme.mjs")).split("\n").filter(Boolean), expected);
});

test("require() works", async () => {
  const program = 'require("ramet").ramet.status().then(({ url }) => console.log(url))';
  assert.equal((await node("--no-experimental-require-module", "--eval", program)).trim(), process.env.RAMET_URL);
});

test("its types suit Node's two kinds of module, a page, and a program for Freestyle", async () => {
  cpSync(here("consumer"), PROJECT, { recursive: true });
  writeFileSync(join(PROJECT, "readme.mts"), examples(true));
  const tsc = (...args) =>
    node(here("node_modules/typescript/bin/tsc"), "--noEmit", "--strict", "--target", "es2022", ...args);
  const forNode = [
    "--module",
    "node16",
    "--lib",
    "es2022",
    "--typeRoots",
    here("node_modules/@types"),
    "--types",
    "node",
  ];
  await tsc(...forNode, "readme.mts", "freestyle.mts", "required.cts");
  await tsc("--module", "preserve", "--customConditions", "browser", "--lib", "es2022,dom", "page.ts");
});
