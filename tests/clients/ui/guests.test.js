// One family of real VMs, which each test takes a step further.

import assert from "node:assert/strict";
import { after, before, describe, it } from "node:test";

import { inspect, launch, ramet, signInUrl, Tab } from "./support.js";

const { RAMET_URL, RAMET_API_KEY } = process.env;
const NAME = `page-${process.pid}`;
const MARKUP = "<img src=x onerror=alert(1)><b>bold</b>";

describe("the page, with guests", () => {
  let browser, tab, page, parent, child, snapshot, made;

  before(async () => {
    browser = await launch();
    tab = await Tab.open(browser);
    page = tab.page;
    page.on("dialog", (dialog) => tab.faults.push(`a script ran: ${dialog.message()}`));
    await page.goto(await signInUrl());
    // Every relative inherits a label with this in it.
    await tab.filter(NAME);
  });

  after(async () => {
    await browser.close();
    // The tests delete some themselves.
    for (const vm of [NAME, child, made].filter(Boolean)) await ramet(["vm", "delete", vm]).catch(() => {});
    if (snapshot) await ramet(["snapshot", "delete", snapshot]).catch(() => {});
  });

  it("creates a VM, after showing why a name is refused", async () => {
    await page.getByRole("button", { name: "New VM" }).click();
    const error = await tab.answer("Create", { Name: MARKUP, Memory: "128M", Disk: "64M" });
    assert.ok(error.includes(MARKUP) && error.includes("DNS label"), error);
    assert.equal(await tab.answer("Create", { Name: NAME }), undefined);
    parent = await tab.selected();
    assert.equal((await inspect(NAME)).id, parent);
    await tab
      .row(parent)
      .getByText(/^[\d.]+ MiB \/ 128 MiB$/)
      .waitFor();
  });

  it("shows markup in labels and output as text", async () => {
    await ramet([
      "vm",
      "set",
      parent,
      "--label",
      `suite=${NAME}`,
      "--label",
      `note=${MARKUP}`,
      "--idle-timeout",
      "never",
    ]);
    await tab.details.getByText(`note=${MARKUP}`).waitFor();
    await tab.openTerminal();
    await tab.enter(`x=$((6*7)); printf '\\033]0;taken\\007\\033[38;2;1;200;3m%s %s\\033[0m\\n' $x '${MARKUP}'`);
    await tab.prints(`42 ${MARKUP}`);
    assert.equal(await page.locator("main img, main b").count(), 0);
    assert.equal(await page.title(), "Ramet");
  });

  it("tells the guest the terminal's new size", async () => {
    const rows = tab.terminal.locator(".xterm-rows > div");
    const before = await rows.count();
    await page.setViewportSize({ width: 1280, height: 900 });
    await rows.nth(before).waitFor();
    await tab.enter("echo size $(stty size)");
    await tab.prints(`size ${await rows.count()} `);
  });

  it("lets the keyboard out of the terminal", async () => {
    await page.keyboard.press("Control+]");
    assert.equal(await page.locator(":focus").textContent(), "Leave");
  });

  it("does not take a token for the key", async () => {
    const { token } = JSON.parse(await ramet(["token", "create", "--vm", parent, "--expires", "10m", "--json"]));
    const other = await page.context().newPage();
    await other.goto(`${RAMET_URL}/ui/#key=${token}`);
    assert.match(await other.getByRole("alert").textContent(), /not this daemon's API key/);
    await other.close();
  });

  it("forks a VM and types in the child's terminal", async () => {
    await tab.confirm("Fork");
    child = await tab.selected(parent);
    assert.deepEqual([(await inspect(child)).parentId, await tab.level(child)], [parent, 2]);
    await tab.openTerminal();
    await tab.enter('echo "$x in $(ramet-guest id)" | tee /typed');
    await tab.prints(`42 in ${child}`);
    assert.equal(await ramet(["vm", "exec", child, "cat /typed"]), `42 in ${child}`);
    assert.equal(await ramet(["vm", "exec", parent, "test -e /typed || echo absent"]), "absent");
  });

  it("leaves a suspended VM asleep, and joins its terminal again when asked", async () => {
    await tab.press("Suspend");
    await tab.shows(child, "suspended");
    await tab.terminal.getByRole("status").getByText("suspended").waitFor();
    await page.reload();
    await tab.filter(NAME);
    await tab.row(child).click();
    await tab.details.getByText(/MiB own of/).waitFor();
    await page.waitForResponse(/\/v1\/usage/);
    const events = JSON.parse(await ramet(["events", "--vm", child, "--json"]));
    assert.deepEqual(
      events.map((event) => event.kind),
      ["created", "suspended"],
    );

    await tab.openTerminal("Wake and open terminal");
    await tab.prints(`42 in ${child}`);
    await tab.enter("echo $((x + 1)) after the suspend; exit 7");
    await tab.prints("43 after the suspend");
    await tab.terminal.getByText("ended with status 7").waitFor();
    await tab.shows(child, "running");
  });

  it("gives a page from a guest's published port no use of the API, even with the key", async () => {
    await ramet([
      "vm",
      "exec",
      child,
      "mkdir /www && echo '<title>guest</title>' >/www/index.html && httpd -p 80 -h /www",
    ]);
    await ramet(["vm", "publish", child, "80"]);
    const guest = await page.context().newPage();
    // The same host name as the daemon's, which a cookie would not tell apart.
    await guest.goto(`http://${new URL(RAMET_URL).hostname}:${(await inspect(child)).ports[0].hostPort}/`);
    assert.equal(await guest.title(), "guest");

    const tried = await guest.evaluate(
      async ([route, key]) => {
        const read = await fetch(route, { headers: { Authorization: `Bearer ${key}` } }).then(
          () => "read",
          () => "refused",
        );
        await fetch(`${route}/kill`, { method: "POST", mode: "no-cors", credentials: "include" }).catch(() => {});
        const socket = new WebSocket(`${route.replace("http", "ws")}/pty`, ["ramet", `ramet.bearer.${key}`]);
        const terminal = await new Promise((resolve) => {
          socket.onopen = () => resolve("open");
          socket.onerror = () => resolve("refused");
        });
        return { read, terminal, stored: sessionStorage.length + localStorage.length + document.cookie.length };
      },
      [`${RAMET_URL}/v1/vms/${parent}`, RAMET_API_KEY],
    );
    assert.deepEqual(tried, { read: "refused", terminal: "refused", stored: 0 });
    assert.equal((await inspect(parent)).state, "running");

    const framing = guest.waitForEvent("console", (message) => message.text().includes("frame-ancestors"));
    await guest.evaluate(
      (src) => document.body.append(Object.assign(document.createElement("iframe"), { src })),
      `${RAMET_URL}/ui/`,
    );
    await framing;
    await guest.close();
  });

  it("kills a VM only once that is confirmed", async () => {
    await tab.press("Kill");
    await page.keyboard.press("Enter");
    await tab.dialog.waitFor({ state: "detached" });
    assert.equal((await inspect(child)).state, "running");
    await tab.confirm("Kill");
    await tab.shows(child, "stopped");
  });

  it("snapshots a VM, and rolls it back to that", async () => {
    await tab.row(parent).click();
    await tab.confirm("Snapshot", { Name: `${NAME}-saved` });
    snapshot = await tab.tree
      .getByRole("treeitem")
      .filter({ hasText: `${NAME}-saved` })
      .getAttribute("id");
    await ramet(["vm", "exec", parent, "touch /later"]);
    await tab.confirm("Roll back");
    await tab.shows(parent, "rolled back");
    assert.equal(await ramet(["vm", "exec", parent, "test -e /later || echo absent"]), "absent");
    assert.deepEqual([await tab.level(parent), await tab.level(snapshot)], [1, 2]);
  });

  it("shows a VM's history as it grows, and forks a checkpoint in it", async () => {
    const history = page.getByRole("region", { name: "History" });
    await tab.press("History");
    await history.getByText("rolled back", { exact: true }).waitFor();
    await ramet(["vm", "exec", parent, `echo early >/when # ${MARKUP}`]);
    const checkpoint = await ramet(["vm", "checkpoint", parent]);
    await ramet(["vm", "exec", parent, "echo late >/when; ramet-guest progress --percent 40 '<b>Linking</b>'"]);
    await history.getByRole("listitem").filter({ hasText: MARKUP }).getByText("exec: exit 0").waitFor();
    await tab.details.getByRole("definition").getByText("<b>Linking</b>").waitFor();
    assert.equal(await page.locator("main img, main b").count(), 0);

    await history.getByRole("button", { name: `Fork from ${checkpoint}` }).click();
    assert.equal(await tab.answer("Fork"), undefined);
    const fork = await tab.selected(parent);
    await history.getByText(`a fork of ${parent}`).waitFor();
    assert.equal(await ramet(["vm", "exec", fork, "cat /when"]), "early");
    await tab.press("Terminal");
    await ramet(["vm", "delete", fork]);
  });

  it("makes a VM from the snapshot, which falls asleep while it is looked at", async () => {
    await tab.row(snapshot).click();
    await tab.press("Create VM");
    assert.equal(await tab.answer("Create VM"), undefined);
    made = await tab.selected(snapshot);
    assert.equal(await tab.level(made), 3);
    // Longer than the page waits between two measurements.
    await ramet(["vm", "set", made, "--idle-timeout", "7"]);
    await tab.details.getByText("suspended: it was idle").waitFor();
    await ramet(["vm", "set", made, "--idle-timeout", "never"]);
  });

  it("starts and stops a VM", async () => {
    await tab.press("Start");
    await tab.shows(made, "running");
    await tab.confirm("Stop");
    await tab.shows(made, "stopped");
    assert.equal((await inspect(made)).lastExit.reason, "stopped");
  });

  it("keeps a deleted ancestor until its last descendant goes", async () => {
    for (const id of [parent, snapshot]) {
      await tab.row(id).click();
      await tab.confirm("Delete");
      await tab.shows(id, "deleted");
    }
    assert.equal(await tab.level(made), 3);
    for (const vm of [child, made]) await ramet(["vm", "delete", vm]);
    await tab.row(parent).waitFor({ state: "detached" });
    assert.deepEqual(tab.faults, []);
  });
});
