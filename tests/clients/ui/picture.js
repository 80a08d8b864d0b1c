// Usage: node picture.js FILE
//
// Makes a family of VMs, and takes the page's picture with a terminal open in a fork.

import { launch, ramet, signInUrl, Tab } from "./support.js";

const vm = (...args) => ramet(["vm", ...args]);
const small = ["--memory", "256M", "--disk", "1G", "--idle-timeout", "never"];

const agent = await vm("create", "--name", "agent", "--label", "task=flaky-test", ...small);
const clean = await vm("snapshot", agent, "--name", "clean");
await vm("suspend", await vm("create", "--name", "reviewer", "--snapshot", clean));

const browser = await launch();
const tab = await Tab.open(browser, { viewport: { width: 1240, height: 640 }, deviceScaleFactor: 1.5 });
const say = async (command, answer) => {
  await tab.enter(command);
  await tab.prints(answer);
  // What is typed before the next prompt would be shown twice.
  await tab.prints(/^~ #\s*$/);
};
await tab.page.goto(await signInUrl());
await tab.row(agent).click();
await tab.openTerminal();
await tab.prints("#");
await say("plan='try three fixes at once'", "at once");
await say("sleep 100000 &", "100000");
await say("hostname", /^agent\s*$/);

const [first, second, third] = (await vm("fork", agent, "--count", "3")).split("\n");
await vm("kill", third);
const passing = await vm("snapshot", first, "--name", "tests-pass");
await vm("create", "--name", "benchmark", "--snapshot", passing);
await vm("suspend", await vm("fork", second));
await vm("suspend", second);
const scraper = await vm("create", "--name", "scraper", ...small);
await vm("snapshot", scraper, "--name", "logged-in");
await vm("suspend", scraper);

await tab.row(first).click();
await tab.openTerminal();
await tab.prints(/^agent\s*$/);
await say("hostname", new RegExp(`^${first}\\s*$`));
await say("echo $plan; jobs", "Running");
// The totals and the figures come a little after the states.
await tab.page.mouse.move(0, 0);
await tab.page.waitForTimeout(20_000);
await tab.page.screenshot({ path: process.argv[2] });
await browser.close();
