import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { test } from "node:test";

import { launch, ramet, signInUrl, Tab } from "./support.js";

test("the page outlasts a restart of the daemon, and so does the shell in its terminal", async (t) => {
  // The other suites need theirs to stay up.
  const env = { RAMET_HOME: mkdtempSync(`${process.env.RAMET_HOME}/restart-`), RAMET_URL: "", RAMET_API_KEY: "" };
  const browser = await launch();
  t.after(async () => {
    await browser.close();
    await ramet(["shutdown"], env);
    rmSync(env.RAMET_HOME, { recursive: true });
  });
  const vm = await ramet(["vm", "create", "--memory", "128M", "--disk", "64M"], env);
  const tab = await Tab.open(browser);
  await tab.page.goto(await signInUrl(env));
  await tab.row(vm).click();
  await tab.openTerminal();
  await tab.enter("x=$((6*7)); echo before $x");
  await tab.prints("before 42");

  await ramet(["shutdown"], env);
  const banner = tab.page.getByText("Trying again");
  await banner.waitFor();
  await tab.press("Snapshot");
  assert.match(await tab.answer("Snapshot"), /does not answer/);
  await tab.page.keyboard.press("Escape");
  const snapshot = await ramet(["vm", "snapshot", vm], env);
  await banner.waitFor({ state: "detached" });
  await tab.shows(snapshot, "snapshot");
  await tab.shows(vm, "suspended");

  await tab.openTerminal("Wake and open terminal");
  await tab.enter("echo after $x");
  await tab.prints("after 42");
  assert.deepEqual(tab.faults, []);
});
