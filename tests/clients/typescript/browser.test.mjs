// The built SDK in Chromium.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { chromium } from "playwright-core";
import { ramet } from "ramet";
import { SMALL, create } from "./support.mjs";

const PAGE = '<!doctype html><script type="module">import * as sdk from "/ramet.js"; window.sdk = sdk;</script>';
const SDK = readFileSync(new URL("node_modules/ramet/dist/browser.js", import.meta.url));
const PATIENCE_MS = 600_000;

/** A page at a port of loopback, with `window.vm` made from the token. */
async function open(t, browser, port, access) {
  const server = createServer(({ url }, reply) => {
    const [type, body] = url === "/ramet.js" ? ["text/javascript", SDK] : ["text/html", PAGE];
    reply.writeHead(200, { "Content-Type": type }).end(body);
  });
  await once(server.listen(port, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}/`, { timeout: PATIENCE_MS });
  await page.evaluate(({ vmId, ...options }) => {
    window.vm = new window.sdk.Ramet({ ...options, maxRetries: 1 }).vms.ref(vmId);
    window.outcome = (promise) =>
      promise.then(
        () => "allowed",
        (error) => error.name,
      );
  }, access);
  return page;
}

test("a page with a scoped token", async (t) => {
  const vm = await create(t, ramet, SMALL);
  const { token, tokenId } = await ramet.tokens.create({ vms: [vm.vmId], users: ["nobody"] });
  const access = { baseUrl: process.env.RAMET_URL, accessToken: token, vmId: vm.vmId };
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({
    executablePath,
    args: ["--disable-gpu", "--disable-quic"],
    timeout: PATIENCE_MS,
  });
  t.after(() => browser.close());
  const page = await open(t, browser, Number(new URL(process.env.RAMET_TEST_PAGE_ORIGIN).port), access);

  await t.test("runs and follows commands", async () => {
    const outputs = await page.evaluate(async () => {
      let followed = "";
      for await (const { text } of (await window.vm.commands.start("echo grüße")).follow()) followed += text;
      return [(await window.vm.exec("id -un")).stdout, followed];
    });
    assert.deepEqual(outputs, ["nobody\n", "grüße\n"]);
  });

  await t.test("writes and reads text and bytes", async () => {
    const bytes = Array.from({ length: 70_000 }, (_, index) => index % 256);
    const read = await page.evaluate(async (bytes) => {
      const { fs } = window.vm;
      await fs.writeFile("/tmp/bytes", new Uint8Array(bytes));
      await fs.writeTextFile("/tmp/a b", "\ufeffé");
      return [[...(await fs.readFile("/tmp/bytes"))].join(), await fs.readTextFile("/tmp/a b")];
    }, bytes);
    assert.deepEqual(read, [bytes.join(), "\ufeffé"]);
    assert.deepEqual([...(await vm.fs.readFile("/tmp/bytes"))], bytes);
    assert.equal((await vm.fs.stat("/tmp/a b")).owner, "nobody");
  });

  await t.test("types in a terminal", async () => {
    const [exitCode, screen] = await page.evaluate(async () => {
      let screen = "";
      const session = await window.vm.pty.open({ onData: (data) => (screen += new TextDecoder().decode(data)) });
      session.write("echo $(id -un) $((6 * 7)); exit 3\n");
      return [await session.closed, screen];
    });
    assert.equal(exitCode, 3);
    assert.match(screen, /nobody 42/);
  });

  await t.test("is refused a fork, and another user", async () => {
    const outcomes = await page.evaluate(() => {
      const root = window.vm.user("root");
      return Promise.all([window.vm.fork(), root.exec("true"), root.pty.open()].map(window.outcome));
    });
    assert.deepEqual(outcomes, Array(3).fill("ForbiddenError"));
    assert.ok((await ramet.vms.list()).vms.every(({ parentId }) => parentId !== vm.vmId));
  });

  await t.test("is refused at another origin", async (t) => {
    const other = await open(t, browser, 0, access);
    const outcomes = await other.evaluate(() => {
      const tries = [window.vm.exec("touch /tmp/other"), window.vm.pty.open({ exec: "touch /tmp/other" })];
      return Promise.all(tries.map(window.outcome));
    });
    assert.deepEqual(outcomes, ["ConnectionError", "ConnectionError"]);
    assert.equal(await vm.fs.exists("/tmp/other"), false);
  });

  await t.test("is refused once the token is revoked", async () => {
    await ramet.tokens.revoke(tokenId);
    const outcomes = await page.evaluate(() =>
      Promise.all([window.vm.exec("true"), window.vm.pty.open()].map(window.outcome)),
    );
    assert.deepEqual(outcomes, ["UnauthorizedError", "UnauthorizedError"]);
  });
});
