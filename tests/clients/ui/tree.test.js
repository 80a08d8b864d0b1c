// The tree at a size that no test host holds. The list of VMs is made up, and all else is the daemon's.

import assert from "node:assert/strict";
import { test } from "node:test";

import { launch, signInUrl, Tab } from "./support.js";

const COUNT = 10_000;
const id = (n) => `vm-${n.toString(16).padStart(12, "0")}`;

/** Each hundredth VM has 99 forks. */
const vm = (n) => ({
  id: id(n),
  name: `agent-${n}`,
  state: "suspended",
  parentId: n % 100 ? id(n - (n % 100)) : null,
  snapshotId: null,
  vmInstanceId: id(n),
  cpus: 1,
  memoryBytes: 1 << 29,
  diskBytes: 1 << 30,
  image: "default",
  labels: {},
  ports: [],
  persistence: { type: "sticky" },
  createdAt: new Date(4e12 + n * 1000).toISOString(),
});

test("10,000 VMs are walked by keyboard, with only those in view drawn and measured", async (t) => {
  const browser = await launch();
  t.after(() => browser.close());
  const tab = await Tab.open(browser);
  const { page } = tab;
  const measured = new Set();
  await page.route(/\/v1\/vms\?/, (route) => {
    const start = Number(new URL(route.request().url()).searchParams.get("cursor"));
    const vms = Array.from({ length: 1000 }, (_, n) => vm(start + n));
    return route.fulfill({ json: { vms, nextCursor: start + 1000 < COUNT ? `${start + 1000}` : null } });
  });
  await page.route(/\/v1\/usage\?/, (route) => {
    const ids = new URL(route.request().url()).searchParams.getAll("id");
    ids.forEach((one) => measured.add(one));
    return route.fulfill({ json: { usage: ids.map((one) => ({ id: one, storedBytes: 3072, uniqueBytes: 1024 })) } });
  });
  await page.goto(await signInUrl());
  await page.getByText("10,000 suspended").waitFor();

  await tab.tree.focus();
  const after = async (key) => {
    const before = await tab.tree.getAttribute("aria-activedescendant");
    await page.keyboard.press(key);
    return tab.selected(...(before ? [before] : []));
  };
  assert.equal(await after("End"), id(9999));
  await tab.row(id(9999)).getByText("1 KiB / 3 KiB").waitFor();
  assert.ok((await tab.tree.getByRole("treeitem").count()) < 40 && measured.size < 100);
  assert.equal(await after("ArrowLeft"), id(9900));
  await page.keyboard.press("ArrowLeft");
  await tab.row(id(9901)).waitFor({ state: "detached" });
  assert.equal(await after("ArrowUp"), id(9899));

  await tab.filter("agent-4321");
  await tab.row(id(4321)).waitFor();
  assert.deepEqual(await tab.tree.locator(".title").allTextContents(), ["agent-4300", "agent-4321"]);

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.getByRole("button", { name: "Dark theme" }).press("Enter");
  assert.notEqual(await background(), light);
  assert.deepEqual(tab.faults, []);
});
