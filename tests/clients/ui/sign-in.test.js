import assert from "node:assert/strict";
import { existsSync, mkdtempSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

import { launch, ramet, signInUrl, Tab } from "./support.js";

const { RAMET_URL, RAMET_API_KEY } = process.env;

describe("signing in", () => {
  let browser;
  before(async () => (browser = await launch()));
  after(() => browser.close());

  it("takes the key out of the address, and keeps it for this tab alone", async () => {
    const { page, tree, faults } = await Tab.open(browser);
    const urls = [];
    page.on("request", (request) => urls.push(request.url()));
    const url = await signInUrl({ RAMET_URL: "", RAMET_API_KEY: "" });
    assert.deepEqual(JSON.parse(await ramet(["ui", "--no-open", "--json"])), { url });
    assert.ok(!url.includes(RAMET_API_KEY));
    await Promise.all([page.goto(url), page.waitForResponse(/\/v1\/status/)]);
    assert.equal(page.url(), `${RAMET_URL}/ui/`);
    await page.reload();
    await tree.waitFor();
    assert.equal(await page.evaluate(`sessionStorage.getItem("ramet.key")`), RAMET_API_KEY);
    assert.deepEqual(await page.context().storageState(), { cookies: [], origins: [] });
    assert.deepEqual(
      urls.filter((one) => !one.startsWith(`${RAMET_URL}/`) || one.includes(RAMET_API_KEY)),
      [],
    );

    await page.getByRole("button", { name: "Sign out" }).click();
    await page.reload();
    await page.getByLabel("API key").waitFor();
    assert.deepEqual(faults, []);
  });

  it("asks for a key that is missing or wrong", async () => {
    const { page, tree } = await Tab.open(browser);
    assert.equal(await signInUrl({ RAMET_API_KEY: "" }), `${RAMET_URL}/ui/`);
    await assert.rejects(signInUrl({ RAMET_API_KEY: "wrong" }), { code: 1, stdout: "" });
    await page.goto(RAMET_URL);
    for (const key of ["wrong", "ключ"]) {
      await page.getByLabel("API key").fill(key);
      await page.keyboard.press("Enter");
      assert.match(await page.getByRole("alert").textContent(), /not this daemon's API key/);
    }
    await page.getByLabel("API key").fill(RAMET_API_KEY);
    const [reply] = await Promise.all([page.waitForResponse(/\/v1\/vms\?/), page.keyboard.press("Enter")]);
    assert.ok(reply.ok() && (await tree.isVisible()));
  });

  it("opens a browser with the key in neither its arguments nor its environment", async (t) => {
    const directory = mkdtempSync(join(tmpdir(), "ramet ui "));
    t.after(() => rmSync(directory, { recursive: true }));
    const record = join(directory, "record");
    const opener = '#!/bin/sh\n{ echo "$@"; env; } >"$RECORD.new" && mv "$RECORD.new" "$RECORD"\n';
    writeFileSync(join(directory, "xdg-open"), opener, { mode: 0o755 });
    await ramet(["ui"], { DISPLAY: ":0", PATH: `${directory}:${process.env.PATH}`, RECORD: record, TMPDIR: directory });
    for (let tries = 0; tries < 1200 && !existsSync(record); tries++) await sleep(50);

    const given = readFileSync(record, "utf8");
    const [file] = given.split("\n");
    assert.ok(!given.includes(RAMET_API_KEY));
    assert.equal(statSync(file).mode & 0o777, 0o600);
    const { page } = await Tab.open(browser);
    const [reply] = await Promise.all([
      page.waitForResponse(/\/v1\/vms\?/),
      page.goto(pathToFileURL(file).href, { waitUntil: "commit" }),
    ]);
    assert.ok(reply.ok());
  });
});
